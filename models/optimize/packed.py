"""A weight that stays in memory as its file stored it, in fp8 or GGUF blocks, and is unpacked for each use.

It reports the shape and dtype of the unpacked weight, so layers, LoRAs and offload need not know of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from models import private_api
from models.loading.weight_sizes import UNPACKED_AT_ONCE


class PackedWeight(torch.Tensor):
    codes: torch.Tensor  # fp8 numbers, or rows of GGUF blocks as bytes
    scale: torch.Tensor | None  # float32, one for each row of fp8 numbers
    gguf_type: int | None

    def __new__(
        cls,
        codes: torch.Tensor,
        scale: torch.Tensor | None,
        gguf_type: int | None,
        shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> "PackedWeight":
        weight = private_api.tensor_without_storage(cls, shape, dtype, codes.device)
        weight.codes, weight.scale, weight.gguf_type = codes, scale, gguf_type
        return weight

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({tuple(self.shape)}, {self.dtype}, {self.device})"

    def dequantize(self) -> torch.Tensor:
        return unpack(self.codes, self.scale, self.gguf_type, self.dtype).reshape(self.shape)

    def rows(self, index: torch.Tensor | slice) -> torch.Tensor:
        """Unpacks only these rows."""
        if len(self.codes) != self.shape[0]:  # its blocks run on from one row into the next
            return self.dequantize()[index]
        scale = None if self.scale is None else self.scale[index]
        return unpack(self.codes[index], scale, self.gguf_type, self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes"] if self.scale is None else ["codes", "scale"], (self.gguf_type, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Any], context: Any, shape: Any, _strides: Any
    ) -> "PackedWeight":
        return PackedWeight(inner["codes"], inner.get("scale"), context[0], tuple(shape), context[1])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            return _linear(*args, **kwargs or {})
        if func is functional.embedding:
            return args[1].rows(args[0].flatten()).unflatten(0, args[0].shape)
        with private_api.plain_torch_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, weight, kwargs = func.overloadpacket.__name__, args[0], kwargs or {}
        if name in ("detach", "alias", "clone"):
            return _mapped(weight, func, weight.dtype)
        if name == "_to_copy":
            device = kwargs.get("device") or weight.device
            return _mapped(weight, lambda t: t.to(device), kwargs.get("dtype") or weight.dtype)
        if name.endswith("_") and isinstance(weight, PackedWeight):
            raise TypeError(f"{name} cannot change a quantised weight in place")
        return func(*map(_unpacked, args), **kwargs)


def unpack(
    codes: torch.Tensor, scale: torch.Tensor | None, gguf_type: int | None, dtype: torch.dtype
) -> torch.Tensor:
    """The numbers that `codes` stand for. They are computed in float32, and rounded to `dtype` once."""
    if gguf_type is None:
        if scale is None:
            return codes.to(dtype)
        # Every fp8 number fits 16 bits exactly, and `mul_` computes in float32, so no wider copy is needed.
        return codes.to(dtype if codes.itemsize == 1 else torch.float32, copy=True).mul_(scale).to(dtype)
    from diffusers.quantizers.gguf.utils import GGML_QUANT_SIZES, dequantize_functions

    numbers, size = GGML_QUANT_SIZES[gguf_type]
    values = dequantize_functions[gguf_type](codes.reshape(-1, size), numbers, size, torch.float32)
    return values.reshape(*codes.shape[:-1], -1).to(dtype)


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not isinstance(weight, PackedWeight) or weight.numel() <= UNPACKED_AT_ONCE:
        return functional.linear(_unpacked(input), _unpacked(weight), bias)
    # A language model's output layer would take gigabytes if it were unpacked whole.
    count = max(1, UNPACKED_AT_ONCE // weight.shape[1])
    bands = [slice(start, start + count) for start in range(0, weight.shape[0], count)]
    outputs = [functional.linear(input, weight.rows(b), None if bias is None else bias[b]) for b in bands]
    return torch.cat(outputs, dim=-1)


def _unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return [_unpacked(item) for item in value]
    return value.dequantize() if isinstance(value, PackedWeight) else value


def _mapped(weight: PackedWeight, change: Callable[..., torch.Tensor], dtype: torch.dtype) -> PackedWeight:
    scale = None if weight.scale is None else change(weight.scale)
    return PackedWeight(change(weight.codes), scale, weight.gguf_type, tuple(weight.shape), dtype)
