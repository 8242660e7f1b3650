"""Attention with a sink: one extra logit per head in the softmax, whose value vector is zero.

That equals plain attention multiplied by sigmoid(logsumexp - sink). So any fused kernel that returns its
log-sum-exp can compute it, without materialising the score matrix.
"""

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.nn.attention import SDPBackend

from models.errors import SetupError

_TORCH_KERNELS = {
    "_native_flash": SDPBackend.FLASH_ATTENTION,
    "_native_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_native_efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor, backend: str
) -> torch.Tensor:
    """q, k, v: [batch, tokens, heads, head size]. `sinks`: [heads]. `backend`: its name in diffusers."""
    if backend == "native" or backend in _TORCH_KERNELS:
        out, logsumexp = _torch_kernel(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), backend)
    else:
        out, logsumexp = dispatch_attention_fn(
            q, k, v, attention_kwargs={"return_lse": True}, backend=backend
        )
        if logsumexp.shape != out.shape[:3]:  # FlashAttention 2 puts the heads before the tokens
            logsumexp = logsumexp.transpose(1, 2)
    return out.mul_(torch.sigmoid(logsumexp - sinks)[..., None])


def check_backend(backend: str, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
    """Tests the backend on a known case: kernels differ in whether and how they return the log-sum-exp."""
    tokens, sinks = 128, torch.tensor([4.0, 5.0], device=device)
    ones = torch.ones(1, tokens, len(sinks), head_dim, device=device, dtype=dtype)
    want = (tokens / (tokens + sinks.exp()))[:, None].expand(ones.shape)
    try:
        torch.testing.assert_close(
            attend(0 * ones, ones, ones, sinks, backend).float(), want, rtol=0, atol=0.02
        )
    except Exception as error:
        raise SetupError(
            f"attention {backend!r} does not give the log-sum-exp that MAGI-2's sinks need on this "
            f"{device.type} ({error}); use auto"
        ) from error


def _torch_kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, backend: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operators behind `scaled_dot_product_attention`, which itself discards the log-sum-exp."""
    aten = torch.ops.aten
    kernel = SDPBackend(torch._fused_sdp_choice(q, k, v)) if backend == "native" else _TORCH_KERNELS[backend]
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
    return out.transpose(1, 2), logsumexp.flatten(2)[:, :, : q.shape[2]].transpose(1, 2)
