"""Converts tensors to and from the arrays in `wire.py`, and checks tensors for NaN and infinity."""

import numpy as np
import torch

from models.errors import GenerationError
from models.wire import Array, Arrays

Tensors = dict[str, torch.Tensor]


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a GPU tensor to the CPU, into pinned memory, which the GPU can write to directly."""
    if not tensor.is_cuda:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a small CPU tensor to a GPU through pinned memory, so that the host need not wait."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def pack(tensor: torch.Tensor) -> Array:
    flat = to_host(tensor.detach()).contiguous().reshape(-1)
    data = flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
    return Array(data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def unpack(array: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    on_gpu = torch.device(device).type == "cuda"
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype), pin_memory=on_gpu)
    if tensor.numel():  # a copy, because Ray's buffers are read-only
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = array.data
    return tensor.to(device, non_blocking=on_gpu)


def pack_all(tensors: Tensors) -> Arrays:
    return {name: pack(tensor) for name, tensor in tensors.items()}


def unpack_all(arrays: Arrays, device: torch.device) -> Tensors:
    return {name: unpack(array, device) for name, array in arrays.items()}


def require_finite(what: str, *tensors: torch.Tensor) -> None:
    for tensor in tensors:
        if not torch.isfinite(tensor).all():
            raise _not_finite(what, tensor)


def read_if_finite(what: str, tensor: torch.Tensor, values: torch.Tensor | None) -> list[float]:
    """Checks `tensor` as `require_finite` does, and returns the 1-D `values`, in one wait for the GPU."""
    if values is None:
        require_finite(what, tensor)
        return []
    finite, *read = torch.cat([torch.isfinite(tensor).all().to(values)[None], values]).tolist()
    if not finite:
        raise _not_finite(what, tensor)
    return read


def _not_finite(what: str, tensor: torch.Tensor) -> GenerationError:
    hint = "try dtype bf16 or fp32" if tensor.dtype == torch.float16 else "check the weights"
    return GenerationError(f"{what} produced NaN or infinity; {hint} and the guidance scale")
