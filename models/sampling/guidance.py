"""Classifier-free guidance (CFG). A branch is one prediction that a step needs.

The branch "cond" is given the prompt, and "uncond" the negative prompt.
"""

from collections.abc import Sequence

import torch

from models.families.protocol import Batch
from models.tensors import Tensors

# With more tokens than this, one branch keeps a GPU busy, so batching two would only double the memory.
MAX_TOKENS_TO_BATCH_BRANCHES = 8192


def cfg_branches(batch: Batch) -> tuple[str, ...]:
    return ("cond", "uncond") if batch.negatives else ("cond",)


def embeddings_for(batch: Batch, branches: Sequence[str]) -> list[Tensors]:
    """The text embeddings of every item for the first branch, then of every item for the next."""
    return [item for name in branches for item in (batch.negatives if name == "uncond" else batch.prompts)]


def forward_groups(branches: Sequence[str], tokens: int) -> list[tuple[str, ...]]:
    """Groups the branches into forward passes. `tokens` is one branch's count over the whole batch."""
    return [tuple(branches)] if tokens <= MAX_TOKENS_TO_BATCH_BRANCHES else [(name,) for name in branches]


def apply_cfg(predictions: Tensors, scale: float | None) -> torch.Tensor:
    cond, uncond = predictions["cond"], predictions.get("uncond")
    return cond if uncond is None or scale is None else uncond + scale * (cond - uncond)
