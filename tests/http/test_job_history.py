"""What the studio needs of the service: images as jobs, jobs made again, phases, previews and activity."""

import base64
import contextlib
import io
import sqlite3

import pytest
from PIL import Image

from deployments.generation.timeline import Activity, Timeline
from deployments.jobs.table import JobTable
from reelserve.client import Client
from tests.http.calls import (
    SMALL,
    completed,
    download,
    events,
    job_when,
    make_clip,
    post_job,
    refusal,
    submit,
    until,
)
from tests.manual import ROOT
from tests.media import frames_of, inline, png
from tests.service.jobs.helpers import holding, notes

INPUTS = ROOT / "tests/data/inputs"
BOB = {"Authorization": "Bearer bob"}


def sample(name):
    return inline((INPUTS / name).read_bytes())


def listed(service, **query):
    return [job["id"] for job in service.http.get("/v1/videos", params=query).json()["data"]]


def phase_when(service, job, phase):
    return job_when(service, job, lambda now: now["phase"] == phase)


def preview(service, file, **fields):
    answer = service.http.post("/v1/inputs/preview", json={"file": file, **fields}).raise_for_status().json()
    return answer, Image.open(io.BytesIO(base64.b64decode(answer["preview"].partition(",")[2])))


def test_an_image_job_is_the_image_routes_image_and_only_listed_on_request(stunts):
    fields = {"size": "40x30", "output_format": "jpeg", "output_compression": 50}
    clip, image = completed(stunts, submit(stunts)), post_job(stunts, "/v1/images/jobs", **fields)
    (waited_for,) = post_job(stunts, "/v1/images/generations", **fields)["data"]
    assert download(stunts, image) == base64.b64decode(waited_for["b64_json"])
    assert Image.open(io.BytesIO(download(stunts, image, variant="thumbnail"))).size == (40, 30)
    assert (listed(stunts), listed(stunts, kind="image")) == ([clip["id"]], [image["id"]])
    assert listed(stunts, kind="all") == [image["id"], clip["id"]]
    assert completed(stunts, submit(stunts, image=image["id"], fit="crop"))["effective"]["task"] == "i2v"
    assert stunts.http.get(f"/v1/videos/{image['id']}", headers=BOB).status_code == 404
    assert stunts.http.get(f"/v1/videos/{image['id']}/content?variant=last_frame").status_code == 400
    with Client(stunts.url, "ann") as client:
        assert [client.download(client.job(job["id"]))[0].is_clip for job in (clip, image)] == [True, False]
    assert "download the job's content" in refusal(stunts, "/v1/images/jobs", response_format="url")


def test_an_idempotency_key_does_not_pass_a_clip_off_as_an_image(demo):
    request = {"json": {"prompt": "a", **SMALL, "num_frames": 1, "output_format": "webp"}}
    for key, routes in enumerate([("/v1/videos", "/v1/images/jobs"), ("/v1/images/jobs", "/v1/videos")]):
        headers = {"Idempotency-Key": f"clip or image {key}"}
        first, other, again = (demo.http.post(at, headers=headers, **request) for at in (*routes, routes[0]))
        assert (other.status_code, again.json()["id"]) == (409, first.json()["id"])


def test_a_request_that_left_its_batch_has_no_open_span():
    activity, timeline = Activity(), Timeline("ann", "demo", "image")
    with activity.tracking(timeline):
        timeline.enter(7, "denoise")
    timeline.enter(7, "mux")  # the batch goes on for the others
    assert [(span.phase, span.end is None) for span in timeline.spans] == [("denoise", False)]


def test_images_in_one_batch_do_not_see_its_preview(stunts):
    with holding(stunts, "decode"):
        job = post_job(stunts, "/v1/images/jobs", n=2)
        phase_when(stunts, job, "vae_decode")
        assert next(events(stunts, job))["preview"] is None
    assert completed(stunts, job)["effective"]["batch_size"] == 2


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/videos", {"size": "40x30", "seconds": 0.5, "n": 2, "noise_seed": 2**63 - 2}),
        ("/v1/videos", {"image": png(24, 96), "fit": "match", "num_frames": 5, "output_format": "webm"}),
        ("/v1/videos", {"sigmas": [1, 0.5], "num_frames": 5, "output_width": 20, "output_height": 10}),
        ("/v1/videos/edits", {"video": sample("odd_size.webm"), "num_frames": 5}),
        ("/v1/videos/extensions", {"video": sample("odd_size.webm"), "seconds": 0.2}),
        ("/v1/images/jobs", {"size": "40x30", "output_format": "webp", "output_compression": 10}),
    ],
)
def test_a_jobs_settings_and_inputs_make_it_again(demo, route, fields):
    job = completed(demo, post_job(demo, route, **fields | {"seed": -1}))
    again = demo.http.post(job["route"], json=job["settings"] | job["inputs"])
    assert again.status_code == 200, again.text
    again = completed(demo, again.json())
    assert [clip["video_sha256"] for clip in again["clips"]] == [
        clip["video_sha256"] for clip in job["clips"]
    ]


