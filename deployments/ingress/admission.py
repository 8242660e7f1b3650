"""Bounds the requests in progress. Serve cannot: it does not count a call that waits for an earlier stage."""

import contextlib
from collections.abc import Iterator

from deployments.ingress.errors import ApiError

RETRY_AFTER_S = 5


class Admission:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._admitted = 0

    @contextlib.contextmanager
    def slot(self) -> Iterator[None]:
        if self._admitted >= self._max_queue:
            message = f"the queue is full with {self._max_queue} requests; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": str(RETRY_AFTER_S)})
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1
