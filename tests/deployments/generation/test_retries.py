import asyncio

import pytest
from ray.exceptions import ActorDiedError
from ray.serve.exceptions import RayServeException

from deployments.backends.ray_serve import translating_ray_errors
from deployments.generation import retries
from deployments.runtime.errors import ApiError, RankGroupLost
from models.errors import GenerationError, OutOfMemory


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(retries, "PAUSE_S", 0)
    monkeypatch.setattr(retries, "OUT_OF_MEMORY_PAUSES_S", (0, 0))


def after(*errors, **options):
    left = list(errors)

    async def attempt():
        if left:
            with translating_ray_errors():
                raise left.pop(0)
        return "done"

    return asyncio.run(retries.Retrier(lambda *_, **__: None).run(attempt, **options))


def test_the_death_of_the_stage_before_is_retried():
    wrapped = RayServeException("an upstream actor died")
    wrapped.__cause__ = ActorDiedError()
    assert after(wrapped, ActorDiedError()) == "done"


def test_waiting_behind_a_crash_uses_no_attempt():
    assert (
        after(*[retries.DiedWhileQueued()] * 5, RankGroupLost("a rank died"), RankGroupLost("a rank died"))
        == "done"
    )


def test_crashes_are_bounded_and_a_requests_own_error_is_not_retried():
    with pytest.raises(ApiError, match="crashed 3 times, last because a rank died"):
        after(*[RankGroupLost("a rank died")] * 3)
    with pytest.raises(GenerationError):
        after(GenerationError("NaN"))


def test_a_passing_shortage_of_memory_is_waited_out_and_a_lasting_one_is_not():
    assert after(*[OutOfMemory()] * 2) == "done"
    with pytest.raises(OutOfMemory):
        after(*[OutOfMemory()] * 3)
    with pytest.raises(OutOfMemory):
        after(OutOfMemory(), is_batch=True)


def crashing_at(points):
    """Attempt k starts over, and crashes at `points[k]`. Returns how many attempts were made."""
    crashes, left = retries.Crashes(), list(points)

    async def attempt():
        for point in range(left[0] + 1 if left else 100):
            crashes.reach(point)
        if left:
            left.pop(0)
            raise RankGroupLost("a rank died")

    try:
        asyncio.run(retries.Retrier(lambda *_, **__: None).run(attempt, crashes))
    except ApiError as error:
        return error.code, len(points) - len(left)
    return "done", len(points) + 1


@pytest.mark.parametrize(
    ("points", "outcome"),
    [
        ([30, 60, 90], ("done", 4)),
        ([30, 30, 31, 31, 30, 29], ("done", 7)),
        (range(1, 40), ("done", 40)),
        ([30, 30, 30], ("crashed", 3)),
        ([30, 0, 30, 30], ("crashed", 4)),
        (range(50, 20, -1), ("crashed", 10)),
    ],
)
def test_progress_forgives_crashes_but_the_same_step_may_crash_only_three_times(points, outcome):
    assert crashing_at(points) == outcome
