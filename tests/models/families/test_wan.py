import functools
import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline, WanPipeline

from models.families.protocol import Batch
from models.sampling.noise import Noise
from models.spec import Spec
from tests.models.parity import (
    TOLERANCE,
    assert_matches,
    cached,
    load,
    picture,
    relative_error,
    run_stock,
    shared,
    shared_stock,
)
from tests.tiny.wan import save_wan

FORM_TASKS = [
    ("2.1-t2v", "t2v"),
    ("2.1-i2v", "i2v"),
    ("2.2-t2v-a14b", "t2v"),
    ("2.2-i2v-a14b", "i2v"),
    ("2.2-ti2v", "t2v"),
    ("2.2-ti2v", "i2v"),
]
CASES = {
    "guided": {},
    "guidance-1": {"guidance_scale": 1.0, "guidance_scale_2": None},
    "full-text": {"prompt": "a red circle moving " * 150, "negative_prompt": "blue " * 510},
}


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_wan)


def request_for(form, task="t2v", **changes):
    """3 x 1 x 3 = 9 tokens, which neither two nor four ranks divide."""
    cell = 32 if form == "2.2-ti2v" else 16
    spec = Spec(
        "a  red circle &amp; moving left",
        width=3 * cell,
        height=cell,
        num_frames=9,
        fps=16,
        steps=4,
        task=task,
        negative_prompt="blue square",
        guidance_scale=4.0,
        guidance_scale_2=2.5 if "a14b" in form else None,
        noise_seed=7,
        step_dump=True,
    )
    return replace(spec, **changes), [picture()] if task == "i2v" else []


@cached
def stock(folder, spec, **components):
    pictures = [picture()] if spec.task == "i2v" else []
    pipeline = shared_stock(WanImageToVideoPipeline if pictures else WanPipeline, folder, **components)
    names = "negative_prompt", "num_frames", "guidance_scale", "guidance_scale_2"
    arguments = {name: getattr(spec, name) for name in names} | ({"image": pictures[0]} if pictures else {})
    steps, output = run_stock(pipeline, spec, **arguments)
    return steps, output.frames


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("form", "task"), FORM_TASKS)
def test_every_layout_matches_stock(folder, ranks, form, task, case):
    spec, pictures = request_for(form, task, **CASES[case])
    want = stock(folder(form), spec)
    assert_matches(shared(folder(form)).generate([spec], pictures), *want)
    for layout in [(2, 1), (1, 2), (2, 2)]:
        for output in ranks.generate(layout, folder(form), [spec], pictures):
            assert_matches(output, *want)


@pytest.mark.parametrize(("form", "task"), [("2.1-t2v", "t2v"), ("2.2-ti2v", "i2v")])
def test_more_ranks_than_tokens(folder, ranks, form, task):
    spec, pictures = request_for(form, task, num_frames=1)
    for output in ranks.generate((1, 4), folder(form), [spec], pictures):
        assert_matches(output, *stock(folder(form), spec))


@pytest.mark.parametrize("second", [None, 1.0, 0.0])
def test_second_expert_guidance(folder, second):
    spec, _ = request_for("2.2-t2v-a14b", guidance_scale_2=second)
    assert_matches(shared(folder("2.2-t2v-a14b")).generate([spec]), *stock(folder("2.2-t2v-a14b"), spec))


def test_scheduler_and_shift_are_applied(folder):
    spec, _ = request_for("2.1-t2v", scheduler="FlowMatchEulerDiscreteScheduler", flow_shift=7.0)
    want = stock(folder("2.1-t2v"), spec, scheduler=FlowMatchEulerDiscreteScheduler(shift=7.0))
    assert_matches(shared(folder("2.1-t2v")).generate([spec]), *want)


def test_branches_run_apart_on_long_sequences(folder, monkeypatch):
    monkeypatch.setattr("models.sampling.guidance.MAX_TOKENS_TO_BATCH_BRANCHES", 4)
    spec, pictures = request_for("2.1-i2v", "i2v")
    want = stock(folder("2.1-i2v"), spec)
    assert_matches(shared(folder("2.1-i2v")).generate([spec], pictures), *want)


def test_a_b_a(folder):
    pipeline = load(folder("2.2-t2v-a14b"))
    a, _ = request_for("2.2-t2v-a14b")
    b = replace(a, prompt="a green square", width=32, steps=3, flow_shift=9.0, noise_seed=0)
    first, _, again = (pipeline.generate([spec]) for spec in (a, b, a))
    assert np.array_equal(first.frames, again.frames)


def test_a_batched_item_equals_its_solo_run(folder):
    pipeline = shared(folder("2.1-t2v"))
    a, _ = request_for("2.1-t2v", num_frames=1)
    specs = [a, replace(a.item(1), prompt="a green square moving up on a white background")]
    together = pipeline.generate(specs)
    for index, spec in enumerate(specs):
        solo = pipeline.generate([spec])
        assert relative_error(together.steps[-1][index], solo.steps[-1][0]) < TOLERANCE
        assert together.report.noise_sha256[index] == solo.report.noise_sha256[0]


def test_noise_hash_and_cut_prompt_are_reported(folder):
    spec, _ = request_for("2.1-t2v", prompt="red " * 600)
    report = shared(folder("2.1-t2v")).generate([spec]).report
    noise = torch.randn(1, 4, 3, 2, 6, generator=torch.Generator().manual_seed(7))
    assert report.noise_sha256 == [hashlib.sha256(noise.numpy().tobytes()).hexdigest()]
    assert report.notes[0].warnings == ["prompt has 601 tokens and was cut at 512, the text encoder's limit"]


def test_each_stage_holds_only_its_own_weights(folder):
    pipeline = shared(folder("2.1-i2v"))
    assert list(pipeline.text.loader.modules) == ["text_encoder"]
    assert list(pipeline.denoiser.loader.modules) == ["transformer"]
    assert list(pipeline.vae.loader.modules) == ["vae", "image_encoder"]


def test_bf16_is_as_close_to_float32_as_stock_bf16(folder):
    spec, _ = request_for("2.1-t2v")
    exact = stock(folder("2.1-t2v"), spec)[0][-1]
    theirs = stock(folder("2.1-t2v"), spec, dtype=torch.bfloat16)[0][-1]
    ours = load(folder("2.1-t2v"), dtype="bf16").generate([spec]).steps[-1]
    assert TOLERANCE < relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize(("form", "task"), FORM_TASKS)
def test_gpu_matches_stock_on_the_cpu(gpu, folder, form, task, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    spec, pictures = request_for(form, task)
    output = load(folder(form), device="cuda").generate([spec], pictures)
    assert_matches(output, *stock(folder(form), spec))


@pytest.mark.parametrize("form", ["2.1-t2v", "2.2-ti2v"])
@pytest.mark.parametrize("parts", [2, 3])
def test_strips_join_into_the_whole_frame(folder, form, parts):
    """Wide enough that the margins end inside the frame."""
    engine = shared(folder(form)).vae
    spec, _ = request_for(form, width=50 * (16 if form == "2.2-ti2v" else 8))
    batch, latents = Batch([spec], Noise([0])), {"video": Noise([0]).draw(4, 3, 2, 50)}
    with engine.running():
        whole = torch.cat(list(engine.stage.decode(batch, latents)), dim=2)
        strips = [
            torch.cat(list(engine.stage.decode_part(batch, latents, k, parts)), 2) for k in range(parts)
        ]
    assert (torch.cat(strips, dim=4) - whole).abs().max() < 1e-5
