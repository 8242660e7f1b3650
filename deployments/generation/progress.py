"""Lets a job follow its runs, however deep in `best_of` or a retry they start."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from models.wire import Step


@dataclass(frozen=True)
class Progress:
    seed: int
    stage: str  # "denoise" or "vae_decode"
    step: Step | None = None  # the one just taken


WATCHER: ContextVar[Callable[[Progress], None] | None] = ContextVar("watcher", default=None)
