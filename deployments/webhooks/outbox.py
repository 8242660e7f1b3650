"""The queries on the table of undelivered events. Each runs inside its caller's transaction."""

import dataclasses
import json
from collections.abc import Collection
from dataclasses import dataclass

import httpx
import sqlalchemy as sa

from deployments.jobs.job import Job
from deployments.jobs.leases import DatabaseTime, from_now


@dataclass(frozen=True)
class Event:
    id: str
    url: str
    receiver: str  # the URL's host and port
    body: str
    attempts: int = 0  # how many have begun. A replica may change the row only during the latest
    due_at: float = 0  # by the database's clock. During an attempt, when another replica may take over


events = sa.table("reelserve_webhooks", *(sa.column(field.name) for field in dataclasses.fields(Event)))
_due = events.c.due_at <= DatabaseTime()


def add_event(connection: sa.Connection, job: Job) -> None:
    """Records that `job` has ended, if it has a webhook."""
    if not (url := job.request.get("webhook_url")):
        return
    event_id = f"evt_{job.id.removeprefix('video_')}"
    body = {
        "id": event_id,
        "object": "event",
        "created_at": int(job.completed_at or 0),
        "type": f"video.{job.status}",
        "data": {"id": job.id},
    }
    event = Event(event_id, url, httpx.URL(url).netloc.decode(), json.dumps(body))
    connection.execute(events.insert().values(vars(event)))


def due_events(connection: sa.Connection, limit: int, busy_receivers: Collection[str]) -> list[Event]:
    """Those that have failed least come first, so that new events pass those of a dead receiver."""
    query = events.select().where(_due, events.c.receiver.not_in(busy_receivers))
    rows = connection.execute(query.order_by(events.c.attempts, events.c.id).limit(limit))
    return [Event(**row) for row in rows.mappings()]


def claim(connection: sa.Connection, event: Event, lease_s: float) -> Event | None:
    """Begins an attempt. Of several replicas that try at once, one gets the event."""
    change = events.update().where(_unchanged(event), _due).returning(*events.c)
    row = connection.execute(change.values(attempts=event.attempts + 1, due_at=from_now(lease_s))).first()
    return Event(*row) if row else None


def postpone(connection: sa.Connection, event: Event, seconds: float) -> None:
    connection.execute(events.update().where(_unchanged(event)).values(due_at=from_now(seconds)))


def remove(connection: sa.Connection, event: Event) -> None:
    connection.execute(events.delete().where(events.c.id == event.id))


def _unchanged(event: Event) -> sa.ColumnElement[bool]:
    return (events.c.id == event.id) & (events.c.attempts == event.attempts)
