"""The requests and outputs of a VLM. The ingress builds these, so this module must not import torch."""

from dataclasses import dataclass, field
from typing import Literal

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


@dataclass(frozen=True)
class ChatMessage:
    role: str
    parts: list[ContentPart]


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


@dataclass(frozen=True)
class ChatRequest:
    messages: list[ChatMessage]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # None: generate until the context is full
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no log-probabilities; 0: only those of the sampled tokens
    thinking: bool | None = None  # None: the chat template's default


@dataclass(frozen=True)
class TokenLogprob:
    data: bytes  # the token's UTF-8 bytes, which may be only part of a character
    logprob: float
    top_logprobs: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class FinishInfo:
    """Why a completion ended, its token usage, and the settings that it ran with."""

    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    sampling: SamplingParams  # with the defaults filled in
    dtype: str
    model_s: float = field(default=0, compare=False)  # its share of the model's time


@dataclass
class ChatOutput:
    """A whole completion, or one streamed chunk of it. Only the last chunk has `finish_info`."""

    content: str = ""
    reasoning: str = ""
    tokens: list[TokenLogprob] = field(default_factory=list)
    finish_info: FinishInfo | None = None

    def extend(self, chunk: "ChatOutput") -> None:
        self.content += chunk.content
        self.reasoning += chunk.reasoning
        self.tokens += chunk.tokens
        self.finish_info = chunk.finish_info


@dataclass(frozen=True)
class ScoreOutput:
    """The log-probability of each token of a given reply."""

    tokens: list[TokenLogprob]
    prompt_tokens: int
    model_s: float = field(default=0, compare=False)
