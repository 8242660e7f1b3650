"""Reads one choice from an outside engine's chunks."""

from collections import defaultdict
from typing import Any, Literal

from deployments.outside_vlm.server import expecting_openai_format
from deployments.runtime.errors import EngineFailed
from models.vlm.answer_check import broken_promise
from models.vlm.chat import ChatOutput, ChatRequest, FinishInfo, SamplingParams, TokenLogprob, ToolCall


class Reply:
    def __init__(self, chat: ChatRequest, index: int) -> None:
        self._chat, self._answer = chat, ChatOutput(index=index)
        self._calls: dict[int, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})
        self._reason: str | None = None
        self._usage: dict[str, Any] = {}

    def read(self, chunk: dict[str, Any]) -> ChatOutput:
        """The chunk's text. Tool calls are kept until the end, when they can be checked."""
        output = ChatOutput(index=self._answer.index)
        with expecting_openai_format():
            self._usage = chunk.get("usage") or self._usage
            for choice in chunk["choices"][:1]:
                delta = choice.get("delta") or choice.get("message") or {}
                output.content += delta.get("content") or ""
                output.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
                if self._chat.top_logprobs is not None:
                    entries = (choice.get("logprobs") or {}).get("content") or []
                    output.tokens = [_token(entry, self._chat.top_logprobs) for entry in entries]
                for position, piece in enumerate(delta.get("tool_calls") or []):
                    call = self._calls[piece.get("index", position)]
                    for key in call:
                        call[key] += (piece.get("function") or {}).get(key) or ""
                self._reason = choice.get("finish_reason") or self._reason
        self._answer.extend(output)
        return output

    def finish(self, sampling: SamplingParams, seconds: float) -> ChatOutput:
        """The last chunk. Raises if the engine did not do what the request asked."""
        if self._reason not in ("stop", "length", "tool_calls"):
            raise EngineFailed(
                f"the outside engine's answer ended early ({self._reason or 'no finish_reason'})"
            )
        calls = [ToolCall.new(call["name"], call["arguments"] or "{}") for call in self._calls.values()]
        last = ChatOutput(tool_calls=calls[: None if self._chat.parallel_tool_calls else 1])
        reason: Literal["stop", "length", "tool_calls"]
        reason = "length" if self._reason == "length" else "tool_calls" if calls else "stop"
        with expecting_openai_format():
            counts = [int(self._usage.get(f"{kind}_tokens") or 0) for kind in ("prompt", "completion")]
            cached = int((self._usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        if not self._usage:
            last.warnings.append("the outside engine did not count the tokens, so usage is 0")
        last.finish_info = FinishInfo(reason, counts[0], counts[1], sampling, "unknown", seconds, cached)
        last.index = self._answer.index
        self._answer.extend(last)
        problem = broken_promise(self._chat, self._answer)
        if self._chat.top_logprobs is not None and self._answer.content and not self._answer.tokens:
            problem = "it has no log-probabilities"
        if problem:
            raise EngineFailed(f"the outside engine cannot do what was asked. Of its answer, {problem}")
        return last


def _token(entry: dict[str, Any], top_count: int = 0) -> TokenLogprob:
    data = bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode(errors="replace")
    top = tuple(map(_token, (entry.get("top_logprobs") or [])[:top_count]))
    return TokenLogprob(data, -9999 if entry["logprob"] is None else max(-9999, float(entry["logprob"])), top)
