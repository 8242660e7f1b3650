"""Chooses the attention backend at start-up, and runs attention on it through diffusers' dispatcher."""

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend, dispatch_attention_fn

from models.errors import SetupError
from models.loading.device import device_for
from models.loading.loader import Loader
from models.loading.options import DTYPES, LoadOptions
from models.spec.card import Card


class Attention:
    """The configured backend, for a family's attention processors.

    Tensors are [batch, tokens, heads, head size]. For sequence parallelism, make a `TokenSplit` on `axis`
    and pass `local` to its `attend`.
    """

    def __init__(self, loader: Loader) -> None:
        self.axis = loader.mesh.sequence
        self._backend = loader.options.attention

    def local(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Attention to keys that this rank holds in full."""
        if q.shape[1] == 0:  # more ranks than tokens
            return q
        # Most other kernels take no mask.
        backend = backend_for_keys(self._backend, k) if mask is None else "native"
        return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend)


def backend_for_keys(backend: str, k: torch.Tensor) -> str:
    """Falls back to native for a single key, which an empty prompt gives and cuDNN refuses."""
    return "native" if k.shape[1] == 1 else backend


def choose_backend(options: LoadOptions, card: Card) -> str:
    """Resolves `attention`. It runs the backend once, so a broken one fails start-up, not a request."""
    name, device = options.attention, device_for(options)
    dtype = getattr(torch, DTYPES[options.dtype])
    if name == "auto":
        # Families without sequence parallelism use diffusers' processors, with any head size or mask.
        plain = device.type == "cpu" or dtype == torch.float32 or card.sequence_degrees == (1,)
        candidates = () if plain else _fastest_first(torch.cuda.get_device_capability(device)[0])
        return next((c for c in candidates if _fault(c, device, dtype, exact=True) is None), "native")
    valid = [backend.value for backend in AttentionBackendName]
    if name not in valid:
        raise SetupError(f"attention {name!r} is unknown; valid: auto, {', '.join(valid)}")
    if fault := _fault(name, device, dtype, exact=False):
        raise SetupError(f"attention {name!r} does not run on this {device.type} in {options.dtype}: {fault}")
    return name


def _fastest_first(generation: int) -> tuple[str, ...]:
    """The optional backends to try before `native`, for a GPU's major compute capability.

    On Hopper and data-centre Blackwell (9 and 10) torch itself picks cuDNN wherever cuDNN can run. Naming
    it would only lose that fallback and copy q, k and v. FlashAttention 3 is built for Hopper alone, and
    FlashAttention 2 needs Ampere.
    """
    if generation == 9:
        return ("_flash_3",)
    return () if generation < 8 or generation == 10 else ("flash",)


def _fault(name: str, device: torch.device, dtype: torch.dtype, *, exact: bool) -> str | None:
    q, k, v = torch.randn(3, 1, 200, 2, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    try:
        with attention_backend(name):
            got = dispatch_attention_fn(q, k, v)
        if exact:
            torch.testing.assert_close(got, dispatch_attention_fn(q, k, v), atol=0.02, rtol=0.02)
    except Exception as error:
        return f"{error}; use auto"
    return None
