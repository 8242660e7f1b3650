import asyncio
import time
from unittest import mock

import pytest

from deployments.jobs.job import Job
from deployments.jobs.leases import MAX_GRACE_S, Grace

run = asyncio.run
DAY = 86400


def node_clock_off_by(seconds):
    true_time = time.time
    return mock.patch("time.time", lambda: true_time() + seconds)


def test_the_databases_clock_is_unix_time(table):
    assert time.time() - 0.01 <= run(table.clock()) <= time.time() + 0.01


def test_a_nodes_clock_neither_shortens_nor_ends_a_lease(table):
    submitted, claimed = Job("ann", {}, holder="h"), Job("ann", {})
    with node_clock_off_by(-DAY):
        run(table.add(submitted, 3600))
        run(table.add(claimed))
        assert run(table.claim(claimed.id, 3600))
    with node_clock_off_by(DAY):
        assert run(table.claimable()) == [] and run(table.claim(submitted.id, 60)) is None
        assert run(table.mark_deleted("ann", claimed.id)) and run(table.expired(10)) == []


def test_a_node_that_lags_still_takes_an_expired_lease(table):
    run(table.add(job := Job("ann", {}, holder="dead", lease_until=time.time() - 1)))
    with node_clock_off_by(-DAY):
        assert run(table.claimable()) == [job.id] and run(table.claimable(only_released=True)) == []


def seconds_of_grace(grace, start):
    return next(second for second in range(100) if grace.is_over(start + second))


@pytest.mark.parametrize(("lease_s", "expected"), [(2, 2), (10, 10), (3600, MAX_GRACE_S)])
def test_the_grace_follows_a_start_a_failure_a_hang_and_a_jump_of_the_clock(lease_s, expected):
    grace = Grace(lease_s, poll_s=1)
    assert seconds_of_grace(grace, 0) == expected
    assert seconds_of_grace(grace, expected + 1.5) == 0
    grace.restart()
    assert seconds_of_grace(grace, expected + 2) == expected
    assert seconds_of_grace(grace, 2 * expected + 2.1 + lease_s) == expected
    assert seconds_of_grace(grace, -DAY) == expected
