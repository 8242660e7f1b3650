"""The requests and outputs of a VLM. The ingress builds these, so this module must not import torch."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from PIL import Image

Detail = Literal["low", "high", "auto"]

# Images and video frames are downscaled to this longest side, in pixels, by OpenAI's `detail` level.
PICTURE_SIDE = {"low": 512, "high": 2048, "auto": 2048}
FRAME_SIDE = {"low": 256, "high": 1024, "auto": 512}


def downscale(image: Image.Image, side: int) -> Image.Image:
    """Limits the longest side to `side`, keeping the aspect ratio. Never enlarges."""
    scale = side / max(image.size)
    if scale >= 1:
        return image
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class ImagePart:
    image: Image.Image
    detail: Detail = "auto"


@dataclass(frozen=True)
class VideoPart:
    frames: list[Image.Image]  # all of one size
    times: list[float]  # seconds from the first frame
    duration: float


ContentPart = str | ImagePart | VideoPart


def video_as_frames(part: ContentPart) -> list[ContentPart]:
    """Replaces a video with its frames as images, each preceded by its timestamp."""
    if not isinstance(part, VideoPart):
        return [part]
    parts: list[ContentPart] = [f"A video of {part.duration:.2f} seconds."]
    for time, frame in zip(part.times, part.frames, strict=True):
        parts += [f"\nFrame at {time:.2f} seconds:", ImagePart(frame, "low")]
    return [*parts, "\n\n"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # a JSON schema; empty means no arguments
    strict: bool = False

    @property
    def arguments_schema(self) -> dict[str, Any]:
        return (self.parameters or {"properties": {}}) | {"type": "object"}

    @property
    def definition(self) -> dict[str, Any]:
        """In OpenAI's format, which chat templates take too."""
        function = {"name": self.name, "description": self.description, "parameters": self.arguments_schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object

    @classmethod
    def new(cls, name: str, arguments: str) -> Self:
        return cls(f"call_{secrets.token_hex(12)}", name, arguments)

    @property
    def as_openai(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: list[ContentPart]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # the call that a message of the role "tool" answers


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled. None means the value in the checkpoint's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None

    def for_choice(self, index: int) -> Self:
        """Choice `index` of a request draws from `seed + index`."""
        return self if self.seed is None else replace(self, seed=self.seed + index)


@dataclass(frozen=True)
class ChatRequest:
    messages: list[ChatMessage]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # None: generate until the context is full
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no log-probabilities; 0: only those of the sampled tokens
    thinking: bool | None = None  # None: the chat template's default
    n: int = 1  # how many choices to generate
    schema: dict[str, Any] | None = None  # the JSON schema that the content must follow
    tools: tuple[Tool, ...] = ()  # those that may be called; for a named tool, only that one
    tool_required: bool = False
    parallel_tool_calls: bool = True
    tenant: str | None = None  # whose prefix cache to use; None uses none
    sole_tenant: bool = False  # the service has no other, so a cache that everyone shares is safe to use
    # The service chose the settings, so an outside engine may leave out those that it lacks.
    settings_optional: bool = False


@dataclass(frozen=True)
class TokenLogprob:
    data: bytes  # the token's UTF-8 bytes, which may be only part of a character
    logprob: float
    top_logprobs: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class FinishInfo:
    """Why a completion ended, its token usage, and the settings that it ran with."""

    reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    sampling: SamplingParams  # with the defaults filled in
    dtype: str
    model_s: float = field(default=0, compare=False)  # its share of the model's time
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not computed again


@dataclass
class ChatOutput:
    """A whole choice, or one streamed chunk of it. Only the last chunk has `finish_info`."""

    content: str = ""
    reasoning: str = ""
    tokens: list[TokenLogprob] = field(default_factory=list)
    finish_info: FinishInfo | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    index: int = 0  # which of the request's choices it belongs to

    def extend(self, chunk: "ChatOutput") -> None:
        self.content += chunk.content
        self.reasoning += chunk.reasoning
        self.tokens += chunk.tokens
        self.tool_calls += chunk.tool_calls
        self.warnings += chunk.warnings
        self.finish_info = chunk.finish_info


@dataclass(frozen=True)
class ScoreOutput:
    """The log-probability of each token of a given reply."""

    tokens: list[TokenLogprob]
    prompt_tokens: int
    model_s: float = field(default=0, compare=False)
