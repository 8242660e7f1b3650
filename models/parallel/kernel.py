"""What parallel attention needs of an attention kernel. Tensors are [batch, tokens, heads, head size]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
# Attention to some of the keys, and the log-sum-exp of its logits: [batch, tokens, heads], in float32.
Partial = tuple[torch.Tensor, torch.Tensor]


class MergeableKernel(ABC):
    """A kernel that can be given a few heads, or a part of the keys, at a time."""

    # If several samples are packed into the sequence, their lengths. A token attends within its own sample.
    lengths: Sequence[int] | None = None

    @abstractmethod
    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Attention to all the keys."""

    @abstractmethod
    def partial(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Partial:
        """Attention to some of the keys."""

    def finish(self, out: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
        """The result, once the partial attentions to all the keys have been merged."""
        return out

    def for_heads(self, heads: slice) -> "MergeableKernel":
        """The kernel for these heads alone. Only one that has a parameter for each head needs another."""
        return self
