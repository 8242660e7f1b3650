"""Wraps a VLM's tokenizer: escapes control tokens in users' text, and gives each token's bytes."""

import copy
import re
from collections.abc import Collection
from typing import Any

from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from models.errors import Refused

# A Unicode noncharacter, inserted into any control token that a user typed. The chat template, the processor
# and the tokenizer then do not recognise the token. The pre-tokenizer removes this character, and the rest is
# tokenized as plain text. transformers' `sanitize_control_tokens` is not enough: it misses placeholders that
# are not tokens, such as SmolVLM's <video>.
_ESCAPE = "\ufdd0"

_THINKING_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"))
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, processor: Any) -> None:
        tokenizer, template = processor.tokenizer, str(processor.chat_template)
        backend = tokenizer.backend_tokenizer
        steps = [pre_tokenizers.Split(_ESCAPE, "removed"), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        # Use a copy, because the processor changes its tokenizer's settings on another thread.
        self._tokenizer = copy.deepcopy(backend)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._byte_level = "ByteLevel" in repr(backend.decoder)

        self._added = tokenizer.added_tokens_decoder
        known = template + "".join(token.content for token in self._added.values())
        self.thinking_tags = next((tags for tags in _THINKING_TAGS if tags[1] in known), None)
        tags = "".join(self.thinking_tags or ())
        self._skipped_ids = {
            i for i, token in self._added.items() if token.special and token.content not in tags
        }

        controls = {t.content for t in self._added.values() if t.special or t.content in template + tags}
        controls |= {v for k, v in vars(processor).items() if k.endswith("_token") and isinstance(v, str)}
        controls = {control for control in controls if len(control) > 1 and not control.isspace()}
        self.control_ids = {
            i for i, token in self._added.items() if token.special or token.content in controls
        }
        self._longest = max(map(len, controls))
        self._control = re.compile(f"(?={'|'.join(map(re.escape, sorted(controls)))})(.)", re.DOTALL)

    def escape(self, text: str, before: str = "") -> str:
        """Escapes the control tokens in `text`, even one that starts in the escaped text `before` it."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Refused("the text has half of a surrogate pair; send valid Unicode") from None
        text = self._control.sub(rf"\1{_ESCAPE}", text)
        boundary = before[-self._longest :] + text[: self._longest]
        return _ESCAPE + text if self._control.search(boundary) else text

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(self.escape(text), add_special_tokens=False).ids

    def escape_json(self, value: Any) -> Any:
        """Escapes every string in a JSON value, keys included."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_json(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value

    def count(self, rendered: str) -> int:
        """The tokens of a piece of a rendered template, whose control tokens are meant as such."""
        return len(self._tokenizer.encode(rendered, add_special_tokens=False).ids)

    def decode(self, ids: list[int], keep: Collection[int] = ()) -> str:
        """Skips special tokens, except the thinking tags and those in `keep`."""
        return self._tokenizer.decode(
            [i for i in ids if i not in self._skipped_ids or i in keep], skip_special_tokens=False
        )

    def added_tokens_in(self, text: str) -> list[int]:
        return [i for i, token in self._added.items() if token.content.strip() and token.content in text]

    def bytes_of(self, token: int) -> bytes:
        # An embedding table may have more rows than the tokenizer has tokens.
        piece = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()
