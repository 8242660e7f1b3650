"""Texts to a fixed number of tokens, noting which had to be cut."""

from collections.abc import Sequence
from typing import Any

import torch

from models.families.protocol import Encoding, Prompt
from models.loading.loader import Loader

Truncation = tuple[int, int] | None  # the token count and the limit


def tokenize(
    tokenizer: Any, texts: Sequence[str], length: int, device: torch.device
) -> tuple[Any, list[Truncation]]:
    counts = [len(ids) for ids in tokenizer(list(texts), verbose=False).input_ids]
    tokens = tokenizer(
        list(texts), padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return tokens.to(device), [(count, length) if count > length else None for count in counts]


class PaddedT5:
    """Gives "text", a row per position, and "mask", true at the prompt's own tokens.

    Unless `masked`, the model was trained with T5 attending to the padding, so none can be left out.
    """

    def __init__(self, loader: Loader, length: int, *, masked: bool = False) -> None:
        self._tokenizer = loader.processor("tokenizer")
        self._encoder = loader.model("text_encoder")
        self._device, self._length, self._masked = loader.device, length, masked

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        texts, limit = [prompt.text for prompt in prompts], self._length
        counts = [len(ids) for ids in self._tokenizer(texts, verbose=False).input_ids]
        length = min(max(counts), limit) if self._masked and min(counts) else limit
        tokens = self._tokenizer(
            texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        ).to(self._device)
        rows = self._encoder(tokens.input_ids, tokens.attention_mask if self._masked else None)[0]
        return [
            Encoding({"text": row, "mask": mask.bool()}, (count, limit) if count > limit else None)
            for row, mask, count in zip(rows, tokens.attention_mask, counts, strict=True)
        ]
