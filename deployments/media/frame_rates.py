"""Finds a video's frame rate from its frames' times, which its container has rounded."""

import math
from collections.abc import Iterator

import numpy as np

from deployments.media.frames import Video
from deployments.media.mp4 import frame_rate

# A file with a fine time base may be a copy of one that counted milliseconds. A coarser one than GIF's
# counts whole frames, and so has rounded nothing.
_LEAST_ROUNDING, _MOST_ROUNDING = 0.001, 0.01
_EXACT = 1e-6  # seconds


def rounding(video: Video) -> float:
    """The most seconds by which a frame's time may be off."""
    return max(video.tick, _LEAST_ROUNDING) if video.tick <= _MOST_ROUNDING else _LEAST_ROUNDING


def has_rate(video: Video, fps: float, within: float | None = None) -> bool:
    """Whether frame i starts at i / fps, but for rounding."""
    error = np.abs(np.asarray(video.times) - np.arange(video.frame_count) / fps).max()
    return bool(error < min(within or rounding(video) - _EXACT, 0.5 / fps))


def constant_rate(video: Video) -> float | None:
    """The plainest rate that explains the frames' times, or None if they vary."""
    rates = [float(frame_rate(rate)) for rate in _candidates(video)]
    # Most writers round to the nearest tick, and some round down.
    for within in (rounding(video) / 2 + _EXACT, None):
        for rate in rates:
            if rate > 0 and has_rate(video, rate, within):
                return rate
    return None


def nominal_rate(video: Video) -> float:
    """For a variable rate, that of the typical frame: a phone slows down in the dark, and a GIF pauses."""
    if rate := constant_rate(video):
        return rate
    gaps = np.diff([*video.times, video.seconds])
    gaps = np.sort(gaps[gaps > _EXACT])
    typical = gaps[(len(gaps) - 1) // 2]
    rate = float(1 / gaps[np.abs(gaps - typical) <= 0.35 * typical].mean())
    near = [usual for usual in (24, 25, 30, 50, 60, 120, round(rate)) if abs(rate - usual) <= 0.02 * rate]
    return float(near[0]) if near else float(f"{rate:.3g}")


def _candidates(video: Video) -> Iterator[float]:
    yield from video.declared_rates
    means = [video.frame_count / video.seconds]
    if np.ptp(np.diff([*video.times, video.seconds])) < _EXACT:
        yield means[0]
    if video.times[-1] > 0:  # the last frame may be held
        means.append((video.frame_count - 1) / video.times[-1])
    yield from (round(mean) for mean in means)
    yield from (math.ceil(mean) / 1.001 for mean in means)  # NTSC's rates
    yield from (round(mean, digits) for digits in (1, 2, 6) for mean in means)
