"""A job's deadline, which counts only the time in which a stage works on it."""

import asyncio
from time import monotonic
from typing import NoReturn

from deployments.generation.progress import Progress
from deployments.runtime.errors import deadline_error

# A silent stage may be frozen, which is not the job's fault. By this time it has been replaced.
SILENCE_S = 60


class RunningTime:
    def __init__(self) -> None:
        self._seconds = self._counted_until = 0.0
        self.running: set[int] = set()  # the seeds of the job's runs that have a stage
        self._changed = asyncio.Event()

    def update(self, progress: Progress) -> None:
        """Time counts once it has led to a step or to frames, so the time before a crash does not."""
        now = monotonic()
        if progress.running and progress.seed in self.running:
            self._seconds += now - self._counted_until
            self._counted_until = now
        elif not self.running:
            self._counted_until = now
        (self.running.add if progress.running else self.running.discard)(progress.seed)
        self._changed.set()

    async def expire_after(self, seconds: float) -> NoReturn:
        while self._seconds < seconds:
            self._changed.clear()
            try:
                async with asyncio.timeout(seconds - self._seconds + SILENCE_S if self.running else None):
                    await self._changed.wait()
            except TimeoutError:
                break
        raise deadline_error(seconds)
