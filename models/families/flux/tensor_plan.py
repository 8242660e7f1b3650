"""What tensor parallelism splits in FLUX's transformer, beyond the layers in diffusers' own plan."""

from models.parallel.tensor_plan import Rowwise, TensorPlan

# FLUX.1's modulation layers are over a quarter of its weights. They read one row, so the sums cost little.
TENSOR_PLAN: TensorPlan = {
    "transformer_blocks.*.norm1.linear": Rowwise(whole_input=True),
    "transformer_blocks.*.norm1_context.linear": Rowwise(whole_input=True),
    "single_transformer_blocks.*.norm.linear": Rowwise(whole_input=True),
}
