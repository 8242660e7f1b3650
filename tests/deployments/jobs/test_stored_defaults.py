"""Jobs stored before a default changed run with the values that they were accepted with."""

import dataclasses
import json

import pytest

from deployments.generation.defaults import without_defaults
from deployments.generation.resolve import resolve
from deployments.jobs.executor import stored_fields
from deployments.jobs.job import Job, fields_to_store
from models.spec import Spec
from tests.deployments.generation.test_schedules import WAN, resolved, served
from tests.models.families.test_recommended import A14B, FASTWAN, INDEX, SD35

# What the first release stored for a request of a prompt and a seed: it omitted settings without a value.
COMMON = {"prompt": "a", "task": "t2v", "seed": 1, "noise_seed": 1, "audio": False, "lora": {}}
COMMON |= {"acceleration": "exact", "step_dump": False}
CLIP = COMMON | {"width": 832, "height": 480, "num_frames": 81, "fps": 16.0, "steps": 50}
CLIP |= {"guidance_scale": 5.0, "flow_shift": 3.0}
STILL = COMMON | {"width": 1024, "height": 1024, "num_frames": 1, "fps": 1.0, "steps": 50, "flow_shift": 3.0}


def run_as(served, fields):
    job = Job("", {"fields": json.loads(json.dumps(fields | {"model": served.name}))})
    return resolve(without_defaults(served), stored_fields(job, served)).spec


@pytest.mark.parametrize(
    ("name", "changes", "fields"),
    [
        (WAN, {}, CLIP),
        (WAN, FASTWAN, CLIP),
        (WAN, FASTWAN, CLIP | {"steps": 3}),
        (A14B, {}, CLIP | {"steps": 40, "guidance_scale": 4.0, "guidance_scale_2": 3.0}),
        (SD35, {INDEX: {"_class_name": "QwenImagePipeline"}}, STILL | {"true_cfg_scale": 4.0}),
        (SD35, {INDEX: {"_class_name": "ZImagePipeline"}}, STILL | {"guidance_scale": 5.0}),
    ],
)
def test_an_old_job_picks_up_no_new_default(tmp_path, name, changes, fields):
    assert run_as(served(name, tmp_path, changes), fields) == Spec(**fields)


def test_an_old_ltx_job_runs_on_the_sampler_that_has_no_shift(tmp_path):
    ltx = served("LTX-Video-0.9.5", tmp_path, {INDEX: {"_class_name": "LTXPipeline"}})
    assert run_as(ltx, CLIP | {"flow_shift": 1.0}) == Spec(**CLIP | {"flow_shift": None})


@pytest.mark.parametrize("sent", [{}, {"steps": 4}, {"sigmas": [1, 0.5]}, {"scheduler": "unipc"}])
def test_a_schedule_is_stored(tmp_path, sent):
    fast = served(WAN, tmp_path, FASTWAN)
    accepted, card = resolved(fast, **sent), fast.card
    fast.family.card = dataclasses.replace(card, defaults={**card.defaults, "timesteps": (9.0, 8.0, 7.0)})
    assert run_as(fast, fields_to_store(accepted)) == accepted.spec
