"""The requests that other people's clients send by default. docs/clients.md says where each comes from."""

import base64
import io
import json

import pytest
from PIL import Image

from tests.http.calls import PROMPT, SMALL, completed, make_clip, submit
from tests.http.server import serving
from tests.manual import ROOT
from tests.media import png
from tests.models.vlm import tiny
from tests.tiny.wan import save_wan

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "get_current_timestamp", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("clients")
    quick = {"threads": 1, "defaults": {"width": 32, "height": 32, "num_frames": 5, "steps": 1}}
    models = [
        {"source": "demo", "name": "dall-e-3", "threads": 1, "defaults": {"steps": 2, "seed": 5}},
        {"source": str(save_wan("2.2-t2v-a14b", root / "a14b")), **quick},
        {"source": str(save_wan("2.2-ti2v", root / "ti2v")), **quick},
    ]
    vlm = {"source": str(tiny.save("qwen3_vl", root / "vlm")), "threads": 1}
    with serving({"models": models, "vlm": vlm, "data_dir": str(root / "data")}) as service:
        yield service


def post(service, route, **body):
    answer = service.http.post(f"/v1/{route}", json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def post_form(service, *pairs):
    parts = [(name, value if isinstance(value, tuple) else (None, str(value))) for name, value in pairs]
    answer = service.http.post("/v1/videos", files=[("prompt", (None, PROMPT)), *parts])
    assert answer.status_code == 200, answer.text
    return completed(service, answer.json())


def chat(service, messages=HELLO, **fields):
    return post(service, "chat/completions", **{"messages": messages, "max_tokens": 4, "seed": 1} | fields)


def test_a_model_answers_to_its_source(service):
    source, vlm_source = service.args["models"][1]["source"], service.args["vlm"]["source"]
    assert completed(service, submit(service, model=source))["model"] == "a14b"
    assert post(service, "images/generations", prompt="a", model=source)["effective"]["model"] == "a14b"
    assert make_clip(service, model=source)["effective"]["model"] == "a14b"
    assert chat(service, model=vlm_source)["model"] == "vlm"
    assert [service.openai.models.retrieve(name).id for name in (source, vlm_source)] == ["a14b", "vlm"]


def test_a_seed_of_minus_one_is_drawn_even_over_a_configured_seed(service):
    jobs = [post_form(service, ("seed", -1), ("num_frames", 1))["seed"] for _ in range(2)]
    images = [post(service, "images/generations", prompt="a", seed=-1)["data"][0]["seed"] for _ in range(2)]
    chats = [chat(service, seed=-1, temperature=1)["effective"]["seed"] for _ in range(2)]
    for first, second in (jobs, images, chats):
        assert first != second and min(first, second) >= 0


def test_the_python_clients_shutdown_warning_is_the_one_in_the_manual(service):
    with pytest.deprecated_call() as caught:
        job = service.openai.videos.create(prompt=PROMPT, model="a14b")
    assert str(caught[0].message) in (ROOT / "docs/clients.md").read_text()
    completed(service, {"id": job.id})


def test_the_node_clients_nested_metadata_is_stored(service):
    fields = [("metadata[tags][]", "a"), ("metadata[tags][]", "b"), ("metadata[by][team][name]", "x")]
    fields += [(f"metadata[shots][][{key}]", f"{key}{k}") for k in (1, 2) for key in ("id", "take")]
    assert post_form(service, ("model", "a14b"), *fields)["metadata"] == {
        "tags": ["a", "b"],
        "by": {"team": {"name": "x"}},
        "shots": [{"id": "id1", "take": "take1"}, {"id": "id2", "take": "take2"}],
    }


def test_vllm_omnis_wan_example(service):
    fields = {"model": "a14b", **SMALL, "fps": 16, "num_inference_steps": 2, "negative_prompt": "blurry"}
    fields |= {"guidance_scale": 4.0, "guidance_scale_2": 4.0, "flow_shift": 5.0}
    job = post_form(service, *fields.items(), ("boundary_ratio", 0.875))
    assert job["video_sha256"] == post_form(service, *fields.items())["video_sha256"]
    for model, ratio, said in (("a14b", 0.9, "changes experts at 0.875"), ("ti2v", 0.875, "only one expert")):
        sent = {"prompt": "a", "model": model, "boundary_ratio": ratio}
        error = service.http.post("/v1/videos", json=sent).json()["error"]
        assert error["param"] == "boundary_ratio" and said in error["message"]


def test_vllm_omnis_example_with_a_picture(service):
    fields = {"model": "ti2v", "seconds": 1, "size": "64x36", "fps": 4, "boundary_ratio": 0.0, "seed": 42}
    job = post_form(service, *fields.items(), ("input_reference", ("a.png", base64.b64decode(png(16, 9)))))
    assert (job["size"], job["effective"]["task"]) == ("64x36", "i2v")


@pytest.mark.parametrize(
    ("size", "made"), [("1280x720", "1280x736"), ("720x1280", "736x1280"), ("1920x1080", "1920x1088")]
)
def test_openais_and_sglangs_sizes_on_ti2v(service, size, made):
    for route in ("videos", "images"):
        (warning,) = post(service, f"{route}/validate", prompt="a", model="ti2v", size=size)["warnings"]
        assert size in warning and made in warning


def test_a_720p_image_from_ti2v(service):
    (item,) = service.openai.images.generate(prompt="a", model="ti2v", size="1280x720").data
    assert Image.open(io.BytesIO(base64.b64decode(item.b64_json))).size == (1280, 720)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 1, "size": "64x64", "response_format": "b64_json"},
        {"moderation": "auto", "partial_images": 0, "stream": False, "background": "auto", "quality": "auto"},
    ],
    ids=["Open WebUI and SGLang", "OpenAI's defaults written out"],
)
def test_image_defaults_change_nothing(service, fields):
    plain = post(service, "images/generations", prompt=PROMPT)["data"]
    assert post(service, "images/generations", prompt=PROMPT, **fields)["data"] == plain


