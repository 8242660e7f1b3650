"""The formats that a clip is delivered in: what each can hold, and the memory that writing it takes."""

from dataclasses import dataclass
from typing import Literal

from deployments.media import mp4
from deployments.media.timeline import MAX_FRAMES
from models.errors import Refused

ClipFormatName = Literal["mp4", "webm", "gif", "webp"]

MEDIA_TYPES: dict[ClipFormatName, str] = {
    "mp4": "video/mp4",
    "webm": "video/webm",
    "gif": "image/gif",
    "webp": "image/webp",
}
DEFAULT_CRF = {"mp4": int(mp4.X264["crf"]), "webm": 24, "webp": 15}
MAX_CRF = {"mp4": 51, "webm": 63, "webp": 100}
MAX_SIDE = 16_382  # the largest even side of a WebP; the other encoders take at least as much
MAX_ANIMATION_PIXELS = 2_000_000_000  # in all frames of a GIF or WebP. A WebP file must stay under 4 GiB

# Browsers show a frame of 10 ms or less for 100 ms. WebM counts in whole milliseconds.
MAX_FPS = {"gif": 50, "webp": 90, "webm": 1000}
MIN_ANIMATION_FPS = 0.002  # a GIF's frame lasts at most 655 s

# Fixed, and for each pixel of one frame.
_ENCODER_BYTES = {"webm": (32 << 20, 100), "gif": (10 << 20, 40), "webp": (4 << 20, 40)}


@dataclass(frozen=True)
class ClipFormat:
    name: ClipFormatName = "mp4"
    crf: int | None = None  # lower is better. None is the format's default

    @property
    def has_sound(self) -> bool:
        return self.name in ("mp4", "webm")

    @property
    def effective_crf(self) -> int | None:
        """The one that is used. A GIF has none."""
        return DEFAULT_CRF.get(self.name) if self.crf is None else self.crf

    def check(self, size: tuple[int, int], fps: float, frames: int) -> list[str]:
        """Refuses a clip that the format cannot hold, and returns warnings about one that it can."""
        if self.name not in MEDIA_TYPES:
            names = ", ".join(MEDIA_TYPES)
            raise Refused(f"a clip's output_format must be one of {names}, not {self.name}", "output_format")
        self._check_size(size, frames)
        return self._check_crf() + self._check_rate(fps)

    def encoder_bytes(self, size: tuple[int, int], frames: int) -> int:
        """The most memory that the writer takes, as measured on noise."""
        if self.name == "mp4":
            finer = self.crf is not None and self.crf < DEFAULT_CRF["mp4"]  # its packets are larger
            return mp4.encoder_bytes(size, frames) + (8 * size[0] * size[1] if finer else 0)
        fixed, per_pixel = _ENCODER_BYTES[self.name]
        return fixed + per_pixel * size[0] * size[1]

    def _check_size(self, size: tuple[int, int], frames: int) -> None:
        if self.name == "mp4":
            mp4.check_even(*size)
        for param, side in zip(("output_width", "output_height"), size, strict=True):
            if not 1 <= side <= MAX_SIDE:
                raise Refused(f"{param} must be from 1 to {MAX_SIDE} for {self.name}, not {side}", param)
        if frames > MAX_FRAMES:  # the index of an MP4 is held in memory until the end
            raise Refused(f"a clip has at most {MAX_FRAMES:,} frames, not {frames:,}", "num_frames")
        most = MAX_ANIMATION_PIXELS // (size[0] * size[1])
        if self.name in ("gif", "webp") and frames > most:
            raise Refused(
                f"at {size[0]}x{size[1]} a {self.name} has at most {most:,} frames, not {frames:,}; "
                "make it smaller or shorter, or use mp4 or webm",
                "output_format",
            )

    def _check_crf(self) -> list[str]:
        if self.crf is None:
            return []
        if self.name not in MAX_CRF:
            raise Refused("a gif has no quality setting; omit crf, or use mp4, webm or webp", "crf")
        if not 0 <= self.crf <= MAX_CRF[self.name]:
            raise Refused(
                f"crf must be from 0 (best) to {MAX_CRF[self.name]} for {self.name}, not {self.crf}", "crf"
            )
        if self.name == "mp4" and self.crf == 0:
            return ["crf 0 makes lossless H.264, which many browsers and phones cannot play; crf 1 plays"]
        return []

    def _check_rate(self, fps: float) -> list[str]:
        if self.name in MAX_FPS and fps > MAX_FPS[self.name]:
            raise Refused(
                f"fps must be at most {MAX_FPS[self.name]} for {self.name}, not {fps:g}, because players "
                "cannot time shorter frames; lower it, or use mp4",
                "fps",
            )
        if self.name in ("gif", "webp") and fps < MIN_ANIMATION_FPS:
            raise Refused(f"fps must be at least {MIN_ANIMATION_FPS} for {self.name}, not {fps:g}", "fps")
        hundredths = 100 / mp4.frame_rate(fps)
        if self.name == "gif" and hundredths.denominator != 1:
            short = 10 * int(hundredths)
            return [
                f"a gif counts time in hundredths of a second, so at {fps:g} fps its frames last {short} or "
                f"{short + 10} ms; the clip keeps its length"
            ]
        return []
