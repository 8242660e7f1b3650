"""The backend inside a Serve replica: calls go through deployment handles to other processes."""

import asyncio
import contextlib
import functools
import logging
import math
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from ray import serve
from ray.exceptions import OwnerDiedError, RayError, RayTaskError, TaskCancelledError
from ray.serve import metrics
from ray.serve.exceptions import (
    DeploymentUnavailableError,
    RayServeException,
    ReplicaUnavailableError,
    RequestCancelledError,
)
from ray.serve.handle import DeploymentHandle

from deployments.backends.protocol import DeploymentState
from deployments.planning.cluster import cluster_nodes
from deployments.planning.hardware import Node
from deployments.runtime import ray_private
from deployments.runtime.errors import (
    CallCancelled,
    DiedWhileQueued,
    StageCrashed,
    StageFailed,
    as_stage_error,
)
from deployments.runtime.metrics import SECONDS_BUCKETS, Metric

# While the cached states are younger than STALE_S, a slow controller gets only the short wait.
STALE_S = 1
SHORT_WAIT_S, LONG_WAIT_S = 0.02, 3
# Ray drops a gauge that has not been set for two of its export intervals, which last a second or more.
REPEAT_GAUGES_S = 1


class ServeBackend:
    detached_context = staticmethod(ray_private.detached_context)

    def __init__(self, handles: Mapping[str, DeploymentHandle]) -> None:
        self.dashboard_url, self.http_host = ray_private.dashboard_url(), ray_private.http_host()
        self._handles = handles
        self._application = serve.get_replica_context().app_name
        self._thread = ThreadPoolExecutor(1, "health")  # not the default pool, which uploads can fill
        self._refresh: asyncio.Task[None] | None = None
        self._states: dict[str, DeploymentState] = {}
        self._refreshed_at = -math.inf
        self._gauges: dict[tuple[Metric, frozenset[tuple[str, str]]], float] = {}

    def handle(self, deployment: str) -> "ServeHandle":
        return ServeHandle(self._handles[deployment])

    async def states(self, deployments: Iterable[str], max_age_s: float) -> dict[str, DeploymentState]:
        if (age := time.monotonic() - self._refreshed_at) > max_age_s:
            if self._refresh is None or self._refresh.done():
                self._refresh = asyncio.create_task(self._ask_controller())
            await asyncio.wait([self._refresh], timeout=SHORT_WAIT_S if age < STALE_S else LONG_WAIT_S)
        return {name: self._states.get(name, {"status": "loading", "replicas": 0}) for name in deployments}

    def replicas(self, deployment: str) -> int:
        return self._states.get(deployment, {}).get("replicas", 0)

    async def nodes(self) -> list[Node]:
        return await asyncio.to_thread(cluster_nodes)

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        _exporter(metric)(value, labels)
        if metric.kind == "gauge":
            if not self._gauges:
                asyncio.get_running_loop().call_soon(self._repeat_gauges, context=self.detached_context())
            self._gauges[metric, frozenset(labels.items())] = value

    def _repeat_gauges(self) -> None:
        asyncio.get_running_loop().call_later(REPEAT_GAUGES_S, self._repeat_gauges)
        for (metric, labels), value in self._gauges.items():
            _exporter(metric)(value, dict(labels))

    async def _ask_controller(self) -> None:
        try:
            applications = await asyncio.wrap_future(self._thread.submit(ray_private.applications))
        except Exception as error:  # replicas keep serving while the controller restarts
            return logging.getLogger("ray.serve").warning("Serve's controller did not answer: %s", error)
        deployments = applications.get(self._application, {}).get("deployments", {})
        self._states = {name: _state_of(details) for name, details in deployments.items()}
        self._refreshed_at = time.monotonic()


class ServeHandle:
    def __init__(self, handle: DeploymentHandle) -> None:
        # Serve builds a new handle for each option and method name, so keep them between calls.
        self._with_options = functools.cache(handle.options)

    def call(self, method: str, *arguments: Any) -> "ServeCall":
        return self._start(self._with_options(method_name=method), arguments)

    def stream(self, method: str, *arguments: Any) -> "ServeCall":
        return self._start(self._with_options(method_name=method, stream=True), arguments)

    def _start(self, handle: DeploymentHandle, arguments: Iterable[Any]) -> "ServeCall":
        # Given another call's response, Serve sends its result straight from one replica to the next.
        arguments = [each.response if isinstance(each, ServeCall) else each for each in arguments]
        with translating_ray_errors():
            return ServeCall(handle.remote(*arguments))


class ServeCall:
    """Wraps a `DeploymentResponse` or a `DeploymentResponseGenerator`, to translate its errors."""

    def __init__(self, response: Any) -> None:
        self.response = response

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _result(self) -> Any:
        with translating_ray_errors():
            return await self.response

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with translating_ray_errors():
            return await anext(self.response)

    def cancel(self) -> None:
        # If the call could not be sent, Serve raises that error here again. It would hide the translated one.
        with contextlib.suppress(RayError, RayServeException):
            self.response.cancel()


@contextlib.contextmanager
def translating_ray_errors() -> Iterator[None]:
    try:
        yield
    except DeploymentUnavailableError:
        raise StageFailed from None
    except (RayError, RayServeException) as error:
        raise _translate(error) from error


def _translate(error: BaseException) -> Exception:
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, OwnerDiedError):
        # Ray drops an object when the actor that created it exits; that is not this request's fault.
        return DiedWhileQueued()
    cause = error
    if isinstance(error, RayServeException) and isinstance(error.__cause__, RayError):
        cause = error.__cause__  # this is how Serve reports that the previous stage died
    if isinstance(cause, TaskCancelledError | RequestCancelledError):
        return CallCancelled(cause)
    if isinstance(cause, RayError | ReplicaUnavailableError):
        return StageCrashed(f"a stage died ({type(cause).__name__})")
    return as_stage_error(error)


def cause_in_log(log: str) -> str:
    """The error at the end of one of Serve's status messages, without its traceback."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", log).strip()
    _, ours, cause = plain.rpartition("SetupError: ")
    return " ".join((cause if ours else plain.rpartition("\n")[2]).split())[:1000]


def _state_of(deployment: dict[str, Any]) -> DeploymentState:
    status, message, replicas = deployment["status"], deployment["message"], deployment["replicas"]
    if running := sum(replica["state"] == "RUNNING" for replica in replicas):
        return {"status": "ok", "replicas": running}
    if status == "DEPLOY_FAILED" or ray_private.REPLICA_FAILED_MESSAGE in message:
        return {"status": "failed", "replicas": 0, "error": cause_in_log(message)}
    scaled_to_zero = status == "HEALTHY" and not replicas
    return {"status": "idle" if scaled_to_zero else "loading", "replicas": 0}


@functools.cache
def _exporter(metric: Metric) -> Callable[[float, dict[str, str]], None]:
    """Created on first use, because Serve's own labels exist only inside a replica."""
    if metric.kind == "histogram":
        return metrics.Histogram(metric.name, metric.description, SECONDS_BUCKETS, metric.labels).observe
    if metric.kind == "counter":
        return metrics.Counter(metric.name, metric.description, metric.labels).inc
    return metrics.Gauge(metric.name, metric.description, metric.labels).set
