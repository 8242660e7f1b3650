"""The fields of a chat or score request, with their limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from deployments.ingress.schemas.chat_base import ChatObject
from deployments.ingress.schemas.chat_tools import (
    MAX_CALLS,
    MAX_TOOLS,
    CallFields,
    NamedTool,
    ResponseFormat,
    ToolFields,
    offered_tools,
)
from deployments.settings.validation import otherwise
from deployments.tenants.tenant import Tenant
from models.vlm.chat import ChatMessage, ChatRequest, Detail, SamplingParams, Tool

MAX_MESSAGES = 1024
MAX_PARTS = 4096  # in all
MAX_TEXT_CHARACTERS = 1_000_000  # in all; checked before anything is tokenised
MAX_MEDIA = 32  # pictures and videos
MAX_CHOICES = 16


def _text_or(form: Any, wrap: Any) -> BeforeValidator:
    """Accepts a plain string too, and turns it into `form` with `wrap`."""
    return BeforeValidator(lambda sent: wrap(sent) if isinstance(sent, str) else sent, str | form)


class ImageUrl(ChatObject):
    url: str
    detail: Detail = "auto"


class VideoUrl(ImageUrl):
    fps: float | None = Field(None, gt=0, le=60, description="Frames to sample per second")


class Part(ChatObject):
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


class MessageFields(ChatObject):
    UNSUPPORTED: ClassVar[dict[str, str]] = {"function_call": "send tool_calls"}

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        otherwise("the roles are system, developer, user, assistant and tool"),
    ]
    name: str | None = Field(None, max_length=200, description="Shown to the model before the message's text")
    content: Annotated[
        list[Part],
        Field(max_length=MAX_PARTS),
        _text_or(list[Part], lambda text: [{"type": "text", "text": text}]),
    ] = Field([])
    tool_calls: list[CallFields] = Field([], max_length=MAX_CALLS)
    tool_call_id: str = Field("", max_length=200)
    # Accepted because clients send earlier replies back unchanged. Chat templates omit earlier reasoning.
    reasoning_content: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0), otherwise("omit it")] = Field([])
    provider_specific_fields: dict[str, Any] | None = None  # LiteLLM's notes on the reply
    parsed: Any = None  # the openai client's copy of a JSON answer

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if not (self.content or self.tool_calls):
            raise ValueError("content is required, and must not be an empty list")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message has tool_calls")
        if bool(self.tool_call_id) != (self.role == "tool"):
            raise ValueError("a tool message, and no other, has a tool_call_id")
        return self


class Conversation(ChatObject):
    model: str | None = Field(None, max_length=200)
    messages: list[MessageFields] = Field(min_length=1, max_length=MAX_MESSAGES)
    # Accepted and unused: these cannot change the result.
    user: str | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @field_validator("messages")
    @classmethod
    def _results_follow_their_calls(cls, messages: list[MessageFields]) -> list[MessageFields]:
        called = set()
        for message in messages:
            called |= {call.id for call in message.tool_calls}
            if message.role == "tool" and message.tool_call_id not in called:
                raise ValueError(f"no earlier message has a tool call with the id {message.tool_call_id!r}")
        return messages

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        parts = [part for message in self.messages for part in message.content]
        if len(parts) > MAX_PARTS:
            raise ValueError(f"the messages have {len(parts)} parts; the limit is {MAX_PARTS}")
        characters = sum(len(part.text or "") for part in parts)
        characters += sum(len(call.function.arguments) for m in self.messages for call in m.tool_calls)
        if characters > MAX_TEXT_CHARACTERS:
            raise ValueError(f"the messages have {characters} characters; the limit is {MAX_TEXT_CHARACTERS}")
        if (media := sum(part.type != "text" for part in parts)) > MAX_MEDIA:
            raise ValueError(f"the messages have {media} pictures and videos; the limit is {MAX_MEDIA}")
        return self


class ScoreFields(Conversation):
    target: str = Field(min_length=1, max_length=MAX_TEXT_CHARACTERS)


class StreamOptions(ChatObject):
    include_usage: bool = False
    include_obfuscation: Annotated[Literal[False], otherwise("chunks are never padded")] = False


class TemplateOptions(ChatObject):
    enable_thinking: bool | None = None


TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$"), otherwise("each key is a token's id")]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatFields(Conversation):
    UNSUPPORTED: ClassVar[dict[str, str]] = {
        "functions": "send tools",
        "function_call": "send tool_choice",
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

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat | None = None
    modalities: Annotated[list[Literal["text"]] | None, otherwise("the answer is always text")] = None

    tools: list[ToolFields] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool,
        otherwise('send auto, none, required, or {"type": "function", "function": {"name": NAME}}'),
    ] = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _distinct_and_bounded(cls, tools: list[ToolFields]) -> list[ToolFields]:
        if len({tool.function.name for tool in tools}) < len(tools):
            raise ValueError("two tools have the same name")
        if (characters := sum(len(tool.model_dump_json()) for tool in tools)) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"they have {characters} characters; the limit is {MAX_TEXT_CHARACTERS}")
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _can_be_met(cls, choice: str | NamedTool, info: ValidationInfo) -> str | NamedTool:
        tools = info.data.get("tools")  # None if they were refused
        if tools is not None and choice not in ("auto", "none") and not offered_tools(tools, choice):
            wanted = f"a function {choice.function.name}" if isinstance(choice, NamedTool) else "a function"
            raise ValueError(f"it needs {wanted} in tools")
        return choice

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
        if (self.stop or self.ignore_eos) and (self._answer_schema is not None or self.tool_required):
            name = "stop" if self.stop else "ignore_eos"
            raise ValueError(f"{name} would break a JSON answer or a required tool call; omit it")
        return self

    @property
    def offered_tools(self) -> tuple[Tool, ...]:
        return offered_tools(self.tools, self.tool_choice)

    @property
    def tool_required(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def _answer_schema(self) -> dict[str, Any] | None:
        return self.response_format.answer_schema() if self.response_format else None

    @property
    def _thinking(self) -> set[bool | None]:
        effort = False if self.reasoning_effort else None
        return {self.enable_thinking, self.chat_template_kwargs.enable_thinking, effort} - {None}

    def chat(self, messages: list[ChatMessage], tenant: Tenant | None = None) -> ChatRequest:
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
            n=self.n,
            schema=self._answer_schema,
            tools=self.offered_tools,
            tool_required=self.tool_required,
            parallel_tool_calls=self.parallel_tool_calls,
            tenant=tenant.owner if tenant else None,
            sole_tenant=tenant is not None and tenant.one_of == 1,
        )
