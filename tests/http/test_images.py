import base64
import io
import itertools
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import openai
import pytest
import safetensors.numpy
from PIL import Image

from tests.service.jobs.helpers import holding
from training.judge import read_clip


def picture(item):
    return Image.open(io.BytesIO(base64.b64decode(item.b64_json)))


def difference(a, b):
    return np.abs(np.asarray(picture(a), int) - np.asarray(picture(b), int)).max()


def test_the_items_of_n_share_a_batch_and_equal_their_solo_runs(demo):
    prompt = "a green square moving up"
    answer = demo.openai.images.generate(prompt=prompt, n=3, size="64x64", user="u", extra_body={"seed": 10})
    assert answer.effective["batch_size"] == 3
    assert [item.seed for item in answer.data] == [10, 11, 12]
    assert answer.cache == [] and answer.stage_ms["denoise"] > 0
    gaps = [difference(a, b) for a, b in itertools.combinations(answer.data, 2)]
    assert min(gaps) > 1 and max(gaps) > 50  # two seeds may choose the same lane
    for item in answer.data:
        assert read_clip(np.asarray(picture(item))[None]).colour == "green"
        assert (
            difference(
                item, demo.openai.images.generate(prompt=prompt, extra_body={"seed": item.seed}).data[0]
            )
            <= 1
        )


def test_concurrent_requests_share_batches_and_keep_their_own_settings(start_stunts):
    service = start_stunts(max_queue=12)

    def generate(k):
        settings = {"seed": k, "num_inference_steps": 30 + k % 2}
        return service.openai.images.generate(
            prompt=f"a {('red', 'blue', 'cyan')[k % 3]} circle", extra_body=settings
        )

    with ThreadPoolExecutor(13) as pool, holding(service, "text"):
        calls = {pool.submit(generate, k): k for k in range(13)}
        refused = next(as_completed(calls))  # so the other twelve are all waiting
        assert isinstance(refused.exception(), openai.RateLimitError)
    answers = {k: call.result() for call, k in calls.items() if call is not refused}
    assert max(answer.effective["batch_size"] for answer in answers.values()) > 1
    assert all(answer.effective["steps_run"] == 30 + k % 2 for k, answer in answers.items())
    for k in list(answers)[-3:]:
        assert difference(answers[k].data[0], generate(k).data[0]) <= 1


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_formats_by_url(demo, kind):
    fields = {"output_width": 33, "output_height": 21, "step_dump": True, "steps": 2, "style": None}
    item = demo.openai.images.generate(
        prompt="a", response_format="url", output_format=kind, extra_body=fields
    ).data[0]
    content = demo.http.get(item.url)
    image = Image.open(io.BytesIO(content.content))
    assert (image.format.lower(), image.size, content.headers["content-type"]) == (
        kind,
        (33, 21),
        f"image/{kind}",
    )
    assert sorted(safetensors.numpy.load(demo.http.get(f"/v1/clips/{item.id}/steps").content)) == [
        "step_000",
        "step_001",
    ]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"width": 70}, "width"),
        ({"size": "70x64", "width": 70}, "width"),
        ({"size": "64x5000"}, "height"),
        ({"size": "large"}, "size"),
        ({"size": "64x64", "width": 32}, "width"),
        ({"n": 17}, "n"),
        ({"n": 2, "seed": 2**63 - 1}, "seed"),
        ({"quality": "hd"}, "quality"),
        ({"style": "vivid"}, "style"),
        ({"num_frames": 5}, "num_frames"),
        ({"output_format": "gif"}, "output_format"),
        ({"output_compression": 50}, "output_compression"),
    ],
)
def test_refusals_have_openais_shape(demo, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        demo.openai.images.generate(prompt="a", extra_body=fields)
    assert refusal.value.param == param
