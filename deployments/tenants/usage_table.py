"""The table of what each owner has used. A row is one running total: of requests, or of a stage's seconds.

Requests that wait for their result are written in batches, which may be sent again after an outage. So each
ingress has rows of its own, marked with the last batch that was added to them. Jobs need no mark, because
they are counted in the transactions that store and finish them.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from typing import Literal, NamedTuple

import sqlalchemy as sa

from deployments.jobs.database import insert_into

Kind = Literal["clips", "images", "jobs", "chat"]


class Total(NamedTuple):
    owner: str
    day: str
    model: str
    unit: Literal["requests", "seconds"]
    name: str  # the kind of request, or the stage


_KEY = (*Total._fields, "writer")
usage = sa.table("reelserve_usage", *map(sa.column, (*_KEY, "batch", "amount")))


def request_amount(owner: str, arrived: float, model: str, kind: Kind) -> dict[Total, float]:
    return {Total(owner, _day(arrived), model, "requests", kind): 1}


def stage_amounts(owner: str, arrived: float, model: str, seconds: Mapping[str, float]) -> dict[Total, float]:
    return {Total(owner, _day(arrived), model, "seconds", stage): seconds[stage] for stage in seconds}


def add_usage(
    connection: sa.Connection, amounts: Mapping[Total, float], writer: str = "", batch: int = 0
) -> None:
    """Adding one `batch` of a `writer` twice has no effect."""
    for total, amount in sorted(amounts.items()):  # sorted, so that two replicas cannot deadlock
        row = insert_into(usage, connection).values(
            **total._asdict(), writer=writer, batch=batch, amount=amount
        )
        added = {"amount": usage.c.amount + amount, "batch": batch}
        is_new = usage.c.batch < batch if writer else None
        connection.execute(row.on_conflict_do_update(index_elements=_KEY, set_=added, where=is_new))


def read_usage(connection: sa.Connection, owners: Sequence[str], since: date, until: date) -> list[sa.Row]:
    """Rows of day, model, unit, name and amount, in that order. Both ends are included."""
    groups = usage.c.day, usage.c.model, usage.c.unit, usage.c.name
    query = sa.select(*groups, sa.func.sum(usage.c.amount)).group_by(*groups).order_by(*groups)
    wanted = usage.c.owner.in_(owners), usage.c.day.between(since.isoformat(), until.isoformat())
    return list(connection.execute(query.where(*wanted)))


def _day(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()
