import asyncio

import pytest

from deployments.generation.progress import Progress
from deployments.jobs import deadline
from deployments.runtime.errors import ApiError


def expired(monkeypatch, history, seconds):
    """`history` has the time of each event, and whether the run has its stage after it."""

    async def main():
        clock = deadline.RunningTime()
        timer = asyncio.create_task(clock.expire_after(seconds))
        for now, running in history:
            monkeypatch.setattr(deadline, "monotonic", lambda now=now: now)
            clock.update(Progress(0, "denoise", running=running))
        await asyncio.sleep(0)
        return timer.done() and timer.exception().code == "deadline_exceeded"

    return asyncio.run(main())


def test_neither_the_queue_nor_a_pause_nor_the_silence_before_a_crash_counts(monkeypatch):
    queued, two_steps, crash = [(0, False)], [(100, True), (103, True), (106, True)], [(126, False)]
    history = [*queued, *two_steps, *crash, (900, True), (903, True)]
    assert [expired(monkeypatch, history, seconds) for seconds in (9, 9.1)] == [True, False]


def test_a_step_that_never_ends_still_passes_the_deadline(monkeypatch):
    monkeypatch.setattr(deadline, "SILENCE_S", 0)

    async def main():
        clock = deadline.RunningTime()
        clock.update(Progress(0, "denoise"))
        await clock.expire_after(0.01)

    with pytest.raises(ApiError, match="deadline"):
        asyncio.run(main())
