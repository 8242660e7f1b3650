"""A compiled decode step for Llama decoders on a CPU, such as SmolVLM2's.

Through torch, a small model's token is a thousand small operations, whose overhead exceeds their work. The
kernel in cpu_decoder.cpp does a whole step in one call, on the model's own weights, and builds in seconds.
"""

import ctypes
import functools
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from models.errors import SetupError
from models.vlm import kv_cache
from models.vlm.media_features import SEPARABLE

MAX_TOKENS = 48  # of one pass; for more, torch's matrix kernels are faster
_SPARE_SLOTS = 128  # the cache is copied to a larger buffer once in this many steps
_SIZES = (
    "threads layer_count width mlp_width heads kv_heads head_dim vocabulary rows count capacity used wanted"
)
_ADDRESSES = "layers norm head cache padding cos sin hidden logits scratch"
_LAYER_PARTS = (
    "input_layernorm",
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    "post_attention_layernorm",
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


class _Pass(ctypes.Structure):
    """`Pass` in cpu_decoder.cpp."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in _ADDRESSES.split()),
    )


class StaticCache:
    """One buffer with spare slots, of which a transformers cache's tensors become views."""

    def __init__(self) -> None:
        self.buffer = torch.empty(0)  # [layers, 2, rows, KV heads, capacity, head size]
        self._first_view: torch.Tensor | None = None

    def reserve(self, cache: Any, shape: tuple[int, ...], used: int, count: int, dtype: torch.dtype) -> None:
        """Copies `cache` in if it is full, or if a merge or a pass through torch has replaced its views."""
        is_current = self._first_view is not None and cache.layers[0].keys is self._first_view
        if is_current and used + count <= self.buffer.shape[4]:
            return
        rows, heads, size = shape
        self.buffer = torch.empty(
            len(cache.layers), 2, rows, heads, used + count + _SPARE_SLOTS, size, dtype=dtype
        )
        for layer, (keys, values) in zip(cache.layers, self.buffer[..., :used, :], strict=True):
            if used:
                keys[:], values[:] = layer.keys, layer.values
            else:
                layer.lazy_initialization(keys, values)

    def expose(self, cache: Any, used: int) -> None:
        views = self.buffer.flatten(0, 1)[..., :used, :].unbind()
        for layer, keys, values in zip(cache.layers, views[::2], views[1::2], strict=True):
            layer.keys, layer.values = keys, values
        self._first_view = views[0]


class CpuDecoder:
    def __init__(self, model: Any) -> None:
        self._decoder, self._dtype = model.get_decoder(), model.dtype
        self._config, head = self._decoder.config, model.get_output_embeddings().weight
        self._forward = _build(self._dtype == torch.bfloat16).forward
        self._weights = _weights(model)  # held, because the kernel has only their addresses
        self._addresses = torch.tensor([weight.data_ptr() for weight in self._weights])
        self._vocabulary_size = len(head)

    def run(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        lengths: list[int],
        cache: Any,
        static: StaticCache,
        last_only: bool = False,
    ) -> torch.Tensor:
        """Appends `tokens`, [rows, count], to rows of `lengths` tokens. Returns [rows, count, vocabulary]."""
        config, (rows, count), used = self._config, tokens.shape, max(lengths)
        static.reserve(cache, (rows, config.num_key_value_heads, config.head_dim), used, count, self._dtype)
        hidden = self._decoder.embed_tokens(tokens).float()
        cos, sin = (table.contiguous() for table in self._decoder.rotary_emb(hidden, positions))
        # Not the default dtype: another thread changes that for the whole process while it loads a model.
        logits = torch.empty(rows, 1 if last_only else count, self._vocabulary_size, dtype=torch.float32)
        threads, capacity = torch.get_num_threads(), static.buffer.shape[4]
        widest = max(
            config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim
        )
        scratch = torch.empty(6 * rows * count * widest + threads * capacity, dtype=torch.float32)
        padding = torch.tensor([used - length for length in lengths])
        tensors = (
            self._addresses,
            *self._weights[-2:],
            static.buffer,
            padding,
            cos,
            sin,
            hidden,
            logits,
            scratch,
        )
        arguments = _Pass(
            *(threads, len(cache.layers), config.hidden_size, config.intermediate_size),
            *(config.num_attention_heads, config.num_key_value_heads, config.head_dim, self._vocabulary_size),
            *(rows, count, capacity, used, rows * logits.shape[1], config.rms_norm_eps),
            *(tensor.data_ptr() for tensor in tensors),
        )
        self._forward(ctypes.byref(arguments))
        static.expose(cache, used + count)
        return logits


def open_decoder(model: Any, wanted: bool | None) -> CpuDecoder | None:
    """`wanted` is the `compile` key. With None, for `auto`, a model that cannot use it runs through torch."""
    if wanted is False:
        return None
    if problem := _unsuitable(model):
        if wanted:
            raise SetupError(f"vlm.compile cannot be true: {problem}; valid: auto, false")
        return None
    try:
        return CpuDecoder(model)
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or str(error))[:500]
        message = f"the VLM's decode step needs a C++ compiler with OpenMP, such as g++: {cause}"
        if wanted:
            raise SetupError(f"vlm.compile: {message}") from None
        logging.getLogger(__name__).warning("Running uncompiled, because %s", message)
        return None


