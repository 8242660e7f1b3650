"""Recognises a demo clip's colour, shape, direction and background from its pixels, using only numpy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from training.clips import BACKGROUNDS, COLOURS, DIRECTIONS, SHAPES, coverage

MIN_CONTRAST = 60  # RGB distance from the background
MIN_AREA = 30  # pixels
MAX_SHARE = 0.5  # a shape that covers more of the frame than this leaves no plain background
MIN_TRAVEL = 0.5  # pixels a frame
MIN_OVERLAP = 0.7  # with the ideal shape, as intersection over union
# Each shape's area at radius 1, and how far its centroid lies below its centre.
GEOMETRY = {"circle": (np.pi, 0.0), "square": ((20 / 11) ** 2, 0.0), "triangle": (2.0, 1 / 3)}


@dataclass(frozen=True)
class Reading:
    """What a clip shows. A field is None if it cannot be told: a single frame has no direction."""

    background: str
    colour: str | None = None
    shape: str | None = None
    direction: str | None = None
    # The mean overlap (intersection over union) of each frame with one rigid ideal shape that moves at
    # constant velocity. Wobble, dents, changes of size, jerks and stray marks all lower it from 1.
    steadiness: float = 0.0


def read_clip(frames: np.ndarray) -> Reading:
    """Judges uint8 frames [T, H, W, 3] of one shape on a plain background."""
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3 or not frames.size:
        raise ValueError(f"expected uint8 frames [T, H, W, 3], got {frames.dtype} {list(frames.shape)}")
    background_rgb = np.median(frames.reshape(-1, 3), axis=0)
    background = _nearest(BACKGROUNDS, background_rgb)
    contrast = np.linalg.norm(frames - background_rgb, axis=-1)
    foreground = contrast > MIN_CONTRAST
    if foreground.sum() < MIN_AREA * len(frames) or foreground.mean() > MAX_SHARE:
        return Reading(background)

    shape_rgb = np.median(frames[foreground], axis=0)
    masks = contrast > np.median(contrast[foreground]) / 2
    areas = masks.sum((1, 2))
    seen = np.flatnonzero(areas >= MIN_AREA)
    centroids = np.array([np.argwhere(masks[index]).mean(0)[::-1] + 0.5 for index in seen])
    velocity = np.polyfit(seen, centroids, 1)[0] if len(seen) > 1 else np.zeros(2)
    path = centroids.mean(0) + velocity * (np.arange(len(frames)) - seen.mean())[:, None]

    fits = {name: _overlap(masks[seen], name, centroids, areas[seen]) for name in SHAPES}
    shape = max(fits, key=fits.__getitem__)
    return Reading(
        background=background,
        colour=_nearest(COLOURS, shape_rgb),
        shape=shape if fits[shape] >= MIN_OVERLAP else None,
        direction=_nearest(DIRECTIONS, velocity) if abs(velocity).max() >= MIN_TRAVEL else None,
        steadiness=_overlap(masks, shape, path, np.median(areas[seen])),
    )


def _nearest(table: Mapping[str, Sequence[int]], value: np.ndarray) -> str:
    return min(table, key=lambda name: float(np.linalg.norm(value - table[name])))


def _overlap(masks: np.ndarray, shape: str, centroids: np.ndarray, areas: np.ndarray) -> float:
    """Mean intersection over union of the masks with ideal shapes of these centroids and areas."""
    unit_area, drop = GEOMETRY[shape]
    radius = np.sqrt(np.reshape(areas, (-1, 1, 1)) / unit_area)
    x, y = centroids.T[:, :, None, None]
    rows, columns = np.indices(masks.shape[1:]) + 0.5
    ideal = coverage(shape, columns - x, rows - y + drop * radius, radius) > 0.5
    return float(np.mean((masks & ideal).sum((1, 2)) / np.maximum((masks | ideal).sum((1, 2)), 1)))
