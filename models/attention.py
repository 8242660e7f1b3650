"""The attention kernel that a model was configured with."""

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend, dispatch_attention_fn

from models.errors import SetupError
from models.loading import Loader
from models.parallel import ulysses


class Attention:
    """For a family's attention processors. Tensors are [batch, tokens, heads, head size]."""

    def __init__(self, loader: Loader) -> None:
        self.axis = loader.mesh.sequence
        self._backend = loader.options.attention

    def local(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Attention to keys that this rank holds in full."""
        if q.shape[1] == 0:  # more ranks than tokens
            return q
        backend = self._backend if mask is None else "native"  # most other kernels take no mask
        return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend)

    def across(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        """Self-attention over a sequence of which rank r holds `sizes[r]` tokens."""
        return ulysses.attend(self.axis, q, k, v, sizes, self.local)


def check_backend(loader: Loader) -> None:
    """Run the kernel once, so that one that cannot work here stops start-up instead of a request."""
    name = loader.options.attention
    valid = [backend.value for backend in AttentionBackendName]
    if name not in valid:
        raise SetupError(f"attention {name!r} is unknown; valid: auto, {', '.join(valid)}")
    probe = torch.zeros(1, 128, 2, 64, device=loader.device, dtype=loader.dtype)
    try:
        with attention_backend(name):
            dispatch_attention_fn(probe, probe, probe)
    except Exception as error:
        where = f"{loader.device.type} in {loader.options.dtype}"
        raise SetupError(f"attention {name!r} does not run on this {where}: {error}; use auto") from error
