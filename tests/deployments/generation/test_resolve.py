import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.generation.resolve import check_defaults, resolve
from models.demo import FOLDER
from models.errors import Refused, SetupError
from models.spec.grid import Range
from tests.deployments.served import model

DEMO = model()


def resolved(served=DEMO, **fields):
    return resolve(served, {"prompt": "a red circle", **fields})


def test_omitted_values_are_the_models_and_the_seed_is_drawn_once():
    spec = resolved().spec
    assert (spec.width, spec.height, spec.num_frames, spec.steps, spec.guidance_scale) == (64, 64, 17, 8, 3)
    assert spec.noise_seed == spec.seed
    assert len({resolved().spec.seed for _ in range(5)}) > 1


def test_zero_is_a_value():
    spec = resolved(seed=0, guidance_scale=0.0).spec
    assert (spec.seed, spec.noise_seed, spec.guidance_scale) == (0, 0, 0)
    assert resolved(seed=9, noise_seed=0).spec.noise_seed == 0


def test_a_sent_seed_is_not_overruled_by_a_configured_noise_seed():
    served = model(defaults={"noise_seed": 7})
    assert (resolved(served).spec.noise_seed, resolved(served, seed=3).spec.noise_seed) == (7, 3)


def test_a_request_wins_over_configured_defaults_which_win_over_the_card():
    served = model(defaults={"steps": 3, "width": 32})
    assert (resolved(served).spec.steps, resolved(served, steps=5).spec.steps) == (3, 5)
    assert (resolved(served).spec.width, resolved(served).spec.height) == (32, 64)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": " \n"}, "blank"),
        ({"width": 1080}, "1072 or 1088"),
        ({"height": 0}, "nearest valid: 16"),
        ({"num_frames": 16}, "4k\\+1 .* 13 or 17"),
        ({"num_frames": 16, "image": ""}, "13 or 17"),
        ({"width": 4096, "height": 4096}, "the limit for demo"),
        ({"task": "i2v"}, "needs an image"),
        ({"task": "t2v", "image": ""}, "takes no image"),
        ({"audio": True}, "no sound"),
        ({"guidance_scale_2": 2.0}, "has no guidance_scale_2"),
        ({"true_cfg_scale": 2.0}, "has no true_cfg_scale"),
        ({"audio_guidance_scale": 2.0}, "has no audio_guidance_scale"),
        ({"scheduler": "ddim"}, "valid: euler"),
        ({"lora": {"x": 1.0}}, "configured: none"),
        ({"dtype": "bf16"}, "has fp32"),
        ({"quant": "int8"}, "has none"),
        ({"model_revision": "main"}, "it is a folder"),
        ({"output_width": 32}, "both"),
    ],
)
def test_what_would_not_be_applied_is_refused(fields, words):
    with pytest.raises(Refused, match=words):
        resolved(**fields)


@pytest.mark.parametrize(
    ("defaults", "words"),
    [
        ({"width": 70}, "64 or 80"),
        ({"stpes": 1}, "unknown field"),
        ({"prompt": "a"}, "each request"),
        ({"output_width": 65, "output_height": 64}, "even"),
        ({"best_of": 2}, "need a VLM"),
    ],
)
def test_bad_defaults_stop_start_up(defaults, words):
    with pytest.raises(SetupError, match=words):
        check_defaults(model(defaults=defaults), has_vlm=False)


def test_the_second_expert_follows_a_guidance_scale_that_is_sent(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "a14b")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(
        json.dumps(index | {"boundary_ratio": 0.875, "expand_timesteps": False})
    )
    served = model(source=str(folder))
    assert (resolved(served).spec.guidance_scale, resolved(served).spec.guidance_scale_2) == (4, 3)
    assert resolved(served, guidance_scale=6.0).spec.guidance_scale_2 is None
    with pytest.raises(Refused, match="no effect"):
        resolved(served, guidance_scale=1.0, guidance_scale_2=3.0)
    with pytest.raises(Refused, match="cannot use image"):
        resolved(served, image="")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 32), st.integers(1, 32), st.integers(0, 300), st.integers(-50, 500))
def test_the_first_neighbour_is_the_nearest_valid_value(first, step, span, value):
    valid = Range(first, step, first + span)
    assert abs(valid.neighbours(value)[0] - value) == min(abs(v - value) for v in valid.values)
