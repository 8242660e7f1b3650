"""Every use that models/ makes of a private API of torch, diffusers, transformers or accelerate.

Read this file when upgrading one of them. tests/models/test_private_api.py checks each entry against the
installed versions, and fails if a private attribute or import turns up elsewhere without being listed here.
"""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch.utils import _pytree

# Uses that belong to the algorithm around them, with the place that has them.
USED_IN_PLACE = {
    # The positions that `generate` would compute. Qwen's have three dimensions.
    "_prepare_position_ids_for_generation": "vlm",
    # Where SDXL's stock inpainting encodes its picture, without the VAE's statistics.
    "_encode_vae_image": "check",
    # torch's protocol for tensor subclasses: how to reach the data and scales inside a quantised weight.
    "__tensor_flatten__": "optimize",
    "__tensor_unflatten__": "optimize",
}

# Modules outside the libraries' documented API, from which we import helpers to compute just what they do.
INTERNAL_MODULES = (
    "diffusers.loaders.single_file_model",
    "diffusers.loaders.single_file_utils",
    "diffusers.models.attention_dispatch",
    "diffusers.models.autoencoders.autoencoder_kl_ltx2_audio",
    "diffusers.models.autoencoders.autoencoder_kl_wan",
    "diffusers.models.autoencoders.autoencoder_oobleck",
    "diffusers.models.embeddings",
    "diffusers.models.transformers.transformer_ltx2",
    "diffusers.pipelines.cogvideo.pipeline_cogvideox",
    "diffusers.pipelines.flux.pipeline_flux",
    "diffusers.pipelines.flux2.pipeline_flux2_klein",
    "diffusers.pipelines.ltx.pipeline_ltx",
    "diffusers.pipelines.ltx.pipeline_ltx_condition",
    "diffusers.pipelines.ltx2.utils",
    "diffusers.quantizers.gguf.utils",
    "diffusers.utils.torch_utils",
    "transformers.cache_utils",
    "transformers.cli.serving.utils",
    "transformers.convert_slow_tokenizer",
    "transformers.modeling_layers",
    "transformers.utils.chat_parsing",
)

# For the tensors in nested arguments.
tree_flatten, tree_map_only = _pytree.tree_flatten, _pytree.tree_map_only

HAS_ONEDNN_LINEAR = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn_weight(weight: torch.Tensor, rows: int = 512) -> torch.Tensor:
    """A linear layer's weight in the blocked layout that oneDNN prefers for about this many rows of input."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)


def fused_attention(
    kernel: SDPBackend | None, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`scaled_dot_product_attention`, and the log-sum-exp that it discards: [batch, heads, tokens].

    Without a `kernel`, it is the one that torch would choose.
    """
    aten = torch.ops.aten
    kernel = SDPBackend(torch._fused_sdp_choice(q, k, v)) if kernel is None else kernel
    if kernel == SDPBackend.FLASH_ATTENTION and q.is_cuda:
        out, logsumexp, *_ = aten._scaled_dot_product_flash_attention(q, k, v)
    elif kernel == SDPBackend.FLASH_ATTENTION:
        out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    elif kernel == SDPBackend.CUDNN_ATTENTION:
        out, logsumexp, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)
    elif kernel == SDPBackend.EFFICIENT_ATTENTION:
        out, logsumexp, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
    else:
        raise RuntimeError(f"torch has no fused attention kernel for {q.dtype} with heads of {q.shape[-1]}")
    # cuDNN adds a last dimension, and the efficient kernel pads the tokens.
    return out, logsumexp.flatten(2)[:, :, : q.shape[2]]


def configure_compiler(recompile_limit: int) -> None:
    """The limit is how many graphs torch.compile makes for one function before it runs it uncompiled."""
    from torch.fx.experimental import _config as shapes

    torch._dynamo.config.recompile_limit = recompile_limit
    torch._dynamo.config.specialize_float = True  # a norm's epsilon is a constant, not an input
    shapes.use_duck_shape = False  # or two sizes that are equal by chance in the warm-up must stay equal


def compiler_cache_is_default() -> bool:
    """torch sets TORCHINDUCTOR_CACHE_DIR by itself, so its presence does not show that the user chose it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    return cache_dir() == default_cache_dir()


def compile_error() -> type[Exception]:
    """The base class of torch.compile's failures. A function, because importing the compiler is slow."""
    return torch._dynamo.exc.TorchDynamoException


