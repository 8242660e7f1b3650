"""Replies in OpenAI's shapes."""

import dataclasses
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from deployments.ingress.middleware.errors import as_api_error, openai_error
from deployments.ingress.schemas.chat import ChatFields
from models.vlm.chat import Chat, Ending, Picture, Reply, Score, Token, Video


class Completion:
    def __init__(self, model: str, fields: ChatFields, chat: Chat) -> None:
        self._fields = fields
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        parts = [part for message in chat.messages for part in message.parts]
        self._media = [_shown(part) for part in parts if not isinstance(part, str)]

    def whole(self, reply: Reply) -> dict[str, Any]:
        assert reply.ending is not None
        message = {"role": "assistant", "content": "", **_texts(reply)}
        choice = self._choice(reply, reply.ending.reason, message=message)
        totals = {"usage": _usage(reply.ending), "effective": self._effective(reply.ending)}
        return {**self._head, "object": "chat.completion", "choices": [choice], **totals}

    async def events(self, piece: Reply, rest: AsyncIterator[Reply]) -> AsyncIterator[str]:
        yield self._chunk([self._choice(Reply(), delta={"role": "assistant", "content": ""})])
        try:
            while True:
                if piece.content or piece.reasoning or piece.tokens:
                    yield self._chunk([self._choice(piece, delta=_texts(piece))])
                if piece.ending:
                    break
                piece = await anext(rest)
        except Exception as error:  # the status has gone; clients raise on this event
            yield _event(openai_error(as_api_error(error)))
        else:
            closing = self._choice(Reply(), piece.ending.reason, delta={})
            yield self._chunk([closing], effective=self._effective(piece.ending))
            if self._fields.stream_options and self._fields.stream_options.include_usage:
                yield self._chunk([], usage=_usage(piece.ending))
        yield "data: [DONE]\n\n"

    def _choice(self, reply: Reply, reason: str | None = None, **body: Any) -> dict[str, Any]:
        logprobs = None
        if self._fields.logprobs and (reply.tokens or "message" in body):
            entries = [_token(t) | {"top_logprobs": [_token(r) for r in t.rivals]} for t in reply.tokens]
            logprobs = {"content": entries}
        return {"index": 0, **body, "logprobs": logprobs, "finish_reason": reason}

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        return _event({**self._head, "object": "chat.completion.chunk", "choices": choices, **more})

    def _effective(self, ending: Ending) -> dict[str, Any]:
        return {**dataclasses.asdict(ending.sampling), "dtype": ending.dtype, "media": self._media}


def scored(model: str, score: Score) -> dict[str, Any]:
    logprobs = [token.logprob for token in score.tokens]
    return {
        "model": model,
        "tokens": [_token(token)["token"] for token in score.tokens],
        "token_logprobs": logprobs,
        "logprob": sum(logprobs),
        "usage": _counts(score.prompt_tokens, len(logprobs)),
    }


def _shown(media: Picture | Video) -> dict[str, Any]:
    if isinstance(media, Picture):
        return {"type": "image", "width": media.image.width, "height": media.image.height}
    width, height = media.frames[0].size
    times = [round(moment, 3) for moment in media.times]
    return {
        "type": "video",
        "width": width,
        "height": height,
        "duration_s": round(media.duration, 3),
        "times_s": times,
    }


def _texts(reply: Reply) -> dict[str, str]:
    texts = {"content": reply.content, "reasoning_content": reply.reasoning}
    return {name: text for name, text in texts.items() if text}


def _token(token: Token) -> dict[str, Any]:
    text = token.data.decode(errors="backslashreplace")
    return {"token": text, "bytes": list(token.data), "logprob": token.logprob}


def _usage(ending: Ending) -> dict[str, int]:
    return _counts(ending.prompt_tokens, ending.completion_tokens)


def _counts(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
