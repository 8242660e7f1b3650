"""Tokenising prompts: counting their tokens, truncating them, and the warning that says so. Also plain T5."""

from collections.abc import Sequence
from typing import Any

import torch

from models.families.protocol import Encoding, Prompt
from models.loading.loader import Loader

Truncation = tuple[int, int] | None  # the prompt's token count and the limit; None if the prompt fitted


def count_tokens(tokenizer: Any, text: str, **arguments: Any) -> int:
    """Before any truncation. `verbose=False` silences the tokenizer's own warning about long texts."""
    return len(tokenizer(text, verbose=False, **arguments).input_ids)


def truncation(count: int, limit: int) -> Truncation:
    return (count, limit) if count > limit else None


def truncation_warning(prompt: Prompt, cut: tuple[int, int]) -> str:
    name = "negative_prompt" if prompt.negative else "prompt"
    return f"{name} has {cut[0]} tokens and was cut at {cut[1]}, the text encoder's limit"


def tokenize(
    tokenizer: Any, texts: Sequence[str], limit: int, device: torch.device, *, pad_to_longest: bool = False
) -> tuple[Any, list[Truncation]]:
    """The texts' tokens, truncated to `limit` and padded to it, and how each text was truncated.

    `pad_to_longest` saves work for an encoder that masks padding. It is ignored if a text has no tokens at
    all, because a row that is wholly masked depends on its length.
    """
    counts = [count_tokens(tokenizer, text) for text in texts]
    length = min(max(counts), limit) if pad_to_longest and min(counts) else limit
    tokens = tokenizer(
        list(texts), padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return tokens.to(device), [truncation(count, limit) for count in counts]


class PaddedT5:
    """The text stage of LTX-Video and CogVideoX. It gives "text", and "mask", which is false at padding.

    Without `masked`, T5 attends to the padding as it did in training, so prompts are padded to `length`.
    """

    def __init__(self, loader: Loader, length: int, *, masked: bool = False) -> None:
        self._tokenizer = loader.processor("tokenizer")
        self._encoder = loader.model("text_encoder")
        self._device, self._length, self._masked = loader.device, length, masked

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        texts = [prompt.text for prompt in prompts]
        tokens, cuts = tokenize(
            self._tokenizer, texts, self._length, self._device, pad_to_longest=self._masked
        )
        rows = self._encoder(tokens.input_ids, tokens.attention_mask if self._masked else None)[0]
        return [
            Encoding({"text": row, "mask": mask.bool()}, cut)
            for row, mask, cut in zip(rows, tokens.attention_mask, cuts, strict=True)
        ]
