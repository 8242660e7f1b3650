"""Lets one run at a time use a stage, in the order that the policy gives."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic

from deployments.scheduling.policy import AnyRun, Policy


class Scheduler(Generic[AnyRun]):
    """Cooperative: a run keeps the stage until it asks `is_preempted` after a step, and then releases it.

    `admit` narrows the runs down to those that there is memory for. It must leave at least one.
    """

    def __init__(self, admit: Callable[[Sequence[AnyRun]], Sequence[AnyRun]] = lambda runs: runs) -> None:
        self.holder: AnyRun | None = None
        self._policy: Policy[AnyRun] = Policy()
        self._admit = admit
        self._granted: dict[AnyRun, asyncio.Event] = {}
        self._charged_until = 0.0

    @contextlib.contextmanager
    def queued(self, run: AnyRun) -> Iterator[None]:
        """`run` competes for the stage until the block ends. It may hold the stage at once."""
        self._granted[run] = asyncio.Event()
        self._policy.add(run)
        self._grant()
        try:
            yield
        finally:
            if self.holder is run:
                self._charge(run)
                self.holder = None
            self._policy.remove(run)
            del self._granted[run]
            self._grant()

    async def acquire(self, run: AnyRun) -> None:
        await self._granted[run].wait()

    def is_preempted(self, run: AnyRun) -> bool:
        """Call it after each step. True if another run should take the next one."""
        run.step_s = self._charge(run)
        return self._pick() is not run

    def release(self, run: AnyRun) -> None:
        """Hands the stage on. `run` stays queued."""
        self._charge(run)
        self._granted[run].clear()
        self.holder = None
        self._grant()

    def _pick(self) -> AnyRun:
        return self._policy.pick(self._admit(self._policy.runs))

    def _grant(self) -> None:
        if self.holder is None and self._policy.runs:
            self.holder, self._charged_until = self._pick(), time.monotonic()
            self._granted[self.holder].set()

    def _charge(self, run: AnyRun) -> float:
        since, self._charged_until = self._charged_until, time.monotonic()
        self._policy.charge(run, seconds := self._charged_until - since)
        return seconds
