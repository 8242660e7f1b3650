"""Describes the models to check, and builds the request that each is checked with. Imports no torch."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from models.errors import Refused, SetupError
from models.families.protocol import Family
from models.loading.options import LoadOptions
from models.spec import Spec

PROMPT = "a red circle moving left on a white background"
FEW_STEPS = 4
# A model with at most this many steps keeps them all, since a distilled schedule may need them.
MAX_DISTILLED_STEPS = 8
MAX_STEPS = 1000
SMALL_SIDE = {"cpu": 128, "cuda": 256}
SMALL_FRAMES = 9


@dataclass(frozen=True)
class ModelCase:
    name: str
    family: Family
    stage_options: Mapping[str, LoadOptions]
    spec: Spec
    notes: Sequence[str] = ()

    @property
    def options(self) -> LoadOptions:
        return self.stage_options["denoiser"]


@dataclass(frozen=True)
class VlmCase:
    name: str
    source: str
    on_gpu: bool
    revision: str | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False
    # Chosen by `auto`, so it is only a warning if a check without downloads cannot run it.
    optional: bool = False


@dataclass(frozen=True)
class RequestOverrides:
    """The command line's changes to a model's default request."""

    size: str | None = None
    frames: int | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None and not re.fullmatch(r"[1-9][0-9]{0,4}x[1-9][0-9]{0,4}", self.size):
            raise SetupError(f"--size must be WIDTHxHEIGHT, such as 832x480, not {self.size!r}")
        if self.frames is not None and self.frames < 1:
            raise SetupError(f"--frames must be at least 1, not {self.frames}")
        if self.steps is not None and not 1 <= self.steps <= MAX_STEPS:
            raise SetupError(f"--steps must be from 1 to {MAX_STEPS}, not {self.steps}")


def default_request(family: Family) -> Spec:
    card = family.card
    return card.default_spec(PROMPT, audio=card.sample_rate is not None)


def request_for(family: Family, default: Spec, device: str, overrides: RequestOverrides) -> Spec:
    """Uses few steps, at the default size on a GPU and a small size on a CPU. Raises `Refused`."""
    # Turn acceleration off: skipping steps changes the output by design, which would hide a fault.
    spec = replace(default, prompt=PROMPT, seed=0, noise_seed=0, acceleration="exact", step_dump=False)
    # The inputs are made for the final size. No single stock pipeline has two stages.
    spec = replace(spec, conditions=(), two_stage=False if spec.two_stage else spec.two_stage)
    if device == "cpu":
        spec = small_request(family, spec, device)
    if overrides.size:
        width, height = map(int, overrides.size.split("x"))
        spec = replace(spec, width=width, height=height)
    spec = replace(spec, num_frames=overrides.frames or spec.num_frames)
    keeps_steps = spec.steps <= MAX_DISTILLED_STEPS or spec.timesteps or spec.sigmas
    # A `strength` runs only that share of the steps.
    few = min(spec.steps, math.ceil(FEW_STEPS / (spec.strength or 1)))
    steps = overrides.steps or (spec.steps if keeps_steps else few)
    if steps != spec.steps:
        spec = replace(spec, steps=steps, timesteps=None, sigmas=None)
    family.card.grid.check(spec.width, spec.height, spec.num_frames)
    sizes = list(family.card.resolutions.values())
    if sizes and (spec.width, spec.height) not in sizes:
        raise Refused(f"--size must be one of {', '.join(f'{w}x{h}' for w, h in sizes)} for this model")
    family.review(spec)
    return spec


def small_request(family: Family, spec: Spec, device: str) -> Spec:
    card, side = family.card, SMALL_SIDE[device]
    size = card.grid.nearest(
        width=min(spec.width, side),
        height=min(spec.height, side),
        num_frames=min(spec.num_frames, SMALL_FRAMES),
    )
    if card.resolutions:
        size["width"], size["height"] = min(card.resolutions.values())
    return replace(spec, width=size["width"], height=size["height"], num_frames=size["num_frames"])
