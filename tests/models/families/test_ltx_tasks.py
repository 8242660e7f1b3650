"""LTX-Video's keyframes, video to video, extension and two stages."""

from dataclasses import replace

import numpy as np
import pytest
from diffusers import LTXConditionPipeline, LTXLatentUpsamplePipeline, LTXLatentUpsamplerModel
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition

from models.errors import Refused, SetupError
from models.families.ltx.denoise import DISTILLED_TIMESTEPS
from tests.models.families.ltx_tasks import (
    StockRun,
    assert_bf16_is_close,
    assert_resumes_exactly,
    media,
    request,
)
from tests.models.families.video_parity import TWO_RANKS, assert_matches_stock, family_of
from tests.models.parity import TOLERANCE, relative_error, shared, shared_stock
from tests.models.pausing import inputs_for, saved_after
from tests.tiny.ltx import save_ltx, save_ltx_upsampler

SIZE = 128, 64
CLIP = {"width": 128, "height": 64, "num_frames": 9}
DECODING = {"decode_timestep": 0.05, "decode_noise_scale": 0.025}
PICTURES = (
    media("image", (50, 38)),
    media("keyframes", (31, 45), frame=3, strength=0.4),
    media("last_image", SIZE, frame=8),
)
VIDEO, OVERLAP = media("video", SIZE, 9), media("overlap", SIZE, 5)
CASES = {
    "keyframes": request("keyframes", *PICTURES, **CLIP, steps=4),
    "weak first frame": request("keyframes", media("keyframes", SIZE, strength=0.4), **CLIP, steps=4),
    "v2v": request("v2v", VIDEO, **CLIP, steps=5, strength=0.5),
    "extend": request("extend", OVERLAP, **CLIP),
    "two stages": request("keyframes", *PICTURES, **CLIP, steps=2, two_stage=True),
    "extend in two stages": request("extend", OVERLAP, **CLIP, steps=2, two_stage=True),
    "v2v in two stages": request("v2v", VIDEO, **CLIP, strength=0.4, two_stage=True),
}


@pytest.fixture(scope="module")
def folder(saved):
    return saved(save_ltx, "0.9.5")


@pytest.fixture(scope="module")
def options(saved):
    return {"latent_upsampler": str(saved(save_ltx_upsampler, "spatial"))}


@pytest.fixture(scope="module")
def stock(folder, options):
    pipeline = shared_stock(LTXConditionPipeline, folder)
    model = LTXLatentUpsamplerModel.from_pretrained(options["latent_upsampler"])
    return pipeline, LTXLatentUpsamplePipeline(pipeline.vae, model)


def conditions(inputs):
    return [
        LTXVideoCondition(None, list(each.frames), each.frame, each.strength)
        if len(each.frames) > 1
        else LTXVideoCondition(each.frames[0], None, each.frame, each.strength)
        for each in inputs
        if each.role != "video"
    ] or None


@pytest.mark.parametrize("name", CASES)
def test_every_layout_matches_stock(folder, options, stock, ranks, name):
    [spec], [inputs] = CASES[name]
    (pipeline, upsampler), run = stock, StockRun(spec)
    both = DECODING | {"conditions": conditions(inputs)}
    first = run.halved if spec.two_stage else {"width": spec.width, "height": spec.height}
    if spec.task == "v2v":
        pixels = pipeline.video_processor.preprocess_video(VIDEO.frames, first["height"], first["width"])
        latents = upsampler.prepare_latents(pixels, generator=run.generator).detach()
        first = first | {"latents": latents, "denoise_strength": spec.strength}
    frames = run(pipeline, **both, **first).frames
    if spec.two_stage:
        latents = upsampler(latents=frames, output_type="latent").frames
        frames = run(pipeline, **both, latents=latents, num_inference_steps=10, denoise_strength=0.4).frames
    layouts = TWO_RANKS if name in ("keyframes", "v2v", "extend", "two stages") else ()
    assert_matches_stock((run.steps, frames, None), folder, *CASES[name], ranks, layouts, family=options)


