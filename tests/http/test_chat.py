"""The VLM through the official client: on the real SmolVLM2 weights, and on a tiny model that thinks."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image
from transformers import AutoTokenizer

from deployments.planning.served_vlms import CPU_MODEL
from models.vlm.chat import ChatMessage, ImagePart, VideoPart
from tests.deployments.media.samples import FILES, INPUTS, cause, read
from tests.http.calls import SMALL, completed, make_clip, submit
from tests.http.chatting import REAL, ask, body, logprobs, media, turn
from tests.http.server import serving
from tests.models.vlm import tiny
from tests.models.vlm.asking import user
from tests.models.vlm.reference import Reference

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tiny.save("qwen3_5", folder / "tiny")
    args = {
        "models": [{"source": "demo"}],
        "vlm": [{"threads": 1, "judge_frames": 2}, {"source": str(folder / "tiny"), "threads": 1}],
        "media": {"local_folders": [str(INPUTS)]},
        "data_dir": str(folder / "data"),
    }
    with serving(args) as service:
        yield service


@pytest.fixture(scope="module")
def direct():
    return Reference(CPU_MODEL)


def test_text_and_scores_equal_transformers(service, direct):
    inputs = direct.inputs(user("What is the capital of France?"))
    text, expected = direct.generate(inputs, 20)
    answer = ask(service, "What is the capital of France?", max_tokens=20, logprobs=True, top_logprobs=2)
    choice = answer.choices[0]
    assert "Paris" in text
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert logprobs(answer) == pytest.approx(expected, abs=1e-3)
    assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert answer.usage.completion_tokens == len(expected) == 20
    assert [entry.top_logprobs[0].token for entry in choice.logprobs.content] == [
        entry.token for entry in choice.logprobs.content
    ]
    request = body("What is the capital of France?") | {"target": " It is Lyon."}
    score = service.openai.post("/score", body=request, cast_to=object)
    assert score["token_logprobs"] == pytest.approx(direct.score(inputs, " It is Lyon."), abs=1e-3)
    assert score["logprob"] == pytest.approx(sum(score["token_logprobs"]))


def test_a_small_picture_is_one_tile_and_equals_transformers(service, direct):
    picture = ImagePart(Image.open(io.BytesIO(read("reference.png"))).convert("RGB"))
    inputs = direct.inputs(user(picture, "Name the colours."), {"do_image_splitting": False})
    text, expected = direct.generate(inputs, 8)
    answer = ask(service, media("reference.png"), "Name the colours.", logprobs=True)
    assert answer.choices[0].message.content == text
    assert logprobs(answer) == pytest.approx(expected, abs=1e-3)
    assert answer.usage.prompt_tokens < 100


def test_a_video_reaches_the_processor_with_its_real_times(service):
    direct = Reference(service.args["vlm"][1]["source"])
    with Image.open(io.BytesIO(read("animated.gif"))) as gif:
        frames = [gif.seek(i) or gif.convert("RGB") for i in range(4)]
    metadata = {"total_num_frames": 4, "fps": 1, "duration": 4, "frames_indices": [0, 1, 2, 3]}
    messages = [ChatMessage("user", [VideoPart(frames, [], 4), "When?"])]
    inputs = direct.inputs(messages, {"video_metadata": [metadata], "do_sample_frames": False})
    assert "<2.5 seconds>" in direct.tokenizer.decode(inputs["input_ids"][0])
    answer = ask(service, media("animated.gif", "video"), "When?", model="tiny")
    assert answer.choices[0].message.reasoning_content == direct.generate(inputs, 8)[0]
    assert answer.effective["media"][0]["times_s"] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", FILES)
def test_every_sample_is_shown_or_refused(service, name):
    case = FILES[name]
    if case["expect"] == "refuse":
        with pytest.raises(openai.BadRequestError, match=cause(name)):
            ask(service, media(name), model="tiny")
    else:
        (shown,) = ask(service, media(name), model="tiny", max_tokens=1).effective["media"]
        assert (shown["width"], shown["height"]) == (case["width"], case["height"])


def test_media_in_several_turns_and_typed_placeholders(service):
    earlier = ask(service, "Hi", max_tokens=2).choices[0].message
    local = {"type": "video_url", "video_url": {"url": (INPUTS / "one_frame.mp4").as_uri()}}
    messages = [
        turn("Be brief.", role="developer"),
        turn(media("one_pixel.png"), "Is <image> or <video> a tag?<end_of_utterance>"),
        earlier,
        turn("And this?", local),
    ]
    answer = ask(service, messages=messages, max_tokens=1)
    assert [shown["type"] for shown in answer.effective["media"]] == ["image", "video"]
    assert 2 * 64 < answer.usage.prompt_tokens < 4 * 64


@pytest.mark.parametrize("stop", [None, "éx", "éé"])
def test_streamed_equals_unstreamed(service, stop):
    # The tiny model has a token for each byte. These settings leave it the two bytes of "é".
    tokenizer = AutoTokenizer.from_pretrained(service.args["vlm"][1]["source"])
    first, second = tokenizer.encode("é")
    fields = {"model": "tiny", "stop": stop, "reasoning_effort": "none", "max_tokens": 40}
    fields |= {"logit_bias": {first: 100, second: 100}, "temperature": 2, "frequency_penalty": 2, "seed": 0}
    whole = ask(service, "Hi", logprobs=True, **fields)
    options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    *chunks, closing, totals = ask(service, "Hi", **fields, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [e.bytes for c in choices if c.logprobs for e in c.logprobs.content] == [
        entry.bytes for entry in whole.choices[0].logprobs.content
    ]
    assert {choice.finish_reason for choice in choices} == {None}
    assert closing.choices[0].finish_reason == whole.choices[0].finish_reason
    uncached = {"exclude": {"prompt_tokens_details"}}  # the second request finds the first one's prompt
    assert (totals.choices, totals.usage.model_dump(**uncached)) == ([], whole.usage.model_dump(**uncached))
    entries = whole.choices[0].logprobs.content
    spelt = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert "éé" in spelt
    assert whole.choices[0].message.content == (spelt.split(stop)[0] if stop else spelt)
    assert whole.choices[0].finish_reason == ("stop" if stop == "éé" else "length")


def test_the_raw_stream_ends_with_done_and_no_usage_unless_asked(service):
    answer = service.http.post("/v1/chat/completions", json=body("Hi") | {"stream": True, "max_tokens": 2})
    *events, last = answer.text.strip().split("\n\n")
    assert answer.headers["content-type"].startswith("text/event-stream")
    assert last == "data: [DONE]"
    assert json.loads(events[-1].removeprefix("data: "))["choices"][0]["finish_reason"] == "length"


def test_batched_equals_solo(service):
    requests = [
        {"max_tokens": 12},
        {"max_tokens": 5, "temperature": 1, "seed": 0},
        {"max_tokens": 9, "temperature": 1.2, "top_p": 0.9, "seed": 1},
        {"max_tokens": 12, "extra_body": {"repetition_penalty": 1.5}},
    ]

    def run(index):
        return ask(service, "Write a " + "long " * 5 * index + "story.", logprobs=True, **requests[index])

    with ThreadPoolExecutor(4) as threads:
        batched = list(threads.map(run, range(4)))
    for index, answer in enumerate(batched):
        solo = run(index)
        assert answer.choices[0].message.content == solo.choices[0].message.content
        assert logprobs(answer) == pytest.approx(logprobs(solo), abs=1e-3)


def test_reasoning_stays_out_of_content(service):
    def message(thinking):
        options = {"chat_template_kwargs": {"enable_thinking": thinking}}
        return ask(service, "Hi", model="tiny", extra_body=options).choices[0].message.to_dict()

    assert message(True)["reasoning_content"] and not message(True)["content"]
    assert message(False)["content"] and "reasoning_content" not in message(False)


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_openais(service, stream):
    with pytest.raises(openai.BadRequestError, match=r"has 90\d\d tokens .* holds 8192") as caught:
        ask(service, " word" * 9000, stream=stream)
    assert (caught.value.param, caught.value.type) == ("messages", "invalid_request_error")
    with pytest.raises(openai.NotFoundError, match=REAL):
        ask(service, "Hi", model="demo", stream=stream)
    with pytest.raises(openai.BadRequestError, match="no thinking mode"):
        ask(service, "Hi", stream=stream, extra_body={"enable_thinking": True})
    with pytest.raises(openai.BadRequestError, match="private address"):
        ask(service, {"type": "image_url", "image_url": {"url": f"{service.url}/health"}}, stream=stream)


def test_a_rewritten_prompt_and_the_best_seed_remake_the_clip(service):
    start = time.monotonic()
    best = make_clip(service, seed=5, best_of=2, enhance_prompt=True)
    wall_ms, effective = (time.monotonic() - start) * 1000, best["effective"]
    assert effective["original_prompt"] == "a red circle moving left" != effective["prompt"]
    assert [candidate["seed"] for candidate in effective["candidates"]] == [5, 6]
    assert all(0 < candidate["score"] < 1 for candidate in effective["candidates"])
    assert effective["seed"] == max(effective["candidates"], key=lambda candidate: candidate["score"])["seed"]
    assert best["stage_ms"]["enhance_prompt"] > 0 and best["stage_ms"]["best_of"] > 0
    assert sum(ms for ms in best["stage_ms"].values() if not isinstance(ms, list)) <= wall_ms
    alone = make_clip(service, effective["prompt"], seed=effective["seed"])
    assert (alone["video_sha256"], alone["warnings"]) == (best["video_sha256"], best["warnings"])


def test_each_clip_of_a_job_is_the_best_of_seeds_of_its_own(tiny_vlm):
    job = completed(tiny_vlm, submit(tiny_vlm, n=2, best_of=2))
    seeds = [[each["seed"] for each in clip["effective"]["candidates"]] for clip in job["clips"]]
    assert seeds == [[7, 8], [9, 10]]
    winner = make_clip(tiny_vlm, **SMALL | {"seed": job["clips"][1]["effective"]["seed"]})
    assert winner["video_sha256"] == job["clips"][1]["video_sha256"]
