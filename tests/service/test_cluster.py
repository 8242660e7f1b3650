"""A head and two worker nodes, on PostgreSQL and S3 where `.ci/services` provides them."""

import contextlib

import psutil
import pytest

from reelserve.launch import Service
from tests import servers
from tests.http.calls import (
    SMALL,
    TIMEOUT_S,
    completed,
    connected,
    health_when,
    job_when,
    make_clip,
    make_idle,
    submit,
    until,
)
from tests.service.jobs.helpers import EVERY_STEP_S, STUNTS_ENV, clear_notes, holding, notes, stunt_config
from tests.service.nodes import cluster_of
from tests.service.support import RAY_TEST_ENV, kill

SCALING = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 3}
QUICKLY = {"upscale_delay_s": 1, "downscale_delay_s": 2, "look_back_period_s": 2, "metrics_interval_s": 0.5}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The service on the head node. The workers join later, so that they hold the denoisers alone."""
    folder = tmp_path_factory.mktemp("cluster")
    remote = {"database": servers.new_database()} if servers.DATABASE else {}
    remote |= servers.new_storage() if servers.S3 else {}
    model = {"gpus": {"text_encoder": 0, "denoiser": 1, "vae_decoder": 0}, "dtype": "fp32", "compile": False}
    blocks = [{"name": "Denoiser", "autoscaling_config": SCALING | QUICKLY}]
    config = stunt_config(
        folder, blocks, model, wait_for_resources=True, checkpoint_every_s=EVERY_STEP_S, **remote
    )
    config["proxy_location"] = "HeadOnly"  # the nodes share one address

    with contextlib.ExitStack() as cleanup:
        nodes = cleanup.enter_context(cluster_of({"num_gpus": 0}))
        service = Service(config, RAY_TEST_ENV | STUNTS_ENV | nodes.env, address=nodes.address)
        service.start()
        cleanup.callback(service.stop)
        cleanup.enter_context(connected(service))
        service.notes, service.args = folder, config["applications"][0]["args"]
        service.nodes, service.workers = nodes, 0
        until(lambda: service.http.get("/v1/models").status_code == 200)
        yield service


@pytest.fixture
def cluster(shared):
    """Idle, with two worker nodes and one denoiser."""
    for _ in range(2 - shared.workers):
        shared.nodes.evaluate("cluster.add_node(num_cpus=2, num_gpus=1, object_store_memory=2**28).node_id")
    shared.workers = 2
    shared.wait_until_healthy(TIMEOUT_S)
    make_idle(shared)
    until(lambda: denoisers(shared) == 1)
    clear_notes(shared)
    return shared


def denoisers(service):
    return service.http.get("/health").json()["stages"]["Denoiser"]["replicas"]


def test_queued_jobs_bring_a_second_denoiser_which_leaves_after_them(cluster):
    with holding(cluster, "step-0"):
        jobs = [submit(cluster) for _ in range(6)]  # all go to the first replica, and have to be moved
        until(lambda: len(set(notes(cluster, "step-0"))) == 2)
        until(lambda: denoisers(cluster) == 2)
    assert len({completed(cluster, job)["video_sha256"] for job in jobs}) == 1
    until(lambda: make_clip(cluster, **SMALL) and denoisers(cluster) == 1)


def test_a_worker_node_dies(cluster):
    expected = make_clip(cluster, **SMALL | {"steps": 4})["video_sha256"]
    with holding(cluster, "step-2"), holding(cluster, "load"):
        job = submit(cluster, steps=4)
        job_when(cluster, job, lambda now: now["step"] == 2)  # so the checkpoint before it is stored
        rank = psutil.Process(until(lambda: notes(cluster, "step-2"))[0])
        node = next(parent for parent in rank.parents() if parent.name() == "raylet")
        kill([node, *node.children(recursive=True)])
        cluster.workers -= 1
        health_when(cluster, 503)
    job = completed(cluster, job)
    assert (job["video_sha256"], job["effective"]["resumed_from_step"]) in [(expected, 1), (expected, 2)]
