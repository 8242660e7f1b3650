"""Real answers of every route match `/openapi.json`, and have no field that it leaves out."""

import json

import httpx
import jsonschema
import pytest

from tests.http.calls import PROMPT, SMALL, completed
from tests.http.chatting import media, turn
from tests.http.server import serving
from tests.models.vlm import tiny
from tests.tiny.sd import save_sd


def closed(node):
    """The schema, with fields that it does not list forbidden wherever it does not allow them outright."""
    if isinstance(node, list):
        return [closed(item) for item in node]
    if not isinstance(node, dict):
        return node
    strict = {"additionalProperties": False} if "properties" in node else {}
    return strict | {key: closed(value) for key, value in node.items()}


class CheckedCalls:
    def __init__(self, http):
        self._http, self._document = http, closed(http.get("/openapi.json").json())
        self.unseen = {(method, path) for path, item in self._document["paths"].items() for method in item}

    def __call__(self, method, path, body=None, *, status=200, query=None, **parameters):
        answer = self._http.request(method, path.format(**parameters), json=body, params=query)
        assert answer.status_code == status, answer.text
        operation = self._document["paths"][path][method]
        assert "422" not in operation["responses"]
        content = operation["responses"]["200" if status == 200 else "4XX"]["content"]
        described = content[kind := answer.headers["content-type"].partition(";")[0]]
        if status == 200:
            self.unseen.discard((method, path))
            if body:
                self._validate(body, operation["requestBody"]["content"]["application/json"]["schema"])
        if kind == "application/json":
            self._validate(answer.json(), described["schema"])
            return answer.json()
        if kind == "text/event-stream":
            events = [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]
            assert events
            for event in events:
                self._validate(event, described["itemSchema"]["properties"]["data"]["contentSchema"])
        return None

    def _validate(self, value, schema):
        assert "$ref" in schema or "properties" in schema, "it has no model"
        jsonschema.Draft202012Validator(schema | {"components": self._document["components"]}).validate(value)


@pytest.fixture
def service(tmp_path):
    """Between them, its models can answer on every route."""
    models = [{"source": "demo"}, {"source": str(save_sd("sd1", tmp_path / "sd"))}]
    vlm = {"source": str(tiny.save("qwen3_vl", tmp_path / "vlm")), "threads": 1}
    with serving({"models": models, "vlm": vlm, "data_dir": str(tmp_path / "data")}) as service:
        yield service


def test_answers_match_the_schema(service):
    call, clip = CheckedCalls(service.http), {"prompt": PROMPT, **SMALL, "step_dump": True}
    call("get", "/health")
    for model in call("get", "/v1/models")["data"]:
        call("get", "/v1/models/{name}", name=model["id"])
    call("get", "/v1/models/{name}", name="none", status=404)

    clip_id = call("post", "/v1/clips", clip | {"best_of": 2})["id"]
    call("get", "/v1/clips/{clip_id}/content", clip_id=clip_id)
    call("get", "/v1/clips/{clip_id}/steps", clip_id=clip_id)
    call("post", "/v1/clips", {"steps": 0}, status=400)

    image = {"prompt": PROMPT, "steps": 2, "size": "40x30"}
    call("post", "/v1/images/validate", image)
    call("post", "/v1/images/generations", image | {"n": 2})
    (item,) = call("post", "/v1/images/generations", image | {"response_format": "url"})["data"]
    call("get", "/v1/images/{image_id}/content.{extension}", image_id=item["id"], extension="png")

    call("post", "/v1/videos/validate", clip)
    job = call("post", "/v1/videos", clip | {"metadata": {"tags": ["a"]}})
    call("get", "/v1/videos/{video_id}/events", video_id=job["id"])
    completed(service, job)
    call("get", "/v1/videos")
    call("get", "/v1/videos/{video_id}", video_id=job["id"])
    for variant in ("video", "thumbnail", "spritesheet", "steps"):
        call("get", "/v1/videos/{video_id}/content", video_id=job["id"], query={"variant": variant})
    link = dict(httpx.URL(completed(service, job)["signed_url"]).params)
    call("get", "/signed/videos/{video_id}/content", video_id=job["id"], query=link)
    edit = {"prompt": PROMPT, "steps": 2}
    for route, fields in [
        ("edits", {"video": {"id": job["id"]}}),
        ("extensions", {"video": job["id"], "seconds": 0.5}),
        ("{video_id}/remix", {}),
    ]:
        made = completed(service, call("post", f"/v1/videos/{route}", edit | fields, video_id=job["id"]))
        call("get", "/v1/videos/{video_id}", video_id=made["id"])
    call("post", "/v1/images/edits", edit | {"model": "sd", "image": item["id"], "strength": 1})
    still = completed(service, call("post", "/v1/images/jobs", image))
    call("get", "/v1/videos/{video_id}/content", video_id=still["id"])
    call("get", "/v1/videos", query={"kind": "all"})
    call("post", "/v1/inputs/preview", {"file": still["id"]})
    call("get", "/v1/activity")
    call("delete", "/v1/videos/{video_id}", video_id=job["id"])
    for route in ("", "/events", "/content"):
        call("get", "/v1/videos/{video_id}" + route, video_id=job["id"], status=404)

    messages = [turn(media("exif_6.jpg"), media("three_frames.mp4"), "What is this?")]
    chat = {"messages": messages, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    call("post", "/v1/chat/completions", chat)
    call("post", "/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}})
    call("post", "/v1/chat/completions", chat | {"n": 17}, status=400)
    call("post", "/v1/score", {"messages": messages, "target": "Yes"})
    call("get", "/v1/usage")
    call("get", "/health", query={"model": "none"}, status=404)
    assert not call.unseen
