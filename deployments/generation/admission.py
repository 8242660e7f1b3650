"""Limits the number of requests in progress, and answers 429 beyond it.

Serve's own limit cannot do this, because it does not count a call that waits for an earlier stage.
"""

import contextlib
from collections.abc import Iterator

from deployments.runtime.errors import ApiError

RETRY_AFTER_S = 5


class Admission:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self.admitted = 0

    @property
    def full(self) -> bool:
        return self.admitted >= self._max_queue

    @property
    def overfull(self) -> bool:
        """The limit for taking over stored jobs. It is higher, so that new requests cannot starve them."""
        return self.admitted >= 2 * self._max_queue

    def check(self) -> None:
        if self.full:
            message = f"the queue is full with {self._max_queue} requests; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": str(RETRY_AFTER_S)})

    @contextlib.contextmanager
    def slot(self, accepted: bool = False) -> Iterator[None]:
        """Counts one request while the block runs. A job that is already `accepted` is never refused."""
        if not accepted:
            self.check()
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1
