"""Keeps several calls to the service in flight, and hands back their results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class InFlight(Generic[Item, Result]):
    """Iterating yields each item with its future. A caller that stops early finds the rest in `pending`.

    It uses daemon threads, because a `ThreadPoolExecutor` would hold up Ctrl-C until every call returned.
    """

    def __init__(self, call: Callable[[Item], Result], items: Iterable[Item], limit: int) -> None:
        self._call, self._items, self._limit = call, items, limit
        self.pending: deque[tuple[Item, Future[Result]]] = deque()

    def __iter__(self) -> Iterator[tuple[Item, Future[Result]]]:
        for item in self._items:
            future: Future[Result] = Future()
            self.pending.append((item, future))
            threading.Thread(target=self._run, args=(item, future), daemon=True).start()
            if len(self.pending) >= self._limit:
                yield self.pending[0]
                self.pending.popleft()
        while self.pending:
            yield self.pending[0]
            self.pending.popleft()

    def _run(self, item: Item, future: Future[Result]) -> None:
        try:
            future.set_result(self._call(item))
        except BaseException as error:
            future.set_exception(error)
