import functools

import diffusers
import pytest
from diffusers import DiffusionPipeline

from models.errors import Refused, SetupError
from models.families.sd import SCHEDULERS
from models.loading.options import LoadOptions
from models.local import LocalPipeline
from tests.models.families.image_parity import (
    assert_items_equal_solo_runs,
    count_kernel_calls,
    open_family,
    request,
    stock,
)
from tests.models.parity import assert_matches, load, relative_error, shared, shared_stock
from tests.tiny.sd import FORMS, save_sd

CASES = {
    "negative": {"negative_prompt": "blue square"},
    "no-negative": {},
    "empty-negative": {"negative_prompt": ""},  # SDXL tells this from none
    "unguided": {"guidance_scale": 0.0},
    "cut": {"prompt": "a red circle " * 10},
}
image = functools.partial(request, width=24, height=16, guidance_scale=4.0)


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_sd)


@pytest.fixture(scope="module")
def ours(folder):
    return lambda form: shared(folder(form))


@pytest.fixture(scope="module")
def theirs(folder):
    return lambda form: shared_stock(DiffusionPipeline, folder(form))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", FORMS)
def test_matches_stock(ours, theirs, form, case):
    spec = image(**CASES[case])
    output = ours(form).generate([spec])
    assert_matches(output, *stock(theirs(form), spec))
    cut = ["prompt has 31 tokens and was cut at 20, the text encoder's limit"]
    assert output.report.notes[0].warnings == (cut if case == "cut" else [])


@pytest.mark.parametrize("form", ["sd1", "sdxl", "sdxl-turbo"])
def test_two_ranks_match_stock(folder, theirs, ranks, form):
    want = stock(theirs(form), image())
    for output in ranks.generate((2, 1), folder(form), [image()]):
        assert_matches(output, *want)


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("form", ["sd1", "sdxl"])
def test_every_offered_scheduler_matches_stock(ours, theirs, form, name):
    own, spec = theirs(form), image(scheduler=name)
    scheduler = getattr(diffusers, name).from_config({**own.scheduler.config, "clip_sample": False})
    pipeline = type(own)(**own.components | {"scheduler": scheduler})
    assert_matches(ours(form).generate([spec]), *stock(pipeline, spec))


@pytest.mark.parametrize("form", ["sd1", "sd-lcm", "sdxl", "sdxl-turbo"])
def test_a_batched_item_equals_its_solo_run(ours, form):
    assert_items_equal_solo_runs(ours(form), image())


@pytest.mark.parametrize(("threshold", "flagged"), [(2.0, False), (-2.0, True)])
def test_the_safety_checker_runs_and_is_reported(folder, threshold, flagged):
    checked = folder("sd1", flag_above=threshold)
    output = load(checked).generate([image()])
    assert output.trace.effective["safety_checker"] is True
    assert any("safety checker flagged" in w for w in output.report.notes[0].warnings) == flagged
    assert (
        abs(output.frames - stock(DiffusionPipeline.from_pretrained(checked), image())[1] * 255).max() < 0.6
    )
    assert output.frames.any() != flagged


def test_the_safety_checker_can_be_turned_off_but_not_conjured(folder):
    family = open_family(folder("sd1", flag_above=-2.0), safety_checker=False)
    output = LocalPipeline(family, LoadOptions(threads=1)).generate([image()])
    assert output.trace.effective["safety_checker"] is False
    assert output.frames.any()
    with pytest.raises(SetupError, match="needs safety_checker"):
        open_family(folder("sd1"), safety_checker=True)


@pytest.mark.parametrize(
    ("form", "options", "preset"),
    [
        ("sd-turbo", {}, (2, 0)),
        ("sd-turbo", {"turbo": False}, (50, 7.5)),
        ("sdxl", {}, (50, 5)),
        ("sdxl", {"turbo": True}, (2, 0)),
        ("sd-lcm", {}, (4, 8)),
    ],
)
def test_presets(folder, form, options, preset):
    defaults = open_family(folder(form), **options).card.defaults
    assert (defaults["steps"], defaults["guidance_scale"]) == preset


@pytest.mark.parametrize(("form", "most"), [("sd2", 999), ("sd-lcm", 50)])
def test_more_steps_than_the_scheduler_has_are_refused(folder, form, most):
    family = open_family(folder(form))
    assert family.review(image(steps=most)) == []
    with pytest.raises(Refused, match=f"from 1 to {most}"):
        family.review(image(steps=most + 1))


def test_the_attention_backend_runs_every_block(folder, theirs, monkeypatch):
    pipeline = load(folder("sdxl"), attention="_native_math")
    calls = count_kernel_calls(monkeypatch, "_native_math")
    assert_matches(pipeline.generate([image()]), *stock(theirs("sdxl"), image()))
    assert len(calls) == len(theirs("sdxl").unet.attn_processors) * image().steps


def test_each_stage_holds_only_its_own_weights(ours):
    stages = ours("sdxl").text, ours("sdxl").denoiser, ours("sdxl").vae
    assert [list(s.loader.modules) for s in stages] == [["text_encoder", "text_encoder_2"], ["unet"], ["vae"]]


def test_fp16_stays_near_float32_and_keeps_the_xl_vae_in_float32(folder, ours):
    half = load(folder("sdxl"), dtype="fp16")
    assert (
        0
        < relative_error(half.generate([image()]).steps[-1], ours("sdxl").generate([image()]).steps[-1])
        < 0.02
    )
    assert half.vae.loader.modules["vae"].dtype.itemsize == 4
