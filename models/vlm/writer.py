"""Tokens become text that is safe to send: whole characters, no stop string, reasoning set apart."""

from typing import Literal

from models.vlm.chat import Reply
from models.vlm.vocabulary import Vocabulary


class Writer:
    def __init__(self, vocabulary: Vocabulary, stop: tuple[str, ...], thinking: bool) -> None:
        self._decode, self._stop = vocabulary.decode, stop
        self._open, self._close = vocabulary.thinking_tags or ("", "")
        self.state: Literal["start", "thinking", "gap", "content", "stopped"]
        self.state = "thinking" if thinking else "start" if self._open else "content"
        self._sent: list[int] = []  # the tokens before `_unsent`: spacing depends on them
        self._unsent: list[int] = []
        self._held = ""  # text that may be the start of a tag or of a stop string

    def write(self, token: int) -> Reply:
        self._unsent.append(token)
        text = self._new_text()
        if not text or text.endswith("\ufffd"):  # the character's other bytes are yet to come
            return Reply()
        self._sent, self._unsent = self._unsent, []
        return self._route(text, last=False)

    def close(self) -> Reply:
        return self._route(self._new_text(), last=True)

    def _new_text(self) -> str:
        return self._decode(self._sent + self._unsent)[len(self._decode(self._sent)) :]

    def _route(self, text: str, last: bool) -> Reply:
        reply, self._held = Reply(), self._held + text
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
        """The held text before the first mark, and whether there was one."""
        text = self._held
        if found := [(text.index(mark), len(mark)) for mark in marks if mark in text]:
            at, length = min(found)
            self._held = text[at + length :]
            return text[:at], True
        starts = (at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in marks))
        at = len(text) if last else next(starts, len(text))
        self._held = text[at:]
        return text[:at], False
