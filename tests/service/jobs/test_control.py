"""Keys, the queue's bound, cancelling, deadlines, stored jobs, logs and metrics."""

import asyncio
import json
import socket
import time

import pytest

from deployments.ingress.middleware.api_keys import owner_of
from deployments.jobs.database import open_database
from deployments.jobs.executor import MAX_STARTS
from deployments.jobs.job import Job
from deployments.jobs.table import JobTable
from deployments.runtime import metrics
from tests.service.jobs.helpers import (
    MAX_QUEUE,
    SMALL,
    completed,
    ended,
    events,
    job_when,
    metric,
    notes,
    submit,
    until,
)
from tests.service.support import make_clip, processes_named

ENDLESS = {**SMALL, "prompt": "slowstep", "steps": 1000}
# A request as release 0.1 stores it. Never change this: every later release must run it.
FORMAT_1 = {
    "fields": {
        **{"model": "stunts", "task": "t2v", "prompt": "a red circle", "width": 32, "height": 32},
        **{"num_frames": 5, "fps": 8.0, "steps": 2, "guidance_scale": 3.0, "seed": 7, "noise_seed": 7},
        **{"audio": False, "lora": {}, "step_dump": False, "acceleration": "exact"},
    },
    **{"n": 1, "checkpoint": "demo", "warnings": [], "metadata": None},
    **{"request_id": "old", "deadline_s": 3600, "digest": None},
}


def assert_denoiser_is_free(service):
    """Behind a thousand slow steps this would pass its deadline."""
    answer = service.http.post(
        "/v1/clips", json={"prompt": "a", **SMALL}, headers={"X-Deadline-Seconds": "60"}
    )
    assert answer.status_code == 200, answer.text
    steps = len(notes(service.notes, "step"))
    time.sleep(0.5)
    assert len(notes(service.notes, "step")) == steps


def test_a_key_sees_only_its_own(stunts):
    job, clip = completed(stunts, submit(stunts)), make_clip(stunts, **SMALL)
    bob, nobody = {"Authorization": "Bearer bob"}, {"Authorization": ""}
    for path in (
        f"/v1/videos/{job['id']}",
        f"/v1/videos/{job['id']}/events",
        job["video_url"],
        clip["video_url"],
    ):
        codes = [stunts.http.get(path, headers=headers).status_code for headers in ({}, bob, nobody)]
        assert codes == [200, 404, 401], path
    assert stunts.http.delete(f"/v1/videos/{job['id']}", headers=bob).status_code == 404
    assert stunts.http.get("/v1/videos", headers=bob).json()["data"] == []
    assert stunts.http.get("/health", headers=nobody).json()["api_keys"] is True
    for path, operations in stunts.http.get("/openapi.json", headers=nobody).json()["paths"].items():
        for method in operations if path.startswith("/v1") else ():
            assert stunts.http.request(method, path, headers=nobody).status_code == 401, path


def test_a_full_queue_refuses_and_delete_frees_it(stunts):
    jobs = []
    while (answer := stunts.http.post("/v1/videos", json=ENDLESS)).status_code == 200:
        jobs.append(answer.json())
    assert (answer.status_code, answer.headers["Retry-After"]) == (429, "5")
    assert MAX_QUEUE <= len(jobs) <= 2 * MAX_QUEUE  # each ingress replica has a queue
    until(lambda: notes(stunts.notes, "step"))
    listed = stunts.http.get("/v1/videos", params={"limit": len(jobs)}).json()["data"]
    assert sum(job["status"] == "queued" for job in listed) >= len(jobs) - 1
    for job in reversed(jobs):
        assert stunts.http.delete(f"/v1/videos/{job['id']}").json()["deleted"]
    time.sleep(1)  # for the other replica to hear of it
    assert_denoiser_is_free(stunts)


def test_a_disconnect_stops_the_steps(stunts):
    body = json.dumps(ENDLESS)
    head = f"POST /v1/clips HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer ann\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", stunts.http.base_url.port)) as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: notes(stunts.notes, "step"))
    assert_denoiser_is_free(stunts)


