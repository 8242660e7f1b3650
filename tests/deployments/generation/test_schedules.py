"""How `steps`, `timesteps` and `sigmas` are settled before a request queues."""

import pytest
from pydantic import ValidationError

from deployments.generation.resolve import check_defaults, resolve
from deployments.ingress.routes.models import describe
from deployments.ingress.schemas.clips import ClipFields
from deployments.ingress.schemas.images import ImageFields
from deployments.planning.served_models import ServedModel
from deployments.settings.model import ModelSettings
from models.errors import Refused, SetupError
from tests.deployments.served import model
from tests.models.families.image_parity import open_family
from tests.models.families.test_recommended import FASTWAN, variant

WAN, SDXL = "Wan2.1-T2V-1.3B-Diffusers", "sdxl-turbo"


def served(name, folder, changes=None, **settings):
    return ServedModel(name, open_family(variant(name, folder, changes)), ModelSettings(**settings))


def resolved(served, **fields):
    return resolve(served, {"prompt": "a red circle", **fields})


def schedule(served, **fields):
    spec = resolved(served, **fields).spec
    return spec.steps, spec.timesteps, spec.sigmas


def test_a_schedule_sets_steps_and_is_part_of_the_batch_key():
    demo = model()
    assert schedule(demo, sigmas=[1, 0.5]) == schedule(demo, sigmas=[1, 0.5], steps=2) == (2, None, (1, 0.5))
    keys = [resolved(demo, sigmas=sigmas).spec.batch_key() for sigmas in ([1, 0.5], [1.0, 0.5], [1, 0.4])]
    assert keys[0] == keys[1] != keys[2]


def test_the_sigmas_of_a_diffusion_model_include_the_last_level(tmp_path):
    assert schedule(served(SDXL, tmp_path), scheduler="euler", sigmas=[14.6, 2, 0])[0] == 2


def test_a_requests_schedule_replaces_the_configured_one():
    configured = model(defaults={"sigmas": [1, 0.7, 0.2]})
    check_defaults(configured)
    assert schedule(configured) == (3, None, (1, 0.7, 0.2))
    assert schedule(configured, steps=3) == (3, None, None)
    assert schedule(configured, timesteps=[900]) == (1, (900,), None)
    assert schedule(model(defaults={"steps": 5}), sigmas=[1]) == (1, None, (1,))
    listed = describe(configured)
    assert listed["defaults"]["steps"] == 3 and {"timesteps", "sigmas"} <= set(listed["settings"])
    with pytest.raises(SetupError, match="steps is 4 but sigmas gives 1"):
        check_defaults(model(defaults={"steps": 4, "sigmas": [1]}))


def test_fastwans_schedule_goes_with_its_steps_and_scheduler(tmp_path):
    fast = served(WAN, tmp_path, FASTWAN)
    assert schedule(fast) == schedule(fast, steps=3, scheduler="dmd") == (3, (1000, 757, 522), None)
    assert not resolved(fast).warnings
    assert schedule(fast, sigmas=[1, 0.5]) == (2, None, (1, 0.5))
    for fields in ({"steps": 4}, {"scheduler": "unipc", "flow_shift": 8.0}):
        assert schedule(fast, **fields)[1] is None and "distilled" in resolved(fast, **fields).warnings[0]
    with pytest.raises(Refused, match="flow_shift has no effect"):
        resolved(fast, flow_shift=8.0)
    assert (
        "timesteps" not in describe(served(WAN, tmp_path / "4", FASTWAN, defaults={"steps": 4}))["defaults"]
    )


def test_timesteps_under_a_shift_are_warned_of(tmp_path):
    wan, fields = served(WAN, tmp_path), {"scheduler": "euler", "timesteps": [1000, 500]}
    assert "send flow_shift 1" in resolved(wan, **fields).warnings[0]
    assert not resolved(wan, **fields, flow_shift=1.0).warnings


def test_wans_negative_prompt_can_be_turned_off_and_is_not_the_demos(tmp_path):
    wan = served(WAN, tmp_path)
    assert resolved(wan).spec.negative_prompt and resolved(wan, negative_prompt="").spec.negative_prompt == ""
    assert not resolved(wan, guidance_scale=1.0).warnings
    assert resolved(model()).spec.negative_prompt is None


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        (WAN, {"sigmas": [1], "timesteps": [1000]}, "not both"),
        (WAN, {"sigmas": [1, 0.5], "steps": 3}, "steps is 3 but sigmas gives 2"),
        (WAN, {"sigmas": [0.5, 0.5]}, "descending"),
        (WAN, {"sigmas": [14.6, 1]}, "to 1 for this model, not 14.6"),
        (WAN, {"sigmas": [1, 0]}, "adds the final 0"),
        (WAN, {"timesteps": [1000]}, "set scheduler to euler, or send sigmas or steps"),
        (WAN, {"timesteps": [1001], "scheduler": "euler"}, "to 1000 for this model"),
        (WAN, {"sigmas": [1], "scheduler": "dpm"}, "set scheduler to unipc or euler"),
        (SDXL, {"timesteps": [999]}, "EulerAncestralDiscreteScheduler cannot apply"),
        (SDXL, {"timesteps": [1000], "scheduler": "euler"}, "from 0 to 999"),
        (SDXL, {"timesteps": [500.5], "scheduler": "lcm"}, "whole numbers"),
        (SDXL, {"sigmas": [3], "scheduler": "euler"}, "final noise level"),
        ("CogVideoX-2b", {"timesteps": [999]}, "has no timesteps"),
    ],
)
def test_a_schedule_that_cannot_be_applied_is_refused(tmp_path, name, fields, words):
    with pytest.raises(Refused, match=words):
        resolved(served(name, tmp_path), **fields)


@pytest.mark.parametrize("value", [[], [0.5] * 1001, [-1], [float("nan")], [True], ["1"], "1, 0.5", 1])
def test_limits_and_types(value):
    with pytest.raises(ValidationError, match="sigmas"):
        ClipFields(prompt="a", sigmas=value)


def test_the_openai_routes_pass_a_schedule_on():
    fields = ImageFields(prompt="a", sigmas=[1, 0.5], num_inference_steps=2).clip_fields()
    assert resolve(model(), fields).spec.sigmas == (1, 0.5)
