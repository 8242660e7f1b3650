import json
from dataclasses import replace

import pytest

from deployments.generation.defaults import without_defaults
from deployments.generation.exact_size import centre_box, with_size_on_grid
from deployments.generation.resolve import resolve
from deployments.jobs.job import fields_to_store
from models.spec.grid import Grid, Range, multiples
from tests.deployments.served import model

BY_32 = {"grid": Grid(multiples(32, 2048), multiples(32, 2048))}
ONE_SIZE = {"grid": Grid(Range(720, 16, 720), Range(480, 16, 480))}
NAMED = {"resolutions": {"540p": (896, 512), "272p": (448, 256)}}


@pytest.mark.parametrize(
    ("card", "wanted", "generated", "box"),
    [
        (BY_32, (1280, 720), (1280, 736), (0, 8, 1280, 728)),
        (BY_32, (1000, 1000), (1024, 1024), (0, 0, 1024, 1024)),
        (BY_32, (3840, 2160), (2048, 1152), (0, 0, 2048, 1152)),
        (BY_32, (4, 2), (64, 32), (0, 0, 64, 32)),
        (ONE_SIZE, (1280, 720), (720, 480), (0, 37, 720, 442)),
        (ONE_SIZE, (256, 256), (720, 480), (120, 0, 600, 480)),
        (NAMED, (1280, 720), (896, 512), (0, 4, 896, 508)),
        (NAMED, (256, 256), (448, 256), (96, 0, 352, 256)),
    ],
)
def test_the_generated_size_and_its_crop(card, wanted, generated, box):
    fields = with_size_on_grid(replace(model().card, **card), {"size": "{}x{}".format(*wanted)})
    assert (fields["width"], fields["height"]) == generated
    assert (fields["output_width"], fields["output_height"]) == wanted
    assert centre_box(generated, wanted) == box


def test_a_stored_job_keeps_its_crop_and_beats_a_configured_output_size():
    served = model(defaults={"output_width": 128, "output_height": 128})
    request = resolve(served, {"prompt": "a", "size": "70x40"})
    again = resolve(without_defaults(served), json.loads(json.dumps(fields_to_store(request))))
    assert (again.spec, again.crop, again.output_size) == (request.spec, request.crop, (70, 40))
