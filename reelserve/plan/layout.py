"""What `reelserve plan` reports. With `--json`, these are its keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

CPU = "cpu"


@dataclass(frozen=True)
class Weights:
    bytes: int | None  # None is unknown
    bound: str = ""  # "at most" under quant or offload, "at least" in a sum that lacks a part

    @classmethod
    def sum(cls, parts: Sequence["Weights"]) -> "Weights":
        known = [part.bytes for part in parts if part.bytes is not None]
        reduced = any(part.bound for part in parts)
        if len(known) == len(parts):
            return cls(sum(known), "at most" if reduced else "")
        return cls(None) if reduced or not known else cls(sum(known), "at least")


@dataclass
class Process:
    name: str
    deployment: str
    model: str
    share: float  # of a GPU
    dtype: str
    weights: Weights
    device: str | None = None  # None if no GPU has room
    offload: str = "none"
    vae_tiling: bool = False
    peak_gib: float | None = None  # weights and activations on its device, at the default request
    idle_gib: float | None = None  # what it keeps there while another stage has its turn
    host_gib: float | None = None  # weights, and its share of the paused runs, in host memory


@dataclass
class Gpu:
    name: str
    node: str
    gib: float | None
    free: float = 1  # of Ray's share
    weights: Weights = Weights(0)
    peak_gib: float | None = None
    usable_gib: float | None = None  # after the margin
    takes_turns: bool = False  # whether its stages' peaks are too large to coincide


@dataclass
class Layout:
    processes: list[Process]
    gpus: list[Gpu]
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    fits_memory: bool = True
    # Each denoiser's parallel keys after `auto` has chosen, by deployment.
    parallel: dict[str, dict[str, int | bool]] = field(default_factory=dict)

    def add_memory_problem(self, problem: str) -> None:
        self.problems.insert(0, problem)
        self.fits_memory = False
