import base64
import hashlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from PIL import Image

from models.demo import FOLDER
from models.spec import Spec
from tests.http.calls import make_clip
from tests.media import frames_of, open_mp4
from tests.models.parity import TOLERANCE, relative_error, run_stock
from training.clips import COLOURS, DIRECTIONS, SHAPES
from training.judge import read_clip

INPUTS = Path(__file__).parents[1] / "data/inputs"
SMALL = {"num_frames": 1, "steps": 2}


def video(clip):
    return Path(clip["video_path"]).read_bytes()


def encoded(name):
    return base64.b64encode((INPUTS / name).read_bytes()).decode()


def test_a_prompt_alone_gives_the_clip_and_its_timings(demo):
    start = time.monotonic()
    clip = make_clip(demo)
    wall_ms = (time.monotonic() - start) * 1000
    data, timings, effective = video(clip), clip["stage_ms"], clip["effective"]
    assert (hashlib.sha256(data).hexdigest(), len(data)) == (clip["video_sha256"], clip["video_bytes"])
    assert frames_of(data).shape == (17, 64, 64, 3)
    assert len(timings.pop("denoise_steps")) == effective["steps_run"] == 8
    assert set(timings) == {"queue", "text_encode", "noise", "denoise", "vae_decode", "mux"}
    assert all(ms > 0 for ms in timings.values())
    assert sum(timings.values()) <= wall_ms
    assert (effective["model"], effective["dtype"], effective["guidance_scale"]) == ("demo", "fp32", 3)
    assert (clip["cache"], clip["warnings"]) == ([], [])
    assert make_clip(demo, seed=effective["seed"])["video_sha256"] == clip["video_sha256"]


def test_clips_show_the_asked_colour_and_direction(demo):
    asked = list(zip(itertools.product(COLOURS, DIRECTIONS), itertools.cycle(SHAPES)))
    right = 0
    for seed, ((colour, direction), shape) in enumerate(asked):
        seen = read_clip(
            frames_of(video(make_clip(demo, f"a {colour} {shape} moving {direction}", seed=seed)))
        )
        right += (seen.colour, seen.direction) == (colour, direction)
    assert right >= 0.9 * len(asked)


@pytest.mark.parametrize("picture", [None, "reference.png"])
def test_the_step_dump_equals_stock(demo, picture):
    fields = {"image": f"data:text/plain;base64,{encoded(picture)}"} if picture else {}
    clip = make_clip(demo, seed=5, noise_seed=0, num_frames=5, step_dump=True, **fields)
    dump = safetensors.torch.load(demo.http.get(f"/v1/clips/{clip['id']}/steps").content)
    stock = (WanImageToVideoPipeline if picture else WanPipeline).from_pretrained(FOLDER)
    image = {"image": Image.open(INPUTS / picture)} if picture else {}
    spec = Spec("a red circle moving left", 64, 64, 5, 8, 8, noise_seed=0)
    steps, _ = run_stock(stock, spec, num_frames=5, guidance_scale=3, **image)
    assert sorted(dump) == [f"step_{index:03d}" for index in range(8)]
    for index, want in enumerate(steps):
        assert relative_error(dump[f"step_{index:03d}"], want) < TOLERANCE
    assert ("image_encode" in clip["stage_ms"]) == bool(picture)
    assert frames_of(video(clip)).shape == (5, 64, 64, 3), "the picture must not set the size"


def test_a_b_a_alone_and_overlapping(demo):
    a = {"seed": 0}
    b = {"prompt": "a blue square moving up", "seed": 1, "steps": 5, "flow_shift": 6, "acceleration": "fast"}
    alone = [make_clip(demo, **fields)["video_sha256"] for fields in (a, b, a)]
    with ThreadPoolExecutor(6) as pool:
        overlapping = list(pool.map(lambda fields: make_clip(demo, **fields)["video_sha256"], (a, b, a) * 2))
    assert alone[0] == alone[2] != alone[1]
    assert overlapping == alone * 2


def test_same_text_and_a_new_picture_give_a_new_clip(demo):
    names = "reference.png", "grey_16bit.png"
    assert len({make_clip(demo, seed=1, image=encoded(name), **SMALL)["video_sha256"] for name in names}) == 2


def test_every_sample_picture_is_used_or_refused(demo):
    for name, case in json.loads((INPUTS / "expected.json").read_text())["files"].items():
        if case["send_as"] != "image":
            continue
        answer = demo.http.post("/v1/clips", json={"prompt": "a", "image": encoded(name), **SMALL})
        if case["expect"] == "refuse":
            assert answer.status_code == 400
            assert any(word in answer.json()["error"] for word in case["message_has_one_of"])
        else:
            assert answer.status_code == 200, name


def test_the_file_is_what_effective_says(demo):
    clip = make_clip(demo, width=48, height=32, num_frames=9, fps=29.97, output_width=100, output_height=50)
    effective = clip["effective"]
    assert [effective[key] for key in ("frames", "height", "width", "fps")] == [9, 50, 100, 29.97]
    assert frames_of(video(clip)).shape == (9, 50, 100, 3)
    with open_mp4(video(clip)) as file:
        assert file.streams.video[0].average_rate == Fraction(2997, 100)
    part = demo.http.get(clip["video_url"], headers={"Range": "bytes=4-11"})
    assert (part.status_code, part.content) == (206, video(clip)[4:12])


def test_warnings(demo):
    (unknown,) = make_clip(demo, "a red giraffe", **SMALL)["warnings"]
    assert "giraffe" in unknown and "triangle" in unknown
    (cut,) = make_clip(demo, "red " * 600, **SMALL)["warnings"]
    assert "601" in cut and "512" in cut
    (unused,) = make_clip(demo, negative_prompt="blue", guidance_scale=1, **SMALL)["warnings"]
    assert "negative_prompt is unused" in unused


def test_acceleration_says_what_it_skipped(demo):
    exact, fast = (make_clip(demo, seed=2, steps=20, acceleration=name) for name in ("exact", "fast"))
    assert (exact["cache"], fast["cache"]) == ([], ["denoise_steps"])
    assert "skipped_steps" not in exact["effective"]
    assert len(fast["effective"]["skipped_steps"]) >= 8
    error = frames_of(video(exact)).astype(float) - frames_of(video(fast))
    assert 10 * np.log10(255**2 / (error**2).mean()) > 25


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "a", "fps": NaN}', 400, "fps"),
        (b'{"prompt": "\\ud800"}', 400, "JSON"),
        (b'{"prompt": "a", "steps": true}', 400, "steps"),
        (b'{"prompt": "a", "steps": "5"}', 400, "steps"),
        (b'{"prompt": "a", "stpes": 5}', 400, "did you mean steps"),
        (b'{"prompt": "a", "width": 70}', 400, "64 or 80"),
        (b'{"prompt": "a", "output_width": 65, "output_height": 64}', 400, "even"),
        (b'{"prompt": "a", "image": "AAAA"}', 400, "image"),
        (b'{"prompt": "a", "model": "other"}', 404, "served: demo"),
        pytest.param(b" " * (64 * 2**20 + 1), 413, "64 MiB", id="too-large"),
    ],
)
def test_bad_requests_are_refused(demo, body, status, words):
    answer = demo.http.post("/v1/clips", content=body)
    assert answer.status_code == status
    assert words in answer.json()["error"]


def test_health_says_what_auto_chose(demo):
    health = demo.http.get("/health").json()
    assert {"TextEncoder", "Denoiser", "VaeDecoder"} <= set(health["stages"])
    assert "no GPU" in health["models"][0]["reason"]
