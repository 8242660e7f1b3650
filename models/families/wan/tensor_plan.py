"""How tensor parallelism splits Wan's transformer, for which diffusers has no plan."""

from models.parallel.tensor_plan import Colwise, NormAcrossRanks, Rowwise, Style, TensorPlan

_ATTENTION: dict[str, Style] = {
    **dict.fromkeys(("to_q", "to_k", "to_v", "add_k_proj", "add_v_proj"), Colwise()),
    # Wan normalises all heads together, not each by itself.
    **dict.fromkeys(("norm_q", "norm_k", "norm_added_k"), NormAcrossRanks()),
    "to_out.0": Rowwise(),
}
_BLOCK: dict[str, Style] = {
    **{f"{attn}.{path}": style for attn in ("attn1", "attn2") for path, style in _ATTENTION.items()},
    "ffn.net.0.proj": Colwise(),
    "ffn.net.2": Rowwise(),
}
TENSOR_PLAN: TensorPlan = {
    f"{blocks}.*.{path}": style for blocks in ("blocks", "vace_blocks") for path, style in _BLOCK.items()
}
