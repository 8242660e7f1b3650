"""A head and two worker nodes, on PostgreSQL and S3 where `.ci/services` provides them."""

import contextlib
import hashlib
import time
from pathlib import Path

import httpx
import psutil
import pytest

from deployments.ingress.routes.health import STALE_S
from reelserve.launch import Service
from tests import servers
from tests.service.jobs.helpers import (
    SMALL,
    STUNTS_ENV,
    completed,
    job_when,
    notes,
    stunt_config,
    submit,
    until,
)
from tests.service.nodes import cluster_of
from tests.service.support import make_clip

SCALING = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 3}
QUICKLY = {"upscale_delay_s": 1, "downscale_delay_s": 2, "look_back_period_s": 2, "metrics_interval_s": 0.5}
EXPIRE_AFTER_S = 600


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    remote = {"database": servers.new_database()} if servers.DATABASE else {}
    remote |= servers.new_storage() if servers.S3 else {}
    model = {"gpus": {"text_encoder": 0, "denoiser": 1, "vae_decoder": 0}, "dtype": "fp32", "compile": False}
    blocks = [{"name": "Denoiser", "autoscaling_config": SCALING | QUICKLY}]
    config = stunt_config(
        folder, blocks, model, wait_for_resources=True, expire_after_s=EXPIRE_AFTER_S, **remote
    )
    config["proxy_location"] = "HeadOnly"  # the nodes share one address

    with contextlib.ExitStack() as cleanup:
        nodes = cleanup.enter_context(cluster_of({"num_gpus": 0}))
        service = Service(config, STUNTS_ENV | nodes.env, address=nodes.address)
        service.start()
        cleanup.callback(service.stop)
        service.http = cleanup.enter_context(httpx.Client(base_url=service.url, timeout=300, trust_env=False))
        service.notes, service.args = folder, config["applications"][0]["args"]
        # The workers join once the ingress is up, so that they hold the denoisers alone.
        until(lambda: service.http.get("/v1/models").status_code == 200, 600)
        for _ in range(2):
            nodes.evaluate("cluster.add_node(num_cpus=2, num_gpus=1, object_store_memory=2**28).node_id")
        service.wait_until_healthy(600)
        yield service


def denoisers(service):
    return service.http.get("/health").json()["stages"]["Denoiser"]["replicas"]


def test_queued_jobs_bring_a_second_denoiser_which_leaves_after_them(cluster):
    assert denoisers(cluster) == 1
    jobs = []

    def both_work():
        """Keeps six jobs unfinished: more than a replica takes, so most wait in the queue."""
        listed = cluster.http.get("/v1/videos", params={"limit": 100}).json()["data"]
        if sum(job["completed_at"] is None for job in listed) < 6:
            jobs.append(submit(cluster, "slowstep", steps=6))
        return len(set(notes(cluster.notes, "step"))) == 2

    until(both_work, 400)
    time.sleep(STALE_S)  # /health may answer from a state this old
    assert denoisers(cluster) == 2
    assert len({completed(cluster, job)["video_sha256"] for job in jobs}) == 1
    until(lambda: make_clip(cluster, **SMALL) and denoisers(cluster) == 1)


def test_a_worker_node_dies(cluster):
    expected = make_clip(cluster, "calmly", **SMALL | {"steps": 12})["video_sha256"]
    job = job_when(cluster, submit(cluster, "slowstep", steps=12), lambda now: now["step"] >= 2)
    rank = psutil.Process(notes(cluster.notes, "step")[-1])
    node = next(parent for parent in rank.parents() if parent.name() == "raylet")
    for process in [node, *node.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: cluster.http.get("/health").status_code == 503)
    assert completed(cluster, job)["video_sha256"] == expected


@servers.needs_postgres
@servers.needs_s3
def test_results_are_in_the_bucket_and_nothing_is_on_the_disk(cluster):
    clip, job = make_clip(cluster, **SMALL), completed(cluster, submit(cluster))
    data = servers.s3().cat_file(clip["video_path"])
    assert clip["video_path"].startswith(cluster.args["storage"])
    assert hashlib.sha256(data).hexdigest() == clip["video_sha256"] == job["video_sha256"]
    assert job["expires_at"] - job["completed_at"] == EXPIRE_AFTER_S
    for url in (clip["video_url"], job["video_url"]):
        part = cluster.http.get(url, headers={"Range": "bytes=4-"})
        assert (part.status_code, part.content) == (206, data[4:])
    assert cluster.http.get(f"{job['video_url']}&variant=thumbnail").content[8:12] == b"WEBP"
    assert [path.name for path in Path(cluster.args["data_dir"]).iterdir()] == ["scratch"]

    folder = f"{cluster.args['storage']}/videos/{job['id']}"
    assert len(servers.s3().find(folder)) == 1
    cluster.http.delete(f"/v1/videos/{job['id']}")
    assert servers.s3().find(folder) == []
