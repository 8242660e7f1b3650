"""How far two runs are apart, and how far they may be."""

import numpy as np
import torch

from models.check.measuring import Run
from models.check.report import Error

# Latents and sound are relative errors. Pixels are a root mean square, in levels of 255.
FLOAT32_LIMITS = {"latents": 1e-4, "pixels": 0.5, "sound": 1e-3}
HALF_PRECISION_FACTOR = 1.5
# Rounding alone keeps two half-precision runs well below this. Unrelated latents are about 1.4 apart.
UNRELATED = 0.5


def float32_errors(ours: Run, stock: Run, *, same_tiles: bool) -> list[Error]:
    limits = {name: limit for name, limit in FLOAT32_LIMITS.items() if same_tiles or name != "pixels"}
    return [Error(name, "stock", d, limit=limits.get(name)) for name, d in distances(ours, stock).items()]


def direct_errors(ours: Run, stock: Run) -> list[Error]:
    """In half precision both sides have rounding error, so this finds only a gross fault."""
    return [
        Error(name, "stock", distance, limit=UNRELATED if name == "latents" else None)
        for name, distance in distances(ours, stock).items()
    ]


def half_precision_errors(ours: Run, stock: Run, exact: Run, against: str) -> list[Error]:
    theirs = distances(stock, exact)
    return [
        Error(name, against, d, theirs[name], max(HALF_PRECISION_FACTOR * theirs[name], FLOAT32_LIMITS[name]))
        for name, d in distances(ours, exact).items()
    ]


def distances(got: Run, want: Run) -> dict[str, float]:
    found = {}
    if got.latents is not None and want.latents is not None:
        found["latents"] = relative_error(got.latents, want.latents)
    _require_same_shape(got.pixels.shape, want.pixels.shape)
    squares = [
        np.square(a.astype(np.float32) - b).mean() for a, b in zip(got.pixels, want.pixels, strict=True)
    ]
    found["pixels"] = float(np.sqrt(np.mean(squares)))
    if got.sound is not None and want.sound is not None:
        length = min(got.sound.shape[-1], want.sound.shape[-1])  # ours is cut or padded to the clip's length
        found["sound"] = relative_error(*(torch.tensor(s[..., :length]) for s in (got.sound, want.sound)))
    return found


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    _require_same_shape(tuple(got.shape), tuple(want.shape))
    got, want = got.cpu().double(), want.cpu().double()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def _require_same_shape(got: tuple[int, ...], want: tuple[int, ...]) -> None:
    if got != want:
        raise ValueError(f"our output has the shape {got}, and the reference's has {want}")
