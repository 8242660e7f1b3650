"""Every read and write of the jobs' tables. Each method is one transaction, off the event loop."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import sqlalchemy as sa

from deployments.jobs.database import THREADS
from deployments.jobs.job import DELETED, FORMAT, ID, UNFINISHED, Job, Kind, new_holder
from deployments.jobs.leases import DatabaseTime, from_now
from deployments.runtime.errors import ApiError
from deployments.tenants.usage_table import add_usage, request_amount, stage_amounts
from deployments.webhooks.outbox import add_event

T = TypeVar("T")
Owner = str | Sequence[str]  # a tenant has several if plain keys were moved into it

# The migrations define the tables; queries need only the names, and which columns are JSON.
_JSON = ("request", "state", "result")
jobs = sa.table(
    "reelserve_jobs",
    *(sa.column(f.name, sa.JSON if f.name in _JSON else None) for f in dataclasses.fields(Job)),
)
# The first frames of unfinished jobs of format 1. Newer jobs keep their inputs in the storage.
pictures = sa.table("reelserve_pictures", sa.column("job"), sa.column("data", sa.LargeBinary))
_unfinished = jobs.c.status.in_(UNFINISHED)
# A PostgreSQL that is read-only, as during a failover, raises InternalError.
_OUTAGES = sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError


class DatabaseDown(ApiError):
    def __init__(self, error: Exception) -> None:
        reason = getattr(error, "orig", error)
        logging.getLogger("ray.serve").warning("The jobs' database failed: %s", reason)
        detail = getattr(reason, "sqlite_errorname", type(reason).__name__)  # the full text names the host
        super().__init__(503, f"the jobs' database is not available ({detail})", code="database_down")


class JobTable:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(THREADS, "database")

    @property
    def engine(self) -> sa.Engine:
        return self._engine

    async def transact(self, work: Callable[[sa.Connection], T]) -> T:
        """For the database's other tables: runs `work` as one transaction. Raises `DatabaseDown`."""
        return await self._run(work)

    def close(self) -> None:
        """Ends the threads and the connections. The next query would open new ones."""
        threads, self._threads = self._threads, ThreadPoolExecutor(THREADS, "database")
        threads.shutdown()
        self._engine.dispose()

    async def reserve(self, job: Job, seconds: float) -> None:
        """Lists the job as deleted until `add`, so that the sweep finds its files if it is never added."""
        hidden = {"status": DELETED, "idempotency_key": None, "expires_at": from_now(seconds)}
        await self._run(lambda connection: connection.execute(jobs.insert().values(vars(job) | hidden)))

    async def add(self, job: Job, lease_s: float | None = None) -> bool:
        """False if the owner has a job with that idempotency key already."""
        lease = {"lease_until": from_now(lease_s)} if lease_s else {}

        def work(connection: sa.Connection) -> bool:
            if job.idempotency_key:  # free the key of an expired job that is not yet removed
                stale = jobs.c.idempotency_key == job.idempotency_key, jobs.c.expires_at <= time.time()
                connection.execute(jobs.update().where(*stale).values(idempotency_key=None))
            if job.request.get("inputs"):
                connection.execute(jobs.delete().where(jobs.c.id == job.id, jobs.c.status == DELETED))
            connection.execute(jobs.insert().values(vars(job) | lease))
            add_usage(connection, request_amount(job.owner, job.created_at, job.model, "jobs"))
            return True

        try:
            return await self._run(work)
        except sa.exc.IntegrityError:
            return False

    async def get(self, owner: Owner, job_id: str) -> Job | None:
        found = ID.fullmatch(job_id) and await self._jobs(_visible(owner).where(jobs.c.id == job_id))
        return found[0] if found else None

    async def get_any(self, job_id: str) -> Job | None:
        """Whoever owns it."""
        return next(iter(await self._jobs(jobs.select().where(jobs.c.id == job_id, _shown()))), None)

    async def by_idempotency_key(self, owner: Owner, key: str, digest: str | None = None) -> Job | None:
        """Two plain keys that are now one tenant may both have used `key`. Then `digest` chooses."""
        found = await self._jobs(_visible(owner).where(jobs.c.idempotency_key == key))
        return max(found, key=lambda job: job.request.get("digest") == digest, default=None)

    async def page(
        self,
        owner: Owner,
        after: str | None,
        limit: int,
        newest_first: bool,
        status: str | None = None,
        running: Collection[Job] = (),
        kind: Kind | None = None,
    ) -> list[Job]:
        """`running` are this replica's copies of its jobs, whose status may not have been stored yet."""
        query = _visible(owner).order_by(jobs.c.id.desc() if newest_first else jobs.c.id).limit(limit)
        if kind:
            query = query.where(jobs.c.kind == kind)
        if status:
            query = query.where(_has_status(status, running))
        if after:
            query = query.where(jobs.c.id < after if newest_first else jobs.c.id > after)
        return await self._jobs(query)

    async def picture_bytes(self, job_id: str) -> int:
        query = sa.select(sa.func.length(pictures.c.data)).where(pictures.c.job == job_id)
        return await self._run(lambda c: c.scalar(query)) or 0

    async def picture(self, job_id: str) -> bytes | None:
        return await self._run(lambda c: c.scalar(sa.select(pictures.c.data).where(pictures.c.job == job_id)))

    async def clock(self) -> float:
        """The database's time. It answers only when a lease could be renewed, not when it can only read."""

        def work(connection: sa.Connection) -> float:
            connection.execute(jobs.update().where(sa.false()).values(lease_until=0))
            return connection.execute(sa.select(DatabaseTime())).scalar_one()

        return await self._run(work)

    async def claimable(self, only_released: bool = False) -> list[str]:
        """The unfinished jobs whose lease has run out or was given up, oldest first."""
        query = sa.select(jobs.c.id).where(_claimable()).order_by(jobs.c.id)
        if only_released:
            query = query.where(jobs.c.holder.is_(None))
        return await self._run(lambda connection: list(connection.scalars(query)))

    async def unfinished(self) -> list[Job]:
        return await self._jobs(jobs.select().where(_unfinished, jobs.c.format <= FORMAT))

    async def unfinished_owners(self) -> dict[str, str]:
        """By job id."""
        query = sa.select(jobs.c.id, jobs.c.owner).where(_unfinished)
        return await self._run(lambda connection: {row.id: row.owner for row in connection.execute(query)})

    async def claim(self, job_id: str, lease_s: float) -> Job | None:
        """Of several replicas that try at once, one gets the job."""
        change = jobs.update().where(jobs.c.id == job_id, _claimable()).returning(*jobs.c)
        claimed = await self._jobs(change.values(holder=new_holder(), lease_until=from_now(lease_s)))
        return next(iter(claimed), None)

    async def write(self, changes: Mapping[str, Mapping[str, Any]]) -> set[str]:
        """Applies `changes`, column values by holder. Returns the holders that still have their lease."""

        def work(connection: sa.Connection) -> set[str]:
            for holder, values in sorted(changes.items()):
                if values:
                    connection.execute(
                        jobs.update().where(_unfinished, jobs.c.holder == holder).values(values)
                    )
            held = sa.select(jobs.c.holder).where(_unfinished, jobs.c.holder.in_(changes))
            return set(connection.scalars(held))

        return await self._run(work)

    async def finish(self, job: Job) -> bool:
        """False if the job has been deleted or taken over."""
        names = "status", "state", "result", "completed_at", "expires_at"
        mine = jobs.c.id == job.id, jobs.c.holder == job.holder, jobs.c.status != DELETED
        used = stage_amounts(job.owner, job.created_at, job.model, job.result.get("stage_seconds", {}))

        def work(connection: sa.Connection) -> bool:
            # This runs again if a commit's answer is lost, and must not add the usage or the event twice.
            if connection.execute(jobs.update().where(*mine, _unfinished).values(status=job.status)).rowcount:
                add_usage(connection, used)
                add_event(connection, job)
            if not connection.execute(
                jobs.update().where(*mine).values({n: vars(job)[n] for n in names})
            ).rowcount:
                return False
            connection.execute(pictures.delete().where(pictures.c.job == job.id))
            return True

        return await self._run(work)

    async def mark_deleted(self, owner: Owner, job_id: str, only_unfinished: bool = False) -> Job | None:
        """Hides the job. Call `delete_rows` once its files are removed."""
        if not ID.fullmatch(job_id):
            return None
        change = jobs.update().where(jobs.c.id == job_id, _shown_to(owner)).returning(*jobs.c)
        if only_unfinished:
            change = change.where(_unfinished)
        # Its holder may still be storing a file, so the sweep removes files again after the lease ends.
        hidden = change.values(status=DELETED, idempotency_key=None, expires_at=jobs.c.lease_until)
        return next(iter(await self._jobs(hidden)), None)

    async def expired(self, limit: int, but: Collection[str] = ()) -> list[Job]:
        deleted = jobs.c.status == DELETED  # it expires with its lease, so by the database's clock
        over = sa.or_(
            deleted & (jobs.c.expires_at <= DatabaseTime()), ~deleted & (jobs.c.expires_at <= time.time())
        )
        due = over, jobs.c.format <= FORMAT, jobs.c.id.not_in(but)
        return await self._jobs(jobs.select().where(*due).limit(limit))

    async def delete_rows(self, job_id: str) -> None:
        def work(connection: sa.Connection) -> None:
            connection.execute(jobs.delete().where(jobs.c.id == job_id))
            connection.execute(pictures.delete().where(pictures.c.job == job_id))

        await self._run(work)

    async def _jobs(self, statement: sa.Executable) -> list[Job]:
        return await self._run(lambda c: [Job(**row) for row in c.execute(statement).mappings()])

    async def _run(self, work: Callable[[sa.Connection], T]) -> T:
        def transaction() -> T:
            with self._engine.begin() as connection:
                return work(connection)

        try:
            return await asyncio.wrap_future(self._threads.submit(transaction))
        except _OUTAGES as error:
            raise DatabaseDown(error) from None


def _shown() -> sa.ColumnElement[bool]:
    fresh = jobs.c.expires_at.is_(None) | (jobs.c.expires_at > time.time())
    return sa.and_(jobs.c.status != DELETED, jobs.c.format <= FORMAT, fresh)


def _shown_to(owner: Owner) -> sa.ColumnElement[bool]:
    return jobs.c.owner.in_([owner] if isinstance(owner, str) else owner) & _shown()


def _has_status(status: str, running: Collection[Job]) -> sa.ColumnElement[bool]:
    if status not in UNFINISHED:
        return jobs.c.status == status
    here = jobs.c.id.in_([job.id for job in running if job.status == status])
    elsewhere = (jobs.c.status == status) & jobs.c.id.not_in([job.id for job in running])
    return _unfinished & (here | elsewhere)


def _visible(owner: Owner) -> sa.Select[Any]:
    return jobs.select().where(_shown_to(owner))


def _claimable() -> sa.ColumnElement[bool]:
    return sa.and_(_unfinished, jobs.c.lease_until < DatabaseTime(), jobs.c.format <= FORMAT)
