"""Texts to a fixed number of tokens, noting which had to be cut."""

from collections.abc import Sequence
from typing import Any

import torch

Cut = tuple[int, int] | None  # the token count and the limit


def to_length(
    tokenizer: Any, texts: Sequence[str], length: int, device: torch.device
) -> tuple[Any, list[Cut]]:
    counts = [len(ids) for ids in tokenizer(list(texts), verbose=False).input_ids]
    tokens = tokenizer(
        list(texts), padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return tokens.to(device), [(count, length) if count > length else None for count in counts]
