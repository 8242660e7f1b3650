import asyncio
import contextlib
import time
from dataclasses import replace

import pytest
import sqlalchemy as sa

from deployments.jobs.job import Job
from deployments.jobs.table import JobTable
from deployments.settings.service import read_settings
from deployments.webhooks import outbox, sender
from deployments.webhooks.signing import SECRET_ENV, read_key
from models.errors import SetupError
from tests.http.calls import until
from tests.http.receiver import ENDLESS, HANG, LOOPBACK, SECRET, receiving

run = asyncio.run


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setenv(SECRET_ENV, SECRET)
    times = {"POLL_S": 0.02, "RETRY_AFTER_S": (0, 0, 0), "FIRST_TIMEOUT_S": 3600, "TIMEOUT_S": 3600}
    for name, value in times.items():
        monkeypatch.setattr(sender, name, value)


def stored_job(table, url):
    job = Job("ann", {"fields": {"model": "demo"}, "webhook_url": url}, holder="h")
    run(table.add(job))
    return replace(job, status="completed", completed_at=time.time())


def end_job(table, url):
    assert run(table.finish(stored_job(table, url)))


def pending(table):
    with table.engine.connect() as connection:
        return [outbox.Event(*row) for row in connection.execute(outbox.events.select())]


def send(table, done=None, replicas=1, media=LOOPBACK):
    """Runs senders until `done()`, or else until no event is left."""

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(replicas):
                replica = sender.WebhookSender(JobTable(table.engine), read_settings({"media": media}).media)
                await stack.enter_async_context(replica.running(None))
            await asyncio.to_thread(until, done or (lambda: not pending(table)))

    run(main())


def test_an_event_is_stored_once_and_only_with_its_jobs_end(table):
    job = stored_job(table, "http://127.0.0.1/")
    assert not run(table.finish(replace(job, holder="taken over")))
    with pytest.raises((sa.exc.StatementError, TypeError), match="JSON"):  # after the event is written
        run(table.finish(replace(job, result={"not JSON": object()})))
    assert pending(table) == []
    assert run(table.finish(job)) and run(table.finish(job))
    assert len(pending(table)) == 1


def test_replicas_never_send_the_same_attempt(table):
    with receiving(204) as receiver:
        for _ in range(20):
            end_job(table, receiver.url)
        send(table, replicas=3)
    assert len(receiver.calls) == len({call.body for call in receiver.calls}) == 20


@pytest.mark.parametrize(
    ("answers", "attempts"), [((500, 307, 200), 3), ((404,), 4), ((410,), 1), ((ENDLESS,), 1)]
)
def test_it_is_sent_until_accepted_or_given_up_and_never_redirected(table, answers, attempts):
    with receiving(*answers) as receiver:
        end_job(table, receiver.url)
        send(table)
    assert [call.path for call in receiver.calls] == ["/hook?token=t"] * attempts
    assert len({(call.headers["webhook-id"], call.body) for call in receiver.calls}) == 1


def test_a_receiver_that_hangs_is_cut_off(table, monkeypatch):
    monkeypatch.setattr(sender, "FIRST_TIMEOUT_S", 0.2)
    monkeypatch.setattr(sender, "LEASE_MARGIN_S", 3600)
    monkeypatch.setattr(sender, "RETRY_AFTER_S", (10_000,))
    with receiving(HANG) as receiver:
        end_job(table, receiver.url)
        send(table, lambda: pending(table)[0].due_at > time.time() + 9000)
    assert pending(table)[0].attempts == 1


def test_a_receiver_that_hangs_holds_up_no_other(table, monkeypatch):
    monkeypatch.setattr(sender, "MAX_ATTEMPTS_AT_ONCE", 3)
    monkeypatch.setattr(sender, "MAX_PER_RECEIVER", 2)
    with receiving(HANG) as slow, receiving(204) as quick:
        for url in [slow.url] * 5 + [quick.url] * 3:
            end_job(table, url)
        send(table, lambda: len(pending(table)) == 5)
    assert len(quick.calls) == 3 and sum(event.attempts for event in pending(table)) == 2


def test_the_attempt_of_a_replica_that_died_is_made_again_after_its_lease(table):
    with receiving(204) as receiver:
        end_job(table, receiver.url)
        with table.engine.begin() as connection:
            [event] = outbox.due_events(connection, 10, [])
            assert outbox.claim(connection, event, lease_s=0.2)
        send(table)
    assert len(receiver.calls) == 1


def test_the_address_is_checked_again_at_each_attempt(table, caplog):
    with receiving(204) as receiver:
        end_job(table, receiver.url)
        send(table, media={})
    assert receiver.calls == [] and "media.private_networks" in caplog.text and "token" not in caplog.text


@pytest.mark.parametrize("secret", [SECRET.removeprefix("whsec_"), "whsec_c2hvcnQ=", f"{SECRET}!", "whsec_é"])
def test_a_bad_secret_stops_start_up_and_is_not_shown(monkeypatch, secret):
    monkeypatch.setenv(SECRET_ENV, secret)
    with pytest.raises(SetupError, match=f"{SECRET_ENV} must be whsec_") as refusal:
        read_key()
    assert secret not in str(refusal.value)
