"""Checks a job's `webhook_url`, and delivers the events that are due."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import httpx

from deployments.jobs.table import DatabaseDown, JobTable
from deployments.media.sources import MediaFetcher
from deployments.settings.vlm import MediaSettings
from deployments.webhooks import outbox
from deployments.webhooks.outbox import Event
from deployments.webhooks.signing import SECRET_ENV, read_key, signed_headers
from models.errors import Refused

logger = logging.getLogger("ray.serve")

POLL_S = 0.5
# The first attempt is short, so that the second begins within 10 s even if the receiver hangs.
FIRST_TIMEOUT_S, TIMEOUT_S = 5, 15
LEASE_MARGIN_S = 5  # to store an attempt's outcome, before another replica may try
RETRY_AFTER_S = (2, 10, 30, 120, 600, 1800, 3600, 2 * 3600, 4 * 3600, 8 * 3600, 9 * 3600)
MAX_ATTEMPTS_AT_ONCE, MAX_PER_RECEIVER = 256, 16


class WebhookSender:
    def __init__(self, table: JobTable, media: MediaSettings) -> None:
        self._table, self._key = table, read_key()
        self._fetcher = MediaFetcher(media, self._resolve)
        # A look-up cannot be cancelled, so a slow name server must not get the threads that routes use.
        self._lookups = ThreadPoolExecutor(2 * MAX_PER_RECEIVER, "webhook-dns")
        self._attempts: dict[asyncio.Task[None], Event] = {}

    async def check(self, url: str) -> None:
        """Refuses a `webhook_url` that could not be delivered to. It does not connect."""
        try:
            if self._key is None:
                raise Refused(
                    f"this service sends no webhooks, because {SECRET_ENV} is not set where it runs"
                )
            async with asyncio.timeout(FIRST_TIMEOUT_S):
                await self._fetcher.allowed_addresses(httpx.URL(url))
        except Refused as reason:
            raise Refused(f"webhook_url: {reason}", "webhook_url") from None
        except (httpx.InvalidURL, ValueError):
            message = "webhook_url must be an http or https URL, such as https://example.com/hook"
            raise Refused(message, "webhook_url") from None
        except OSError:
            raise Refused("webhook_url: the address of its host cannot be found", "webhook_url") from None

    @contextlib.asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        """Without a secret, events stay in the database for a replica that has one."""
        polling = [asyncio.create_task(self._poll(self._key))] if self._key else []
        yield
        tasks = [*polling, *self._attempts]  # an attempt that is cut short is made again after its lease
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._lookups.shutdown(wait=False, cancel_futures=True)

    async def _poll(self, key: bytes) -> None:
        while True:
            try:
                while await self._begin_attempts(key):
                    pass
            except DatabaseDown:
                await asyncio.sleep(POLL_S)
            except Exception:
                logger.exception("Looking for webhook events failed; it will be tried again")
            await asyncio.sleep(POLL_S)

    async def _begin_attempts(self, key: bytes) -> bool:
        """False if there is no event to begin, or no room for one."""
        load = Counter(event.receiver for event in self._attempts.values())
        busy = [receiver for receiver, count in load.items() if count >= MAX_PER_RECEIVER]
        room = MAX_ATTEMPTS_AT_ONCE - load.total()
        due = await self._table.transact(lambda connection: outbox.due_events(connection, room, busy))
        for event in due:
            if load[event.receiver] >= MAX_PER_RECEIVER:
                continue
            timeout_s = TIMEOUT_S if event.attempts else FIRST_TIMEOUT_S
            claim = functools.partial(outbox.claim, event=event, lease_s=timeout_s + LEASE_MARGIN_S)
            if claimed := await self._table.transact(claim):
                load[event.receiver] += 1
                task = asyncio.create_task(self._attempt(key, claimed, timeout_s))
                self._attempts[task] = claimed
                task.add_done_callback(self._attempts.pop)
        return bool(due)

    async def _attempt(self, key: bytes, event: Event, timeout_s: float) -> None:
        try:
            status = await self._post(key, event, timeout_s)
            outcome = f"it answered {status}"
        except Exception as error:  # whatever a receiver causes, it counts as one failed attempt
            status, outcome = 0, str(error)[:200] or type(error).__name__
        record = functools.partial(outbox.remove, event=event)
        # The log names only the receiver, because the rest of a URL often holds a token.
        if httpx.codes.is_success(status):
            logger.info("Webhook %s was delivered to %s", event.id, event.receiver)
        elif status == httpx.codes.GONE or event.attempts > len(RETRY_AFTER_S):
            logger.error("Webhook %s to %s is given up: %s", event.id, event.receiver, outcome)
        else:
            pause_s = RETRY_AFTER_S[event.attempts - 1]
            logger.warning(
                "Webhook %s to %s is retried in %d s: %s", event.id, event.receiver, pause_s, outcome
            )
            record = functools.partial(outbox.postpone, event=event, seconds=pause_s)
        with contextlib.suppress(DatabaseDown):  # the lease then runs out, and the event is sent again
            await self._table.transact(record)

    async def _post(self, key: bytes, event: Event, timeout_s: float) -> int:
        """The answer's status. Its body is never read, and httpx limits the size of its headers."""
        headers = {"Content-Type": "application/json", **signed_headers(key, event.id, event.body)}
        async with (
            asyncio.timeout(timeout_s),
            self._fetcher.request("POST", httpx.URL(event.url), headers, event.body.encode()) as response,
        ):
            return response.status_code

    async def _resolve(self, host: str) -> list[str]:
        look_up = functools.partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        return [str(entry[4][0]) for entry in await asyncio.wrap_future(self._lookups.submit(look_up))]
