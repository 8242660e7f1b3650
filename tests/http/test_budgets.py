"""What requests hold in sum, and the disk. A test fills a budget itself, and sees who waits for it."""

import asyncio
import base64
import contextlib
import hashlib
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from deployments.ingress import inline_files, uploads
from deployments.ingress.json_values import MAX_VALUES
from deployments.runtime.budgets import BODIES, CODECS, PICTURES
from deployments.storage import clips
from tests.http.calls import PROMPT, SMALL, completed, job_when, make_clip, raw_post, submit, until
from tests.http.server import serving
from tests.service.jobs.helpers import clear_notes, holding, notes, stunt_config

LARGE = {"output_width": 2048, "output_height": 2048}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgets")
    with serving(stunt_config(folder)["applications"][0]["args"]) as service:
        service.notes = folder
        yield service


@pytest.fixture
def service(shared):
    yield shared
    clear_notes(shared)
    until(lambda: not any(budget.held or budget.waiting for budget in (BODIES, PICTURES, CODECS)), 60)


@contextlib.contextmanager
def filled(budget):
    """Only the reserve for small shares is left. Gives a pool in which to send requests."""
    with ThreadPoolExecutor(4) as pool:
        share = asyncio.run(budget.take(budget.limit))
        try:
            yield pool
        finally:
            share.release()


def bitmap(side):
    Image.new("RGB", (side, side), "red").save(file := io.BytesIO(), "BMP")
    return base64.b64encode(file.getvalue()).decode()


def test_large_encoders_wait_before_the_vae_while_a_small_image_passes(service):
    with filled(CODECS):
        job = submit(service, n=2, **LARGE)
        until(lambda: CODECS.waiting == 2)
        image = service.http.post("/v1/images/generations", json={"prompt": PROMPT, "steps": 1})
        assert image.status_code == 200 and CODECS.waiting == 2
    completed(service, job)
    with filled(CODECS) as pool:
        thumbnail = pool.submit(service.http.get, f"/v1/videos/{job['id']}/content?variant=thumbnail")
        until(lambda: CODECS.waiting == 1)
    assert thumbnail.result().content[8:12] == b"WEBP"


@pytest.mark.parametrize("budget", [BODIES, CODECS], ids=["body", "decoder"])
def test_a_large_picture_waits_for_its_budget_while_a_small_one_passes(service, budget):
    with filled(budget) as pool:
        large = pool.submit(make_clip, service, image=bitmap(2000), **SMALL)
        until(lambda: budget.waiting == 1)
        small = make_clip(service, image=bitmap(200), **SMALL)
    assert large.result()["video_sha256"] == small["video_sha256"]


@pytest.mark.parametrize("route", ["/v1/clips", "/v1/images/generations"])
def test_a_request_that_waits_for_a_stage_holds_neither_its_body_nor_its_picture(service, route):
    body = SMALL | {"prompt": PROMPT, "image": bitmap(1000), "num_frames": 1}
    with ThreadPoolExecutor(1) as pool, holding(service, "step-1"):
        answer = pool.submit(service.http.post, route, json=body)
        until(lambda: notes(service, "step-1") and not PICTURES.held)
        assert BODIES.held == 0
    assert answer.result().status_code == 200


def test_a_stalled_upload_holds_no_memory_and_is_ended(service, monkeypatch):
    monkeypatch.setattr(uploads, "STALL_S", 0.2)
    with raw_post(service, "/v1/clips", " " * 200_000, length=60 * 2**20) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 408") and BODIES.held == 0


def test_uploads_past_their_room_on_the_disk_get_429(service, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_SPOOLED_BYTES", 300_000)
    body = json.dumps({"prompt": PROMPT})
    refused = service.http.post("/v1/videos/validate", content=body + " " * 300_000)
    assert refused.status_code == 429 and refused.headers["Retry-After"]
    assert service.http.post("/v1/videos/validate", content=body + " " * 299_000).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        {"json": {f"{k}": 0 for k in range(MAX_VALUES + 1)}},
        {"json": {"metadata": {"a": [[[]]] * (MAX_VALUES // 3 + 1)}}},
        {"data": {name: json.dumps([0] * (MAX_VALUES // 2 + 1)) for name in ("metadata", "sigmas[]")}},
    ],
    ids=["unknown fields", "nested metadata", "form"],
)
def test_too_many_values_are_refused_before_they_are_parsed(service, body):
    answer = service.http.post("/v1/videos", **body)
    assert answer.status_code == 400 and "limit of 100,000 JSON values" in answer.json()["error"]["message"]


def test_a_large_base64_answer_is_whole(service, monkeypatch):
    monkeypatch.setattr(inline_files, "_CHUNK_BYTES", 3000)
    answer = service.http.post("/v1/images/generations", json={"prompt": "é", "steps": 1, "n": 2, **LARGE})
    assert int(answer.headers["content-length"]) == len(answer.content) > 30_000
    for image in answer.json()["data"]:
        assert (
            hashlib.sha256(base64.b64decode(image["b64_json"], validate=True)).hexdigest() == image["sha256"]
        )


def test_a_scratch_folder_that_is_removed_is_made_again_even_under_a_job(service):
    with holding(service, "step-1"):
        job = job_when(service, submit(service), lambda now: now["step"] == 1)
        shutil.rmtree(service.notes / "data/scratch")
    assert completed(service, job)["video_sha256"] == make_clip(service, **SMALL)["video_sha256"]
    shutil.rmtree(service.notes / "data/scratch")
    completed(service, submit(service))


def test_a_full_disk_is_told_and_only_new_work_is_refused(service, monkeypatch):
    job = completed(service, submit(service))
    with monkeypatch.context() as patch:
        patch.setattr(clips, "MIN_FREE_BYTES", 2**60)
        health = service.http.get("/health")
        assert health.status_code == 500 and "no room on the service's disk" in health.json()["error"]
        for route in ("/v1/videos", "/v1/clips", "/v1/images/generations"):
            answer = service.http.post(route, json={"prompt": PROMPT})
            assert answer.status_code == 503 and "no room" in answer.text and answer.headers["Retry-After"]
        assert service.http.get(job["video_url"]).status_code == 200
        assert service.http.delete(f"/v1/videos/{job['id']}").status_code == 200
    assert service.http.get("/health").status_code == 200


def test_a_chats_pictures_wait_for_their_budget_and_give_it_back(tiny_vlm):
    picture = {"type": "image_url", "image_url": {"url": f"data:image/bmp;base64,{bitmap(200)}"}}
    chat = {"messages": [{"role": "user", "content": [picture] * 3}], "max_tokens": 1}
    with filled(PICTURES) as pool:
        answer = pool.submit(tiny_vlm.http.post, "/v1/chat/completions", json=chat)
        until(lambda: PICTURES.waiting == 1)
    assert answer.result().status_code == 200
    until(lambda: not (PICTURES.held or BODIES.held), 60)
