"""A clip's formats and quality, and what every file says about its origin."""

import base64
import io

import pytest
from PIL import Image

from tests.http.calls import SMALL, completed, download, make_clip, refusal, submit
from tests.media import open_mp4

TYPES = {"mp4": "video/mp4", "webm": "video/webm", "gif": "image/gif", "webp": "image/webp"}
PROMPT = "a red circle, for <nobody> & else's eyes"


def frame_count(data, name):
    if name in ("gif", "webp"):
        return Image.open(io.BytesIO(data)).n_frames
    with open_mp4(data) as file:
        return len(list(file.decode(video=0)))


@pytest.mark.parametrize("name", TYPES)
def test_a_clip_and_a_job_give_the_same_file_in_each_format(demo, name):
    clip, job = make_clip(demo, **SMALL, output_format=name), submit(demo, output_format=name)
    assert clip["video_path"].endswith(f".{name}") and clip["format"] == job["format"] == name
    job = completed(demo, job)
    answers = [demo.http.get(url) for url in (clip["video_url"], job["video_url"], job["signed_url"])]
    assert {(answer.headers["content-type"], answer.content) for answer in answers} == {
        (TYPES[name], answers[0].content)
    }
    assert frame_count(answers[0].content, name) == SMALL["num_frames"]
    for variant, kind in {"thumbnail": "WEBP", "spritesheet": "JPEG", "last_frame": "PNG"}.items():
        assert Image.open(io.BytesIO(download(demo, job, variant=variant))).format == kind


@pytest.mark.parametrize("name", ["mp4", "webm", "webp"])
def test_a_lower_crf_gives_a_larger_file(demo, name):
    fine, coarse = (make_clip(demo, **SMALL, output_format=name, crf=crf) for crf in (2, 50))
    assert fine["video_bytes"] > coarse["video_bytes"] and fine["effective"]["crf"] == 2


def test_a_quality_that_would_not_apply_is_refused(demo):
    assert "no quality setting" in refusal(demo, "/v1/videos", output_format="gif", crf=3)
    assert "to 51" in refusal(demo, "/v1/clips", crf=52)


@pytest.mark.parametrize("embed_prompt", [False, True])
def test_each_file_names_its_model_and_has_the_prompt_only_if_the_config_asks(start_stunts, embed_prompt):
    service = start_stunts(
        embed_prompt=embed_prompt, answer="b64", model={"defaults": {"output_format": "webm", "crf": 60}}
    )
    files = [make_clip(service, PROMPT, **SMALL, output_format=name)["video_b64"] for name in TYPES]
    for name in ("png", "jpeg", "webp"):
        image = service.openai.images.generate(prompt=PROMPT, output_format=name, extra_body={"steps": 1})
        files.append(image.data[0].b64_json)
    for data in map(base64.b64decode, files):
        assert b"stunts" in data and b"generated" in data.lower()
        assert (b"a red circle" in data) == embed_prompt
    assert b"stunts" in download(service, submit(service), variant="last_frame")
