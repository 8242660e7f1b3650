"""Today's code opens a data folder that the release wrote."""

import contextlib
import hashlib
import json
import shutil
import sqlite3
import time
from pathlib import Path

import numpy as np
import pytest

from reelserve.config import application, read_config
from tests.compatibility.record import API_KEY, IDEMPOTENCY_KEY, JOB
from tests.http.calls import completed, make_clip
from tests.http.server import serving
from tests.media import frames_of

RELEASE = Path(__file__).with_name("v0.1")
CLIP, FINISHED, UNFINISHED = (
    json.loads((RELEASE / f"{name}.json").read_text()) for name in ("clip", "finished", "unfinished")
)
OTHER_DEFAULTS = {"steps": 3, "guidance_scale": 7, "flow_shift": 6, "fps": 24, "negative_prompt": "blue"}
# Another CPU rounds a few pixels the other way, and H.264 then chooses other blocks.
MIN_PSNR_DB = 38


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The release's config on a copy of its folder, with defaults that its jobs must not pick up."""
    data = shutil.copytree(RELEASE / "data", tmp_path_factory.mktemp("release") / "data")
    with contextlib.closing(sqlite3.connect(data / "jobs.sqlite")) as database, database:
        # This changes nothing, unless this machine's clock is behind the one that wrote the lease.
        database.execute("UPDATE reelserve_jobs SET lease_until = MIN(lease_until, ?)", [time.time()])
    args = application(read_config(RELEASE / "serve_config.yaml"))["args"] | {"data_dir": str(data)}
    args["models"][0]["defaults"] = OTHER_DEFAULTS
    with serving(args, [API_KEY, "another-key"]) as service:
        yield service


def stored(pattern):
    (path,) = (RELEASE / "data").glob(pattern)
    return path.read_bytes()


def download(service, url):
    return service.http.get(url).raise_for_status().content


def psnr_db(video, other):
    error = frames_of(video).astype(float) - frames_of(other)
    return 10 * np.log10(255**2 / max((error**2).mean(), 1e-9))


def test_a_finished_job_has_the_same_answer_and_the_same_bytes(service):
    job = service.http.get(f"/v1/videos/{FINISHED['id']}").json()
    assert {name: job[name] for name in FINISHED} == FINISHED
    video = download(service, FINISHED["video_url"])
    assert video == stored("videos/*/*.mp4")
    assert hashlib.sha256(video).hexdigest() == FINISHED["video_sha256"]


def test_a_finished_job_gives_settings_that_can_be_sent_again(service):
    job = service.http.get(f"/v1/videos/{FINISHED['id']}").json()
    assert (job["kind"], job["route"], job["settings"]["seed"]) == ("clip", "/v1/videos", FINISHED["seed"])
    again = job["settings"] | {"image": JOB["image"]}  # that release did not keep a finished job's picture
    assert service.http.post("/v1/videos/validate", json=again).status_code == 200


def test_a_clip_and_its_dump_have_the_same_bytes(service):
    assert download(service, CLIP["video_url"]) == stored("clips/*.mp4")
    assert download(service, f"/v1/clips/{CLIP['id']}/steps") == stored("clips/*.safetensors")


def test_an_unfinished_job_runs_with_the_values_that_it_was_accepted_with(service):
    job, then = completed(service, UNFINISHED), FINISHED["effective"]
    same = [name for name in then if not name.startswith("peak_memory") and name != "noise_sha256"]
    assert {name: job["effective"][name] for name in same} == {name: then[name] for name in same}
    assert not job["effective"].get("negative_prompt") and job["warnings"] == []
    expected = stored("videos/*/*.mp4")
    assert psnr_db(download(service, job["video_url"]), expected) > MIN_PSNR_DB
    with_new_defaults = download(service, make_clip(service, **JOB)["video_url"])
    assert psnr_db(with_new_defaults, expected) < MIN_PSNR_DB, "the tolerance would let wrong values pass"


def test_its_idempotency_key_still_finds_the_job(service):
    answer = service.http.post("/v1/videos", json=JOB, headers={"Idempotency-Key": IDEMPOTENCY_KEY})
    assert answer.json()["id"] == UNFINISHED["id"]


def test_its_results_still_belong_to_their_api_key(service):
    assert [job["id"] for job in service.http.get("/v1/videos").json()["data"]] == [
        UNFINISHED["id"],
        FINISHED["id"],
    ]
    for url in (CLIP["video_url"], FINISHED["video_url"]):
        assert service.http.get(url, headers={"Authorization": "Bearer another-key"}).status_code == 404
