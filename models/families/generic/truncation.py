"""Detects that a diffusers pipeline truncated a prompt. The pipeline itself would only log it."""

from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedTokenizerBase

from models.families.common.text import Truncation, count_tokens


class TruncationWatcher:
    def __init__(self, components: Iterable[Any], length: int | None) -> None:
        """`length` is the pipeline's `max_sequence_length`, which some apply to the embeddings instead."""
        self._length = length
        self._cuts: list[tuple[str, int, int]] = []
        parts = [getattr(part, "tokenizer", part) for part in components]  # a processor has one inside
        self._tokenizers = [part for part in parts if isinstance(part, PreTrainedTokenizerBase)]
        for tokenizer in self._tokenizers:
            self._watch(tokenizer)

    def clear(self) -> None:
        self._cuts.clear()

    def cut(self, text: str, other: str | None = None) -> Truncation:
        """How `text` was truncated since `clear`. `other` is the call's other prompt, to tell them apart."""
        found = [
            (count, limit)
            for seen, count, limit in self._cuts
            if other is None or _likeness(text, seen) >= _likeness(other, seen)
        ]
        if self._length and self._tokenizers:
            reader = max(reversed(self._tokenizers), key=lambda tokenizer: tokenizer.model_max_length)
            count = count_tokens(reader, text)
            found += [(count, self._length)] if count > self._length else []
        return max(found, key=lambda cut: cut[1], default=None)

    def _watch(self, tokenizer: Any) -> None:
        cls, cuts = type(tokenizer), self._cuts

        def call(self: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("truncation"):
                limit = kwargs.get("max_length") or self.model_max_length
                special = kwargs.get("add_special_tokens", True)
                for one in [text] if isinstance(text, str) else text:
                    count = count_tokens(self, one, add_special_tokens=special)
                    if count > limit:
                        cuts.append((one, count, limit))
            return cls.__call__(self, text, *args, **kwargs)

        tokenizer.__class__ = type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})


def _likeness(text: str, seen: str) -> tuple[bool, int]:
    """How well `seen` matches `text`. Pipelines clean a prompt and wrap it in a template first."""
    return text.strip().lower()[:32] in seen.lower() and bool(text.strip()), -abs(len(seen) - len(text))
