import functools
import hashlib
from dataclasses import replace

import pytest
import torch
from diffusers import DiffusionPipeline, UniPCMultistepScheduler

from models.errors import Refused, SetupError
from models.loading.options import LoadOptions
from models.local import LocalPipeline
from tests.models.families.image_parity import (
    assert_items_equal_solo_runs,
    count_kernel_calls,
    first_draw,
    open_family,
    request,
    stock,
)
from tests.models.parity import assert_matches, load, relative_error, shared, shared_stock
from tests.tiny.flux import save_flux

TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "blue square"}
CASES = {
    "dev": ("dev", {"guidance_scale": 3.5}, [(1, 2)]),
    "dev-true-cfg": ("dev", {"guidance_scale": 2.0, **TRUE_CFG}, [(2, 1), (2, 2)]),
    "schnell": ("schnell", {"guidance_scale": 0.0}, [(1, 2)]),
    "more-ranks-than-tokens": ("schnell", {"width": 4}, [(1, 4)]),
    "klein": ("klein", {"guidance_scale": 1.0}, [(1, 2)]),
    "klein-base": ("klein-base", {"guidance_scale": 4.0}, [(2, 1), (1, 2)]),
    "klein-base-unguided": ("klein-base", {"guidance_scale": 1.0}, []),
}
image = functools.partial(request, width=20, height=12)  # 15 tokens, which no layout divides


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_flux)


@pytest.fixture(scope="module")
def ours(folder):
    return lambda form: shared(folder(form))


@pytest.fixture(scope="module")
def theirs(folder):
    return lambda form: shared_stock(DiffusionPipeline, folder(form))


@pytest.mark.parametrize("case", CASES)
def test_every_layout_matches_stock(folder, ours, theirs, ranks, case):
    form, fields, layouts = CASES[case]
    spec = image(**fields)
    want = stock(theirs(form), spec)
    assert_matches(ours(form).generate([spec]), *want)
    for layout in layouts:
        for output in ranks.generate(layout, folder(form), [spec]):
            assert_matches(output, *want)


@pytest.mark.parametrize("case", ["dev-true-cfg", "klein-base"])
def test_a_batched_item_equals_its_solo_run(ours, case):
    form, fields, _ = CASES[case]
    assert_items_equal_solo_runs(ours(form), image(**fields))


def test_klein_base_honours_a_negative_prompt(ours, theirs):
    spec, pipeline = image(guidance_scale=4.0, negative_prompt="blue square"), theirs("klein-base")
    with torch.no_grad():
        negative = pipeline.encode_prompt(spec.negative_prompt)[0]
    assert_matches(
        ours("klein-base").generate([spec]), *stock(pipeline, spec, negative_prompt_embeds=negative)
    )


def test_scheduler_and_shift_are_applied(folder, ours):
    spec = image(scheduler="UniPCMultistepScheduler", flow_shift=2.5)
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=2.5
    )
    scheduler.set_timesteps = lambda steps, device, mu, plain=scheduler.set_timesteps: plain(steps, device)
    pipeline = DiffusionPipeline.from_pretrained(folder("schnell"), scheduler=scheduler)
    assert_matches(ours("schnell").generate([spec]), *stock(pipeline, spec))


@pytest.mark.parametrize("form", ["dev", "klein"])
def test_every_offered_scheduler_runs_its_steps(folder, ours, form):
    for name in open_family(folder(form)).card.schedulers:
        assert len(ours(form).generate([image(scheduler=name, guidance_scale=1.0)]).steps) == 3


def test_options_mean_what_they_do_in_the_stock_call(folder, theirs):
    options = {"max_sequence_length": 5, "text_encoder_out_layers": [0, 2, 29]}
    spec = image(prompt="a red circle moving left")
    output = LocalPipeline(open_family(folder("klein"), **options), LoadOptions(threads=1)).generate([spec])
    assert_matches(output, *stock(theirs("klein"), spec, **options))
    assert output.report.notes[0].warnings == [
        "prompt has 8 tokens and was cut at 5, the text encoder's limit"
    ]


@pytest.mark.parametrize(
    "options",
    [{"max_sequence_length": 513}, {"text_encoder_out_layers": [1]}, {"text_encoder_out_layers": [1, 2, 30]}],
)
def test_bad_options_stop_start_up(folder, options):
    with pytest.raises(SetupError, match=next(iter(options))):
        open_family(folder("klein"), **options)


@pytest.mark.parametrize(("words", "limit"), [(30, 20), (600, 512)])
def test_noise_hash_and_cut_prompt_are_reported(ours, words, limit):
    report = ours("schnell").generate([image(prompt="red " * words, steps=1)]).report
    assert report.noise_sha256 == [hashlib.sha256(first_draw(7, 1, 3, 6, 10)).hexdigest()]
    assert f"has {words + 1} tokens and was cut at {limit}" in report.notes[0].warnings[0]


@pytest.mark.parametrize(
    ("form", "field"), [("schnell", "guidance_scale"), ("klein", "guidance_scale"), ("dev", "true_cfg_scale")]
)
def test_inert_fields_are_refused(folder, form, field):
    family = open_family(folder(form))
    defaults = request(**family.card.defaults)
    assert family.review(defaults) == []
    with pytest.raises(Refused, match=field):
        family.review(replace(defaults, **{field: 3.0}))


def test_the_attention_backend_runs_every_block(folder, theirs, monkeypatch):
    pipeline, spec = load(folder("dev"), attention="_native_math"), image(guidance_scale=3.5)
    calls = count_kernel_calls(monkeypatch, "_native_math")
    assert_matches(pipeline.generate([spec]), *stock(theirs("dev"), spec))
    assert len(calls) == 2 * spec.steps


def test_each_stage_holds_only_its_own_weights(ours):
    for form, encoders in [("dev", ["text_encoder", "text_encoder_2"]), ("klein", ["text_encoder"])]:
        stages = ours(form).text, ours(form).denoiser, ours(form).vae
        assert [list(stage.loader.modules) for stage in stages] == [encoders, ["transformer"], ["vae"]]


@pytest.mark.parametrize("form", ["dev", "klein"])
def test_bf16_stays_near_float32(folder, ours, form):
    spec = image(guidance_scale=1.0)
    half, full = load(folder(form), dtype="bf16").generate([spec]), ours(form).generate([spec])
    assert 0 < relative_error(half.steps[-1], full.steps[-1]) < 0.1
