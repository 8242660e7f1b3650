import functools
import hashlib
import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

from models.errors import GenerationError, Refused, SetupError
from models.families.generic.signature import Signature
from models.loading.options import LoadOptions
from models.local import LocalPipeline
from tests.models.families.image_parity import count_kernel_calls, first_draw, open_family, request, stock
from tests.models.parity import assert_matches, load, shared, shared_stock
from tests.tiny.generic import save_generic
from tests.tiny.sd import save_sd

GUIDED = {"guidance_scale": 4.0, "negative_prompt": "blue square"}
TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "blue square"}
CASES = {
    "sd3": ("sd3", GUIDED),
    "sd3-no-negative": ("sd3", {"guidance_scale": 4.0}),
    "sd3-unguided": ("sd3", {"guidance_scale": 0.5}),
    "sd3-without-t5": ("sd3-without-t5", GUIDED),
    "qwen-image": ("qwen-image", TRUE_CFG),
    "qwen-image-no-negative": ("qwen-image", {"true_cfg_scale": 4.0}),
    "z-image": ("z-image", GUIDED | {"guidance_scale": 0.5, "width": 20}),  # it guides from 0
    "z-image-unguided": ("z-image", {"guidance_scale": 0.0}),
    "flux2": ("flux2", {"guidance_scale": 2.5}),
    "pixart": ("pixart", GUIDED),
    "sana": ("sana", GUIDED | {"width": 64, "height": 32}),
    "mochi": ("mochi", GUIDED | {"num_frames": 7}),
    "hunyuan-video": ("hunyuan-video", TRUE_CFG | {"guidance_scale": 6.0, "num_frames": 5}),
}
SPLIT = ("sd3", "sd3-without-t5", "qwen-image", "z-image", "flux2")
picture = functools.partial(request, width=32, height=16)


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_generic)


@pytest.fixture(scope="module")
def ours(folder):
    return lambda form: shared(folder(form))


def reference(folder, form, spec):
    absent = {"text_encoder_3": None, "tokenizer_3": None} if form == "sd3-without-t5" else {}
    pipeline = shared_stock(DiffusionPipeline, folder(form), **absent)
    if form != "pixart":
        return stock(pipeline, spec, **{"use_resolution_binning": False} if form == "sana" else {})
    steps = []  # it has only the older callback
    _, clips = stock(
        pipeline, spec, use_resolution_binning=False, callback=lambda *args: steps.append(args[2])
    )
    return steps, clips


@pytest.mark.parametrize("case", CASES)
def test_matches_stock(folder, ours, case):
    form, fields = CASES[case]
    spec = picture(**fields)
    ours(form).denoiser.card.grid.check(spec.width, spec.height, spec.num_frames)
    output = ours(form).generate([spec])
    assert_matches(output, *reference(folder, form, spec))
    assert output.trace.effective["split"] == ("modular" if form in SPLIT else "whole")
    assert output.trace.effective["steps_run"] == 3
    assert output.report.notes[0].warnings == []


def test_a_solver_with_extra_steps_is_counted_and_a_safety_checker_reported(tmp_path):
    save_sd("sd1", tmp_path, flag_above=-2.0)
    output = LocalPipeline(open_family(tmp_path, "generic"), LoadOptions(threads=1)).generate([picture()])
    assert len(output.steps) == output.trace.effective["steps_run"] == 4  # PNDM repeats its first step
    assert "safety checker flagged" in output.report.notes[0].warnings[0]
    assert not output.frames.any()


def test_a_pipeline_without_a_callback_counts_steps_but_refuses_a_dump(folder):
    family = open_family(folder("pixart"))
    defaults = {name: value for name, value in family.call.defaults.items() if name != "callback"}
    family.call = Signature(defaults, ())
    with pytest.raises(Refused, match="no step callback"):
        family.review(picture())
    spec = picture(**GUIDED)
    assert_matches(
        LocalPipeline(family, LoadOptions(threads=1)).generate([spec]), *reference(folder, "pixart", spec)
    )


@pytest.mark.parametrize("form", ["sd3", "pixart"])
def test_an_abandoned_run_stops_at_once_and_leaves_no_trace(ours, form):
    pipeline, spec = ours(form), picture(**GUIDED)
    before, passes = pipeline.generate([spec]), []
    hook = pipeline.denoiser.loader.modules["transformer"].register_forward_hook(lambda *_: passes.append(1))
    other = [replace(spec, prompt="a green square", steps=50, noise_seed=1)]
    assert pipeline.denoiser.start(other, pipeline.text.encode(other), None) == 50
    assert not passes
    pipeline.denoiser.step()
    one_step = len(passes)
    pipeline.denoiser.abandon()
    hook.remove()
    assert len(passes) == one_step > 0
    assert not any(thread.name == "pipeline" for thread in threading.enumerate())
    assert np.array_equal(pipeline.generate([spec]).frames, before.frames)


def test_failures_reach_the_caller_and_the_next_request_runs(ours):
    with pytest.raises(Refused, match="divisible"):
        ours("mochi").generate([picture(width=17)])
    with pytest.raises(GenerationError, match="asked for"):
        ours("mochi").generate([picture(num_frames=3, steps=2)])
    assert ours("mochi").generate([picture(steps=2)]).frames.shape == (1, 1, 16, 32, 3)


