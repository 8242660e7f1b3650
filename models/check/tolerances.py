"""Measures the difference between two runs' outputs, and sets the tolerance for each precision."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch

from models.check.measuring import RunOutput
from models.check.report import OutputError

# Latents and sound use the relative L2 error. Pixels use the root mean square error on a 0-255 scale.
FLOAT32_LIMITS = {"latents": 1e-4, "pixels": 0.5, "sound": 1e-3}
HALF_PRECISION_FACTOR = 1.5
# Rounding alone keeps two half-precision runs well below this relative error. Unrelated latents give about
# 1.4.
UNRELATED = 0.5


def float32_errors(ours: RunOutput, stock: RunOutput, *, same_tiles: bool) -> list[OutputError]:
    limits = {name: limit for name, limit in FLOAT32_LIMITS.items() if same_tiles or name != "pixels"}
    return [
        OutputError(name, "stock", d, limit=limits.get(name)) for name, d in distances(ours, stock).items()
    ]


def direct_errors(ours: RunOutput, stock: RunOutput) -> list[OutputError]:
    """Compares two half-precision runs. Both have rounding error, so this finds only gross faults."""
    return [
        OutputError(name, "stock", distance, limit=UNRELATED if name == "latents" else None)
        for name, distance in distances(ours, stock).items()
    ]


def half_precision_errors(
    ours: Sequence[RunOutput], stock: Sequence[RunOutput], exact: Sequence[RunOutput], against: str
) -> list[OutputError]:
    """Our mean error against the float32 runs `exact` may be only somewhat larger than stock's."""
    theirs = _mean_distances(stock, exact)
    return [
        OutputError(
            name, against, d, theirs[name], max(HALF_PRECISION_FACTOR * theirs[name], FLOAT32_LIMITS[name])
        )
        for name, d in _mean_distances(ours, exact).items()
    ]


def _mean_distances(got: Sequence[RunOutput], want: Sequence[RunOutput]) -> dict[str, float]:
    each = [distances(*pair) for pair in zip(got, want, strict=True)]
    return {name: fmean(found[name] for found in each) for name in each[0]}


def distances(got: RunOutput, want: RunOutput) -> dict[str, float]:
    found = {}
    if got.latents is not None and want.latents is not None:
        found["latents"] = relative_error(got.latents, want.latents)
    _require_same_shape(got.pixels.shape, want.pixels.shape)
    squares = [
        np.square(a.astype(np.float32) - b).mean() for a, b in zip(got.pixels, want.pixels, strict=True)
    ]
    found["pixels"] = float(np.sqrt(np.mean(squares)))
    if got.sound is not None and want.sound is not None:
        # Our audio is cut or padded to the clip's length.
        length = min(got.sound.shape[-1], want.sound.shape[-1])
        found["sound"] = relative_error(*(torch.tensor(s[..., :length]) for s in (got.sound, want.sound)))
    return found


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    _require_same_shape(tuple(got.shape), tuple(want.shape))
    got, want = got.cpu().double(), want.cpu().double()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def _require_same_shape(got: tuple[int, ...], want: tuple[int, ...]) -> None:
    if got != want:
        raise ValueError(f"our output has the shape {got}, and the reference's has {want}")