def test_two_distilled_stages_are_the_model_cards_calls(folder, options, stock):
    case = request("t2v", **CLIP, steps=8, guidance_scale=1.0, two_stage=True)
    (pipeline, upsampler), run = stock, StockRun(case[0][0])
    small = run(pipeline, timesteps=DISTILLED_TIMESTEPS, **run.halved).frames
    latents = upsampler(latents=small, adain_factor=1.0, tone_map_compression_ratio=0.6, output_type="latent")
    second = {"latents": latents.frames, "timesteps": [1000, 909, 725, 421, 0], "denoise_strength": 0.999}
    frames = run(pipeline, **second, **DECODING).frames
    assert run.steps.pop().equal(run.steps[-1]), "the step at 0, which we leave out, changes nothing"
    family = options | {"distilled": True, "tone_map_compression_ratio": 0.6}
    output = assert_matches_stock((run.steps, frames, None), folder, *case, family=family)
    assert "/" not in output.trace.effective["options"]["latent_upsampler"]


@pytest.mark.parametrize("name", ["v2v", "extend", "two stages"])
def test_an_interrupted_run_is_exact(folder, options, tmp_path, name):
    assert_resumes_exactly(folder, *CASES[name], tmp_path / "state", family=options)


def test_an_item_of_a_batch_is_as_it_would_be_alone(folder, options):
    ([spec], [inputs]), pipeline = CASES["two stages"], shared(folder, family=options)
    both = pipeline.generate([spec.item(1), spec], [inputs, inputs]).steps[-1]
    assert relative_error(both[1:], pipeline.generate([spec], [inputs]).steps[-1]) < TOLERANCE


def test_previews_follow_the_stages_and_survive_a_pause(folder, options):
    pipeline = shared(folder, family=options)
    engine, inputs = pipeline.denoiser, inputs_for(pipeline, *CASES["two stages"])
    previews = [engine.step_and_preview().preview for _ in range(engine.start(*inputs))]
    assert [each.shape for each in previews] == [(1, 2, 3)] * 2 + [(2, 4, 3)] * 4
    engine.start(*inputs, saved_after(engine, inputs, 3))
    assert previews[3].std() > 5 and np.array_equal(engine.step_and_preview().preview, previews[3])
    engine.abandon()


def test_acceleration_computes_the_end_of_the_first_stage_and_all_of_the_second(
    folder, options, tolerant_presets
):
    case = request("t2v", **CLIP, steps=8, two_stage=True, acceleration="fastest")
    assert shared(folder, family=options).generate(*case).trace.effective["skipped_steps"] == [2, 3, 5]


def test_bf16_on_the_gpu(gpu, folder, options):
    cases = [CASES[name] for name in ("v2v", "extend", "two stages")]
    assert_bf16_is_close(folder, cases, "none", family=options)


def test_tasks_and_two_stages_are_offered_where_they_work(saved, folder, options):
    card = family_of(folder).card
    assert card.tasks == ("t2v", "i2v", "keyframes", "v2v", "extend")
    assert card.inputs_of("extend").overlap == len(OVERLAP.frames)
    assert family_of(folder, **options).card.settings - card.settings == {"two_stage"}
    assert family_of(saved(save_ltx, "0.9.0")).card.tasks == ("t2v", "i2v")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("v2v", {"strength": 0.19}, "0.19 leaves"),
        ("extend", {"num_frames": 5}, "generate at least 9"),
        ("two stages", {"width": 96}, "multiple of 64, not 96; nearest valid: 64 or 128"),
    ],
)
def test_requests_that_cannot_work_are_refused(folder, options, name, changes, message):
    family, [spec] = family_of(folder, **options), CASES[name][0]
    assert family.review(spec) == []
    with pytest.raises(Refused, match=message):
        family.review(replace(spec, **changes))


def test_a_strength_that_keeps_nothing_is_warned_of(folder):
    [warning] = family_of(folder).review(replace(CASES["v2v"][0][0], strength=1.0))
    assert "no effect" in warning


def test_a_missing_or_wrong_upsampler_is_refused(saved, folder):
    with pytest.raises(Refused, match=r"two_stage needs options\.latent_upsampler"):
        family_of(folder).review(CASES["two stages"][0][0])
    for options, message in [
        ({"latent_upsampler": True}, "has no latent_upsampler/config.json"),
        ({"latent_upsampler": 1}, "true for the checkpoint's own"),
        ({"latent_upsampler": str(folder / "vae")}, "must be an LTXLatentUpsamplerModel"),
        ({"latent_upsampler": str(saved(save_ltx_upsampler, "temporal"))}, "must double the width"),
        ({"latent_upsampler": "upscaler.safetensors"}, "is one file"),
        ({"adain_factor": 1.0}, "has no adain_factor"),
    ]:
        with pytest.raises(SetupError, match=message):
            family_of(folder, **options)