def test_langchains_dall_e_tool_finds_a_url(service):
    fields = {"prompt": PROMPT, "model": "dall-e-3", "n": 1, "size": "64x64", "quality": "standard"}
    (item,) = post(service, "images/generations", **fields)["data"]
    assert service.http.get(item["url"]).content == base64.b64decode(item["b64_json"])
    assert "url" not in post(service, "images/generations", **fields, response_format="b64_json")["data"][0]


@pytest.mark.parametrize("kind", ["png", "webp"])
def test_best_of_gives_the_best_image(service, kind):
    fields = {"prompt": PROMPT, "output_format": kind, "size": "60x40"}
    answer = post(service, "images/generations", **fields, best_of=3, seed=10)
    scores = {each["seed"]: each["score"] for each in answer["effective"]["candidates"]}
    assert list(scores) == [10, 11, 12] and len(set(scores.values())) == 3
    (item,) = answer["data"]
    assert item["seed"] == max(scores, key=scores.get)
    assert Image.open(io.BytesIO(base64.b64decode(item["b64_json"]))).size == (60, 40)


def test_a_picture_sent_to_a_video_model_for_an_image_gets_a_warning(service):
    fields = {
        "prompt": "a",
        "model": "ti2v",
        "image": png(32, 32),
    }
    (warning,) = post(service, "images/generations", **fields)["warnings"]
    assert "not an edit" in warning and "/v1/videos" in warning
    assert post(service, "videos/validate", **fields)["warnings"] == []


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "tool_choice": "auto"},
        {"tools": [TOOL]},
        {"tools": [TOOL], "tool_choice": "auto", "parallel_tool_calls": False},
        {"tools": [TOOL], "tool_choice": "none"},
    ],
)
def test_optional_tools_are_answered_in_text_with_a_warning(service, fields):
    plain, answer = chat(service), chat(service, **fields)
    assert answer["choices"] == plain["choices"] and plain["warnings"] == []
    offered = bool(fields["tools"]) and fields.get("tool_choice") != "none"
    assert ["does not call tools" in warning for warning in answer["warnings"]] == [True] * offered


def test_open_webuis_turn_is_streamed(service):
    body = {"model": "vlm", "messages": HELLO, "stream": True, "tools": [TOOL], "max_tokens": 4, "seed": 1}
    lines = service.http.post("/v1/chat/completions", json=body).text.split("\n\n")
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert text == chat(service)["choices"][0]["message"]["content"]
    assert "does not call tools" in chunks[-1]["warnings"][0]


def test_the_model_sees_a_messages_name(service):
    named = chat(service, [{"role": "user", "name": "Ann", "content": "Hello"}], logprobs=True)
    written = chat(service, [{"role": "user", "content": "Ann: Hello"}], logprobs=True)
    assert named["choices"] == written["choices"] != chat(service, logprobs=True)["choices"]


def test_langchains_content_blocks_have_labels(service):
    block = {"type": "text", "text": "Hello", "id": "lc_1", "index": 0}
    assert chat(service, [{"role": "user", "content": [block]}])["choices"] == chat(service)["choices"]


def test_a_reply_may_come_back_as_litellm_and_the_python_client_keep_it(service):
    reply = {"role": "assistant", "content": "Hi"}
    kept = reply | dict.fromkeys(("tool_calls", "function_call", "refusal", "audio"))
    kept |= {"annotations": [], "provider_specific_fields": {"refusal": None}}
    assert (
        chat(service, [*HELLO, kept, *HELLO])["choices"] == chat(service, [*HELLO, reply, *HELLO])["choices"]
    )
