import functools
import hashlib

import numpy as np
import pytest
import torch
from diffusers import CogVideoXDPMScheduler, DiffusionPipeline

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
from tests.tiny.cogvideox import FORMS, SCHEDULE, save_cogvideox

SIZE = {"width": 48, "height": 16, "num_frames": 9}  # 3 x 1 x 3 = 9 tokens
SIZE_15 = SIZE | {"num_frames": 17}  # 5 latent frames, filled up to 3 patches


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_cogvideox)


def stock(folder, specs, pictures, components=None, **arguments):
    pipeline = shared_stock(DiffusionPipeline, folder, **components or {})
    length = pipeline.transformer.config.max_text_seq_length
    return stock_batch(pipeline, specs, pictures, max_sequence_length=length, **arguments)


@pytest.mark.parametrize(
    ("form", "guidance", "count"), [*((form, 4.0, 2) for form in FORMS), ("2b", 1.0, 1), ("1.5-i2v", 1.0, 1)]
)
def test_every_layout_matches_stock(folder, ranks, form, guidance, count):
    task = family_of(folder(form)).card.tasks[0]
    assert (task == "i2v") == form.endswith("i2v")
    size = SIZE_15 if form.startswith("1.5") else SIZE
    case = folder(form), *requests(task, count, **size, guidance_scale=guidance)
    assert_matches_stock(stock(*case), *case, ranks, TWO_RANKS)


def test_more_ranks_than_tokens_away_from_the_sample_size(folder, ranks):
    case = folder("2b"), *requests(width=16, height=16, num_frames=1)
    assert_matches_stock(stock(*case), *case, ranks, [(1, 2)])


def test_dynamic_cfg_and_a_chosen_scheduler_match_stock(folder):
    case = folder("5b"), *requests(**SIZE, scheduler="CogVideoXDPMScheduler")
    want = stock(*case, {"scheduler": CogVideoXDPMScheduler(**SCHEDULE)}, use_dynamic_cfg=True)
    assert_matches_stock(want, *case, family={"use_dynamic_cfg": True})


def test_an_even_number_of_latent_frames_gives_the_frames_asked_for(folder):
    case = folder("1.5"), *requests(**SIZE | {"num_frames": 5})
    steps, frames, _ = stock(*case)
    assert frames.shape[1] == 8
    assert_matches_stock((steps, frames[:, 3:], None), *case)
    assert "8k+1" in family_of(folder("1.5")).review(case[1][0])[0]


def test_noise_hash_cut_prompt_and_own_weights_in_bf16(folder):
    pipeline = load(folder("5b-i2v"), dtype="bf16")
    output = pipeline.generate(*requests("i2v", **SIZE, negative_prompt="red " * 300, steps=1))
    generator = torch.Generator().manual_seed(7)
    draws = [torch.randn(shape, generator=generator).numpy() for shape in [(4, 1, 2, 6), (3, 4, 2, 6)]]
    assert output.report.noise_sha256 == [hashlib.sha256(b"".join(d.tobytes() for d in draws)).hexdigest()]
    assert "301 tokens and was cut at 226" in output.report.notes[0].warnings[0]
    assert np.std(output.frames) > 2
    stages = pipeline.text, pipeline.denoiser, pipeline.vae
    assert [list(stage.loader.modules) for stage in stages] == [["text_encoder"], ["transformer"], ["vae"]]


def test_a_table_of_positions_fixes_the_text_length(folder):
    with pytest.raises(SetupError, match="from 15 to 15"):
        family_of(folder("2b"), max_sequence_length=226)


def test_tiled_decode(folder):
    theirs, ours = DiffusionPipeline.from_pretrained(folder("5b")), load(folder("5b"), vae_tiling=True)
    specs, _ = requests(width=160, height=16, num_frames=1, steps=1)
    assert_tiles_match_stock(theirs, ours, specs, {"tile_sample_min_width": 80})


@pytest.mark.parametrize("form", ["5b-i2v", "1.5-i2v"])
def test_gpu_matches_stock_on_the_cpu(gpu, folder, form, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = folder(form), *requests("i2v", **SIZE)
    assert_matches_stock(stock(*case), *case, device="cuda")
