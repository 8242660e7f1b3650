import json
from dataclasses import replace

import pytest

from deployments.generation.defaults import without_defaults
from deployments.generation.resolve import resolve
from deployments.generation.tasks import placeholder_inputs
from deployments.ingress.schemas.videos import VideoFields
from deployments.jobs.executor import split_into_clips
from deployments.jobs.job import fields_to_store
from deployments.planning.served_models import ServedModel
from deployments.settings.model import ModelSettings
from tests.deployments.served import model
from tests.models.families.test_video_cards import ROOT, released

RELEASED = sorted((path.parent.name, path.stem) for path in (ROOT / "tests/data/configs").glob("*/*.json"))


@pytest.mark.parametrize(("kind", "name"), [pair for pair in RELEASED if pair[0] in ("image", "video")])
def test_a_stored_request_resolves_to_what_was_accepted(kind, name, tmp_path):
    served = ServedModel(name, released(name, tmp_path, kind), ModelSettings())
    picture = placeholder_inputs(served.card, served.card.tasks[0])
    request = resolve(served, {"prompt": "a", **picture})
    assert resolve(served, json.loads(json.dumps(fields_to_store(request))) | picture).spec == request.spec


def test_defaults_that_are_configured_later_do_not_reach_a_stored_request():
    request = resolve(model(), {"prompt": "a"})
    later = {"steps": 3, "output_width": 32, "output_height": 32, "flow_shift": 9.0, "best_of": 2}
    again = resolve(without_defaults(model(defaults=later)), fields_to_store(request))
    assert (again.spec, again.output_size, again.fields.get("best_of")) == (request.spec, (64, 64), None)


def test_no_two_clips_share_a_candidate():
    request = resolve(model(), {"prompt": "a", "seed": 10})
    assert [item.spec.seed for item in split_into_clips(replace(request, fields={"best_of": 3}), 2)] == [
        10,
        13,
    ]


@pytest.mark.parametrize(
    ("seconds", "fps", "frames"), [(2, None, 17), (1.3, None, 9), (1, 24.0, 25), (0.01, None, 1)]
)
def test_seconds_become_the_nearest_valid_length(seconds, fps, frames):
    assert VideoFields(prompt="a", seconds=seconds, fps=fps).for_model(model())[0]["num_frames"] == frames
