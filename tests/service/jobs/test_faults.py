"""Each test really ends a process in the middle of a job."""

import base64
import contextlib
import hashlib
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from deployments.generation.stage_runner import CHECK_EVERY_S
from deployments.runtime import metrics
from reelserve.launch import StartupError
from tests.http.calls import (
    PROMPT,
    SMALL,
    clips_in_progress,
    completed,
    ended,
    files_under,
    health_when,
    job_when,
    make_clip,
    submit,
    until,
)
from tests.service.jobs.helpers import ROOT, holding, notes, stored_steps
from tests.service.jobs.probes import metric, scratch_folders
from tests.service.support import kill, processes_named

STEPS = 4
PICTURE = base64.b64encode((ROOT / "tests/data/inputs/reference.png").read_bytes()).decode()


def undisturbed(service, **fields):
    return make_clip(service, **SMALL | fields)["video_sha256"]


def assert_completes_as(service, job, sha256):
    assert completed(service, job)["video_sha256"] == sha256
    assert hashlib.sha256(service.http.get(f"/v1/videos/{job['id']}/content").content).hexdigest() == sha256


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def mid_denoising(service, **fields):
    """Gives a job, and the process ids of the two ranks that stay in its third step until the block ends."""
    with holding(service, "step-2"):
        job = job_when(service, submit(service, steps=STEPS, **fields), lambda now: now["step"] == 2)
        until(lambda: len(set(notes(service, "step-2"))) == 2 and stored_steps(service, job) == [2])
        yield job, sorted(set(notes(service, "step-2")))


def test_a_rank(stunts):
    expected = undisturbed(stunts, steps=STEPS)
    with mid_denoising(stunts) as (job, ranks), holding(stunts, "load"):
        os.kill(ranks[1], signal.SIGKILL)
        assert health_when(stunts, 503)["stages"]["Denoiser"]["status"] == "loading"
    assert_completes_as(stunts, job, expected)
    wanted = {"cfg_parallel": 2, "shard_weights": True, "resumed_from_step": 2}
    assert completed(stunts, job)["effective"].items() >= wanted.items()
    assert all(map(gone, ranks))
    assert until(lambda: metric(stunts, *metrics.RETRIES.series, 'cause="rank"')) >= 1


def test_a_frozen_rank(stunts):
    expected = undisturbed(stunts, steps=STEPS)
    with holding(stunts, "load"):
        with mid_denoising(stunts) as (job, ranks):
            os.kill(ranks[0], signal.SIGSTOP)
        health_when(stunts, 503)
    assert_completes_as(stunts, job, expected)
    until(lambda: gone(ranks[0]))


def test_the_text_encoder_and_then_the_vae(stunts):
    """At once, so that they restart side by side. The text encoder first fails to load again."""
    expected = undisturbed(stunts, prompt="quickstep"), undisturbed(stunts)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(holding(stunts, "decode"))
        decoding = submit(stunts, "quickstep")
        vae = until(lambda: notes(stunts, "decode"))[0]
        steps = notes(stunts, "step")
        cleanup.enter_context(holding(stunts, "text"))
        encoding = submit(stunts)
        text_encoder = until(lambda: notes(stunts, "text"))[0]

        (stunts.notes / "broken").touch()
        cleanup.callback((stunts.notes / "broken").unlink)
        with ThreadPoolExecutor(1) as pool, holding(stunts, "load"):
            kill(map(psutil.Process, (text_encoder, vae)))
            health_when(stunts, 503)
            waiting = pool.submit(stunts.http.post, "/v1/clips", json={"prompt": PROMPT})
            until(lambda: len(clips_in_progress(stunts)) == 3)  # it is accepted before the load has failed
        assert waiting.result().status_code == 503
        assert "weights are broken" in waiting.result().json()["error"]
        assert "weights are broken" in health_when(stunts, 500)["error"]
        reason = job_when(stunts, encoding, lambda now: now["waiting_for"])["waiting_for"]
        assert "weights are broken" in reason
        time.sleep(CHECK_EVERY_S)  # the other ingress replica's view of the stages may be this old
        refused = stunts.http.post("/v1/videos", json={"prompt": PROMPT})
        assert refused.status_code == 503 and refused.headers["Retry-After"]
    for job, sha256 in zip((decoding, encoding), expected, strict=True):
        assert_completes_as(stunts, job, sha256)
    assert notes(stunts, "step") == steps, "only the decode is done again"


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_an_ingress_replica(stunts, fault):
    expected = undisturbed(stunts, steps=STEPS, image=PICTURE)
    until(lambda: not clips_in_progress(stunts))
    with mid_denoising(stunts, image=PICTURE) as (job, _):
        (run,) = clips_in_progress(stunts)
        (holder,) = [process for process, folder in scratch_folders(stunts).items() if folder == run.parent]
        holder.send_signal(fault)
        until(lambda: gone(holder.pid))
    assert_completes_as(stunts, job, expected)
    assert completed(stunts, job)["effective"]["resumed_from_step"] == 2
    until(lambda: len(files_under(stunts.notes / "data/videos" / job["id"])) == 2)  # the clip and its input
    until(lambda: len(scratch_folders(stunts).keys() - {holder}) == 2)
    health_when(stunts, 200)


