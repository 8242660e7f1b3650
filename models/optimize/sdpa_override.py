"""Makes an unmodified diffusers model use the configured attention backend and sequence parallelism.

Many of diffusers' attention processors call torch's `scaled_dot_product_attention` (SDPA) directly and ignore
`set_attention_backend`. Intercepting that call covers them all, so none has to be rewritten.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from models.loading.loader import Loader
from models.optimize.attention import BackendKernel, run_attention
from models.parallel.tokens import TokenSplit

BACKENDS_WITH_MASKS = ("native", "_native_math")


class SdpaOverride(TorchFunctionMode):
    """Active during `model`'s forward passes, unless the backend is native and there is only one rank."""

    def __init__(self, model: torch.nn.Module, loader: Loader) -> None:
        super().__init__()
        # With sequence parallelism, set its `sizes` to each rank's tokens before a forward pass.
        self.split = TokenSplit(loader.mesh.sequence, loader.mesh.sequence.size)
        self.used = False  # whether the configured kernel has run
        self._backend = loader.options.attention
        self._plain = BackendKernel(self._backend)
        self._entered = False
        if self._backend != "native" or self.split.axis.size > 1:
            model.register_forward_pre_hook(self._begin)
            model.register_forward_hook(self._end, always_call=True)

    def _begin(self, *_: Any) -> None:
        self.__enter__()
        self._entered = True

    def _end(self, *_: Any) -> None:
        if self._entered:  # an earlier hook may have raised before ours ran
            self._entered = False
            self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (self._attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        if query.ndim != 4 or (attn_mask is not None and self._backend not in BACKENDS_WITH_MASKS):
            return scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
        self.used = True

        def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            return run_attention(self._backend, q, k, v, attn_mask, *args, **kwargs)

        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        is_plain = attn_mask is None and not any(args) and not any(kwargs.values())
        return self.split.attend(q, k, v, self._plain if is_plain else kernel).transpose(1, 2)
