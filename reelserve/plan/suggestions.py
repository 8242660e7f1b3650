"""What `reelserve plan --suggest` reports. With `--json`, these are its keys."""

from dataclasses import dataclass
from typing import Any

from models.cost.timing import Speeds, StepTime


@dataclass(frozen=True)
class Suggestion:
    keys: dict[str, Any]  # for the model's entry in the config
    vlm_keys: dict[str, Any]  # for each VLM that has `gpus: auto`
    deployment: dict[str, Any]  # the denoiser's block
    ranks: int  # of one replica
    replicas: int
    offload: dict[str, str]  # by stage, after `auto` has chosen
    peak_gib: float | None  # of a rank
    host_gib: float  # what the stages keep in host memory, on the node that has most
    step: StepTime
    wait_seconds: float
    per_hour: float


@dataclass(frozen=True)
class Suggestions:
    model: str
    request: dict[str, int]  # the default one's width, height, num_frames and steps
    flops_per_step: float
    speeds: Speeds
    shortest_wait: list[Suggestion]
    most_per_hour: list[Suggestion]
    notes: list[str]
