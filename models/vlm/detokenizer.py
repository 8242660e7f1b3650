"""Turns generated tokens into text for streaming.

It emits only whole characters, stops before a stop string, and separates reasoning from content.
"""

from collections.abc import Collection
from functools import partial
from typing import Literal

from models.vlm.chat import ChatOutput
from models.vlm.vocabulary import Vocabulary


class IncrementalDetokenizer:
    def __init__(
        self, vocabulary: Vocabulary, stop: tuple[str, ...], thinking: bool, keep: Collection[int] = ()
    ) -> None:
        """`keep` has the special tokens to write out."""
        self._decode, self._stop = partial(vocabulary.decode, keep=keep), stop
        self._open, self._close = vocabulary.thinking_tags or ("", "")
        # "start": not yet known whether the reply opens with a thinking tag. "gap": the whitespace between
        # the reasoning and the content.
        self.state: Literal["start", "thinking", "gap", "content", "stopped"]
        self.state = "thinking" if thinking else "start" if self._open else "content"
        # Decoded again before `_unsent`, because a token's spacing depends on what precedes it.
        self._sent: list[int] = []
        self._unsent: list[int] = []
        self._held = ""  # text held back because it may be the start of a tag or a stop string

    def write(self, token: int) -> ChatOutput:
        self._unsent.append(token)
        text = self._new_text()
        # An incomplete UTF-8 character: wait for its other bytes.
        if not text or text.endswith("\ufffd"):
            return ChatOutput()
        self._sent, self._unsent = self._unsent, []
        return self._route(text, last=False)

    def close(self) -> ChatOutput:
        return self._route(self._new_text(), last=True)

    def restart_content(self) -> None:
        """Forgets the text that followed the closing thinking tag in the same token."""
        self.state, self._held = "gap", ""

    def _new_text(self) -> str:
        return self._decode(self._sent + self._unsent)[len(self._decode(self._sent)) :]

    def _route(self, text: str, last: bool) -> ChatOutput:
        reply, self._held = ChatOutput(), self._held + text
        if self.state == "start":
            start = self._held.lstrip()
            if start.startswith(self._open):
                self.state, self._held = "thinking", start.removeprefix(self._open)
            elif last or not self._open.startswith(start):
                self.state = "content"
        if self.state == "thinking":
            reply.reasoning, closed = self._take_until((self._close,), last)
            if closed:
                self.state = "gap"
        if self.state == "gap":
            self._held = self._held.lstrip()
            if self._held:
                self.state = "content"
        if self.state == "content":
            reply.content, stopped = self._take_until(self._stop, last)
            if stopped:
                self.state = "stopped"
        return reply

    def _take_until(self, marks: tuple[str, ...], last: bool) -> tuple[str, bool]:
        """Returns the held text before the first of `marks`, and whether a mark was found."""
        text = self._held
        if found := [(text.index(mark), len(mark)) for mark in marks if mark in text]:
            at, length = min(found)
            self._held = text[at + length :]
            return text[:at], True
        starts = (at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in marks))
        at = len(text) if last else next(starts, len(text))
        self._held = text[at:]
        return text[:at], False
