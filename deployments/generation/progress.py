"""What the caller of `GenerationService.generate` hears of a run, and where a job keeps a run's state."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from models.wire import SavedRun, Step

# What a run is doing. Of a job's runs, the one whose phase comes first here speaks for the job.
Phase = Literal[
    "denoise",
    "vae_decode",
    "mux",
    "best_of",
    "enhance_prompt",
    "recovering",
    "paused",
    "decode_queue",
    "text_encode",
    "queue",
]


@dataclass(frozen=True)
class Progress:
    seed: int  # tells apart the clips of one request, such as the candidates of `best_of`
    stage: str  # "denoise" or "vae_decode"
    step: Step | None = None  # the step that has just finished
    running: bool = True  # False once it waits for the stage: queued, paused, or after a crash
    left: bool = False  # True once it has left the stage, whether finished or failed

    @property
    def phase(self) -> Phase:
        if self.stage == "denoise":
            return "denoise" if self.running else "queue"
        return "vae_decode" if self.running else "decode_queue"


OnProgress = Callable[[Progress], None]


class Checkpoints(Protocol):
    """Stores the state of a request's runs, each under its seed."""

    every_s: float
    at_end: bool  # whether even a short run should store its last state

    async def store(self, seed: int, event: Step | SavedRun) -> None: ...

    async def load(self, seed: int) -> SavedRun | None: ...

    def steps_before(self, seed: int, saved: SavedRun) -> AsyncIterator[Step]:
        """The steps that led to `saved`, for the timings and the step dump."""