def replace_tensor(module: torch.nn.Module, name: str, tensor: Any) -> None:
    """Swaps a parameter or buffer without `setattr`'s checks and hooks, since offload does it every step."""
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def tensor_without_storage(cls: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that keeps its data in other tensors."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def plain_torch_functions() -> Any:
    """A context in which torch functions do not call a tensor subclass's `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


def construct(outline: Any, dtype: torch.dtype) -> Any:
    """Another model like `outline`, constructed under `dtype` as `from_pretrained` does it."""
    if not hasattr(outline, "from_config"):
        return type(outline)._from_config(copy.deepcopy(outline.config), dtype=dtype)
    before = outline._set_default_torch_dtype(dtype)
    try:
        return outline.from_config(outline.config)
    finally:
        torch.set_default_dtype(before)


def float32_modules(model: Any, dtype: torch.dtype) -> Iterable[str]:
    """The names of the submodules that `from_pretrained` keeps in float32 when it loads as `dtype`."""
    if hasattr(model, "from_config"):
        return model._keep_in_fp32_modules or ()
    return model._get_dtype_plan(dtype)


def ignored_keys(model: Any) -> Iterable[str]:
    """Patterns for the tensors that `from_pretrained` skips without a warning."""
    return model._keys_to_ignore_on_load_unexpected or ()


def repeated_block_names(model: torch.nn.Module) -> Iterable[str]:
    """The class names of the blocks that diffusers' `compile_repeated_blocks` would compile."""
    return getattr(model, "_repeated_blocks", ())


def tensor_parallel_layers(model: torch.nn.Module) -> dict[str, tuple[int, tuple[int, ...]]]:
    """By diffusers' own plan: the dimension along which each layer's weight is split, and its fused parts."""
    from diffusers.hooks.tensor_parallel import resolve_tp_shard_specs

    specs = resolve_tp_shard_specs(model, getattr(model, "_tp_plan", None) or {}, 1)
    return {
        key.removesuffix(".weight"): (spec.dim, tuple(spec.block_sizes))
        for key, spec in specs.items()
        if key.endswith(".weight")
    }


def current_class(library: str, name: str) -> tuple[str, str]:
    """Where diffusers now finds a class that an older model_index.json names."""
    from diffusers.utils import deprecation_utils as renames

    if library == "transformers":
        return library, renames._maybe_remap_transformers_class(name) or name
    return renames._maybe_remap_relocated_pipeline_class(library, name) or library, name


def optional_components(pipeline_class: Any) -> Iterable[str]:
    """The components that a pipeline accepts as None."""
    return pipeline_class._optional_components


def causal_padding(convolution: Any) -> tuple[int, int, int]:
    """Of a `WanCausalConv3d`: the frames added before its input, and the rows and columns on each side."""
    columns, _, rows, _, frames, _ = convolution._padding
    return frames, rows, columns


def scheduler_attributes(scheduler: Any) -> dict[str, Any]:
    """Its own dict, which holds its position and history: diffusers has no API to save or restore them."""
    return vars(scheduler)


def set_execution_device(pipeline: Any, device: torch.device, offloaded: Iterable[torch.nn.Module]) -> None:
    """Makes a pipeline put its inputs on `device`, though offloaded weights get there only when called."""
    cls = type(pipeline)
    members = {"_execution_device": device, "__module__": cls.__module__}
    pipeline.__class__ = type(cls.__name__, (cls,), members)
    for module in offloaded:  # accelerate's hook is where diffusers looks up an offloaded module's device
        vars(module)["_hf_hook"] = SimpleNamespace(execution_device=device)


@contextlib.contextmanager
def parallel_shard_loading(enabled: bool) -> Iterator[None]:
    """Sets whether diffusers reads weight files in threads, unless the user has chosen with the variable.

    diffusers reads HF_ENABLE_PARALLEL_LOADING only when it is imported. transformers always uses threads.
    """
    from diffusers.models import modeling_utils

    before = modeling_utils.HF_ENABLE_PARALLEL_LOADING
    if "HF_ENABLE_PARALLEL_LOADING" not in os.environ:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = enabled
    try:
        yield
    finally:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = before
