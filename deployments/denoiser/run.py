"""One batch's state in a denoiser replica, and the limit on the memory of those that are paused."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from deployments.scheduling.events import Finished, Running, Waiting
from deployments.scheduling.policy import Run
from deployments.scheduling.ticket import Ticket, batch_volume
from models.spec import Spec
from models.wire import EncodedPictures, EncodedText, SavedRun, Step

PREVIEW_EVERY_S = 0.25

Event = Waiting | Running | Step | SavedRun | Finished


@dataclass(frozen=True)
class RunOptions:
    ticket: Ticket = field(default_factory=Ticket)
    previews: bool = False
    checkpoint_every_s: float | None = None  # how often the caller wants the run's state
    # Whether it wants the last state even from a run that is shorter than that.
    checkpoint_at_end: bool = False


class DenoiseRun(Run):
    def __init__(
        self,
        specs: list[Spec],
        text: EncodedText,
        pictures: EncodedPictures | None,
        options: RunOptions,
        saved: SavedRun | None,
    ) -> None:
        branches = 2 if text.negatives else 1
        super().__init__(options.ticket, specs[0].steps, branches * batch_volume(specs))
        self.specs, self.text, self.pictures, self.options = specs, text, pictures, options
        self.saved = saved  # its state while it waits; None before its first step, and while it runs
        self.steps_done = min(saved.step, self.steps) if saved else 0
        self.resumed_from_step: int | None = None  # None until it has started in this replica
        self.events: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self.caller_left = False
        self._previewed_at = -math.inf
        self._unsaved_since: float | None = None
        self._has_checkpoint = saved is not None

    def preview_is_due(self) -> bool:
        now, last = time.monotonic(), self.steps_done == self.steps - 1
        if due := self.options.previews and (last or now - self._previewed_at > PREVIEW_EVERY_S):
            self._previewed_at = now
        return due

    def begin_step(self) -> None:
        self._unsaved_since = self._unsaved_since or time.monotonic()

    def seconds_to_checkpoint(self) -> float | None:
        """None if the caller wants no checkpoints, or has the latest state already."""
        every_s = self.options.checkpoint_every_s
        if every_s is None or self._unsaved_since is None:
            return None
        if self.steps_done == self.steps and (self._has_checkpoint or self.options.checkpoint_at_end):
            return 0
        return max(0, self._unsaved_since + every_s - time.monotonic())

    def send_checkpoint(self, saved: SavedRun) -> None:
        self._unsaved_since, self._has_checkpoint = None, True
        self.events.put_nowait(saved)


def within_paused_limit(runs: Sequence[DenoiseRun], limit: int) -> Sequence[DenoiseRun]:
    """The runs that may go next, if paused runs may hold `limit` bytes. Starting one pauses another.

    The second half of the limit is kept for short runs, so that long ones cannot lock them out.
    """
    held = sum(run.saved.nbytes for run in runs if run.saved)
    if held < limit / 2:
        return runs
    begun = [run for run in runs if run.saved or run.steps_done]
    if held >= limit:
        return begun
    shortest = min(run.steps * run.step_cost for run in begun)
    return [run for run in runs if run in begun or run.work_left < shortest]
