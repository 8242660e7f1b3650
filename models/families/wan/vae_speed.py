"""Replaces layers of a loaded Wan VAE with equivalent ones that take less time and memory."""

from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanResample, WanRMS_norm
from torch.nn.functional import pad

from models import private_api
from models.optimize.cpu_kernels import conv3d

_LAYOUT = torch.channels_last_3d


def speed_up(vae: torch.nn.Module) -> None:
    for module in list(vae.modules()):
        if isinstance(module, WanCausalConv3d):
            module.weight.data = module.weight.data.contiguous(memory_format=_LAYOUT)
            module.forward = partial(_causal_convolution, module)
        elif isinstance(module, WanRMS_norm) and module.channel_first and not torch.is_tensor(module.bias):
            module.forward = partial(_norm, module)
        elif isinstance(module, WanResample) and module.mode.startswith("upsample"):
            module.resample = _as_transposed(module.resample[1])


def _causal_convolution(conv: Any, x: torch.Tensor, earlier: torch.Tensor | None = None) -> torch.Tensor:
    """Lets the convolution do the spatial padding, and drops weights that would multiply only padding."""
    missing, rows, columns = private_api.causal_padding(conv)
    weight, frames = conv.weight, x.shape[2]
    x = x.contiguous(memory_format=_LAYOUT)
    if missing and earlier is not None:
        x = torch.cat([earlier.contiguous(memory_format=_LAYOUT), x], dim=2)
        missing -= earlier.shape[2]
    if missing and frames == 1:
        weight = weight[:, :, missing:].contiguous(memory_format=_LAYOUT)
    elif missing:
        x = pad(x, (0, 0, 0, 0, missing, 0))
    return conv3d(x, weight, conv.bias, conv.stride, (0, rows, columns))


def _norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """One full-size temporary instead of four. The norm is float32: in fp16 it could overflow or be 0."""
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).clamp_min_(1e-12)
    return torch.mul(x, norm.scale / length, out=torch.empty_like(x)).mul_(norm.gamma)


def _as_transposed(conv: torch.nn.Conv2d) -> torch.nn.Module:
    """Nearest 2x upsampling, then a 3x3 convolution, equals a 4x4 transposed one with 4/9 of the work."""
    taps = conv.weight.data.flip(2, 3).transpose(0, 1)
    weight = torch.stack([pad(taps, (x, 1 - x, y, 1 - y)) for x in (0, 1) for y in (0, 1)]).sum(0)
    merged = torch.nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, 2, 1, device="meta")
    merged.weight = torch.nn.Parameter(weight.contiguous(memory_format=torch.channels_last), False)
    merged.bias = conv.bias
    return merged