def test_a_stalled_download_holds_up_no_other(stunts):
    clip = make_clip(stunts, **SMALL)
    Path(clip["video_path"]).write_bytes(data := os.urandom(24 * 2**20))  # more than the sockets buffer
    with stunts.http.stream("GET", clip["video_url"]) as stalled:
        assert stunts.http.get(clip["video_url"]).content == data
        assert stalled.read() == data


def test_a_job_that_always_crashes_fails_alone(stunts):
    expected = undisturbed(stunts)
    with holding(stunts, "text"):  # so that both are on their way before the first crash
        poison = submit(stunts, "crash")
        until(lambda: notes(stunts, "text"))
        behind = submit(stunts)
    error = ended(stunts, poison)["error"]
    assert error["code"] == "crashed" and "3 times, last because a rank" in error["message"]
    assert_completes_as(stunts, behind, expected)


def test_out_of_memory_and_a_full_disk_fail_one_job_and_leave_no_file(stunts):
    data, ranks = stunts.notes / "data", set(processes_named(stunts, "Rank"))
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
    assert len(ranks) == 2 and set(processes_named(stunts, "Rank")) == ranks


def test_everything_at_once_and_a_restart_with_other_defaults(stunts, shared):
    expected = undisturbed(stunts, steps=STEPS), undisturbed(stunts, image=PICTURE)
    done = completed(stunts, submit(stunts))
    with mid_denoising(stunts) as (running, _):
        queued = submit(stunts, image=PICTURE, headers={"Idempotency-Key": "once"})
        processes = stunts.processes()
        (raylet,) = [
            child for child in psutil.Process(stunts.process.pid).children() if child.name() == "raylet"
        ]
        raylet.kill()
        until(lambda: gone(raylet.pid))
        with pytest.raises(StartupError, match="raylet died"):  # which is how `reelserve up` learns of it
            stunts.check_running()
        kill([*processes, stunts.process])
        shared.stop()

    restarted = shared.get(defaults={"guidance_scale": 6, "fps": 24})
    for job, sha256 in zip((running, queued, done), (*expected, done["video_sha256"]), strict=True):
        assert_completes_as(restarted, job, sha256)
    assert completed(restarted, running)["effective"]["resumed_from_step"] == 2
    assert submit(restarted, image=PICTURE, headers={"Idempotency-Key": "once"})["id"] == queued["id"]
    assert not files_under(restarted.notes / "data/scratch")
    assert undisturbed(restarted, steps=STEPS) != expected[0], "the new defaults change a new request"


def test_stopping_the_service_fails_no_job(stunts, shared):
    """The stages go down under the jobs, which must not take that for a fault of their own."""
    jobs = [submit(stunts, "slowstep", steps=1000) for _ in range(3)]
    until(lambda: notes(stunts, "step"))
    shared.stop()
    with contextlib.closing(sqlite3.connect(stunts.notes / "data/jobs.sqlite")) as database, database:
        delete = "DELETE FROM reelserve_jobs WHERE id = ? RETURNING status"  # or the next start runs them
        statuses = [database.execute(delete, [job["id"]]).fetchall()[0][0] for job in jobs]
    assert set(statuses) <= {"queued", "in_progress"}
