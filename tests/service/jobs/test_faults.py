"""Each test really ends a process in the middle of a job."""

import base64
import contextlib
import hashlib
import os
import signal
import sqlite3
from pathlib import Path

import psutil

from deployments.runtime import metrics
from tests.service.jobs.helpers import (
    ROOT,
    SMALL,
    completed,
    ended,
    files_under,
    job_when,
    metric,
    notes,
    submit,
    until,
)
from tests.service.support import make_clip, processes_named

PROMPT = "a red circle moving left"
SLOW = f"{PROMPT} slowstep"
STEPS = 10
PICTURE = base64.b64encode((ROOT / "tests/data/inputs/reference.png").read_bytes()).decode()


def undisturbed(service, **fields):
    """The demo's tokenizer knows none of the stunt words, so any unknown word gives the same pixels."""
    return make_clip(service, f"{PROMPT} calmly", **SMALL | fields)["video_sha256"]


def assert_completes_as(service, job, sha256):
    assert completed(service, job)["video_sha256"] == sha256
    assert hashlib.sha256(service.http.get(f"/v1/videos/{job['id']}/content").content).hexdigest() == sha256


def health_when(service, code):
    return until(lambda: (answer := service.http.get("/health")).status_code == code and answer.json())


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def mid_denoising(service, **fields):
    job = submit(service, SLOW, steps=STEPS, **fields)
    return job_when(service, job, lambda now: now["step"] >= 2)


def test_a_rank(stunts):
    expected, job = undisturbed(stunts, steps=STEPS), mid_denoising(stunts)
    ranks = set(notes(stunts.notes, "step"))
    os.kill(max(ranks), signal.SIGKILL)
    assert health_when(stunts, 503)["stages"]["Denoiser"]["status"] == "loading"
    assert_completes_as(stunts, job, expected)
    assert len(ranks) == 2 and all(map(gone, ranks))
    assert until(lambda: metric(stunts, *metrics.RETRIES.series, 'cause="rank"')) >= 1


def test_a_frozen_rank(stunts):
    expected, job = undisturbed(stunts, steps=STEPS), mid_denoising(stunts)
    frozen = notes(stunts.notes, "step")[0]
    os.kill(frozen, signal.SIGSTOP)
    health_when(stunts, 503)
    assert_completes_as(stunts, job, expected)
    until(lambda: gone(frozen), 30)


def test_the_text_encoder_and_then_the_vae(stunts):
    """At once, so that they restart side by side. The text encoder first fails to load again."""
    expected = undisturbed(stunts)
    decoding = submit(stunts, f"{PROMPT} slowdecode")
    os.kill(until(lambda: notes(stunts.notes, "decode"))[0], signal.SIGSTOP)
    encoding = submit(stunts, f"{PROMPT} slowtext")
    text_encoder = until(lambda: notes(stunts.notes, "text"))[0]
    (stunts.notes / "broken").touch()
    try:
        os.kill(text_encoder, signal.SIGKILL)
        os.kill(notes(stunts.notes, "decode")[0], signal.SIGKILL)
        health_when(stunts, 503)
        waiting = stunts.http.post("/v1/clips", json={"prompt": PROMPT})  # sent before the load has failed
        assert waiting.status_code == 503 and "weights are broken" in waiting.json()["error"]
        assert "weights are broken" in health_when(stunts, 500)["error"]
        assert (
            "weights are broken" in job_when(stunts, encoding, lambda now: now["waiting_for"])["waiting_for"]
        )
        refused = stunts.http.post("/v1/videos", json={"prompt": PROMPT})
        assert refused.status_code == 503 and refused.headers["Retry-After"]
    finally:
        (stunts.notes / "broken").unlink()
    for job in (decoding, encoding):
        assert_completes_as(stunts, job, expected)


def holder_of_a_job(service):
    """The ingress replica with a run in the scratch folder that it has locked."""
    for process in processes_named(service, "Ingress"):
        locks = [Path(file.path) for file in process.open_files() if file.path.endswith("/lock")]
        if any(path.is_dir() for lock in locks for path in lock.parent.iterdir()):
            return process


def test_an_ingress_replica(stunts):
    expected = undisturbed(stunts, steps=STEPS, image=PICTURE)
    job = mid_denoising(stunts, image=PICTURE)
    holder_of_a_job(stunts).kill()
    assert_completes_as(stunts, job, expected)
    assert len(files_under(stunts.notes / "data/videos" / job["id"])) == 1
    until(lambda: health_when(stunts, 200) and len(processes_named(stunts, "Ingress")) == 2)


def test_a_job_that_always_crashes_fails_alone(stunts):
    expected = undisturbed(stunts)
    poison, behind = submit(stunts, "crash"), submit(stunts, f"{PROMPT} calmly")
    error = ended(stunts, poison)["error"]
    assert error["code"] == "crashed" and "3 times, last because a rank" in error["message"]
    assert_completes_as(stunts, behind, expected)


def test_out_of_memory_and_a_full_disk_fail_one_job_and_leave_no_file(stunts):
    data, ranks = stunts.notes / "data", {rank.pid for rank in processes_named(stunts, "Rank")}
    before = files_under(data / "videos")
    assert "ran out of memory" in ended(stunts, submit(stunts, "huge"))["error"]["message"]

    # The kernel stops a write past this limit just as it does on a full disk. Only the dump is that large.
    replicas, limit = processes_named(stunts, "Ingress"), psutil.RLIMIT_FSIZE
    for replica in replicas:
        replica.rlimit(limit, (6 * 2**20, psutil.RLIM_INFINITY))
    try:
        large = {"width": 192, "height": 160, "num_frames": 17, "steps": 100, "guidance_scale": 1}
        job = ended(stunts, submit(stunts, step_dump=True, acceleration="fastest", **large))
        assert job["error"]["code"] == "disk_full"
        assert files_under(data / "videos") == before and not files_under(data / "scratch")
        completed(stunts, submit(stunts))
    finally:
        for replica in replicas:
            replica.rlimit(limit, (psutil.RLIM_INFINITY,) * 2)
    assert {rank.pid for rank in processes_named(stunts, "Rank")} == ranks


def test_everything_at_once_and_a_restart_with_other_defaults(stunts):
    expected = undisturbed(stunts, steps=STEPS), undisturbed(stunts, image=PICTURE)
    done, running = completed(stunts, submit(stunts)), mid_denoising(stunts)
    queued = submit(stunts, f"{PROMPT} calmly", image=PICTURE, headers={"Idempotency-Key": "once"})
    for process in [*stunts.processes(), stunts.process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()

    stunts.begin(defaults={"guidance_scale": 6, "fps": 24})
    for job, sha256 in zip((running, queued, done), (*expected, done["video_sha256"]), strict=True):
        assert_completes_as(stunts, job, sha256)
    again = submit(stunts, f"{PROMPT} calmly", image=PICTURE, headers={"Idempotency-Key": "once"})
    assert again["id"] == queued["id"]
    assert not files_under(stunts.notes / "data/scratch")


def test_stopping_the_service_fails_no_job(stunts):
    """The stages go down under the jobs, which must not take that for a fault of their own."""
    jobs = [submit(stunts, SLOW, steps=1000) for _ in range(3)]
    until(lambda: notes(stunts.notes, "step"))
    stunts.close()
    with contextlib.closing(sqlite3.connect(stunts.notes / "data/jobs.sqlite")) as database, database:
        for job in jobs:
            [(status,)] = database.execute(
                "DELETE FROM reelserve_jobs WHERE id = ? RETURNING status", [job["id"]]
            )
            assert status in ("queued", "in_progress")
