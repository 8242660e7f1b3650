"""Limits the number of requests in progress, for each tenant and in all, and answers 429 beyond it.

Serve's own limit cannot do this, because it does not count a call that waits for an earlier stage.

A tenant may use any free place in the queue. Once the queue is full, a tenant is still admitted up to its
equal share of `max_queue`, so none can lock the others out. Those shares add at most another `max_queue`.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from deployments.runtime.errors import ApiError
from deployments.tenants.tenant import EVERYONE, Tenant

RETRY_AFTER_S = 5
TAKEOVER_ROOM = 2  # stored jobs get this multiple of each limit, so that new requests cannot starve them


class Admission:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._by_tenant: Counter[str] = Counter()
        self.admitted = 0

    def may_take_over(self, tenant: Tenant) -> bool:
        return self._refusal(tenant, TAKEOVER_ROOM) is None

    def check(self, tenant: Tenant = EVERYONE) -> None:
        if reason := self._refusal(tenant, 1):
            headers = {"Retry-After": str(RETRY_AFTER_S)}
            raise ApiError(429, f"{reason}; try again shortly", code="queue_full", headers=headers)

    @contextlib.contextmanager
    def slot(self, tenant: Tenant = EVERYONE, accepted: bool = False) -> Iterator[None]:
        """Counts one request while the block runs. A job that is already `accepted` is never refused."""
        if not accepted:
            self.check(tenant)
        self.admitted += 1
        self._by_tenant[tenant.owner] += 1
        try:
            yield
        finally:
            self.admitted -= 1
            self._by_tenant[tenant.owner] -= 1

    def _refusal(self, tenant: Tenant, room: int) -> str | None:
        own = self._by_tenant[tenant.owner]
        if tenant.max_queued and own >= room * tenant.max_queued:
            return f"the queue is full for the tenant {tenant.name}, whose max_queued is {tenant.max_queued}"
        places = max(self._max_queue, tenant.max_queued or 0)
        share = max(1, self._max_queue // tenant.one_of)
        if self.admitted >= room * places and own >= room * share:
            return f"the queue is full with {places} requests"
        return None