def test_a_large_body_is_refused_before_it_is_sent(stunts):
    head = "POST /v1/videos HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer ann\r\nContent-Length: 999999999"
    with socket.create_connection(("127.0.0.1", stunts.http.base_url.port), timeout=60) as client:
        client.sendall(f"{head}\r\n\r\n".encode())
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_deadline_ends_a_request_and_a_job(stunts):
    soon = {"X-Deadline-Seconds": "0.6"}
    for route in ("/v1/clips", "/v1/images/generations"):
        assert stunts.http.post(route, json=ENDLESS | {"num_frames": 1}, headers=soon).status_code == 504
    assert ended(stunts, submit(stunts, headers=soon, **ENDLESS))["error"]["code"] == "deadline_exceeded"
    assert_denoiser_is_free(stunts)


def test_a_cancel_at_any_moment_leaves_the_ranks_in_step(stunts):
    """With quick steps, some cancels land while one rank has begun a step and the other has not."""
    ranks = set(processes_named(stunts, "Rank"))
    for k in range(100):
        soon = {"X-Deadline-Seconds": f"{0.06 + k / 2000:.4f}"}
        assert stunts.http.post("/v1/clips", json=ENDLESS | {"prompt": "a"}, headers=soon).status_code == 504
    assert_denoiser_is_free(stunts)
    assert set(processes_named(stunts, "Rank")) == ranks


def test_either_replica_streams_a_jobs_events(stunts):
    job = submit(stunts, "slowstep", steps=16)
    streams = [events(stunts, job) for _ in range(6)]
    for stream in streams:
        assert next(stream)["status"] != "completed"
    for stream in streams:
        *during, last = stream
        assert last["status"] == "completed" and len({event["preview"] for event in during}) > 2


@pytest.fixture
def store(stunts):
    """Stores a job as another service on this database would have."""
    engine = open_database(None, str(stunts.notes / "data"))

    def store(starts=0, checkpoint="demo", **fields):
        request = FORMAT_1 | {"checkpoint": checkpoint, "fields": FORMAT_1["fields"] | fields}
        job = Job(owner_of(b"ann"), request, format=1, starts=starts)
        asyncio.run(JobTable(engine).add(job, None))
        return {"id": job.id}

    yield store
    engine.dispose()


def test_jobs_of_other_services_run_or_say_why_not(stunts, store):
    unserved, unfit = store(model="elsewhere"), store(lora={"ink": 1.0})
    plain, swapped, deadly = store(), store(checkpoint="older"), store(starts=MAX_STARTS)
    expected = make_clip(stunts, "a red circle", fps=8, guidance_scale=3, **SMALL)["video_sha256"]
    assert completed(stunts, plain)["video_sha256"] == expected
    assert completed(stunts, swapped)["warnings"] == [
        "the job was accepted for older, but stunts is now demo"
    ]
    assert "the ingress died 5 times" in ended(stunts, deadly)["error"]["message"]
    for job, said in ((unserved, "no model 'elsewhere'"), (unfit, "no lora 'ink'")):
        now = job_when(stunts, job, lambda now: now["waiting_for"])
        assert now["status"] == "queued" and said in now["waiting_for"]
        assert stunts.http.delete(f"/v1/videos/{job['id']}").status_code == 200


def test_one_request_id_is_in_every_stages_log(stunts):
    job = completed(stunts, submit(stunts, headers={"X-Request-ID": "take-17"}))
    drawn = stunts.http.post("/v1/clips", json={"prompt": "a", **SMALL}).headers["x-request-id"]
    assert job["request_id"] == "take-17"
    logs = stunts.folder / "session_latest/logs/serve"
    for stage in ("Ingress", "TextEncoder", "Denoiser", "VaeDecoder"):
        for name in ("take-17", drawn):
            until(lambda: any(name in log.read_text() for log in logs.glob(f"replica_*{stage}*")), 30)  # noqa: B023


def test_prometheus_has_every_metric(stunts):
    completed(stunts, submit(stunts))
    for each in set(metrics.ALL) - {metrics.RETRIES}:  # the fault tests see that one
        for series in each.series:
            until(lambda: metric(stunts, series) is not None, 60)  # noqa: B023
    assert metric(stunts, metrics.STAGE_SECONDS.series[2], 'stage="denoise"', 'model="stunts"') >= 1
