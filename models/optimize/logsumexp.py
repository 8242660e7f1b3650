"""Attention that also returns the log-sum-exp of its logits, which ring attention and MAGI-2's sinks need."""

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from models import private_api
from models.parallel.kernel import Partial

_TORCH_KERNELS = {
    "native": None,  # torch chooses
    "_native_flash": SDPBackend.FLASH_ATTENTION,
    "_native_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_native_efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attention_with_logsumexp(backend: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Partial:
    """q, k, v: [batch, tokens, heads, head size]. `backend`: its name in diffusers."""
    tokens = q.shape[1]
    if 1 in (tokens, k.shape[1]):  # cuDNN may refuse a single token
        backend = "native"
    if backend in _TORCH_KERNELS:
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out, logsumexp = private_api.fused_attention(_TORCH_KERNELS[backend], *heads_first)
        return out.transpose(1, 2), logsumexp.transpose(1, 2)
    # Some backends put the heads before the tokens, which the shape shows only if their numbers differ.
    if tokens == q.shape[2]:
        q = pad(q, (0, 0, 0, 0, 0, 1))
    asked = {"return_lse": True, "return_attn_probs": True}  # each backend is passed the one that it knows
    out, logsumexp = dispatch_attention_fn(q, k, v, attention_kwargs=asked, backend=backend)
    if logsumexp.shape != out.shape[:3]:
        logsumexp = logsumexp.transpose(1, 2)
    return out[:, :tokens], logsumexp[:, :tokens]


def logsumexp_fault(backend: str, head_size: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend cannot give it, if it cannot. Some kernels return none, and some use another base."""
    if backend not in [name.value for name in AttentionBackendName]:
        return "it returns only the output"
    q, k = torch.randn(2, 2, 40, 3, head_size, generator=torch.Generator().manual_seed(0)).to(dtype)
    want = (torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) * head_size**-0.5).logsumexp(3)
    try:
        _, got = attention_with_logsumexp(backend, q.to(device), k.to(device), k.to(device))
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0.08)
    except Exception as error:
        return str(error)
    return None
