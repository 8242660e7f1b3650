import functools
import hashlib

import numpy as np
import pytest
import torch
from diffusers import LTXConditionPipeline, LTXImageToVideoPipeline, LTXPipeline

from models.errors import SetupError
from tests.models.families.video_parity import (
    TWO_RANKS,
    assert_matches_stock,
    assert_tiles_match_stock,
    family_of,
    requests,
    stock_batch,
)
from tests.models.parity import load, shared_stock
from tests.tiny.ltx import save_ltx

SIZE = {"width": 96, "height": 32, "num_frames": 9}  # 3 x 1 x 3 = 9 tokens


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_ltx)


def stock(folder, specs, pictures, **arguments):
    plain = LTXImageToVideoPipeline if pictures else LTXPipeline
    pipeline = shared_stock(LTXConditionPipeline if family_of(folder).conditioned else plain, folder)
    if "decode_timestep" not in arguments:  # the authors' values, which are our defaults
        arguments |= {"decode_timestep": 0.05, "decode_noise_scale": 0.025}
    return stock_batch(pipeline, specs, pictures, frame_rate=specs[0].fps, **arguments)


@pytest.mark.parametrize(("guidance", "count"), [(4.0, 2), (1.0, 1)])
@pytest.mark.parametrize("task", ["t2v", "i2v"])
@pytest.mark.parametrize("form", ["0.9.0", "0.9.5"])
def test_every_layout_matches_stock(folder, ranks, form, task, guidance, count):
    case = folder(form), *requests(task, count, **SIZE, guidance_scale=guidance)
    assert_matches_stock(stock(*case), *case, ranks, TWO_RANKS)


def test_more_ranks_than_tokens(folder, ranks):
    case = folder("0.9.0"), *requests(width=32, height=32, num_frames=1)
    assert_matches_stock(stock(*case), *case, ranks, [(1, 2)])


def test_options_and_a_noisy_decoder_match_stock(folder):
    options = {"decode_timestep": 0.3, "guidance_rescale": 0.7, "max_sequence_length": 16}
    case = folder("0.9.1"), *requests("i2v", 2, **SIZE)
    assert_matches_stock(stock(*case, **options), *case, family=options)


def test_distilled_preset_is_the_model_cards_call(folder):
    defaults = family_of(folder("0.9.5"), distilled=True).card.defaults
    case = folder("0.9.5"), *requests("i2v", **SIZE, **{k: defaults[k] for k in ("steps", "guidance_scale")})
    want = stock(
        *case,
        timesteps=[1000, 993, 987, 981, 975, 909, 725, 0.03],
        decode_timestep=0.05,
        decode_noise_scale=0.025,
        image_cond_noise_scale=0.0,
    )
    output = assert_matches_stock(want, *case, family={"distilled": True})
    assert output.trace.effective["options"]["distilled"] is True


@pytest.mark.parametrize(("form", "limit", "frames_drawn"), [("0.9.0", 128, (1, 3)), ("0.9.5", 256, (3, 1))])
def test_noise_hash_and_cut_prompt_are_reported(folder, form, limit, frames_drawn):
    case = folder(form), *requests("i2v", **SIZE, negative_prompt="red " * 300)
    report = assert_matches_stock(stock(*case), *case).report
    generator = torch.Generator().manual_seed(7)
    draws = [torch.randn(1, 8, frames, 1, 3, generator=generator).numpy() for frames in frames_drawn]
    assert report.noise_sha256 == [hashlib.sha256(b"".join(d.tobytes() for d in draws)).hexdigest()]
    assert report.notes[0].warnings == [
        f"negative_prompt has 301 tokens and was cut at {limit}, the text encoder's limit"
    ]


def test_one_step_in_bf16_gives_a_picture_from_each_stages_own_weights(folder):
    pipeline = load(folder("0.9.1"), dtype="bf16")
    output = pipeline.generate(*requests("i2v", **SIZE, steps=1))
    assert len(output.steps) == 1 and np.std(output.frames) > 2
    stages = pipeline.text, pipeline.denoiser, pipeline.vae
    assert [list(stage.loader.modules) for stage in stages] == [["text_encoder"], ["transformer"], ["vae"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode_timestep": 0.05}, "has no decode_timestep"),
        ({"image_cond_noise_scale": 0.1}, "has no image_cond_noise_scale"),
        ({"guidance_rescale": 2}, "a number from 0 to 1"),
        ({"guidance_rescale": float("nan")}, "a number from 0 to 1"),
        ({"max_sequence_length": True}, "an integer"),
        ({"distilled": "yes"}, "true or false"),
    ],
)
def test_bad_or_inert_options_are_refused(folder, options, message):
    with pytest.raises(SetupError, match=message):
        family_of(folder("0.9.0"), **options)


def test_branches_run_apart_on_long_sequences(folder, monkeypatch):
    monkeypatch.setattr("models.sampling.guidance.MAX_TOKENS_TO_BATCH_BRANCHES", 4)
    case = folder("0.9.0"), *requests(**SIZE)
    assert_matches_stock(stock(*case), *case)


def test_tiled_decode(folder):
    theirs, ours = LTXPipeline.from_pretrained(folder("0.9.0")), load(folder("0.9.0"), vae_tiling=True)
    tiles = {"tile_sample_min_width": 64, "tile_sample_stride_width": 32}
    assert_tiles_match_stock(theirs, ours, requests(**SIZE, fps=25)[0], tiles)


@pytest.mark.parametrize("form", ["0.9.0", "0.9.5"])
def test_gpu_matches_stock_on_the_cpu(gpu, folder, form, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = folder(form), *requests("i2v", **SIZE)
    assert_matches_stock(stock(*case), *case, device="cuda")
