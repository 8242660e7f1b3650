"""The clock that leases run on, and the grace that their holders get after an outage of the database."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

# Long enough for a holder's hung connection to time out and be replaced, however long the lease is.
MAX_GRACE_S = 30


class DatabaseTime(sa.FunctionElement[float]):
    """Unix time in SQL. The nodes' clocks may disagree, but they all see the same database."""

    type = sa.Double()
    inherit_cache = True


@compiles(DatabaseTime, "sqlite")
def _on_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - julianday('1970-01-01')) * 86400)"


@compiles(DatabaseTime, "postgresql")
def _on_postgres(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"  # now() stands still while a transaction waits


def from_now(seconds: float) -> sa.ColumnElement[float]:
    return DatabaseTime() + seconds


class Grace:
    """Says whether an expired lease means that its holder is dead.

    Nobody can renew a lease during an outage. So a replica trusts an expiry only after it has itself seen
    the database work, without a break, for long enough that a live holder would have renewed. A replica
    that has just started has seen nothing, and waits too.
    """

    def __init__(self, lease_s: float, poll_s: float) -> None:
        self._grace_s = min(lease_s, MAX_GRACE_S)
        self._longest_gap_s = poll_s + lease_s / 2  # a lease outlasts any shorter break
        self._last_seen: float | None = None
        self._ends = 0.0

    def restart(self) -> None:
        """Call this when the database fails."""
        self._last_seen = None

    def is_over(self, database_time: float) -> bool:
        """Call this at each poll. A gap means that the database hung, or that its clock jumped."""
        if self._last_seen is None or not 0 <= database_time - self._last_seen <= self._longest_gap_s:
            self._ends = database_time + self._grace_s
        self._last_seen = database_time
        return database_time >= self._ends
