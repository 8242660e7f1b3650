"""What the scheduler knows about a request: who sent it, how urgent it is, and how much work it is."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from models.spec import Spec

Priority = Literal["low", "normal", "high"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)  # in rising order
_FRAMES_PER_LATENT = 4  # the usual temporal compression of a video VAE


@dataclass(frozen=True)
class Ticket:
    """Goes with a request to each stage. A retry keeps it, and so keeps its place."""

    tenant: str = ""
    weight: float = 1  # the tenant's share of a busy stage, relative to the other tenants'
    priority: Priority = "normal"
    arrived: float = field(default_factory=time.time)


def latent_volume(width: int, height: int, num_frames: int) -> int:
    """Grows with the time of a step or a decode. It only ranks one model's requests, so it has no unit."""
    return width * height * ((num_frames - 1) // _FRAMES_PER_LATENT + 1)


def batch_volume(specs: Sequence[Spec]) -> int:
    return sum(latent_volume(spec.width, spec.height, spec.num_frames) for spec in specs)
