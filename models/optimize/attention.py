"""Runs attention on the backend that `attention_choice.py` chose, through diffusers' dispatcher."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from models.loading.loader import Loader
from models.optimize import cpu_kernels
from models.optimize.logsumexp import attention_with_logsumexp
from models.parallel.kernel import MergeableKernel, Partial

ONEDNN = "onednn"  # our own backend, for CPUs


class Attention:
    """The configured backend, for a family's attention processors.

    Tensors are [batch, tokens, heads, head size]. For sequence parallelism, make a `TokenSplit` on `axis`
    and pass `local` to its `attend`.
    """

    def __init__(self, loader: Loader) -> None:
        self.axis = loader.mesh.sequence
        self.local = BackendKernel(loader.options.attention)


class BackendKernel(MergeableKernel):
    def __init__(self, backend: str) -> None:
        self._backend = backend

    def partial(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Partial:
        return attention_with_logsumexp(self._backend, q, k, v)

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None = None,
        scale: float | None = None,
    ) -> torch.Tensor:
        """Attention to keys that this rank holds in full."""
        if q.shape[1] == 0:  # more ranks than tokens
            return q
        # Most other kernels take no mask, nor the unusual head size that comes with a `scale`.
        backend = self._backend if mask is None and scale is None else "native"
        return run_attention(backend, q, k, v, mask, scale=scale)


def run_attention(
    backend: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **others: Any,
) -> torch.Tensor:
    """Takes the arguments of torch's `scaled_dot_product_attention`, with tokens before heads."""
    if backend == ONEDNN and mask is None and not (dropout_p or is_causal or any(others.values())):
        return cpu_kernels.attention(q, k, v, scale)
    if backend == ONEDNN or k.shape[1] == 1:  # an empty prompt can give a single key, which cuDNN refuses
        backend = "native"
    return dispatch_attention_fn(q, k, v, mask, dropout_p, is_causal, scale, backend=backend, **others)
