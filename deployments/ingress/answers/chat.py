"""Chat completions and scores."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class PromptDetails(BaseModel):
    cached_tokens: int


class ChatUsage(Usage):
    prompt_tokens_details: PromptDetails


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class StreamedToolCall(ToolCall):
    index: int


class Token(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class SampledToken(Token):
    top_logprobs: list[Token]


class Logprobs(BaseModel):
    content: list[SampledToken]


class ShownMedia(BaseModel):
    type: Literal["image", "video"]
    width: int
    height: int
    duration_s: float | None = None
    times_s: list[float] | None = None


class ChatEffective(BaseModel):
    """The other sampling settings are here too, as they ran."""

    model_config = ConfigDict(extra="allow")

    seed: int | None
    dtype: str
    media: list[ShownMedia]


class Message(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Delta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[StreamedToolCall] | None = None


class _Choice(BaseModel):
    index: int
    logprobs: Logprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class Choice(_Choice):
    message: Message


class ChunkChoice(_Choice):
    delta: Delta


class _Completion(BaseModel):
    id: str
    created: int
    model: str


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[Choice]
    usage: ChatUsage
    effective: ChatEffective
    warnings: list[str]


class ChatCompletionChunk(_Completion):
    """The stream ends with `[DONE]`, after an error object if it has failed."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: ChatUsage | None = None
    effective: ChatEffective | None = None
    warnings: list[str] | None = None


class Score(BaseModel):
    model: str
    tokens: list[str]
    token_logprobs: list[float]
    logprob: float
    usage: Usage
