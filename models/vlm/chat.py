"""What is asked of a vision-language model, and what it answers. No torch: the ingress builds these."""

from dataclasses import dataclass, field
from typing import Literal

from PIL import Image

Detail = Literal["low", "high", "auto"]

# The longest side that the model is shown, by `detail`.
PICTURE_SIDE = {"low": 512, "high": 2048, "auto": 2048}
FRAME_SIDE = {"low": 256, "high": 1024, "auto": 512}


def shrink(image: Image.Image, side: int) -> Image.Image:
    """Fit within a square, keeping the shape. Never enlarges."""
    scale = side / max(image.size)
    if scale >= 1:
        return image
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    detail: Detail = "auto"


@dataclass(frozen=True)
class Video:
    frames: list[Image.Image]  # all of one size
    times: list[float]  # seconds from the first frame
    duration: float


Part = str | Picture | Video


@dataclass(frozen=True)
class Message:
    role: str
    parts: list[Part]


@dataclass(frozen=True)
class Sampling:
    """None takes the checkpoint's recommendation."""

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
class Chat:
    messages: list[Message]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None: until the context is full
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no log-probabilities; 0: the chosen tokens' only
    thinking: bool | None = None  # None: as the chat template has it


@dataclass(frozen=True)
class Token:
    data: bytes  # may be part of a character
    logprob: float
    rivals: tuple["Token", ...] = ()


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    sampling: Sampling  # as it ran
    dtype: str


@dataclass
class Reply:
    """An answer, or the next piece of one."""

    content: str = ""
    reasoning: str = ""
    tokens: list[Token] = field(default_factory=list)
    ending: Ending | None = None

    def extend(self, piece: "Reply") -> None:
        self.content += piece.content
        self.reasoning += piece.reasoning
        self.tokens += piece.tokens
        self.ending = piece.ending


@dataclass(frozen=True)
class Score:
    tokens: list[Token]
    prompt_tokens: int
