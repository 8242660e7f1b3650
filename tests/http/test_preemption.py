"""Short and urgent requests go ahead of long ones, and change none. tests/service/jobs runs some on Ray."""

import contextlib

from tests.http.calls import SMALL, clips_in_progress, completed, events, job_when, make_clip, submit, until
from tests.service.jobs.helpers import holding, notes

BOB = {"Authorization": "Bearer bob"}
ENDLESS = {"prompt": "slowstep", "steps": 1000}


def view(service, job, headers=None):
    return service.http.get(f"/v1/videos/{job['id']}", headers=headers).json()


def test_another_keys_image_is_served_while_one_key_has_a_full_queue(stunts):
    jobs = []
    while (answer := stunts.http.post("/v1/videos", json=SMALL | ENDLESS)).status_code == 200:
        jobs.append(answer.json())
    until(lambda: notes(stunts, "step"))
    image = stunts.http.post("/v1/images/generations", json={"prompt": "red", "steps": 4}, headers=BOB)
    assert image.status_code == 200
    assert {view(stunts, job)["completed_at"] for job in jobs} == {None}


def test_an_interrupted_clip_is_the_undisturbed_one(stunts):
    fields = {"steps": 12, "acceleration": "fast", "step_dump": True}
    alone = completed(stunts, submit(stunts, "slowstep", **fields))
    with contextlib.ExitStack() as cleanup:
        holds = {step: cleanup.enter_context(contextlib.ExitStack()) for step in (3, 6, 9)}
        for step, hold in holds.items():
            hold.enter_context(holding(stunts, f"step-{step}"))
        job = submit(stunts, "slowstep", **fields)
        for step, hold in holds.items():
            until(lambda: notes(stunts, f"step-{step}"))  # noqa: B023
            short = submit(stunts, seed=step, width=48)
            hold.close()
            completed(stunts, short)
            assert view(stunts, job)["status"] == "in_progress" or step == 9
    job = completed(stunts, job)
    assert (job["video_sha256"], job["warnings"]) == (alone["video_sha256"], alone["warnings"])
    assert "resumed_from_step" not in job["effective"] and len(job["stage_ms"]["denoise_steps"]) == 12
    dumps = {
        stunts.http.get(f"/v1/videos/{each['id']}/content?variant=steps").content for each in (job, alone)
    }
    assert len(dumps) == 1


def test_a_higher_priority_pauses_even_a_shorter_job_and_equal_jobs_keep_their_order(start_stunts):
    service = start_stunts()
    with holding(service, "step-5"):
        with holding(service, "step-1"):
            jobs = [submit(service, "slowstep", steps=5) for _ in range(3)]
            until(lambda: notes(service, "step-1"))
            urgent = submit(service, steps=6, priority="high")
            assert [view(service, job)["queue_position"] for job in (*jobs, urgent)] == [0, 2, 3, 1]
        until(lambda: notes(service, "step-5"))
        paused = job_when(service, jobs[0], lambda now: now["stage"] == "queue")
        assert (paused["status"], paused["queue_position"]) == ("in_progress", 1)
        etas = [view(service, job)["eta_s"] for job in (urgent, *jobs)]
        assert etas == sorted(etas) and etas[0] < etas[-1]
    waits = [job["stage_ms"]["queue"] for job in (completed(service, job) for job in jobs)]
    assert waits[0] < waits[1] < waits[2]
    assert (view(service, urgent)["queue_position"], view(service, urgent)["eta_s"]) == (None, None)


def test_a_waiting_jobs_events_follow_its_place(start_stunts):
    service = start_stunts()
    with holding(service, "step-1"):
        jobs = [submit(service) for _ in range(3)]
        until(lambda: notes(service, "step-1"))
        stream = events(service, jobs[2])
        next(event for event in stream if event["queue_position"] == 2)
        service.http.delete(f"/v1/videos/{jobs[1]['id']}")
        assert next(event for event in stream if event["queue_position"] != 2)["queue_position"] == 1
    assert list(stream)[-1]["status"] == "completed"


def test_a_paused_job_can_be_deleted(start_stunts):
    service = start_stunts()
    with holding(service, "step-1"):
        doomed = submit(service, **ENDLESS)
        until(lambda: notes(service, "step-1"))
        urgent = submit(service, priority="high", **ENDLESS)
    job_when(service, doomed, lambda now: now["status"] == "in_progress" and now["stage"] == "queue")
    service.http.delete(f"/v1/videos/{doomed['id']}")
    service.http.delete(f"/v1/videos/{urgent['id']}")
    until(lambda: not clips_in_progress(service))
    assert make_clip(service, **SMALL)["video_bytes"]


def test_a_short_decode_goes_between_the_chunks_of_a_long_one(start_stunts):
    service = start_stunts()
    long = {"width": 192, "height": 192, "num_frames": 33, "steps": 1}
    expected = make_clip(service, **SMALL | long)["video_sha256"], make_clip(service, **SMALL)["video_sha256"]
    with holding(service, "chunk-4"):
        with holding(service, "chunk-2"):
            job = submit(service, **long)
            until(lambda: notes(service, "chunk-2"))
            short = submit(service)
            job_when(service, short, lambda now: now["stage"] == "vae_decode")
        short = completed(service, short)
    assert (completed(service, job)["video_sha256"], short["video_sha256"]) == expected


def test_a_family_that_cannot_pause_says_so_and_runs_to_its_end(start_stunts, monkeypatch):
    monkeypatch.setattr("tests.service.jobs.stunts.Stunts.pausable", False)
    service = start_stunts(checkpoint_every_s=0.001)
    assert service.http.get("/v1/models").json()["data"][0]["pausable"] is False
    with holding(service, "step-4"):
        with holding(service, "step-1"):
            long = submit(service, "slowstep", steps=5)
            until(lambda: notes(service, "step-1"))
            short = submit(service, priority="high")
        until(lambda: notes(service, "step-4"))
        assert view(service, short)["status"] == "queued"
    assert completed(service, short) and "checkpoint" not in str(completed(service, long)["warnings"])