def _unsuitable(model: Any) -> str | None:
    config = model.config.get_text_config()
    if model.device.type != "cpu" or model.dtype not in (torch.float32, torch.bfloat16):
        return "the compiled step is for fp32 and bf16 on a CPU"
    if model.config.model_type not in SEPARABLE or config.model_type != "llama":
        return "the compiled step is for SmolVLM, LLaVA and InternVL with a Llama decoder"
    decoder = model.get_decoder()
    # An adapter wraps a layer and leaves its `weight` as it was, so the kernel would run without it.
    if any(type(part) not in (torch.nn.Linear, type(decoder.norm)) for part in _parts(model)):
        return "this decoder has an adapter, such as a LoRA that is not merged, or quantised layers"
    turned = 2 * len(decoder.rotary_emb.inv_freq)
    if turned != config.head_dim or not kv_cache.can_crop(DynamicCache(config=model.config)):
        return "this decoder has partial rotary embeddings or a sliding window"
    if config.num_attention_heads % config.num_key_value_heads:
        return "this decoder's heads must be a multiple of its key and value heads"
    widths = config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim
    heights = len(model.get_output_embeddings().weight), config.head_dim
    plain = all(
        type(w.data) is torch.Tensor and w.dtype == model.dtype and w.is_contiguous() for w in _weights(model)
    )
    biased = config.attention_bias or config.mlp_bias or model.get_output_embeddings().bias is not None
    if biased or config.hidden_act != "silu" or not plain:
        return "this decoder has biases, quantised weights or another activation than SiLU"
    if any(width % 32 for width in widths) or any(height % 4 for height in heights):
        return "this decoder's widths must be multiples of 32, and its vocabulary a multiple of 4"
    return None


def _weights(model: Any) -> list[torch.Tensor]:
    return [part.weight for part in _parts(model)]


def _parts(model: Any) -> list[Any]:
    """Each layer's, in the order of the kernel's `Layer`, and then the last norm's and the head's."""
    decoder = model.get_decoder()
    parts = [layer.get_submodule(name) for layer in decoder.layers for name in _LAYER_PARTS]
    return [*parts, decoder.norm, model.get_output_embeddings()]


@functools.cache
def _build(bf16: bool) -> ctypes.CDLL:
    """Built for this very CPU, so it is not kept on a disk that other machines may share."""
    flags = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp"]
    flags += ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"]  # so that sums are vectorised
    flags += ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    flags += ["-DBF16"] if bf16 else []
    with tempfile.TemporaryDirectory(prefix="reelserve-") as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "decoder.so")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        command = [*compiler, *flags, "-shared", "-fPIC", str(source), "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
        return ctypes.CDLL(str(library))
