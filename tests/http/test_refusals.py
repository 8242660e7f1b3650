"""Every refusal is a sentence of our own, on every route."""

import re

import pytest

from tests.http.server import serving

PYDANTIC = re.compile(
    r"should|extra inputs|field required|value error|constrained-|function-|literal\[|\[key\]|"
    r"(?-i:Fields)|cannot be ['\d]",
    re.IGNORECASE,
)
HELLO = {"role": "user", "content": "Hello"}
CLIPS, IMAGES, VIDEOS, CHAT = "/v1/clips", "/v1/images/generations", "/v1/videos", "/v1/chat/completions"
WRONG_VALUES = (True, -7, 1e99, 10**30, "", "?" * 2000, [], [[None]], {"?": {}}, [{"?": 1}] * 2000)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    data = str(tmp_path_factory.mktemp("refusals"))
    with serving({"models": [{"source": "demo"}], "vlm": None, "data_dir": data}) as service:
        yield service


def message_of(answer):
    error = answer.json()["error"]
    return error if isinstance(error, str) else error["message"]


def send(service, route, fields):
    required = {CHAT: {"messages": [HELLO]}, "/v1/score": {"messages": [HELLO], "target": "a"}}
    return service.http.post(route, json=required.get(route, {"prompt": " "}) | fields)


@pytest.mark.parametrize("route", [CLIPS, IMAGES, VIDEOS, CHAT, "/v1/score"])
def test_no_field_is_refused_in_pydantics_words(service, route):
    """The prompt is blank and there is no VLM, so even a request with valid fields runs nothing."""
    body = service.http.get("/openapi.json").json()["paths"][route]["post"]["requestBody"]
    names = body["content"]["application/json"]["schema"]["properties"]
    for value in WRONG_VALUES:
        requests = [{name: value} for name in names if name != "prompt"]
        if "messages" in names:
            requests += [{"messages": [HELLO | {name: value}]} for name in ("role", "content", "name", "?")]
            parts = [{"type": "image_url", "image_url": each} for each in (value, {"url": value})]
            requests += [{"messages": [HELLO | {"content": [part]}]} for part in parts]
        for fields in requests:
            answer = send(service, route, fields)
            assert answer.status_code in (400, 404), answer.text
            assert not PYDANTIC.search(message_of(answer)), fields.keys()


@pytest.mark.parametrize(
    ("route", "fields", "said"),
    [
        (VIDEOS, {"steps": "5"}, "steps must be a whole number, not '5'"),
        (VIDEOS, {"fps": 500}, "fps must be at most 240, not 500"),
        (VIDEOS, {"prompt": None}, "prompt is required"),
        (VIDEOS, {"sigmas": []}, "sigmas must not be empty"),
        (VIDEOS, {"seed": -2}, "seed must be at least -1, not -2"),
        (VIDEOS, {"input_reference": {"file_id": "a"}}, "input_reference.file_id is not supported; upload"),
        (IMAGES, {"quality": "hd"}, "'hd' is not supported; send auto or standard"),
        (IMAGES, {"style": "vivid"}, "style is not supported; describe the style in prompt"),
        (IMAGES, {"moderation": "low"}, "'low' is not supported"),
        (IMAGES, {"partial_images": 2}, "images are sent whole"),
        (IMAGES, {"background": "transparent"}, "always opaque"),
        (IMAGES, {"response_format": "file"}, "must be 'b64_json' or 'url', not 'file'"),
        (CHAT, {"tool_choice": "required"}, "needs a function in tools"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "a"}}}, "a function a in tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "has the field json_schema"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "schema is required"),
        (CHAT, {"messages": [{"role": "tool", "content": "4", "tool_call_id": "a"}]}, "with the id 'a'"),
        (CHAT, {"n": 17}, "n must be at most 16"),
        (CHAT, {"logit_bias": {"the": 1}}, "each key is a token's id"),
    ],
)
def test_a_refusal_says_what_is_wrong_and_names_the_field(service, route, fields, said):
    answer = send(service, route, fields)
    assert answer.status_code == 400 and said in message_of(answer)
    assert answer.json()["error"]["param"] == next(iter(fields))


@pytest.mark.parametrize("route", [CLIPS, IMAGES, VIDEOS, CHAT])
def test_only_a_misspelling_gets_a_hint(service, route):
    for name in (
        "mask",
        "strength",
        "quality",
        "format",
        "num_images",
        "guidance_rescale",
        "min_tokens",
        "top_a",
    ):
        message = message_of(send(service, route, {name: "x"}))
        assert name in message and "did you mean" not in message
    for name in ("modle", "Model"):
        assert "did you mean model?" in message_of(send(service, route, {name: "x"}))


@pytest.mark.parametrize(
    ("method", "path", "status", "param", "said"),
    [
        ("GET", "/v1/videos?limit=many", 400, "limit", "limit must be a whole number, not 'many'"),
        ("GET", "/v1/videos?limit=101", 400, "limit", "limit must be at most 100"),
        ("GET", "/v1/videos?order=up", 400, "order", "order must be 'asc' or 'desc', not 'up'"),
        ("GET", "/v1/videos?after=x", 400, "after", "send the id of a video"),
        ("GET", "/v1/images/a/content.gif", 400, "extension", "extension must be 'png', 'jpeg' or 'webp'"),
        ("POST", "/v1/responses", 404, None, "POST /v1/responses is not supported"),
        ("POST", "/v1/videos/sync", 405, None, "POST /v1/videos/sync is not supported"),
    ],
)
def test_queries_and_routes(service, method, path, status, param, said):
    answer = service.http.request(method, path)
    assert (answer.status_code, answer.json()["error"]["param"]) == (status, param)
    assert said in message_of(answer)
