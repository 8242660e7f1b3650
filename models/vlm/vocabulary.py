"""Between text and tokens: users' text stays text, and every token has its bytes."""

import copy
import re
from typing import Any

from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from models.errors import Refused

# A Unicode noncharacter. Put inside a control token, it hides the token from the template, the
# processor and the tokenizer's matcher; the pre-tokenizer then drops it, and what is left is spelt out.
# transformers' own `sanitize_control_tokens` misses placeholders that are not tokens (SmolVLM's <video>).
_BREAK = "\ufdd0"

_THINKING_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"))
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, processor: Any) -> None:
        tokenizer, template = processor.tokenizer, str(processor.chat_template)
        backend = tokenizer.backend_tokenizer
        steps = [pre_tokenizers.Split(_BREAK, "removed"), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        # A copy: the processor changes its tokenizer's settings on another thread.
        self._tokenizer = copy.deepcopy(backend)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._byte_level = "ByteLevel" in repr(backend.decoder)

        self._added = tokenizer.added_tokens_decoder
        known = template + "".join(token.content for token in self._added.values())
        self.thinking_tags = next((tags for tags in _THINKING_TAGS if tags[1] in known), None)
        tags = "".join(self.thinking_tags or ())
        self._silent = {i for i, token in self._added.items() if token.special and token.content not in tags}

        controls = {t.content for t in self._added.values() if t.special or t.content in template + tags}
        controls |= {v for k, v in vars(processor).items() if k.endswith("_token") and isinstance(v, str)}
        controls = {control for control in controls if len(control) > 1 and not control.isspace()}
        self._longest = max(map(len, controls))
        self._control = re.compile(f"(?={'|'.join(map(re.escape, sorted(controls)))})(.)", re.DOTALL)

    def escape(self, text: str, before: str = "") -> str:
        """`text` with no control token in it, nor one that begins in the escaped text `before` it."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Refused("the text has half of a surrogate pair; send valid Unicode") from None
        text = self._control.sub(rf"\1{_BREAK}", text)
        joint = before[-self._longest :] + text[: self._longest]
        return _BREAK + text if self._control.search(joint) else text

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(self.escape(text), add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        """Without special tokens, but for the thinking tags."""
        return self._tokenizer.decode([i for i in ids if i not in self._silent], skip_special_tokens=False)

    def bytes_of(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""  # embedding tables have spare rows
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()
