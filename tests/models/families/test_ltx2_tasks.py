"""LTX-2's keyframes, extension and two stages."""

from dataclasses import replace

import pytest
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    LTX2ConditionPipeline,
    LTX2LatentUpsamplePipeline,
    LTX2LatentUpsamplerModel,
    LTX2Pipeline,
)
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES

from models.errors import Refused, SetupError
from models.inputs import Inputs, Media
from models.loading.options import Lora
from tests.models.families.ltx_tasks import (
    StockRun,
    assert_bf16_is_close,
    assert_resumes_exactly,
    media,
    request,
)
from tests.models.families.video_parity import TWO_RANKS, assert_matches_stock, family_of
from tests.models.parity import load, shared, shared_stock
from tests.tiny.lora import save_lora
from tests.tiny.ltx2 import save_ltx2

SIZE = 128, 64
CLIP = {"width": 128, "height": 64, "num_frames": 7, "audio": True, "audio_guidance_scale": 7.0, "steps": 2}
SHORT = {"max_sequence_length": 32}
GUIDED = SHORT | {"spatio_temporal_guidance_blocks": [0]}
OFF = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
UNGUIDED = SHORT | OFF | {f"audio_{name}": value for name, value in OFF.items()}
SECOND = {"sigmas": STAGE_2_DISTILLED_SIGMA_VALUES, "noise_scale": STAGE_2_DISTILLED_SIGMA_VALUES[0]}
# They have the clip's proportions, since the stock pipeline would crop them.
PICTURES = (
    media("image", (96, 48)),
    media("keyframes", (256, 128), frame=3, strength=0.4),
    media("last_image", SIZE, frame=6),
)
LATENT_INDEX = {0: 0, 3: 2, 6: -1}
CASES = {
    "keyframes": request("keyframes", *PICTURES, **CLIP),
    "extend": request("extend", media("overlap", SIZE, 3), **CLIP, sigmas=(0.9, 0.4)),
    "two stages": request("keyframes", *PICTURES, **CLIP, two_stage=True),
    "extend in two stages": request("extend", media("overlap", SIZE, 3), **CLIP, two_stage=True),
    "i2v in two stages": request("i2v", PICTURES[0], **CLIP, two_stage=True),
}


@pytest.fixture(scope="module")
def folder(saved):
    return saved(save_ltx2, "2.3")


@pytest.fixture(scope="module")
def settings(folder, tmp_path_factory):
    lora = save_lora(folder, tmp_path_factory.mktemp("lora"), 0, transformer=["to_v"])
    family = GUIDED | {"latent_upsampler": True, "stage_2_lora": "distilled"}
    return {"family": family, "loras": {"distilled": Lora(str(lora))}}


@pytest.fixture(scope="module")
def refiner(folder, settings):
    pipeline = LTX2ConditionPipeline.from_pretrained(folder)
    pipeline.load_lora_weights(settings["loras"]["distilled"].source)
    pipeline.scheduler = FlowMatchEulerDiscreteScheduler.from_config(
        pipeline.scheduler.config, use_dynamic_shifting=False, shift_terminal=None
    )
    return pipeline


def upsampled(folder, pipeline, output):
    model = LTX2LatentUpsamplerModel.from_pretrained(folder, subfolder="latent_upsampler")
    large = LTX2LatentUpsamplePipeline(pipeline.vae, model)(latents=output.frames, output_type="latent")
    return {"latents": large.frames, "audio_latents": output.audio}


@pytest.mark.parametrize("name", CASES)
def test_every_layout_matches_stock(folder, settings, refiner, ranks, name):
    [spec], [inputs] = CASES[name]
    pipeline, run = shared_stock(LTX2ConditionPipeline, folder), StockRun(spec)
    given = [LTX2VideoCondition(each.frames, LATENT_INDEX[each.frame], each.strength) for each in inputs]
    first = run.halved if spec.two_stage else {"sigmas": spec.sigmas}
    output = run(pipeline, conditions=given, **first, **GUIDED)
    if spec.two_stage:
        output = run(refiner, conditions=given, **upsampled(folder, pipeline, output), **SECOND, **UNGUIDED)
    want = run.steps, output.frames, output.audio.numpy()
    layouts = TWO_RANKS if name in ("keyframes", "extend", "two stages") else ()
    ours = assert_matches_stock(want, folder, *CASES[name], ranks, layouts, **settings)
    assert ("lora_sha256" in ours.trace.effective) == bool(spec.two_stage)


def test_two_distilled_stages_are_the_model_cards_calls(saved):
    folder = saved(save_ltx2, "2.0")
    preset = {"steps": 8, "guidance_scale": 1.0, "audio_guidance_scale": 1.0}
    case = request("t2v", **CLIP | preset, two_stage=True)
    pipeline, run = shared_stock(LTX2Pipeline, folder), StockRun(case[0][0])
    small = run(pipeline, sigmas=DISTILLED_SIGMA_VALUES, **run.halved, **UNGUIDED)
    output = run(pipeline, **upsampled(folder, pipeline, small), **SECOND, **UNGUIDED)
    family = SHORT | {"distilled": True, "latent_upsampler": str(folder)}
    assert_matches_stock((run.steps, output.frames, output.audio.numpy()), folder, *case, family=family)


@pytest.mark.parametrize("name", ["extend", "two stages"])
def test_an_interrupted_run_is_exact(folder, settings, tmp_path, name):
    assert_resumes_exactly(folder, *CASES[name], tmp_path / "state", **settings)


def test_bf16_on_the_gpu_with_offload(gpu, folder, settings):
    assert_bf16_is_close(folder, [CASES["extend"], CASES["two stages"]], "sequential", **settings)


def test_a_picture_of_other_proportions_is_not_cropped(folder, settings):
    [spec], vae = CASES["keyframes"][0], shared(folder, **settings).vae
    tall = media("image", (32, 128)).frames[0]
    marked = tall.copy()
    marked.paste("white", (0, 0, 32, 16))
    stage = vae.stage
    plain, changed = (stage._pixels(spec, [each])[0, :, 0] for each in (tall, marked))
    assert plain.shape == (3, 64, 128) and changed[:, :6].mean() > 0.8 > plain[:, :6].mean()


def test_a_moved_keyframe_is_warned_of_and_two_in_one_place_are_refused(folder):
    family, [spec] = family_of(folder), CASES["keyframes"][0]
    [warning] = family.review(spec)
    assert warning.startswith("last_image is placed at frame 5")
    crowded = Inputs(*PICTURES, Media("keyframes", PICTURES[0].frames, 4)).described_in(spec)
    with pytest.raises(Refused, match="one picture for frames 3 to 4"):
        family.review(crowded)
    with pytest.raises(Refused, match="generate at least 5"):
        family.review(replace(CASES["extend"][0][0], num_frames=3))


def test_a_model_that_is_not_distilled_needs_its_second_stages_lora(folder, settings):
    assert "two_stage" not in family_of(folder).card.settings
    with pytest.raises(SetupError, match="set stage_2_lora to its name"):
        family_of(folder, latent_upsampler=True)
    with pytest.raises(SetupError, match="must name one of loras that is not merged"):
        load(folder, family=settings["family"])
