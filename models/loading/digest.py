"""A cheap digest of weights, which tells whether a saved run was made with the same ones.

It covers every tensor's name, shape and dtype, all the values of a small tensor, and evenly spaced runs of
values in a large one. It does not depend on where a tensor is, or on its memory layout.
"""

import hashlib
from collections.abc import Mapping

import torch

from models.optimize.quant import inner_tensors

RUNS, RUN_LENGTH = 64, 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def module_digest(module: torch.nn.Module) -> str:
    """Of the tensors that a checkpoint holds. Other buffers are computed, so they vary with the device."""
    tensors = module.state_dict(keep_vars=True).items()
    return combined({name: tensor_digest(t) for name, t in tensors if isinstance(t, torch.Tensor)})


def tensor_digest(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> str:
    """With `dtype`, that of the tensor once it is cast. Only the values that are sampled are cast."""
    dtype = dtype or tensor.dtype
    digest = hashlib.sha256(f"{tuple(tensor.shape)} {dtype}".encode())
    if parts := inner_tensors(tensor):
        digest.update(" ".join(map(tensor_digest, parts)).encode())
    elif tensor.numel() and not tensor.is_meta:
        sample = _sample(tensor.detach())
        if dtype != tensor.dtype:
            sample = sample.view(tensor.dtype).to(dtype).view(_INTEGERS[dtype.itemsize])
        digest.update(sample.cpu().numpy().tobytes())
    return digest.hexdigest()


def combined(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, because numpy has neither bfloat16 nor fp8."""
    values = tensor.int_repr() if tensor.is_quantized else tensor.to_dense()  # a plug-in may adopt any kind
    values = torch.view_as_real(values) if values.is_complex() else values
    flat = values.view(_INTEGERS[values.itemsize]).reshape(-1)
    if len(flat) <= RUNS * RUN_LENGTH:
        return flat
    # Runs instead of single values, so that few pages of a memory-mapped file are read.
    return flat.unfold(0, RUN_LENGTH, (len(flat) - RUN_LENGTH) // (RUNS - 1))
