import functools

import numpy as np
import pytest
import torch
from diffusers import LTX2ImageToVideoPipeline, LTX2Pipeline
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

from models.errors import Refused, SetupError
from tests.models.families.video_parity import (
    TWO_RANKS,
    assert_matches_stock,
    assert_tiles_match_stock,
    family_of,
    requests,
    stock_batch,
)
from tests.models.parity import load, picture, shared_stock
from tests.tiny.ltx2 import SAMPLE_RATE, save_ltx2

# 3 x 1 x 3 = 9 tokens of video, and 10 of sound.
CLIP = {"width": 96, "height": 32, "num_frames": 5, "audio": True, "audio_guidance_scale": 7.0}
SHORT = {"max_sequence_length": 32}
# The stock default is block 28, which would leave a tiny transformer unperturbed.
OPTIONS = {"2.0": {}, "2.3": SHORT | {"spatio_temporal_guidance_blocks": [0]}}


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_ltx2)


def stock(folder, specs, pictures, **arguments):
    pipeline = shared_stock(LTX2ImageToVideoPipeline if pictures else LTX2Pipeline, folder)
    own = {"frame_rate": specs[0].fps, "audio_guidance_scale": specs[0].audio_guidance_scale}
    return stock_batch(pipeline, specs, pictures, **own, **arguments)


@pytest.mark.parametrize(
    ("form", "task", "count", "guidance"),
    [
        ("2.0", "t2v", 2, {}),
        ("2.0", "i2v", 1, {"guidance_scale": 1.0}),
        ("2.3", "t2v", 1, {"guidance_scale": 1.0, "audio_guidance_scale": 1.0}),
        ("2.3", "i2v", 2, {}),
    ],
)
def test_every_layout_matches_stock(folder, ranks, form, task, count, guidance):
    case = folder(form), *requests(task, count, **CLIP | guidance)
    layouts = [*TWO_RANKS, (2, 2)] if (form, task) == ("2.3", "i2v") else TWO_RANKS
    output = assert_matches_stock(stock(*case, **OPTIONS[form]), *case, ranks, layouts, family=OPTIONS[form])
    assert output.sound.shape == (count, 2, 5 / 12.5 * SAMPLE_RATE)
    assert "audio_decode" in [span.stage for span in output.trace.spans]


def test_options_and_a_cut_prompt_match_stock(folder, ranks):
    options = OPTIONS["2.3"] | {
        "stg_scale": 0.5,
        "audio_stg_scale": 0,
        "modality_scale": 1.0,
        "audio_modality_scale": 2.0,
        "guidance_rescale": 0.0,
        "audio_guidance_rescale": 0.4,
        "use_cross_timestep": False,
        "decode_timestep": 0.3,
        "decode_noise_scale": 0.2,
        "image_crf": 0,
    }
    case = folder("2.3"), *requests("i2v", **CLIP | {"audio_guidance_scale": 0}, negative_prompt="red " * 40)
    output = assert_matches_stock(stock(*case, **options), *case, ranks, [(1, 2)], family=options)
    assert "41 tokens and was cut at 32" in output.report.notes[0].warnings[0]


def test_distilled_preset_takes_one_pass_a_step(folder):
    defaults = family_of(folder("2.0"), distilled=True).card.defaults
    preset = {name: defaults[name] for name in ("steps", "guidance_scale", "audio_guidance_scale")}
    case = folder("2.0"), *requests(**CLIP | preset)
    off = {"stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
    off |= {f"audio_{name}": value for name, value in off.items()}
    want = stock(*case, sigmas=DISTILLED_SIGMA_VALUES, **off, **SHORT)
    assert_matches_stock(want, *case, family=SHORT | {"distilled": True})


def test_sound_off_leaves_the_frames_alone_and_stages_hold_their_own_weights(folder):
    pipeline = load(folder("2.3"), family=OPTIONS["2.3"], dtype="bf16")
    loud, silent = (pipeline.generate(*requests(**CLIP | {"audio": on}, steps=2)) for on in (True, False))
    assert silent.sound is None and np.array_equal(loud.frames, silent.frames)
    assert list(pipeline.text.loader.modules) == ["text_encoder", "connectors"]
    assert list(pipeline.denoiser.loader.modules) == ["transformer"]
    assert list(pipeline.vae.loader.modules) == ["vae", "audio_vae", "vocoder"]


def test_a_picture_that_h264_refuses_and_a_clip_shorter_than_a_sound_token(folder):
    specs, _ = requests("i2v", **CLIP | {"num_frames": 3}, fps=200, steps=1)
    output = load(folder("2.0"), family=SHORT).generate(specs, [picture(1, 1)])
    assert (output.frames.shape, output.sound.shape) == ((1, 3, 32, 96, 3), (1, 2, 24))


def test_a_long_duration_is_refused(folder):
    with pytest.raises(Refused, match="last 500 s, and the limit is 120 s"):
        family_of(folder("2.0")).review(requests(**CLIP, fps=0.01)[0][0])


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("2.0", {"stg_scale": 1.0}, "has no stg_scale"),
        ("2.3", {"stg_scale": 1.0}, "no block 28"),
        ("2.3", {"spatio_temporal_guidance_blocks": [2]}, "integers from 0 to 1"),
        ("2.3", {"spatio_temporal_guidance_blocks": [1], "distilled": True}, "no effect"),
        ("2.3", {"max_sequence_length": 20}, "a multiple of 16"),
    ],
)
def test_bad_or_inert_options_are_refused(folder, form, options, message):
    with pytest.raises(SetupError, match=message):
        family_of(folder(form), **options)


def test_tiled_decode(folder):
    theirs = LTX2Pipeline.from_pretrained(folder("2.0"))
    ours = load(folder("2.0"), family=SHORT, vae_tiling=True)
    tiles = {"tile_sample_min_width": 64, "tile_sample_stride_width": 32}
    assert_tiles_match_stock(theirs, ours, requests(**CLIP, fps=24, steps=2)[0], tiles, **SHORT)


@pytest.mark.parametrize("form", OPTIONS)
def test_gpu_matches_stock_on_the_cpu(gpu, folder, form, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = folder(form), *requests("i2v", **CLIP)
    assert_matches_stock(stock(*case, **OPTIONS[form]), *case, device="cuda", family=OPTIONS[form])
