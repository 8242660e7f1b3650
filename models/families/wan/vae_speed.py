"""Replaces layers of a loaded Wan VAE with equivalent ones that take less time and memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import (
    WanCausalConv3d,
    WanResample,
    WanResidualBlock,
    WanRMS_norm,
)
from torch.nn.functional import pad, silu

from models import private_api
from models.loading.loader import Loader
from models.optimize.compiling import compile_function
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


def fuse_activations(vae: Any, loader: Loader) -> None:
    """Under `compile`, each norm and the activation after it become one pass over memory."""
    if loader.options.compile is False:
        return
    rows = torch.ones(2**14, 96, dtype=vae.dtype, device=loader.device)  # the kernel is tuned for this size
    if not (fused := compile_function(loader, _norm_and_silu, rows, rows[0].clone())):
        return
    blocks = [module for module in vae.modules() if isinstance(module, WanResidualBlock)]
    for owner in (*blocks, vae.encoder, vae.decoder):
        owner.nonlinearity = torch.nn.Identity()
        for norm in (child for child in owner.children() if isinstance(child, WanRMS_norm)):
            norm.forward = partial(_on_rows, fused, norm)


def _on_rows(fused: Callable[..., torch.Tensor], norm: Any, x: torch.Tensor) -> torch.Tensor:
    """As a matrix with a row for each pixel, every layer's input runs the same compiled graph."""
    pixels = x.movedim(1, 4)
    return fused(pixels.flatten(0, 3), norm.gamma.flatten()).view(pixels.shape).movedim(4, 1)


def _norm_and_silu(rows: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
    x = rows.float()
    return silu(x * (x.square().mean(1, keepdim=True) + 1e-24).rsqrt() * gamma).to(rows.dtype)


def _causal_convolution(conv: Any, x: torch.Tensor, earlier: torch.Tensor | None = None) -> torch.Tensor:
    """Lets the convolution do the spatial padding, and drops weights that would multiply only padding."""
    missing, rows, columns = private_api.causal_padding(conv)
    weight = conv.weight
    parts = [earlier, x] if missing and earlier is not None else [x]
    missing -= sum(part.shape[2] for part in parts[:-1])
    if missing and x.shape[2] == 1:
        weight, missing = weight[:, :, missing:].contiguous(memory_format=_LAYOUT), 0
    # With channels last, each part is one run of memory, which `cat` copies fastest.
    parts = [part.movedim(1, 4).contiguous() for part in parts]
    if missing:
        parts.insert(0, x.new_zeros(len(x), missing, *parts[0].shape[2:]))
    x = (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).movedim(4, 1)
    return conv3d(x, weight, conv.bias, conv.stride, (0, rows, columns))


def _norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """One full-size temporary instead of four. The norm is float32: in fp16 it could overflow or be 0."""
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).clamp_min_(1e-12)
    factor = norm.scale / length
    if x.dtype == torch.bfloat16:  # it has float32's range, and spares widening `x`
        factor = factor.bfloat16()
    return torch.mul(x, factor, out=torch.empty_like(x)).mul_(norm.gamma)


def _as_transposed(conv: torch.nn.Conv2d) -> torch.nn.Module:
    """Nearest 2x upsampling, then a 3x3 convolution, equals a 4x4 transposed one with 4/9 of the work."""
    taps = conv.weight.data.flip(2, 3).transpose(0, 1)
    weight = torch.stack([pad(taps, (x, 1 - x, y, 1 - y)) for x in (0, 1) for y in (0, 1)]).sum(0)
    merged = torch.nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, 2, 1, device="meta")
    merged.weight = torch.nn.Parameter(weight.contiguous(memory_format=torch.channels_last), False)
    merged.bias = conv.bias
    return merged