@pytest.mark.parametrize(("form", "limit"), [("sd3", 256), ("qwen-image", 512), ("pixart", 300)])
@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
def test_cut_prompts_are_reported(ours, form, limit, field):
    spec = picture(**CASES[form][1] | {field: "green " * 600, "steps": 2})
    warnings = ours(form).generate([spec]).report.notes[0].warnings
    assert warnings == [f"{field} has 601 tokens and was cut at {limit}, the text encoder's limit"]


@pytest.mark.parametrize("form", ["sd3", "pixart"])
def test_noise_is_float32_and_hashed_in_half_precision_too(folder, form):
    report = load(folder(form), dtype="bf16").generate([picture(**GUIDED)]).report
    assert report.noise_sha256 == [hashlib.sha256(first_draw(7, 1, 4, 8, 16)).hexdigest()]


@pytest.mark.parametrize("form", ["sd3", "pixart"])
def test_the_attention_backend_is_applied(folder, form, monkeypatch):
    pipeline, spec = load(folder(form), attention="_native_math"), picture(**GUIDED)
    calls = count_kernel_calls(monkeypatch, "_native_math")
    output = pipeline.generate([spec])
    assert_matches(output, *reference(folder, form, spec))
    assert (len(calls), output.trace.effective["attention"]) == (2 * spec.steps, "_native_math")


def test_a_backend_that_no_layer_can_use_is_reported(folder):
    spec = picture(**CASES["sana"][1])  # its only softmax attention is masked
    output = load(folder("sana"), attention="_native_flash").generate([spec])
    assert output.trace.effective["attention"] == "native"
    assert "_native_flash" in output.report.notes[0].warnings[0]


@pytest.mark.parametrize("form", ["sd3", "sana"])
def test_flow_shift_is_applied_for_one_request(ours, form):
    spec = picture(**CASES[form][1])
    plain, shifted, same = (
        ours(form).generate([replace(spec, flow_shift=s)]).steps[0] for s in (None, 9.0, 3.0)
    )
    assert torch.equal(plain, same)
    assert not torch.allclose(plain, shifted)


def test_split_stages_hold_only_their_own_weights(ours):
    stages = ours("qwen-image").text, ours("qwen-image").denoiser, ours("qwen-image").vae
    assert [list(stage.loader.modules) for stage in stages] == [["text_encoder"], ["transformer"], ["vae"]]


def test_a_whole_pipeline_weighs_on_the_denoiser_alone(folder):
    family = open_family(folder("pixart"))
    sizes = [family.weight_bytes(stage, 1, "fp32") for stage in ("text_encoder", "denoiser", "vae_decoder")]
    assert sizes[0] == sizes[2] == 0 < sizes[1]


@pytest.mark.parametrize("form", ["sd3", "pixart"])
def test_offloading_changes_nothing(gpu, folder, form):
    spec = picture(**GUIDED)
    want = load(folder(form), device="cuda").generate([spec])
    for offload in ("model", "sequential"):
        got = load(folder(form), device="cuda", offload=offload).generate([spec])
        assert got.trace.effective["offload"] == offload
        assert got.trace.effective["offload_bytes_per_step"] > 0
        assert np.array_equal(got.frames, want.frames)


def test_cards_follow_the_signatures(folder):
    mochi, qwen = open_family(folder("mochi")).card, open_family(folder("qwen-image"))
    size = {"width": 848, "height": 480, "num_frames": 19, "fps": 30}
    assert mochi.defaults == size | {"steps": 64, "guidance_scale": 4.5, "flow_shift": 1.0}
    assert (mochi.grid.width.step, mochi.grid.num_frames.step, mochi.cfg_degrees) == (16, 6, (1,))
    assert open_family(folder("hunyuan-video")).card.defaults["fps"] == 24
    assert qwen.card.settings == {"true_cfg_scale", "timesteps", "sigmas"}
    assert "no effect" in qwen.review(picture(true_cfg_scale=4.0))[0]
    with pytest.raises(Refused, match="negative_prompt"):
        qwen.review(picture(true_cfg_scale=2.0))


def test_extra_arguments_reach_the_stock_call(folder):
    family, spec = open_family(folder("sd3"), arguments={"clip_skip": 1}), picture(**GUIDED)
    output = LocalPipeline(family, LoadOptions(threads=1)).generate([spec])
    assert_matches(output, *stock(DiffusionPipeline.from_pretrained(folder("sd3")), spec, clip_skip=1))
    assert (output.trace.effective["split"], output.trace.effective["clip_skip"]) == ("whole", 1)
    with pytest.raises(SetupError, match=r"valid names: .*clip_skip"):
        open_family(folder("sd3"), arguments={"width": 8})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("MadeUpPipeline", "has no pipeline MadeUpPipeline"),
        (["my_code", "MyPipeline"], "has no pipeline"),
        ("DDPMPipeline", "from text alone"),
        ("StableAudioPipeline", "from text alone"),
        ("FluxControlNetPipeline", "from text alone"),
        ("StableVideoDiffusionPipeline", "from text alone"),
    ],
)
def test_other_checkpoints_stop_start_up(tmp_path, name, cause):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": name}))
    with pytest.raises(SetupError, match=f"{cause}.*MODULE:FUNCTION"):
        open_family(tmp_path)
