"""A job goes on from its checkpoint in another service. tests/service/jobs does the same after real kills."""

import contextlib
import errno
import shutil
import sqlite3
from types import SimpleNamespace

import pytest

from deployments.jobs.results import JobFiles
from deployments.jobs.table import JobTable
from reelserve.config import application
from tests.http.calls import completed, files_under, job_when, submit, until
from tests.http.server import serving
from tests.media import png
from tests.service.jobs.helpers import (
    EVERY_STEP_S,
    clear_notes,
    holding,
    notes,
    state_files,
    stored_steps,
    stunt_config,
)

FIELDS = {"steps": 12, "acceleration": "fast", "image": png(32, 32)}


@pytest.fixture
def stunts(start_stunts):
    return start_stunts(checkpoint_every_s=EVERY_STEP_S)


def snapshot(service, folder):
    """The data folder as a power cut would leave it now, once the leases have run out."""
    shutil.copytree(service.notes / "data/videos", folder / "data/videos")
    with contextlib.closing(sqlite3.connect(service.notes / "data/jobs.sqlite")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "data/jobs.sqlite")])
    with contextlib.closing(sqlite3.connect(folder / "data/jobs.sqlite")) as database, database:
        database.execute("UPDATE reelserve_jobs SET lease_until = 0")
    return SimpleNamespace(notes=folder, args={"data_dir": folder / "data"})


def cut_off(service, point, stored, **fields):
    """An undisturbed job, and a snapshot from when it was at `point`."""
    with holding(service, point):
        job = submit(service, "quickstep", **FIELDS | fields)
        until(lambda: notes(service, point) and stored_steps(service, job) == stored)
        copy = snapshot(service, service.notes / "copy")
    return completed(service, job), copy


@contextlib.contextmanager
def restarted(copy, **model):
    with serving(application(stunt_config(copy.notes, model=model, lease_s=2))["args"]) as service:
        service.notes = copy.notes
        try:
            yield service
        finally:
            clear_notes(service)


def new_warning(job, undisturbed):
    (warning,) = set(job["warnings"]) - set(undisturbed["warnings"])
    return warning


def dump_of(service, job):
    return service.http.get(f"/v1/videos/{job['id']}/content?variant=steps").raise_for_status().content


def test_it_goes_on_to_the_same_clip_and_dump_and_its_state_is_removed(stunts):
    whole, copy = cut_off(stunts, "step-5", [5], step_dump=True)
    videos = copy.notes / "data/videos"
    with restarted(copy) as service:
        job = completed(service, whole)
        assert (job["video_sha256"], job["warnings"]) == (whole["video_sha256"], whole["warnings"])
        assert dump_of(service, job) == dump_of(stunts, whole)
        assert (job["effective"]["resumed_from_step"], len(notes(service, "step"))) == (5, 7)
        assert job["stage_ms"]["denoise_steps"][:5] == whole["stage_ms"]["denoise_steps"][:5]
        until(lambda: not any(path.name.startswith("state-") for path in files_under(videos)))
        assert sorted(path.suffix or path.name for path in files_under(videos)) == [
            ".mp4",
            ".safetensors",
            "input-0",
        ]


def test_finished_latents_of_every_clip_outlive_the_service(stunts):
    whole, copy = cut_off(stunts, "decode", [12, 12], n=2)
    with restarted(copy) as service:
        clips = completed(service, whole)["clips"]
        assert [clip["video_sha256"] for clip in clips] == [clip["video_sha256"] for clip in whole["clips"]]
        assert notes(service, "step") == []


@pytest.mark.parametrize("damage", ["cut", "flipped", "dump"])
def test_damaged_state_means_starting_over_with_a_warning(stunts, damage):
    whole, copy = cut_off(stunts, "step-5", [5], step_dump=damage == "dump")
    (path,) = state_files(copy, whole)
    data = path.read_bytes()
    if damage == "dump":
        path.with_stem(f"{path.stem}-2").unlink()
    else:
        path.write_bytes(data[:-9] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    with restarted(copy) as service:
        job = completed(service, whole)
        assert job["video_sha256"] == whole["video_sha256"] and "resumed_from_step" not in job["effective"]
        assert "started over" in new_warning(job, whole) and len(notes(service, "step")) == 12


def test_state_from_other_weights_means_starting_over_with_a_warning(stunts):
    whole, copy = cut_off(stunts, "step-5", [5])
    with restarted(copy, dtype="bf16") as service:
        job = completed(service, whole)
        assert "resumed_from_step" not in job["effective"] and len(notes(service, "step")) == 12
        assert "over" in new_warning(job, whole)


def test_a_paused_job_is_stored_too_and_deleting_it_removes_its_state(start_stunts):
    service = start_stunts(checkpoint_every_s=0.5, lease_s=2)
    with holding(service, "step-2"):
        with holding(service, "step-0"):
            job = submit(service, steps=9)
            until(lambda: notes(service, "step-0"))
            urgent = submit(service, priority="high", steps=3)
        until(lambda: notes(service, "step-2"))
        paused = job_when(service, job, lambda now: now["step"])
        until(lambda: stored_steps(service, job) == [paused["step"]])
        service.http.delete(f"/v1/videos/{job['id']}")
        until(lambda: not state_files(service, job))
    completed(service, urgent)


@pytest.mark.parametrize("taken_over", [False, True])
def test_a_failed_job_frees_its_state_before_the_database_is_written(stunts, monkeypatch, taken_over):
    """A job that another replica has taken over needs its state still."""
    finish, states_at_finish = JobTable.finish, []

    def fill_the_disk(self, job, clips):
        if taken_over:
            with contextlib.closing(sqlite3.connect(stunts.notes / "data/jobs.sqlite")) as database, database:
                database.execute("UPDATE reelserve_jobs SET holder = 'another'")
        raise OSError(errno.ENOSPC, "No space left on device")

    async def note_the_state(self, job):
        states_at_finish.append(len(state_files(stunts, {"id": job.id})))
        return await finish(self, job)

    monkeypatch.setattr(JobFiles, "add", fill_the_disk)
    monkeypatch.setattr(JobTable, "finish", note_the_state)
    with holding(stunts, "step-2"):
        job = submit(stunts, steps=4)
        until(lambda: state_files(stunts, job))
    assert until(lambda: states_at_finish)[0] == (1 if taken_over else 0)


def test_null_stores_no_state(start_stunts):
    service = start_stunts(checkpoint_every_s=None)
    with holding(service, "decode"):
        job = submit(service, n=2)
        until(lambda: notes(service, "decode"))
        assert not state_files(service, job)
