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
        after(OutOfMemory(), can_shrink=True)
