"""Counts the requests that wait for their result. No request waits for the database to be written."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial

from deployments.jobs.table import DatabaseDown, JobTable
from deployments.tenants.usage_table import Kind, Total, add_usage, request_amount, stage_amounts
from models.errors import Refused

PAUSE_S = 0.1  # before a write, so that the answer goes out first and a burst of requests shares one
RETRY_S = 1
SHUTDOWN_S = 5

AddSeconds = Callable[[Mapping[str, float]], None]


class UsageMeter:
    def __init__(self, table: JobTable) -> None:
        self._table, self._writer = table, secrets.token_hex(8)
        self._new: dict[Total, float] = defaultdict(float)
        # A batch never changes once it has been sent: the database may have it even if the write failed.
        self._unconfirmed: dict[Total, float] = {}
        self._batch = 0
        self._changed, self._writing = asyncio.Event(), asyncio.Lock()

    @contextlib.contextmanager
    def request(self, owner: str, model: str, kind: Kind) -> Iterator[AddSeconds]:
        """Counts one request, unless the block refuses it. Yields a function that adds seconds by stage."""
        arrived, refused = time.time(), False
        try:
            yield lambda seconds: self._add(stage_amounts(owner, arrived, model, seconds))
        except Refused:
            refused = True
            raise
        finally:
            if not refused:
                self._add(request_amount(owner, arrived, model, kind))

    async def flush(self) -> None:
        """Stores everything that has been counted so far. Raises `DatabaseDown`."""
        async with self._writing:
            await self._send()
            self._unconfirmed, self._new = self._new, defaultdict(float)
            self._batch += 1
            await self._send()

    @contextlib.asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_flushing())
        yield
        task.cancel()
        try:
            await asyncio.wait_for(self.flush(), SHUTDOWN_S)
        except (DatabaseDown, TimeoutError):
            logging.getLogger("ray.serve").warning("The database is down, so the latest usage is lost")

    def _add(self, amounts: Mapping[Total, float]) -> None:
        for total, amount in amounts.items():
            self._new[total] += amount
        self._changed.set()

    async def _send(self) -> None:
        if amounts := self._unconfirmed:
            await self._table.transact(
                partial(add_usage, amounts=amounts, writer=self._writer, batch=self._batch)
            )
            self._unconfirmed = {}

    async def _keep_flushing(self) -> None:
        while await self._changed.wait():
            await asyncio.sleep(PAUSE_S)
            self._changed.clear()
            try:
                await self.flush()
            except Exception as error:
                if not isinstance(error, DatabaseDown):  # which has logged itself
                    logging.getLogger("ray.serve").exception(
                        "Usage could not be stored; it will be tried again"
                    )
                self._changed.set()
                await asyncio.sleep(RETRY_S)
