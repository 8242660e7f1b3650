"""Translates the key names of text encoders, from ComfyUI, Wan, OpenCLIP and llama.cpp, into the model's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

from models.loading.components.names import State, Translation, rename, renamed

# ComfyUI and each version of transformers nest the same layers in different wrapper modules.
_WITHOUT_WRAPPERS = {
    r"^((model|language_model|text_model)\.)+": "",
    r"^((vision_tower|vision_model)\.)+": "vision_model.",
}
_WAN_T5 = {
    r"^token_embedding\.": "shared.",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks\.": "encoder.block.",
    r"\.norm1\.": ".layer.0.layer_norm.",
    r"\.attn\.": ".layer.0.SelfAttention.",
    r"\.pos_embedding\.embedding\.": ".layer.0.SelfAttention.relative_attention_bias.",
    r"\.norm2\.": ".layer.1.layer_norm.",
    r"\.ffn\.gate\.0\.": ".layer.1.DenseReluDense.wi_0.",
    r"\.ffn\.fc1\.": ".layer.1.DenseReluDense.wi_1.",
    r"\.ffn\.fc2\.": ".layer.1.DenseReluDense.wo.",
}


def translations(model: Any, architecture: str | None) -> Iterator[Translation]:
    """Every naming that a file for this transformers model may use. `architecture` is a GGUF file's."""
    yield _rewrapped
    if "T5" in type(model).__name__:
        yield lambda model, state: renamed(state, _WAN_T5)
    if type(model).__name__.startswith("CLIPText"):
        yield _open_clip
    if architecture:
        yield partial(_llama_cpp, architecture)


def norm_offset(key: str, architecture: str | None) -> float:
    """What to add to a file's tensor. Gemma's norms multiply by 1 + weight, and llama.cpp stores that sum."""
    from_llama_cpp = key.startswith(("blk.", "output_norm."))
    return -1.0 if from_llama_cpp and key.endswith("norm.weight") and "gemma" in (architecture or "") else 0.0


def _rewrapped(model: Any, state: State) -> State:
    own = {rename(key, _WITHOUT_WRAPPERS): key for key in model.state_dict()}
    return {own.get(rename(key, _WITHOUT_WRAPPERS), key): rows for key, rows in state.items()}


def _open_clip(model: Any, state: State) -> State:
    state = renamed(state, {r"^": "clip."})
    converted = convert_open_clip_checkpoint(model, state, prefix="clip.")
    if "clip.text_projection.weight" in state:  # saved as a linear layer, so it is not transposed
        converted["text_projection.weight"] = state["clip.text_projection.weight"]
    return _rewrapped(model, converted)


def _llama_cpp(architecture: str, model: Any, state: State) -> State:
    import gguf

    config = model.config.get_text_config()
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    converted = {}
    for key in model.state_dict():
        bare = rename(key, _WITHOUT_WRAPPERS)
        names = (table.get_name(name, (".weight", ".bias")) for name in (f"model.{bare}", bare))
        if (rows := state.get(next(filter(None, names), ""))) is None:
            continue
        heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(key.split(".")[-2])
        if heads and architecture in ("llama", "mistral3"):
            # llama.cpp interleaves the two halves of each head, for its form of the rotary embedding.
            rows = rows.reshape(getattr(config, heads), -1, 2).transpose(1, 2).reshape(rows.shape)
        converted[key] = rows
    return converted
