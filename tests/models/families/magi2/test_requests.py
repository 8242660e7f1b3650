"""What the released model accepts, in requests and at start-up. None of this needs its files."""

import pytest

from deployments.generation.resolve import resolve
from deployments.ingress.schemas.videos import VideoFields
from deployments.planning.hardware import Node
from deployments.planning.served_models import open_models
from deployments.planning.service_plan import plan_service
from deployments.settings.model import ModelSettings
from deployments.settings.service import read_settings
from models.errors import Refused, SetupError
from models.families.magi2.config import HUB_ID

SIZES = r"540p \(896x512\) or 272p \(448x256\)"


def model(source=HUB_ID, **settings):
    return open_models([ModelSettings(source=source, **settings)], [])[0]


def place(count, **settings):
    args = {"models": [{"source": HUB_ID, "offload": "none", **settings}], "vlm": None}
    [(_, placed)], _ = plan_service(read_settings(args), [Node("a", count, 80)])
    return placed


@pytest.mark.parametrize(
    ("defaults", "sent", "size"),
    [
        ({}, {}, ("540p", 896, 512)),
        ({}, {"resolution": "272p"}, ("272p", 448, 256)),
        ({}, {"height": 256}, ("272p", 448, 256)),
        ({"resolution": "272p"}, {}, ("272p", 448, 256)),
        ({"resolution": "272p"}, {"width": 896, "height": 512}, ("540p", 896, 512)),
        ({"width": 448, "height": 256}, {"resolution": "540p"}, ("540p", 896, 512)),
    ],
)
def test_sizes(defaults, sent, size):
    order = resolve(model(defaults=defaults), {"prompt": "a", **sent})
    spec = order.spec
    assert (order.fields["resolution"], spec.width, spec.height) == size
    assert (spec.num_frames, spec.fps, spec.steps, spec.audio) == (125, 12.5, 100, True)
    assert (spec.guidance_scale, spec.audio_guidance_scale, spec.flow_shift) == (5, 7, 7)


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"resolution": "1080p"}, SIZES),
        ({"width": 1280, "height": 720}, SIZES),
        ({"width": 896, "height": 256}, SIZES),
        ({"resolution": "272p", "width": 896}, SIZES),
        ({"num_frames": 121}, "must be 125"),
        ({"fps": 25}, "must be 12.5"),
        ({"scheduler": "euler"}, "valid: unipc"),
        ({"guidance_scale": 0.5, "audio_guidance_scale": 1}, "guidance_scale below 1"),
    ],
)
def test_refusals_say_what_is_supported(sent, message):
    with pytest.raises(Refused, match=message):
        resolve(model(), {"prompt": "a", **sent})


def test_other_lengths_in_seconds_are_refused():
    assert VideoFields(prompt="a", seconds=10).for_model(model())[0]["num_frames"] == 125
    for seconds in (4, 12):
        with pytest.raises(Refused, match="seconds must be 10"):
            VideoFields(prompt="a", seconds=seconds).for_model(model())


def test_other_families_refuse_resolution():
    with pytest.raises(Refused, match="no named resolutions"):
        resolve(model("demo"), {"prompt": "a", "resolution": "540p"})


def test_deterministic_requests_never_share_a_batch():
    strict = model("demo", deterministic=True)
    assert strict.load_options(on_gpu=False).deterministic
    assert strict.card.max_batch == 1 < model("demo").card.max_batch


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_parallel": 5}, "valid: 1, 2, 3, 4, 6, 8, 12, 24"),
        ({"quant": "fp8"}, "quant does not apply"),
        ({"loras": {"a": {"source": "a"}}}, "loras does not apply"),
        ({"compile": True}, "compile cannot"),
        ({}, r"Denoiser needs 2\d\d\.\d GiB .* offload: auto, or with sequence_parallel: [46]"),
        ({"sequence_parallel": 8}, "beside .* or with gpus.text_encoder: 0"),
    ],
)
def test_hopeless_settings_stop_start_up(settings, message):
    with pytest.raises(SetupError, match=message):
        place(8, **settings)


def test_placements_that_fit():
    assert place(8, sequence_parallel=6).denoiser == 1  # so the text encoder lands on a spare GPU
    assert place(8, sequence_parallel=8, gpus={"text_encoder": 0}).text_encoder == 0
    assert place(1, offload="sequential").denoiser > 0
