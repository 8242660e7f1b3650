import json

import openai
import pytest

from deployments.ingress.routes.new_jobs import _digest, _Submission
from deployments.ingress.schemas.videos import VideoFields
from deployments.webhooks.signing import SECRET_ENV
from reelserve.client import Client
from reelserve.config import application
from tests.http.calls import PROMPT, SMALL, completed, ended, submit, until
from tests.http.examples import run_examples
from tests.http.receiver import LOOPBACK, SECRET, receiving
from tests.http.server import serving
from tests.manual import ROOT
from tests.service.jobs.helpers import holding, stunt_config


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(SECRET_ENV, SECRET)


def unwrap(service, call, secret=SECRET):
    return service.openai.webhooks.unwrap(call.body, call.headers, secret=secret)


def test_the_openai_client_accepts_the_events_of_completed_and_failed_jobs(start_stunts):
    service = start_stunts(media=LOOPBACK)
    with receiving(204) as receiver, Client(service.url) as client:
        with holding(service, "step-1"):
            cancelled = submit(service, webhook_url=receiver.url)
            service.http.delete(f"/v1/videos/{cancelled['id']}")
        good = completed(service, {"id": client.submit(PROMPT, webhook_url=receiver.url, **SMALL).id})
        bad = ended(service, submit(service, "huge", webhook_url=receiver.url))
        until(lambda: len({call.body for call in receiver.calls}) >= 2)
    events = {(event := unwrap(service, call)).data.id: event for call in receiver.calls}
    assert {job: event.type for job, event in events.items()} == {
        good["id"]: "video.completed",
        bad["id"]: "video.failed",
    }
    assert (events[good["id"]].object, events[good["id"]].created_at) == ("event", good["completed_at"])
    call = receiver.calls[0]
    assert json.loads(call.body)["id"] == call.headers["webhook-id"]
    with pytest.raises(openai.InvalidWebhookSignatureError):
        unwrap(service, call, secret="whsec_" + "A" * 32)


def test_an_event_survives_a_restart(tmp_path, caplog):
    args = application(stunt_config(tmp_path, media=LOOPBACK))["args"]
    with receiving(503) as receiver:
        with serving(args) as service:
            job = submit(service, webhook_url=receiver.url)
            until(lambda: "it answered 503" in caplog.text)
        before, receiver.answers = len(receiver.calls), [204]
        with serving(args) as service:
            until(lambda: len(receiver.calls) > before)
            assert unwrap(service, receiver.calls[-1]).data.id == job["id"]
    assert receiver.calls[-1].body == receiver.calls[0].body


def test_a_url_that_cannot_be_used_is_refused_in_words(start_stunts):
    service = start_stunts()

    def refusal(route, url, **body):
        answer = service.http.post(route, json={"webhook_url": url} | (body or {"prompt": PROMPT}))
        assert answer.status_code == 400 and "webhook_url" in answer.text
        return answer.text

    with receiving(204) as receiver:
        for url in (receiver.url, receiver.url.replace("127.0.0.1", "localhost")):
            for route in ("/v1/videos", "/v1/videos/validate"):
                assert "media.private_networks" in refusal(route, url)
        for url in (
            "hook",
            "ftp://127.0.0.1/",
            "http://",
            "http://127.0.0.1:port/",
            f"{receiver.url}\r\nA: b",
        ):
            assert "http or https" in refusal("/v1/videos", url)
        assert "2,000 characters" in refusal("/v1/videos", receiver.url + "a" * 2000)
        for route in ("/v1/clips", "/v1/images/generations"):
            assert "only a job" in refusal(route, receiver.url)
        chat = [{"role": "user", "content": "hello"}]
        assert "only a job" in refusal("/v1/chat/completions", receiver.url, messages=chat)
    assert receiver.calls == [] and service.http.get("/v1/videos").json()["data"] == []


def test_without_a_secret_the_field_is_refused(start_stunts, monkeypatch):
    monkeypatch.delenv(SECRET_ENV)
    with receiving(204) as receiver, pytest.raises(openai.BadRequestError, match=f"{SECRET_ENV} is not set"):
        videos = start_stunts(media=LOOPBACK).openai.videos
        videos.create(prompt=PROMPT, extra_body={"webhook_url": receiver.url})


def test_the_url_is_part_of_a_requests_digest_only_when_it_is_sent():
    # Release 0.1 stored this digest: the SHA-256 of {"prompt": "a"}.
    stored = "b4199e33255db273122080f3c56057b131bb9625a9f11f2cdfd0c503fb7c8d61"
    assert _digest(_Submission(None, VideoFields(prompt="a"), {})) == stored
    assert _digest(_Submission(None, VideoFields(prompt="a", webhook_url="http://127.0.0.1/"), {})) != stored


def test_the_manuals_receiver_saves_the_clip(start_stunts, tmp_path):
    run_examples(ROOT / "docs/webhooks.md", start_stunts(media=LOOPBACK), tmp_path)
    assert b"ftyp" in (tmp_path / "hooked.mp4").read_bytes()[:12]
