"""Everything that the HTTP app and `generation/` need from wherever the stages run."""

import contextvars
from collections.abc import Generator, Iterable
from typing import Any, Protocol, Self

from deployments.planning.hardware import Node
from deployments.runtime.metrics import Metric

# {"status": "ok" | "idle" | "loading" | "failed", "replicas": int}, with "error" if it failed.
DeploymentState = dict[str, Any]


class Call(Protocol):
    """A method call that has started. Await it, or pass it to another call as an argument."""

    def __await__(self) -> Generator[Any, None, Any]: ...

    def cancel(self) -> object: ...


class Stream(Protocol):
    """A call to an async generator that has started. Its items are kept until they are read."""

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Any: ...

    def cancel(self) -> object: ...


class Handle(Protocol):
    """Calls one deployment's methods, like Serve's `DeploymentHandle`.

    A failed call raises an error of `models.errors` or `deployments.runtime.errors`, never one of Ray's.
    """

    def call(self, method: str, *arguments: Any) -> Call: ...

    def stream(self, method: str, *arguments: Any) -> Stream: ...


class Backend(Protocol):
    dashboard_url: str | None
    http_host: str | None  # the address that the HTTP server listens on, if it is known

    def handle(self, deployment: str) -> Handle: ...

    async def states(self, deployments: Iterable[str], max_age_s: float) -> dict[str, DeploymentState]:
        """The answer may come from a cache that is `max_age_s` old."""

    def replicas(self, deployment: str) -> int:
        """How many replicas were running at the last look. It never waits."""

    async def nodes(self) -> list[Node]:
        """The machines that the stages can run on now."""

    def detached_context(self, route: str = "", request_id: str = "") -> contextvars.Context:
        """A context for a task that must keep running when the current request is cancelled."""

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None: ...
