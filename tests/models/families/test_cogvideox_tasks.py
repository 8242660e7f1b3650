"""CogVideoX from a video."""

from dataclasses import replace

import pytest
import torch
from diffusers import CogVideoXDDIMScheduler, CogVideoXVideoToVideoPipeline

from models.errors import Refused
from models.inputs import Inputs, Media
from tests.models.families.video_inputs import (
    assert_bf16_is_close,
    assert_matches_on_ranks,
    assert_resumes,
    video,
)
from tests.models.families.video_parity import family_of, requests
from tests.models.parity import assert_matches, run_stock, shared, shared_stock
from tests.tiny.cogvideox import SCHEDULE, save_cogvideox


@pytest.fixture(scope="module")
def case(saved):
    def build(form, frames=9, **changes):
        settings = {"width": 48, "height": 16, "num_frames": frames, "steps": 5, "strength": 0.7} | changes
        (spec,), _ = requests("v2v", **settings)
        return saved(save_cogvideox, form), spec, [Inputs(Media("video", video(frames)))]

    return build


def stock(pipeline, spec, **arguments):
    names = "negative_prompt", "guidance_scale", "strength"
    arguments |= {name: getattr(spec, name) for name in names}
    length = pipeline.transformer.config.max_text_seq_length
    steps, output = run_stock(pipeline, spec, max_sequence_length=length, **arguments)
    return steps, output.frames[:, -spec.num_frames :]


@pytest.mark.parametrize(
    ("form", "frames", "dynamic"), [("2b", 17, False), ("5b", 9, True), ("1.5", 13, False)]
)
def test_one_rank_and_two_match_stock(case, ranks, form, frames, dynamic):
    folder, spec, inputs = case(form, frames)
    pipeline = shared_stock(CogVideoXVideoToVideoPipeline, folder)
    want = stock(pipeline, spec, video=video(frames), use_dynamic_cfg=dynamic)
    options = {"family": {"use_dynamic_cfg": True}} if dynamic else {}
    assert_matches_on_ranks(want, ranks, folder, spec, inputs, **options)


@torch.no_grad()
def test_half_a_temporal_patch_is_filled_with_the_first_frame(case):
    """The stock pipeline refuses such a video, so it is given the noised latents instead."""
    folder, spec, inputs = case("1.5", 17, scheduler="CogVideoXDDIMScheduler", strength=0.4)
    scheduler, generator = CogVideoXDDIMScheduler(**SCHEDULE), torch.Generator().manual_seed(spec.noise_seed)
    pipeline = CogVideoXVideoToVideoPipeline.from_pretrained(folder, scheduler=scheduler)
    posterior = pipeline.vae.encode(pipeline.video_processor.preprocess_video(video(17))).latent_dist
    source = 0.7 * posterior.sample(generator).transpose(1, 2)[:, [0, 0, 1, 2, 3, 4]]
    scheduler.set_timesteps(spec.steps)
    noise = torch.randn(source.shape, generator=generator)
    steps, _ = stock(pipeline, spec, latents=scheduler.add_noise(source, noise, scheduler.timesteps[3:4]))
    frames = pipeline.video_processor.postprocess_video(pipeline.decode_latents(steps[-1][:, 1:]))
    assert_matches(shared(folder).generate([spec], inputs), steps, frames)


def test_an_interrupted_run_equals_an_undisturbed_one(case, tmp_path):
    assert_resumes(*case("1.5"), tmp_path)


def test_bf16_on_a_gpu(gpu, case):
    assert_bf16_is_close(*case("1.5", strength=0.4))


def test_a_strength_that_leaves_no_step_is_refused(case):
    folder, spec, _ = case("5b")
    assert family_of(folder).review(replace(spec, strength=0.2)) == []
    with pytest.raises(Refused, match="leaves none of the 5 steps"):
        family_of(folder).review(replace(spec, strength=0.19))
