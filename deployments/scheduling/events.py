"""What a stage tells the ingress about a run, beside its steps and frames."""

from dataclasses import dataclass

from models.wire import Denoised, Latents


@dataclass(frozen=True)
class Waiting:
    """The run is queued or paused in this replica, so a crash now is not its fault."""

    replica: str = ""


@dataclass(frozen=True)
class Running:
    """The run has the stage, for the first time or after a pause."""

    replica: str = ""


@dataclass(frozen=True)
class Finished:
    """The denoiser's last event. The ingress keeps it, so that the latents outlive their denoiser."""

    latents: Latents
    report: Denoised
