"""`/v1/videos` on the shipped config, through the official client."""

import base64
import hashlib
import io
from pathlib import Path

import av
import numpy as np
import openai
import pytest
import safetensors.numpy
from PIL import Image

from tests.http.calls import (
    PROMPT,
    SMALL,
    clips_in_progress,
    completed,
    events,
    files_under,
    make_clip,
    submit,
    until,
)
from tests.service.jobs.helpers import holding

PICTURE = Path(__file__).parents[1] / "data/inputs/exif_6.jpg"


@pytest.fixture
def videos(demo):
    return demo.openai.videos


def finished(videos, **fields):
    job = videos.poll(videos.create(prompt=PROMPT, **fields).id, poll_interval_ms=50)
    assert job.status == "completed", job.error
    return job


def test_a_job_makes_the_clip_that_the_waiting_route_makes(demo, videos):
    extra = {"seed": 0, "num_inference_steps": 2, "guidance_scale": 2.5, "metadata": {"shot": "12"}}
    job = finished(videos, size="48x32", seconds="1", extra_body=extra)
    clip = make_clip(demo, width=48, height=32, num_frames=9, seed=0, steps=2, guidance_scale=2.5)

    assert (job.object, job.model, job.size, job.seconds, job.progress) == (
        "video",
        "demo",
        "48x32",
        "1.125",
        100,
    )
    assert job.created_at <= job.completed_at and job.expires_at is None and job.metadata == {"shot": "12"}
    assert hashlib.sha256(videos.download_content(job.id).read()).hexdigest() == clip["video_sha256"]
    assert job.video_sha256 == clip["video_sha256"] and job.warnings == clip["warnings"]
    for name in ("noise_sha256", "steps_run", "frames", "scheduler", "guidance_scale", "negative_prompt"):
        assert job.effective.get(name) == clip["effective"].get(name)
    assert len(job.stage_ms["denoise_steps"]) == 2


def test_an_omitted_seed_is_drawn_when_the_job_is_accepted(demo):
    job = submit(demo, seed=None)
    assert completed(demo, job)["effective"]["seed"] == job["seed"]


def test_an_uploaded_picture_is_the_first_frame(demo, videos):
    job = finished(videos, input_reference=PICTURE, extra_body=SMALL)
    encoded = base64.b64encode(PICTURE.read_bytes()).decode()
    reference = {"input_reference": {"image_url": f"data:image/png;base64,{encoded}"}}
    by_url = finished(videos, extra_body=SMALL | reference)
    assert job.effective["task"] == "i2v"
    assert job.video_sha256 == by_url.video_sha256 == make_clip(demo, image=encoded, **SMALL)["video_sha256"]


def test_each_of_n_clips_can_be_remade_alone(demo):
    job = completed(demo, submit(demo, n=2, step_dump=True))
    url = f"/v1/videos/{job['id']}/content"
    second = demo.http.get(url, params={"index": 1})
    assert [clip["effective"]["seed"] for clip in job["clips"]] == [7, 8]
    assert (
        hashlib.sha256(second.content).hexdigest() == make_clip(demo, **SMALL | {"seed": 8})["video_sha256"]
    )
    assert demo.http.get(url, params={"index": 2}).status_code == 400
    part = demo.http.get(url, params={"index": 1}, headers={"Range": "bytes=4-11"})
    assert (part.status_code, part.content) == (206, second.content[4:12])
    dump = safetensors.numpy.load(demo.http.get(url, params={"variant": "steps"}).content)
    assert sorted(dump) == ["step_000", "step_001"]


def test_stills_show_the_clips_frames(videos):
    job = finished(videos, extra_body={"num_frames": 5, "seed": 1})
    with av.open(io.BytesIO(videos.download_content(job.id).read())) as file:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in file.decode(video=0)]
    thumbnail, sheet = (
        np.asarray(Image.open(io.BytesIO(videos.download_content(job.id, variant=variant).read())))
        for variant in ("thumbnail", "spritesheet")
    )
    assert np.abs(thumbnail - frames[0]).mean() < 4
    assert sheet.shape == (128, 256, 3) and np.abs(sheet[64:, :64] - frames[4]).mean() < 4


