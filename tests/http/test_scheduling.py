"""The queue's bound, cancelling, deadlines and progress. tests/service/jobs runs these on Ray too."""

import contextlib
import json

from tests.http.calls import (
    SMALL,
    clips_in_progress,
    completed,
    ended,
    events,
    job_when,
    make_clip,
    raw_post,
    submit,
    until,
)
from tests.service.jobs.helpers import MAX_QUEUE, holding, notes

ENDLESS = {**SMALL, "prompt": "slowstep", "steps": 1000}


def assert_denoiser_is_free(service):
    """A clip of low priority waits for any run that is left, so that run would take more steps."""
    until(lambda: not clips_in_progress(service))
    make_clip(service, **SMALL, priority="low")
    steps = len(notes(service, "step"))
    make_clip(service, **SMALL, priority="low")
    assert len(notes(service, "step")) == steps < ENDLESS["steps"]


def test_a_full_queue_refuses_and_delete_frees_it(stunts):
    jobs = []
    with holding(stunts, "step-1"):
        while (answer := stunts.http.post("/v1/videos", json=ENDLESS)).status_code == 200:
            jobs.append(answer.json())
        assert (answer.status_code, answer.headers["Retry-After"]) == (429, "5")
        assert MAX_QUEUE <= len(jobs) <= stunts.ingress_replicas * MAX_QUEUE  # each has a queue
        until(lambda: notes(stunts, "step-1"))
        listed = stunts.http.get("/v1/videos", params={"limit": len(jobs)}).json()["data"]
        assert sum(job["status"] == "queued" for job in listed) >= len(jobs) - 1
    for job in reversed(jobs):
        assert stunts.http.delete(f"/v1/videos/{job['id']}").json()["deleted"]
    assert_denoiser_is_free(stunts)


def test_a_disconnect_stops_the_steps(stunts):
    with raw_post(stunts, "/v1/clips", json.dumps(ENDLESS)):
        until(lambda: notes(stunts, "step"))
    assert_denoiser_is_free(stunts)


def test_a_large_body_is_refused_before_it_is_sent(stunts):
    with raw_post(stunts, "/v1/videos", length=999_999_999) as client:
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_deadline_ends_a_request_and_a_job(stunts):
    soon = {"X-Deadline-Seconds": "0.6"}
    for route in ("/v1/clips", "/v1/images/generations"):
        assert stunts.http.post(route, json=ENDLESS | {"num_frames": 1}, headers=soon).status_code == 504
    assert ended(stunts, submit(stunts, headers=soon, **ENDLESS))["error"]["code"] == "deadline_exceeded"
    assert_denoiser_is_free(stunts)


def test_a_request_decodes_while_another_denoises(stunts):
    """With the VAE held under one request, the next still gets through the denoiser."""
    with holding(stunts, "decode"):
        jobs = [submit(stunts)]
        until(lambda: notes(stunts, "decode"))
        jobs.append(submit(stunts))
        for job in jobs:
            assert job_when(stunts, job, lambda now: now["stage"] == "vae_decode")["status"] == "in_progress"
        assert stunts.http.get("/health").status_code == 200
    assert all(completed(stunts, job)["video_bytes"] for job in jobs)


def test_either_replica_streams_a_jobs_events(stunts):
    """Serve spreads the streams over the ingress replicas, of which only one holds the job."""
    with contextlib.ExitStack() as cleanup:
        holds = {step: cleanup.enter_context(contextlib.ExitStack()) for step in (1, 2, 3)}
        for step, hold in holds.items():
            hold.enter_context(holding(stunts, f"step-{step}"))
        job = submit(stunts, "slowstep", steps=4)  # slow enough for a preview at every step
        previews = {events(stunts, job): set() for _ in range(6)}
        for step, hold in holds.items():
            for stream, seen in previews.items():
                seen.add(next(event["preview"] for event in stream if event["step"] == step))
            hold.close()
    for stream, seen in previews.items():
        assert list(stream)[-1]["status"] == "completed" and len(seen - {None}) == 3
