"""How tensor parallelism splits MAGI-2's transformer."""

from models.families.magi2.arch import MODALITIES, TransformerConfig
from models.parallel.tensor_plan import Colwise, Rowwise, Shard, Style, SumOutput, TensorPlan


def tensor_plan(arch: TransformerConfig) -> TensorPlan:
    """Each expert's hidden width is split. So all ranks get equal work, however few MoE heads there are."""
    plan: dict[str, Style] = {}
    for index in range(arch.num_layers):
        sets = (1,) * arch.weight_sets(index)  # a layer's weights for each modality are fused
        layer: dict[str, Style] = {
            "attention.linear_qkv": Colwise(3 * sets),
            "attention.linear_g": Colwise(sets),
            "attention.sinks": Shard(1),
            "attention.linear_proj": Rowwise(),
            "mlp.up_gate_proj": Colwise(sets),
            "mlp.down_proj.weight": Shard(1),
            "mlp.moe_mlp.W_gate": Shard(2),
            "mlp.moe_mlp.W_up": Shard(2),
            "mlp.moe_mlp.W_down": Shard(1),
            "mlp.shared_expert_fc1": Colwise(),
            "mlp.shared_expert_fc2.weight": Shard(1),
            "mlp.modality_specific_shared_expert_fc1": Colwise((1,) * MODALITIES),
            "mlp.modality_specific_shared_expert_fc2.weight": Shard(1),
            "mlp": SumOutput(),  # what follows the experts is linear, so one sum serves all three kinds
        }
        plan |= {f"block.layers.{index}.{path}": style for path, style in layer.items()}
    return plan
