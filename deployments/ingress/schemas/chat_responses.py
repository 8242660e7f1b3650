"""Builds chat completions and scores in OpenAI's format, whole or as server-sent events."""

import dataclasses
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi.sse import format_sse_event

from deployments.ingress.middleware.errors import as_api_error, openai_error
from deployments.ingress.schemas.chat import ChatFields
from models.vlm.chat import (
    ChatOutput,
    ChatRequest,
    FinishInfo,
    ImagePart,
    ScoreOutput,
    TokenLogprob,
    VideoPart,
)


class Completion:
    def __init__(self, model: str, fields: ChatFields, chat: ChatRequest) -> None:
        self._fields = fields
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        parts = [part for message in chat.messages for part in message.parts]
        self._media = [_shown(part) for part in parts if not isinstance(part, str)]

    def whole(self, replies: list[ChatOutput]) -> dict[str, Any]:
        choices = []
        for reply in replies:
            message: dict[str, Any] = {
                "role": "assistant",
                "content": None if reply.tool_calls else "",
                **_texts(reply),
            }
            message |= (
                {"tool_calls": [call.as_openai for call in reply.tool_calls]} if reply.tool_calls else {}
            )
            choices.append(self._choice(reply, _finish(reply).reason, message=message))
        totals = {"usage": _usage(replies), **self._report(replies)}
        return {**self._head, "object": "chat.completion", "choices": choices, **totals}

    async def events(self, piece: ChatOutput, rest: AsyncIterator[ChatOutput]) -> AsyncIterator[bytes]:
        for index in range(self._fields.n):
            yield self._chunk(
                [self._choice(ChatOutput(index=index), delta={"role": "assistant", "content": ""})]
            )
        finished: list[ChatOutput] = []
        try:
            while True:
                if piece.content or piece.reasoning or piece.tokens:
                    yield self._chunk([self._choice(piece, delta=_texts(piece))])
                no_text = ChatOutput(index=piece.index)
                for index, call in enumerate(piece.tool_calls):
                    delta = {"tool_calls": [{"index": index, **call.as_openai}]}
                    yield self._chunk([self._choice(no_text, delta=delta)])
                if piece.finish_info:
                    finished = sorted([*finished, piece], key=lambda each: each.index)
                    is_last = len(finished) == self._fields.n
                    closing = self._choice(no_text, piece.finish_info.reason, delta={})
                    yield self._chunk([closing], **self._report(finished) if is_last else {})
                    if is_last:
                        break
                piece = await anext(rest)
        except Exception as error:  # the 200 is already sent; clients raise on this event
            yield _event(openai_error(as_api_error(error)))
        else:
            if self._fields.stream_options and self._fields.stream_options.include_usage:
                yield self._chunk([], usage=_usage(finished))
        yield format_sse_event(data_str="[DONE]")

    def _choice(self, reply: ChatOutput, reason: str | None = None, **body: Any) -> dict[str, Any]:
        logprobs = None
        if self._fields.logprobs and (reply.tokens or "message" in body):
            entries = [
                _token(t) | {"top_logprobs": [_token(r) for r in t.top_logprobs]} for t in reply.tokens
            ]
            logprobs = {"content": entries}
        return {"index": reply.index, **body, "logprobs": logprobs, "finish_reason": reason}

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> bytes:
        return _event({**self._head, "object": "chat.completion.chunk", "choices": choices, **more})

    def _report(self, replies: list[ChatOutput]) -> dict[str, Any]:
        finish_info = _finish(replies[0])
        sampling = dataclasses.asdict(finish_info.sampling)
        effective = {**sampling, "dtype": finish_info.dtype, "media": self._media}
        warnings = dict.fromkeys(warning for reply in replies for warning in reply.warnings)
        return {"effective": effective, "warnings": list(warnings)}


def scored(model: str, score: ScoreOutput) -> dict[str, Any]:
    logprobs = [token.logprob for token in score.tokens]
    return {
        "model": model,
        "tokens": [_token(token)["token"] for token in score.tokens],
        "token_logprobs": logprobs,
        "logprob": sum(logprobs),
        "usage": _counts(score.prompt_tokens, len(logprobs)),
    }


def _shown(media: ImagePart | VideoPart) -> dict[str, Any]:
    if isinstance(media, ImagePart):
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


def _texts(reply: ChatOutput) -> dict[str, str]:
    texts = {"content": reply.content, "reasoning_content": reply.reasoning}
    return {name: text for name, text in texts.items() if text}


def _token(token: TokenLogprob) -> dict[str, Any]:
    text = token.data.decode(errors="backslashreplace")
    return {"token": text, "bytes": list(token.data), "logprob": token.logprob}


def _finish(reply: ChatOutput) -> FinishInfo:
    assert reply.finish_info is not None
    return reply.finish_info


def _usage(replies: list[ChatOutput]) -> dict[str, Any]:
    """The prompt counts once, however many choices there are."""
    infos = list(map(_finish, replies))
    counts = _counts(infos[0].prompt_tokens, sum(info.completion_tokens for info in infos))
    return counts | {"prompt_tokens_details": {"cached_tokens": min(info.cached_tokens for info in infos)}}


def _counts(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _event(body: dict[str, Any]) -> bytes:
    return format_sse_event(data_str=json.dumps(body))
