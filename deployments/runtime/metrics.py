"""The Prometheus metrics. Ray exports them beside Serve's own, with `ray_` before each name.

Serve adds the labels `application`, `deployment` and `replica`. All are recorded by the ingress.
"""

from dataclasses import dataclass
from typing import Protocol

SECONDS_BUCKETS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500]


@dataclass(frozen=True)
class Metric:
    name: str
    kind: str  # "counter", "gauge" or "histogram"
    labels: tuple[str, ...]
    description: str

    @property
    def series(self) -> list[str]:
        """The names that Prometheus sees."""
        endings = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
        return [f"ray_{self.name}{ending}" for ending in endings[self.kind]]


class Record(Protocol):
    """A backend's `record` method."""

    def __call__(self, metric: Metric, value: float = 1, **labels: str) -> None: ...


STAGE_SECONDS = Metric(
    "reelserve_stage_seconds", "histogram", ("model", "stage"), "Time in each stage, `queue` included"
)
STEP_SECONDS = Metric("reelserve_step_seconds", "histogram", ("model",), "Time of one denoising step")
QUEUE_DEPTH = Metric("reelserve_queue_depth", "gauge", (), "Requests and jobs admitted and not finished")
RETRIES = Metric("reelserve_retries", "counter", ("cause",), "Runs repeated after a process died")
PEAK_MEMORY = Metric(
    "reelserve_peak_memory_bytes", "gauge", ("model", "stage"), "A stage's peak memory in its latest run"
)
JOBS = Metric("reelserve_jobs", "counter", ("model", "outcome"), "Jobs completed, failed or cancelled")

ALL = (STAGE_SECONDS, STEP_SECONDS, QUEUE_DEPTH, RETRIES, PEAK_MEMORY, JOBS)
