"""Editing by instruction in three stages: Qwen-Image-Edit and FLUX.2 dev."""

import functools
import importlib

import numpy as np
import pytest
from diffusers import DiffusionPipeline

from models.errors import Refused, SetupError
from models.inputs import Inputs, Media
from models.loading.components.leftovers import optional_modules
from models.loading.options import LoadOptions
from tests.models.families.image_parity import open_family, request, stock
from tests.models.parity import assert_matches, load, picture, relative_error, shared, shared_stock
from tests.tiny.generic import save_generic
from tests.tiny.generic_inputs import save_qwen_edit

TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "blue square"}
PICTURES = [picture(90, 70), picture(66, 101)]
edit = functools.partial(request, task="edit", width=32, height=16, steps=2)


def references(*pictures):
    return Inputs(*(Media("reference_images", [each]) for each in pictures))


@pytest.fixture(autouse=True)
def small_references(monkeypatch):
    """diffusers scales each picture to a megapixel, which takes even a tiny model many seconds."""
    names = (
        "pipelines.qwenimage.pipeline_qwenimage_edit",
        "pipelines.qwenimage.pipeline_qwenimage_edit_plus",
        "modular_pipelines.qwenimage.encoders",
    )
    for module in [
        importlib.import_module(f"diffusers.{name}") for name in names
    ]:  # all before any is changed
        smaller = functools.partial(_smaller, module.calculate_dimensions)
        monkeypatch.setattr(module, "calculate_dimensions", smaller)


def _smaller(calculate, area, ratio):
    return calculate(area / 100, ratio)


@pytest.fixture(scope="module")
def folder(saved):
    return lambda form: saved(save_generic if form == "flux2" else save_qwen_edit, form)


@pytest.mark.parametrize(
    ("form", "count", "fields"),
    [
        ("edit", 1, TRUE_CFG),
        ("edit-plus", 2, TRUE_CFG),
        ("edit-plus", 1, {"true_cfg_scale": 1.0, "prompt": "green " * 600}),  # it cuts no prompt
        ("flux2", 2, {"guidance_scale": 2.5}),
    ],
)
def test_matches_stock(folder, form, count, fields):
    spec, pictures = edit(**fields), PICTURES[:count]
    output = shared(folder(form)).generate([spec], [references(*pictures)])
    pipeline = shared_stock(DiffusionPipeline, folder(form))
    assert_matches(output, *stock(pipeline, spec, image=pictures if count > 1 else pictures[0]))
    assert output.trace.effective["split"] == "modular"
    assert output.report.notes[0].warnings == []


def test_the_text_encoder_sees_the_pictures_and_each_stage_holds_its_own_weights(folder):
    ours = shared(folder("edit"))
    plain, flipped = (
        ours.text.encode([edit()], [references(each)]).prompts[0]["prompt_embeds"].data
        for each in (PICTURES[0], PICTURES[0].rotate(180))
    )
    assert not np.array_equal(plain, flipped)
    stages = ours.text, ours.denoiser, ours.vae
    assert [list(stage.loader.modules) for stage in stages] == [["text_encoder"], ["transformer"], ["vae"]]
    assert all(ours.text.family.memory(stage.name, LoadOptions()) for stage in stages)


def test_a_text_encoder_file_may_not_lack_the_vision_tower(folder):
    encoder = shared(folder("edit")).text.loader.modules["text_encoder"]
    assert "model.visual" in optional_modules(encoder, "QwenImagePipeline")
    for pipeline in ("QwenImageEditPipeline", "QwenImageEditPlusPipeline"):
        assert optional_modules(encoder, pipeline) == ["lm_head"]


def test_cards(folder):
    cards = [open_family(folder(form)).card for form in ("edit", "edit-plus", "flux2")]
    assert [card.tasks for card in cards] == [("edit",), ("edit",), ("t2v", "edit")]
    assert [card.inputs_of("edit").max_references for card in cards] == [1, 3, 6]
    assert not any(card.inputs_of("edit").stretches for card in cards)
    assert [card.text_sees_inputs for card in cards] == [True, True, False]
    assert [card.cfg_degrees + card.sequence_degrees for card in cards] == [(1, 1)] * 3
    defaults = [
        (spec.steps, spec.true_cfg_scale, spec.negative_prompt) for spec in (c.default_spec() for c in cards)
    ]
    assert defaults == [(50, 4.0, " "), (40, 4.0, " "), (50, None, None)]


def test_what_cannot_be_used_is_refused(folder):
    qwen, flux = open_family(folder("edit")), open_family(folder("flux2"))
    with pytest.raises(Refused, match="at most 1 reference_images"):
        shared(folder("edit")).vae.encode([edit()], [references(*PICTURES)])
    with pytest.raises(Refused, match="at least 64 pixels"):
        flux.check_picture(edit(), (63, 200))
    with pytest.raises(Refused, match="at most 100 times"):
        qwen.check_picture(edit(), (1010, 10))
    with pytest.raises(Refused, match="negative_prompt may not contain"):
        qwen.review(edit(negative_prompt="a <|image_pad|>"))
    with pytest.raises(SetupError, match="cache_negative cannot apply"):
        load(folder("edit"), cache_negative=True)


def test_it_runs_whole_with_extra_arguments(folder):
    spec, inputs = edit(**TRUE_CFG), [references(*PICTURES)]
    whole = load(folder("edit-plus"), family={"arguments": {"attention_kwargs": {}}}).generate([spec], inputs)
    assert whole.trace.effective["split"] == "whole"
    assert_matches(whole, *stock(shared_stock(DiffusionPipeline, folder("edit-plus")), spec, image=PICTURES))


def test_bf16_on_a_gpu_stays_close_to_float32(gpu, folder):
    spec, inputs = edit(**TRUE_CFG), [references(*PICTURES)]
    ours = load(folder("edit-plus"), device="cuda", dtype="bf16", vae_dtype="fp32", offload="model")
    got, want = ours.generate([spec], inputs), shared(folder("edit-plus")).generate([spec], inputs)
    assert (got.trace.effective["device"], got.trace.effective["dtype"]) == ("cuda", "bf16")
    assert got.report.noise_sha256 == want.report.noise_sha256
    assert relative_error(got.steps[-1], want.steps[-1]) < 0.03
