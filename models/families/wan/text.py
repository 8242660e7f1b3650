"""Wan's text stage. UMT5 masks padding, so we encode only the real tokens and get the same result."""

import html
from collections.abc import Sequence

import ftfy

from models.families.common.text import count_tokens, tokenize
from models.families.protocol import Encoding, Prompt
from models.families.wan import TEXT_LENGTH
from models.loading.loader import Loader


class WanText:
    def __init__(self, loader: Loader) -> None:
        self._tokenizer = loader.processor("tokenizer")
        self._encoder = loader.model("text_encoder")
        self._device = loader.device

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        texts = [_clean(prompt.text) for prompt in prompts]
        tokens, cuts = tokenize(self._tokenizer, texts, TEXT_LENGTH, self._device, pad_to_longest=True)
        counts = [count_tokens(self._tokenizer, text) for text in texts]
        rows = self._encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return [
            Encoding({"text": row[:count]}, cut) for row, count, cut in zip(rows, counts, cuts, strict=True)
        ]


def _clean(text: str) -> str:
    """The normalisation that Wan was trained with."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())
