import contextlib
import secrets

import pytest

from reelserve.ports import free_port
from tests.http.calls import SMALL, health_when, make_idle, until
from tests.service.jobs.helpers import (
    EVERY_STEP_S,
    MAX_QUEUE,
    METRICS_EVERY_S,
    STUNTS_ENV,
    clear_notes,
    stunt_config,
)
from tests.service.jobs.probes import scratch_folders
from tests.service.support import OnDemand, processes_named, running

DEPLOYMENTS = [
    {"name": "Ingress", "num_replicas": 2},
    {"name": "Vlm", "autoscaling_config": {"min_replicas": 0}},  # stays valid with `vlm: null`
]


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    """Every start has the same data folder."""
    folder, token = tmp_path_factory.mktemp("stunts"), secrets.token_hex(32)
    env = STUNTS_ENV | {"REELSERVE_API_KEYS": "ann,bob"}
    env |= {"RAY_metrics_report_interval_ms": str(METRICS_EVERY_S * 1000)}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}

    @contextlib.contextmanager
    def start(**model):
        config = stunt_config(
            folder,
            DEPLOYMENTS,
            {"cfg_parallel": 2, "shard_weights": True, **model},
            max_queue=MAX_QUEUE,
            lease_s=5,
            checkpoint_every_s=EVERY_STEP_S,
        )
        port = free_port()
        with running(config, env, "ann", _metrics_export_port=port) as service:
            service.notes, service.metrics = folder, (f"http://127.0.0.1:{port}/metrics", token)
            service.ingress_replicas = 2
            yield service

    with OnDemand(start) as service:
        yield service


@pytest.fixture
def stunts(shared):
    """Two ranks with sharded weights, two ingress replicas, and the keys "ann" and "bob". Whole and idle."""
    service = shared.get()
    until(lambda: len(scratch_folders(service)) == 2)
    make_idle(service)
    # /health may answer from before the last test's fault, so a clip has to get through as well.
    until(lambda: service.http.post("/v1/clips", json={"prompt": "red", **SMALL}).status_code == 200)
    health_when(service, 200)
    until(lambda: len(processes_named(service, "Rank")) == 2)
    clear_notes(service)
    return service
