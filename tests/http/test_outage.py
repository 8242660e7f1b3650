"""Replicas that share a database which is away for longer than a lease."""

import asyncio
import contextlib
import threading
import time

import pytest
import sqlalchemy as sa

from deployments.jobs.database import open_database
from deployments.jobs.executor import JobExecutor
from deployments.jobs.job import Job
from deployments.jobs.runner import JobRunner
from deployments.jobs.table import JobTable, jobs
from tests.http.calls import completed, job_when, submit, until
from tests.http.test_stored_jobs import FORMAT_1
from tests.servers import needs_postgres, new_database

LEASE_S = 4


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=needs_postgres)])
def shared(request, tmp_path):
    """The replicas' `args`, and the test's own way into their database."""
    url = new_database() if request.param == "postgres" else f"sqlite:///{tmp_path}/jobs.sqlite"
    engine = open_database(url, "")
    yield {"database": url, "lease_s": LEASE_S}, engine
    engine.dispose()


def lease(engine):
    with engine.connect() as connection:
        return connection.execute(sa.select(jobs.c.holder, jobs.c.lease_until).order_by(jobs.c.id)).first()


@contextlib.contextmanager
def writes_blocked(engine):
    lock = "BEGIN IMMEDIATE" if engine.name == "sqlite" else "LOCK reelserve_jobs IN EXCLUSIVE MODE"
    with engine.begin() as connection:
        connection.exec_driver_sql(lock)
        yield


@contextlib.contextmanager
def jobs_kept_running(monkeypatch):
    """Not `holding`: within one process, a replica cannot load its model while another's stage is held."""
    released, store_result = threading.Event(), JobExecutor._store_result

    async def store_when_released(*arguments):
        await asyncio.to_thread(released.wait)
        await store_result(*arguments)

    monkeypatch.setattr(JobExecutor, "_store_result", store_when_released)
    try:
        yield
    finally:
        released.set()


@pytest.mark.parametrize("other_starts", ["before", "after"])
def test_a_live_job_stays_with_its_replica(shared, start_stunts, monkeypatch, other_starts):
    args, engine = shared
    table, renew, may_renew = JobTable(engine), JobRunner._save, True

    async def renew_when_allowed(runner):
        if may_renew:
            await renew(runner)

    monkeypatch.setattr(JobRunner, "_save", renew_when_allowed)
    service = start_stunts(**args)
    with jobs_kept_running(monkeypatch):
        job = submit(service)
        if other_starts == "before":
            start_stunts(**args)
            # The other replica must be past the grace of its own start, which taking this job shows.
            dead = Job("", FORMAT_1 | {"fields": FORMAT_1["fields"] | {"model": "gone"}}, holder="dead")
            asyncio.run(table.add(dead))
            job_when(service, {"id": dead.id}, lambda now: now["waiting_for"])
            asyncio.run(table.delete_rows(dead.id))
        holder = lease(engine).holder
        may_renew = False  # the holder is the last to find that the database is back
        with writes_blocked(engine):
            outage_ends = time.time() + LEASE_S + 0.1
            until(lambda: time.time() > outage_ends)
        assert asyncio.run(table.claimable()) == [job["id"]]

        polls, claimable = [], JobTable.claimable

        async def poll(table, only_released):
            nonlocal may_renew
            found = await claimable(table, only_released)
            # The service that other tests share polls too, in a database of its own.
            if table.engine.url == engine.url and table not in polls:
                polls.append(table)
                may_renew = len(polls) == 2  # once both replicas have had their chance
            return found

        monkeypatch.setattr(JobTable, "claimable", poll)
        if other_starts == "after":
            start_stunts(**args)
        until(lambda: len(polls) == 2 and lease(engine).lease_until > time.time())
        assert lease(engine).holder == holder
    completed(service, job)
    assert lease(engine).holder == holder
    table.close()
