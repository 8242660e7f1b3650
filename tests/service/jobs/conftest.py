import contextlib
import secrets

import pytest

from reelserve.ports import free_port
from tests.service.jobs.helpers import MAX_QUEUE, SMALL, STUNTS_ENV, stunt_config, until
from tests.service.support import processes_named, running


class Restartable(contextlib.ExitStack):
    """Stands for the current service: two ranks, two ingress replicas, and the keys "ann" and "bob"."""

    def __init__(self, notes):
        super().__init__()
        self.http = None
        self.notes, self.metrics_port, self.ray_token = notes, free_port(), secrets.token_hex(32)

    def begin(self, **model):
        self.close()
        ingress = [{"name": "Ingress", "num_replicas": 2}]
        config = stunt_config(
            self.notes, ingress, {"cfg_parallel": 2, **model}, max_queue=MAX_QUEUE, lease_s=5
        )
        env = STUNTS_ENV | {"REELSERVE_API_KEYS": "ann,bob", "RAY_metrics_report_interval_ms": "2000"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.ray_token}
        self.service = self.enter_context(running(config, env, _metrics_export_port=self.metrics_port))
        self.http = self.service.http
        self.http.headers["Authorization"] = "Bearer ann"

    def __getattr__(self, name):
        return getattr(self.__dict__["service"], name)


@pytest.fixture(scope="package")
def started(tmp_path_factory):
    with Restartable(tmp_path_factory.mktemp("stunts")) as service:
        yield service


@pytest.fixture
def stunts(started):
    """Healthy again after the last test, and with no notes."""
    if started.http is None or started.http.is_closed:
        started.begin()
    # /health may answer from before the last test's fault, so a clip has to get through as well.
    until(lambda: started.http.post("/v1/clips", json={"prompt": "red", **SMALL}).status_code == 200)
    until(lambda: started.http.get("/health").status_code == 200)
    until(lambda: [len(processes_named(started, name)) for name in ("Rank", "Ingress")] == [2, 2])
    for stage in ("text", "step", "decode"):
        (started.notes / stage).unlink(missing_ok=True)
    return started