def test_a_cancel_that_comes_too_late_keeps_the_clip(stunts):
    with holding(stunts, "step-0"):
        running = submit(stunts)
        assert stunts.http.delete(f"/v1/videos/{running['id']}?only_unfinished=true").status_code == 200
    job = completed(stunts, submit(stunts))
    late = stunts.http.delete(f"/v1/videos/{job['id']}?only_unfinished=true")
    assert (late.status_code, late.json()["error"]["code"]) == (409, "already_finished")
    assert listed(stunts) == [job["id"]] and download(stunts, job)


def test_the_phases_of_a_rewrite_and_best_of_and_each_candidates_file(tiny_vlm):
    job = completed(tiny_vlm, submit(tiny_vlm, best_of=2, enhance_prompt=True))
    assert job["revised_prompt"] == job["effective"]["prompt"] and job["phase"] is None
    assert sorted(job["scores"], key=lambda each: each["seed"]) == job["effective"]["candidates"]
    (timeline,) = tiny_vlm.http.get("/v1/activity").json()["requests"]
    first = [
        span["phase"] for span in timeline["spans"] if span["seed"] == 7 and "queue" not in span["phase"]
    ]
    assert first == ["enhance_prompt", "text_encode", "denoise", "vae_decode", "mux", "best_of"]
    for seed in (7, 8):
        alone = submit(tiny_vlm, job["revised_prompt"], seed=seed)
        assert download(tiny_vlm, job, seed=seed) == download(tiny_vlm, alone)
    assert tiny_vlm.http.get(f"/v1/videos/{job['id']}/content?seed=9").status_code == 404


def test_a_job_that_ran_out_of_memory_is_recovering(stunts):
    with holding(stunts, "text"):
        job = phase_when(stunts, submit(stunts, "huge"), "text_encode")
        phases = (event["phase"] for event in events(stunts, job))
        assert next(phases) == "text_encode"
    assert next(phase for phase in phases if phase not in ("text_encode", "denoise")) == "recovering"


def test_a_job_that_no_replica_holds_is_recovering_whatever_was_stored(stunts, monkeypatch):
    async def nobody_takes_it(*_):
        return None

    monkeypatch.setattr(JobTable, "claim", nobody_takes_it)
    with holding(stunts, "step-1"):
        job = phase_when(stunts, submit(stunts), "denoise")
        with contextlib.closing(sqlite3.connect(stunts.notes / "data/jobs.sqlite", timeout=60)) as database:
            until(
                lambda: database.execute("SELECT status FROM reelserve_jobs").fetchall() == [("in_progress",)]
            )
            with database:
                database.execute("UPDATE reelserve_jobs SET holder = 'dead', lease_until = 0")
        assert phase_when(stunts, job, "recovering")["status"] == "in_progress"


def test_activity_counts_every_tenants_work_and_shows_only_the_callers(stunts):
    make_clip(stunts, **SMALL)
    with holding(stunts, "step-1"):
        job = submit(stunts)
        until(lambda: notes(stunts, "step-1"))
        bobs = submit(stunts, "a secret", headers=BOB)
        until(lambda: stunts.http.get(f"/v1/videos/{bobs['id']}", headers=BOB).json()["phase"] == "queue")
        activity = until(
            lambda: (now := stunts.http.get("/v1/activity").json())["stages"][1]["waiting"] and now
        )
    loads = {stage["deployment"]: (stage["running"], stage["waiting"]) for stage in activity["stages"]}
    assert loads == {"TextEncoder": (0, 0), "Denoiser": (1, 1), "VaeDecoder": (0, 0)}
    assert all(stage["peak_memory_mb"] > 0 for stage in activity["stages"])
    assert [request["job"] for request in activity["requests"]] == [None, job["id"]]
    assert [span["end"] is None for span in activity["requests"][1]["spans"]] == [False, True]


def test_a_preview_is_the_input_as_it_is_decoded(demo):
    upright, picture = preview(demo, sample("exif_6.jpg"))
    assert picture.size == (upright["width"], upright["height"]) == Image.open(INPUTS / "reference.png").size
    large, picture = preview(demo, png(3000, 1500))
    assert (large["width"], large["fps"], picture.size) == (3000, None, (1024, 512))
    assert preview(demo, sample("rgba.png"), role="mask")[1].mode == "L"
    job = completed(demo, submit(demo, num_frames=17, steps=8, width=64, height=64))
    video, last = preview(demo, job["id"], role="video", frame="last")
    frames = frames_of(download(demo, job)).astype(int)
    assert (video["frames"], video["fps"]) == (17, job["effective"]["fps"])
    assert abs(frames - last).mean(axis=(1, 2, 3)).argmin() == 16
    text = demo.http.post("/v1/inputs/preview", json={"file": base64.b64encode(b"some notes").decode()})
    assert text.status_code == 400 and "not an image" in text.json()["error"]["message"]
