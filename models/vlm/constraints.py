"""Constrained decoding with llguidance: which tokens may come next in a JSON answer or a required call."""

import copy
import json
from typing import Self

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from models.errors import GenerationError, Refused
from models.vlm.chat import ChatRequest
from models.vlm.json_schema import json_rule
from models.vlm.vocabulary import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)


def grammar_tokenizer(vocabulary: Vocabulary, size: int, eos_ids: set[int]) -> LLTokenizer:
    """`size` is the number of logits. This can take a second."""
    if not eos_ids:
        raise Refused("this model has no end token, so its answers cannot follow a schema", "response_format")
    return LLTokenizer(
        TokenizerWrapper(_PlainTextTokenizer(vocabulary, size, eos_ids)), eos_token=sorted(eos_ids)
    )


class _PlainTextTokenizer:
    """What llguidance asks of a tokenizer. Its own would read a schema's "<think>" as the control token."""

    def __init__(self, vocabulary: Vocabulary, size: int, eos_ids: set[int]) -> None:
        self._vocabulary, self.eos_token_id, self.bos_token_id = vocabulary, min(eos_ids), None
        pieces = list(map(vocabulary.bytes_of, range(size)))
        special = vocabulary.control_ids | eos_ids | {i for i, piece in enumerate(pieces) if not piece}
        self.tokens = [piece or b"<unused>" for piece in pieces]
        self.special_token_ids = sorted(token for token in special if token < size)
        self._plain = {piece: token for token, piece in enumerate(pieces) if token not in special}
        self._longest = max(map(len, self._plain))

    def __call__(self, text: bytes) -> list[int]:
        ids = self._vocabulary.encode(text.decode(errors="replace"))
        pieces = list(map(self._vocabulary.bytes_of, ids))
        if b"".join(pieces) == text and all(piece in self._plain for piece in pieces):
            return ids
        # The tokenizer added a space or normalised the text, so take the longest piece that fits each time.
        ids, at = [], 0
        while at < len(text):
            sizes = range(min(self._longest, len(text) - at), 0, -1)
            size = next((size for size in sizes if text[at : at + size] in self._plain), 1)
            ids += [self._plain[piece]] if (piece := text[at : at + size]) in self._plain else []
            at += size
        return ids


class TokenConstraint:
    """Follows one answer through its grammar.

    While `waiting`, the model is reasoning, and may write anything but an end token. If the answer starts
    with one of `call_openers`, it is a tool call in the model's own format, and the grammar is lifted.
    """

    def __init__(
        self, chat: ChatRequest, tokenizer: LLTokenizer, waiting: bool, call_openers: list[int]
    ) -> None:
        self.waiting, self.lifted = waiting, False
        self._tokenizer, self._call_openers = tokenizer, call_openers
        self._matcher = LLMatcher(tokenizer, _grammar(chat, waiting), log_level=0, limits=_LIMITS)
        if self._matcher.is_error():
            param = "tools" if chat.tool_required else "response_format"
            raise Refused(f"{param}: the schema cannot be enforced: {self._error()}", param)

    def fork(self) -> Self:
        """An independent copy, for another choice of the same request."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def banned(self) -> torch.Tensor:
        """A mask over the vocabulary, on the CPU."""
        if self.waiting or self.lifted:
            mask = torch.zeros(self._tokenizer.vocab_size, dtype=torch.bool)
            mask[self._tokenizer.eos_tokens] = self.waiting
            return mask
        mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) == 0
        if self._call_openers:
            mask[self._call_openers] = False
        return mask

    def accept(self, token: int) -> None:
        if self.waiting or self.lifted:
            return
        if token in self._call_openers:
            self.lifted = True
        elif not self._matcher.consume_token(token):
            raise GenerationError(f"the schema is too complex to follow: {self._error()}")
        elif self._tokenizer.decode_bytes([token]).strip():
            self._call_openers = []

    def _error(self) -> str:
        return self._matcher.get_error().partition("\n")[0][:300]


def call_start(name: str) -> str:
    """How a required call begins. Its arguments and a closing brace follow."""
    return f'{{"name": "{name}", "arguments": '


def _grammar(chat: ChatRequest, after_reasoning: bool) -> str:
    gap = r'"\n"? "\n"? ' if after_reasoning else ""
    if not chat.tool_required:
        assert chat.schema is not None
        return f"start: {gap}answer\nanswer: {json_rule(chat.schema)}"
    # Each schema is a rule of its own, so that its `$ref`s keep their root.
    calls = [f'{json.dumps(call_start(tool.name))} arguments_{i} "}}"' for i, tool in enumerate(chat.tools)]
    rules = [f"arguments_{i}: {json_rule(tool.arguments_schema)}" for i, tool in enumerate(chat.tools)]
    return "\n".join([f"start: {gap}({' | '.join(calls)})", *rules])