def test_paging_visits_every_job_once_in_either_order(demo, videos):
    ids = [completed(demo, submit(demo))["id"] for _ in range(3)]
    newest_first = [job.id for job in videos.list(limit=2)]
    assert newest_first[:3] == ids[::-1]
    assert [job.id for job in videos.list(limit=2, order="asc")] == newest_first[::-1]
    assert [job.id for job in videos.list(after=ids[0], order="asc")] == ids[1:]


def test_an_idempotency_key_makes_one_job(demo):
    key = {"Idempotency-Key": "take 1"}
    job = submit(demo, headers=key, seed=None)
    assert submit(demo, headers=key, seed=None)["id"] == job["id"]
    other = demo.http.post("/v1/videos", json={"prompt": "a blue square"}, headers=key)
    assert (other.status_code, other.json()["error"]["code"]) == (409, "idempotency_conflict")
    completed(demo, job)


def test_events_count_the_steps_and_end_with_the_job(stunts):
    with holding(stunts, "text"):
        stream = events(stunts, submit(stunts, steps=40))
        seen = [next(stream)]
    seen += stream
    steps = [event["step"] for event in seen if event["stage"] == "denoise"]
    assert steps == list(range(41))
    assert [event["progress"] for event in seen] == sorted(event["progress"] for event in seen)
    preview = next(event["preview"] for event in seen if event["stage"] == "vae_decode")
    assert Image.open(io.BytesIO(base64.b64decode(preview.partition(",")[2]))).format == "JPEG"
    assert seen[-1]["status"] == "completed" and seen[-1]["effective"]["steps_run"] == 40
    assert list(events(stunts, seen[-1])) == seen[-1:]


def test_delete_removes_the_job_and_its_files(demo, videos):
    job = finished(videos, extra_body=SMALL)
    folder = Path(demo.args["data_dir"], "videos", job.id)
    assert len(files_under(folder)) == 1
    assert videos.delete(job.id).deleted and not folder.exists()
    for call in (videos.retrieve, videos.delete, videos.download_content):
        with pytest.raises(openai.NotFoundError):
            call(job.id)


def test_delete_ends_a_running_jobs_events(stunts):
    with holding(stunts, "step-1"):
        job = submit(stunts)
        stream = events(stunts, job)
        next(event for event in stream if event["step"])
        assert stunts.http.get(f"/v1/videos/{job['id']}/content").status_code == 409
        assert stunts.http.delete(f"/v1/videos/{job['id']}").status_code == 200
        assert list(stream)[-1]["status"] == "deleted"
    until(lambda: not clips_in_progress(stunts))
    assert not files_under(Path(stunts.args["data_dir"], "scratch"))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"extra_body": {"width": 50}}, "nearest valid: 48 or 64"),
        ({"size": "51x32"}, "width in size must be even"),
        ({"seconds": "4", "extra_body": {"num_frames": 5}}, "send one of them"),
        ({"seconds": "3000"}, "seconds must be at most"),
        ({"extra_body": {"stpes": 2}}, "did you mean steps"),
        ({"extra_body": {"output_width": 33, "output_height": 32}}, "must be even"),
        ({"extra_body": {"n": 2, "seed": 2**63 - 1}}, "adds k to the seed"),
        ({"input_reference": b"not a picture"}, "image"),
    ],
)
def test_a_bad_request_is_refused_and_stores_nothing(videos, fields, said):
    newest = videos.list(limit=1).data
    with pytest.raises(openai.BadRequestError, match=said):
        videos.create(prompt=PROMPT, **fields)
    assert [job.id for job in videos.list(limit=1).data] == [job.id for job in newest]


@pytest.mark.parametrize("job", ["video_1", "..%2F..%2Fjobs.sqlite", "%00", "video_" + "0" * 40])
def test_an_id_is_never_a_path(demo, job):
    for ending in ("", "/content", "/events"):
        assert demo.http.get(f"/v1/videos/{job}{ending}").status_code == 404
