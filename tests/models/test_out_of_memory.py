import pytest

from models import out_of_memory
from models.out_of_memory import RecoveringLimit


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(out_of_memory, "monotonic", lambda: now[0])
    return now


def seconds_held(limit, clock):
    start = clock[0]
    while limit.value < 16:
        clock[0] += 1
    return clock[0] - start


def test_one_shortage_only_ever_lowers_and_holds_once(clock):
    limit = RecoveringLimit(16)
    for value in (8, 2, 4):
        limit.lower_to(value)
    assert (limit.value, seconds_held(limit, clock), limit.value) == (2, 30, 16)


def test_a_shortage_that_keeps_coming_back_is_probed_less_often_until_it_stops(clock):
    limit, held = RecoveringLimit(16), []
    for quiet in (0, 0, 0, 0, 0, 0, 0, 600):
        clock[0] += quiet
        limit.lower_to(8)
        held.append(seconds_held(limit, clock))
    assert held == [30, 60, 120, 240, 480, 600, 600, 30]
