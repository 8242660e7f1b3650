"""The fields of a chat or score request, with their limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from deployments.settings.validation import otherwise
from models.vlm.chat import ChatMessage, ChatRequest, Detail, SamplingParams

MAX_MESSAGES = 1024
MAX_PARTS = 4096  # in all
MAX_TEXT_CHARACTERS = 1_000_000  # in all; checked before anything is tokenised
MAX_MEDIA = 32  # pictures and videos
MAX_TOOLS = 1024

_NO_TOOLS = "this service does not call tools"


def _text_or(form: Any, wrap: Any) -> BeforeValidator:
    """Accepts a plain string too, and turns it into `form` with `wrap`."""
    return BeforeValidator(lambda sent: wrap(sent) if isinstance(sent, str) else sent, str | form)


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_omitted(cls, sent: Any) -> Any:
        return {k: v for k, v in sent.items() if v is not None} if isinstance(sent, dict) else sent


class ImageUrl(_Fields):
    url: str
    detail: Detail = "auto"


class VideoUrl(ImageUrl):
    fps: float | None = Field(None, gt=0, le=60, description="Frames to sample per second")


class Part(_Fields):
    UNSUPPORTED: ClassVar[dict[str, str]] = dict.fromkeys(
        ("input_audio", "audio_url", "file"), "the model reads only text, pictures and video"
    )

    type: Literal["text", "image_url", "video_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, _text_or(ImageUrl, lambda url: {"url": url})] = None
    video_url: Annotated[VideoUrl | None, _text_or(VideoUrl, lambda url: {"url": url})] = None
    # LangChain's labels for its content blocks. They cannot change the result.
    id: str | None = None
    index: int | str | None = None

    @model_validator(mode="after")
    def _matches_its_type(self) -> Self:
        if self.model_fields_set - {"id", "index"} != {"type", self.type}:
            raise ValueError(f"a part of type {self.type} has the field {self.type}, and no other")
        return self


class MessageFields(_Fields):
    UNSUPPORTED: ClassVar[dict[str, str]] = dict.fromkeys(("tool_call_id", "function_call"), _NO_TOOLS)

    role: Annotated[
        Literal["system", "developer", "user", "assistant"],
        otherwise("the roles are system, developer, user and assistant"),
    ]
    name: str | None = Field(None, max_length=200, description="Shown to the model before the message's text")
    content: Annotated[
        list[Part],
        Field(min_length=1, max_length=MAX_PARTS),
        _text_or(list[Part], lambda text: [{"type": "text", "text": text}]),
    ]
    # Accepted because clients send earlier replies back unchanged. Chat templates omit earlier reasoning.
    reasoning_content: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0), otherwise("omit it")] = []
    tool_calls: Annotated[list[Any], Field(max_length=0), otherwise(_NO_TOOLS)] = []
    provider_specific_fields: dict[str, Any] | None = None  # LiteLLM's notes on the reply


class Conversation(_Fields):
    model: str | None = Field(None, max_length=200)
    messages: list[MessageFields] = Field(min_length=1, max_length=MAX_MESSAGES)
    # Accepted and unused: these cannot change the result.
    user: str | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        parts = [part for message in self.messages for part in message.content]
        if len(parts) > MAX_PARTS:
            raise ValueError(f"the messages have {len(parts)} parts; the limit is {MAX_PARTS}")
        if (characters := sum(len(part.text or "") for part in parts)) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"the messages have {characters} characters; the limit is {MAX_TEXT_CHARACTERS}")
        if (media := sum(part.type != "text" for part in parts)) > MAX_MEDIA:
            raise ValueError(f"the messages have {media} pictures and videos; the limit is {MAX_MEDIA}")
        return self


class ScoreFields(Conversation):
    target: str = Field(min_length=1, max_length=MAX_TEXT_CHARACTERS)


class StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Annotated[Literal[False], otherwise("chunks are never padded")] = False


class TemplateOptions(_Fields):
    enable_thinking: bool | None = None


class ResponseFormat(_Fields):
    type: Literal["text"]


TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$"), otherwise("each key is a token's id")]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatFields(Conversation):
    UNSUPPORTED: ClassVar[dict[str, str]] = {
        "functions": _NO_TOOLS,
        "function_call": _NO_TOOLS,
        "audio": "the answer is always text",
        "webhook_url": "only a job has a webhook; send it to /v1/videos",
        "extra_body": "send each setting as a field of its own. Images are made by /v1/images/generations",
    }

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[StopString], Field(max_length=16), _text_or(list[str], lambda text: [text])] = Field(
        []
    )
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31, description="0 and -1 keep every token")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63, description="-1 draws one")

    # Three names for one switch, from different clients.
    enable_thinking: bool | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    reasoning_effort: Annotated[
        Literal["none"] | None, otherwise("thinking is only on or off, so send none or enable_thinking")
    ] = None

    # Unsupported features: each field is accepted only with the value that turns it off.
    n: Annotated[int, Field(ge=1, le=1), otherwise("a request gets one answer")] = 1
    response_format: Annotated[
        ResponseFormat | None, otherwise("there is no JSON mode, so omit it and ask for JSON in the prompt")
    ] = None
    modalities: Annotated[list[Literal["text"]] | None, otherwise("the answer is always text")] = None

    # Chat front ends offer their tools with every turn. Unless one is required, text is a valid answer.
    tools: list[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS, description="Never called")
    tool_choice: Annotated[
        Literal["auto", "none"] | None, otherwise(f"{_NO_TOOLS}, so none can be required. Send auto or none")
    ] = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; send one")
        if len(self._thinking) > 1:
            raise ValueError("enable_thinking, chat_template_kwargs and reasoning_effort disagree; send one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream: true")
        return self

    @property
    def _thinking(self) -> set[bool | None]:
        effort = False if self.reasoning_effort else None
        return {self.enable_thinking, self.chat_template_kwargs.enable_thinking, effort} - {None}

    def warnings(self) -> list[str]:
        return [] if self.tools is None else [f"{_NO_TOOLS}, so the model saw none and answered in text"]

    def chat(self, messages: list[ChatMessage]) -> ChatRequest:
        sampling = SamplingParams(
            self.temperature,
            self.top_p,
            self.top_k and max(self.top_k, 0),
            self.min_p,
            self.repetition_penalty,
            self.presence_penalty,
            self.frequency_penalty,
            {int(token): bias for token, bias in self.logit_bias.items()},
            None if self.seed == -1 else self.seed,
        )
        return ChatRequest(
            messages,
            sampling,
            max_tokens=self.max_tokens or self.max_completion_tokens,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            thinking=next(iter(self._thinking), None),
        )
