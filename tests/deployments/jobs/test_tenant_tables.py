"""Usage, the keys' history and the signing secret, on each database."""

import asyncio
import time
from dataclasses import replace
from datetime import date
from unittest import mock

import pytest

from deployments.jobs.job import Job
from deployments.jobs.signed_urls import SignedUrls, signing_secret
from deployments.jobs.table import DatabaseDown, JobTable
from deployments.runtime.errors import ApiError
from deployments.tenants.key_history import remember_keys
from deployments.tenants.tenant import Tenant, Tenants
from deployments.tenants.usage import UsageMeter
from deployments.tenants.usage_table import read_usage

run = asyncio.run
REQUEST = {"fields": {"model": "m"}}


def used(table, since=date.min, until=date.max):
    return [tuple(row) for row in run(table.transact(lambda c: read_usage(c, ["ann"], since, until)))]


def test_a_job_counts_once_on_the_day_it_arrived_and_outlives_its_row(table):
    job = Job("ann", REQUEST, "key", holder="new", created_at=86399.5)
    assert run(table.add(job)) and not run(table.add(Job("ann", REQUEST, "key")))
    done = replace(job, status="completed", result={"stage_seconds": {"denoise": 1.5}})
    assert not run(table.finish(replace(done, holder="old")))
    assert run(table.finish(done)) and run(table.finish(done))
    run(table.delete_rows(job.id))
    first = date(1970, 1, 1)
    assert used(table, first, first) == [
        ("1970-01-01", "m", "requests", "jobs", 1),
        ("1970-01-01", "m", "seconds", "denoise", 1.5),
    ]
    assert used(table, date(1970, 1, 2)) == []


def test_replicas_add_up_even_if_a_commits_answer_is_lost(connect):
    first, second = JobTable(connect()), JobTable(connect())
    commit = first.transact

    async def commit_and_fail(work):
        await commit(work)
        raise DatabaseDown(ConnectionError())

    async def count(meter):
        with meter.request("ann", "m", "clips") as add_seconds:
            add_seconds({"denoise": 0.25})
        await meter.flush()

    async def scenario():
        meter = UsageMeter(first)
        with mock.patch.object(first, "transact", commit_and_fail), pytest.raises(DatabaseDown):
            await count(meter)
        await count(UsageMeter(second))
        await count(meter)

    with mock.patch("deployments.tenants.usage.time", time=lambda: 0):
        run(scenario())
    assert [row[3:] for row in used(second)] == [("clips", 3), ("denoise", 0.75)]


def test_a_plain_keys_results_follow_it_and_stay_where_it_is_retired(connect):
    def start(plain=(), **named):
        tenants = Tenants([*map(Tenant, plain), *(Tenant(n, n, key_owners=set(k)) for n, k in named.items())])
        remember_keys(connect(), tenants)
        return tenants.of("key").owner

    assert start(a=["key"]) == start(a=[]) == "a"
    assert start(a=[], b=["key"]) == start(a=[], b=[]) == "b"
    assert start(["key"], b=[]) == "key"
    assert start(b=[]) == "former"


def test_a_link_holds_on_every_replica_until_it_expires(connect, monkeypatch):
    first, second = (SignedUrls(signing_secret(connect()), 100) for _ in range(2))

    def link_at(now):
        monkeypatch.setattr(time, "time", lambda: now)
        url = first.add_to({"id": "job", "completed_at": 1000, "clips": [{"index": 0}]}, "")["signed_url"]
        return [pair.partition("=")[2] for pair in url.partition("?")[2].split("&")]

    link = link_at(1000)
    assert link == link_at(1049) != link_at(1050)
    assert link_at(1099)[1] == "1150" and second.check("job", *link) == 0
    with pytest.raises(ApiError, match="has been changed"):
        SignedUrls(b"another service", 100).check("job", *link)
    assert second.check("job", *link_at(1100)) == 0
    with pytest.raises(ApiError, match="has expired"):
        second.check("job", *link)
