"""UMT5 on the prompt's real tokens. It masks padding, so leaving the padding out changes nothing."""

import html
from collections.abc import Sequence

import ftfy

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
        counts = [len(ids) for ids in self._tokenizer(texts, verbose=False).input_ids]
        tokens = self._tokenizer(
            texts,
            padding="max_length",
            truncation=True,
            max_length=max(1, min(max(counts), TEXT_LENGTH)),
            return_tensors="pt",
        ).to(self._device)
        rows = self._encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state
        return [
            Encoding({"text": row[:count]}, (count, TEXT_LENGTH) if count > TEXT_LENGTH else None)
            for row, count in zip(rows, counts, strict=True)
        ]


def _clean(text: str) -> str:
    """The normalisation that Wan was trained with."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())
