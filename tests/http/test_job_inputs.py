"""A job keeps its input files, and a request may name its caller's own results in their place."""

import asyncio
import io
import shutil

import pytest
from PIL import Image

from deployments.generation.input_files import InputFile
from deployments.jobs import inputs
from deployments.jobs.database import open_database
from deployments.jobs.job import Job
from deployments.jobs.results import JobFiles
from deployments.jobs.table import JobTable
from deployments.settings.service import Settings
from deployments.storage.clips import ClipStore
from tests import servers
from tests.http.calls import (
    SMALL,
    completed,
    download,
    ended,
    files_under,
    make_clip,
    post_job,
    refusal,
    submit,
)
from tests.http.test_extensions import ramp
from tests.http.test_resume import restarted, snapshot
from tests.media import frames_of, inline, png, video_file
from tests.service.jobs.helpers import holding

VIDEO = video_file(ramp(5))
pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")


def test_a_job_can_be_made_again_from_its_own_inputs_until_it_is_deleted(stunts):
    job = completed(stunts, submit(stunts, video=inline(VIDEO), strength=0.6))
    assert job["inputs"] == {"video": {"id": job["id"], "variant": "input", "index": 0}}
    assert download(stunts, job, variant="input") == VIDEO
    with holding(stunts, "text"):
        again = submit(stunts, strength=0.6, **job["inputs"])
        stunts.http.delete(f"/v1/videos/{job['id']}").raise_for_status()
    assert completed(stunts, again)["video_sha256"] == job["video_sha256"]
    assert "no such result" in refusal(stunts, "/v1/videos", 404, **job["inputs"])
    stunts.http.delete(f"/v1/videos/{again['id']}").raise_for_status()
    assert not files_under(stunts.notes / "data/videos")


def test_a_video_is_stored_before_its_job_is_acknowledged(start_stunts):
    service = start_stunts()
    with holding(service, "text"):
        job, lost = (submit(service, video=inline(VIDEO)) for _ in range(2))
        copy = snapshot(service, service.notes / "copy")
    # The job would otherwise find its input in the storage that it was accepted with.
    completed(service, lost)
    for folder in (copy.notes, service.notes):
        shutil.rmtree(folder / "data/videos" / lost["id"])
    with restarted(copy) as again:
        assert completed(again, job)["video_sha256"] == completed(service, job)["video_sha256"]
        error = ended(again, lost)["error"]
    assert error["code"] == "file_missing"


@pytest.mark.skipif(not servers.S3, reason="needs REELSERVE_TEST_S3")
def test_inputs_and_results_in_a_bucket(start_stunts):
    service = start_stunts(**servers.new_storage())
    job = submit(service, video=inline(VIDEO), output_format="webm")
    assert download(service, job, variant="input") == VIDEO
    longer = post_job(service, "/v1/videos/extensions", video={"id": job["id"]}, seconds=0.5)
    assert len(frames_of(download(service, longer))) == 9


def test_the_files_of_a_job_that_was_never_added_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "RESERVED_S", 0)
    store, table = ClipStore(Settings(data_dir=str(tmp_path))), JobTable(open_database(None, str(tmp_path)))
    job_files, job = JobFiles(store, table, {}), Job("ann", {})
    asyncio.run(inputs.JobInputs(store, table, job_files).add(job, [InputFile("video", VIDEO)]))
    assert files_under(tmp_path / "videos") and not asyncio.run(table.get("ann", job.id))
    asyncio.run(job_files.sweep())
    assert not files_under(tmp_path / "videos")


def test_an_id_gives_what_its_file_would(stunts):
    kept = {"steps": 2, "store": True}
    still = stunts.openai.images.generate(prompt="red", size="32x32", extra_body=kept).data[0]
    clip = make_clip(stunts, **SMALL, image={"id": still.id})
    assert clip["video_sha256"] == make_clip(stunts, **SMALL, image=still.b64_json)["video_sha256"]
    data = stunts.http.get(clip["video_url"]).content
    job = completed(stunts, submit(stunts, video={"id": clip["id"]}, n=2))
    assert job["video_sha256"] == make_clip(stunts, **SMALL, video=inline(data))["video_sha256"]
    last = download(stunts, job, variant="last_frame", index=1)
    assert Image.open(io.BytesIO(last)).size == (32, 32)
    by_id = make_clip(stunts, **SMALL, image={"id": job["id"], "index": 1, "variant": "last_frame"})
    assert by_id["video_sha256"] == make_clip(stunts, **SMALL, image=inline(last))["video_sha256"]

    assert "variant: last_frame" in refusal(stunts, "/v1/clips", image={"id": job["id"]})
    assert "below n" in refusal(stunts, "/v1/clips", video={"id": job["id"], "index": 2})
    assert "only a job" in refusal(stunts, "/v1/clips", video={"id": clip["id"], "index": 1})
    assert "no such result" in refusal(stunts, "/v1/clips", 404, video={"id": "../jobs.sqlite"})
    for named in ({"id": still.id}, {"id": clip["id"]}, {"id": job["id"]}, job["inputs"]["video"]):
        sent = {"prompt": "a", "video": named}
        assert (
            stunts.http.post("/v1/clips", json=sent, headers={"Authorization": "Bearer bob"}).status_code
            == 404
        )


def test_an_unfinished_job_is_no_source(stunts):
    with holding(stunts, "text"):
        assert "queued" in refusal(stunts, f"/v1/videos/{submit(stunts)['id']}/remix", 409)


def test_an_idempotency_key_tells_files_and_routes_apart(stunts):
    def post(route, **fields):
        sent = {"prompt": "a", "steps": 2, "seconds": 0.5, **fields}
        return stunts.http.post(route, json=sent, headers={"Idempotency-Key": "once"})

    job = post("/v1/videos/edits", video=inline(VIDEO)).json()
    assert post("/v1/videos/edits", video=f"data:video/mp4;base64,{inline(VIDEO)}").json()["id"] == job["id"]
    assert post("/v1/videos/edits", video=inline(video_file(ramp(6)))).status_code == 409
    assert post("/v1/videos/extensions", video=inline(VIDEO)).status_code == 409
    assert [path.name for path in (stunts.notes / "data/videos").iterdir()] == [job["id"]]


@pytest.mark.parametrize(
    ("metadata", "said"), [('{"a": NaN}', "plain JSON"), (f'{{"a": "{"x" * 20_000}"}}', "limit")]
)
def test_metadata_that_cannot_be_stored_is_refused(demo, metadata, said):
    answer = demo.http.post("/v1/videos", data={"prompt": "a", "image": png(8, 8), "metadata": metadata})
    assert answer.status_code == 400 and said in answer.text
