"""The policy on a made-up clock, on which a step takes as many seconds as it costs."""

import itertools
import random
from collections import Counter

import pytest

from deployments.scheduling.forecast import StageTimes, finish_times
from deployments.scheduling.policy import AGEING_SHARE, Policy, Run
from deployments.scheduling.ticket import PRIORITIES, Ticket

_order = itertools.count()


def run_of(steps, step_s=0.1, tenant="ann", **ticket):
    return Run(Ticket(tenant, arrived=next(_order), **ticket), steps, step_s)


class Stage:
    def __init__(self, *runs):
        self.policy, self.now, self.ended, self.used = Policy(), 0.0, {}, Counter()
        self.add(*runs)

    def add(self, *runs):
        for run in runs:
            self.policy.add(run)

    def step(self):
        run = self.policy.pick()
        run.steps_done, run.step_s = run.steps_done + 1, run.step_cost
        self.now += run.step_s
        self.used[run.ticket.tenant] += run.step_s
        self.policy.charge(run, run.step_s)
        if run.steps_done == run.steps:
            self.policy.remove(run)
            self.ended[run] = self.now
        return run

    def until(self, seconds=float("inf")):
        while self.policy.runs and self.now < seconds:
            self.step()
        return self


@pytest.mark.parametrize("tenant", ["ann", "bob"])
@pytest.mark.parametrize("after_s", [1, 500, 5000])
def test_a_short_run_goes_next_however_long_the_others_have_waited(tenant, after_s):
    stage = Stage(*(run_of(40, 30) for _ in range(50))).until(after_s)
    stage.add(short := run_of(4, 0.1, tenant))
    assert [stage.step() for _ in range(4)] == [short] * 4


def test_priority_comes_before_shares_and_length():
    low, normal = run_of(1, tenant="a", priority="low"), run_of(2, tenant="b")
    high = run_of(50, tenant="c", priority="high")
    assert list(Stage(low, normal, high).until().ended) == [high, normal, low]


def test_tenants_share_by_weight_whatever_their_number_of_jobs():
    runs = [run_of(10_000, tenant="many") for _ in range(20)]
    used = (
        Stage(*runs, run_of(10_000, tenant="one"), run_of(10_000, tenant="heavy", weight=2)).until(400).used
    )
    assert used == pytest.approx({"many": 100, "one": 100, "heavy": 200}, abs=3)


def test_a_tenant_cannot_save_up_time_while_idle_or_at_a_low_priority():
    stage = Stage(run_of(10_000), run_of(10_000, tenant="bob", priority="low")).until(300)
    stage.add(run_of(10_000, tenant="bob"))
    assert stage.until(400).used["bob"] == pytest.approx(50, abs=2)


def test_a_tenant_that_sends_one_run_at_a_time_gets_no_more_than_its_share():
    stage = Stage(run_of(10_000))
    while stage.now < 400:
        if len(stage.policy.runs) == 1:
            stage.add(run_of(1, 5, "bob"))
        stage.step()
    assert stage.used["bob"] == pytest.approx(200, abs=7)


def test_equal_runs_of_a_tenant_end_one_after_another_even_if_a_later_one_began_first():
    runs = [run_of(100) for _ in range(4)]
    stage = Stage(runs[2]).until(0.05)
    stage.add(runs[3], runs[1], runs[0])
    assert list(stage.until().ended) == runs
    assert stage.ended[runs[0]] == pytest.approx(10.1)


@pytest.mark.parametrize("priority", ["normal", "high"])
def test_an_endless_stream_of_short_runs_starves_nobody(priority):
    stage = Stage(long := run_of(20, 5))
    while long not in stage.ended:
        if len(stage.policy.runs) == 1:
            stage.add(run_of(2, priority=priority))
        stage.step()
    assert stage.now == pytest.approx(100 / AGEING_SHARE, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_the_forecast_agrees_with_the_policy(seed, monkeypatch):
    monkeypatch.setattr("deployments.scheduling.policy.AGEING_SHARE", 0)  # the forecast leaves it out
    draw = random.Random(seed)
    weights = {"a": 1, "b": 2, "c": 5}
    runs = [
        run_of(draw.randrange(50, 500), tenant=name, weight=weights[name], priority=draw.choice(PRIORITIES))
        for name in draw.choices(list(weights), k=20)
    ]
    forecast = finish_times(runs, lambda run: run.work_left)
    ended = Stage(*runs).until().ended
    assert forecast == pytest.approx(ended, abs=10)


def test_times_scale_from_the_nearest_size():
    times = StageTimes()
    assert times.estimate("step", 100) is None
    times.record("step", 100, 1)
    times.record("step", 10_000, 500)
    assert [times.estimate("step", volume) for volume in (200, 5000)] == [2, 250]
    assert times.estimate("decode", 100) is None
