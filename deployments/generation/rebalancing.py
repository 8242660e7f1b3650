"""Moves a waiting run to a denoiser replica that has nothing to do.

Every run goes to a replica at once, so that its scheduler and Serve's autoscaler see the whole backlog.
A replica that starts later would get none of it. Serve sends a call to the replica with the shorter queue,
so cancelling a run that has not begun, and sending it again, moves it there.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from deployments.scheduling.ticket import PRIORITIES, Ticket

# A move can miss, because Serve compares only two replicas. If many do, the replica is busy with another
# ingress's runs, so we then try only now and then.
QUICK_TRIES_PER_REPLICA, PAUSE_S = 2, 2


@dataclass(eq=False)
class Placed:
    """Where one call to the denoiser is."""

    ticket: Ticket
    replica: str | None = None  # None until its first event
    begun: bool = False
    move: asyncio.Event = field(default_factory=asyncio.Event)


class Rebalancer:
    def __init__(self, replicas: Callable[[], int]) -> None:
        self._replicas = replicas
        self._placed: list[Placed] = []
        self._moving: Placed | None = None
        self._misses, self._next_move_at = 0, -math.inf

    @contextlib.contextmanager
    def tracking(self, ticket: Ticket) -> Iterator[Placed]:
        self._placed.append(placed := Placed(ticket))
        try:
            yield placed
        finally:
            self._placed.remove(placed)
            if self._moving is placed:
                self._moving = None
            self._misses, self._next_move_at = 0, -math.inf
            self.check()

    def arrived(self, placed: Placed, replica: str, running: bool) -> None:
        placed.replica, placed.begun = replica, placed.begun or running
        if self._moving is placed and (running or not placed.move.is_set()):
            placed.move.clear()
            self._moving = None
            self._misses = 0 if running else self._misses + 1
            if self._misses >= QUICK_TRIES_PER_REPLICA * self._replicas():
                self._next_move_at = time.monotonic() + PAUSE_S
        self.check()

    def check(self) -> None:
        """Asks the most urgent waiting run to move, if a replica has none of this ingress's runs."""
        if self._moving or self._replicas() < 2 or time.monotonic() < self._next_move_at:
            return
        runs_on = Counter(placed.replica for placed in self._placed if placed.replica)
        waiting = [each for each in self._placed if not each.begun and runs_on[each.replica or ""] > 1]
        if waiting and len(runs_on) < self._replicas():
            self._moving = min(
                waiting, key=lambda p: (-PRIORITIES.index(p.ticket.priority), p.ticket.arrived)
            )
            self._moving.move.set()
