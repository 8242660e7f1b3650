"""Image to image, inpainting and editing with FLUX.1 and FLUX.2 klein."""

import functools
import inspect
import json
import shutil
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.pipelines.flux import pipeline_flux_kontext

from models.errors import Refused, SetupError
from models.families.flux import references as sizes
from models.loading.options import Lora
from tests.models.families.image_parity import open_family, request, stock
from tests.models.families.image_tasks import (
    assert_batch_equals_solo_runs,
    assert_half_precision_is_near,
    assert_interruptions_change_nothing,
    redrawing,
    references,
    stock_redrawing,
)
from tests.models.parity import assert_matches, load, shared, shared_stock
from tests.tiny.flux import save_flux
from tests.tiny.lora import save_lora

TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "blue square"}
SHORT = {"family": {"max_sequence_length": 9}}
SMALL_SIZES = ((12, 28), (20, 20), (28, 12))  # a megapixel would be 65,536 tokens with the tiny VAE
# The form, the stock pipeline, the request's fields, the inputs for a seed, and the layouts of two ranks.
ROWS = {
    "i2i": ("dev-4", "FluxImg2Img", {"task": "i2i", "strength": 0.6}, "i2i", [(1, 2)]),
    "inpaint": (
        "dev-4",
        "FluxInpaint",
        {"task": "inpaint", "strength": 0.6, **TRUE_CFG},
        "inpaint",
        [(2, 1), (1, 2)],
    ),
    "fill": ("fill", "FluxFill", {"task": "inpaint", "strength": 0.6}, "inpaint", [(1, 2)]),
    "kontext": ("kontext", "FluxKontext", {"task": "edit", **TRUE_CFG}, [(70, 33)], [(2, 1), (1, 2)]),
    "klein": ("klein", "Flux2Klein", {"task": "edit", "guidance_scale": 1.0}, [(67, 70)], [(1, 2)]),
    "klein-several": ("klein-base", "Flux2Klein", {"task": "edit"}, [(64, 75), (70, 64)], [(2, 1), (1, 2)]),
}
image = functools.partial(request, width=20, height=12, guidance_scale=3.5)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(sizes, "KONTEXT_SIZES", SMALL_SIZES)
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", SMALL_SIZES)


@pytest.fixture(scope="module")
def folder(saved):
    return functools.partial(saved, save_flux)


@pytest.fixture(scope="module")
def theirs(folder):
    def build(form, name, **parts):
        own = shared_stock(diffusers.DiffusionPipeline, folder(form))
        return own if "klein" in form else getattr(diffusers, f"{name}Pipeline")(**own.components | parts)

    return build


def inputs_of(row, seed=0):
    given = ROWS[row][3]
    return redrawing(given, seed) if isinstance(given, str) else references(*given, seed=9 * seed)


def stock_result(pipeline, spec, inputs, **arguments):
    arguments |= SHORT["family"]
    if spec.task != "edit":
        return stock_redrawing(pipeline, spec, inputs, **arguments)
    if isinstance(pipeline, diffusers.FluxKontextPipeline):
        arguments["max_area"] = spec.width * spec.height
    return stock(pipeline, spec, image=inputs.frames("reference_images"), **arguments)


@pytest.mark.parametrize("row", ROWS)
def test_one_rank_and_two_match_stock(folder, theirs, ranks, row):
    form, name, fields, _, layouts = ROWS[row]
    spec, inputs = image(**fields), inputs_of(row)
    want = stock_result(theirs(form, name), spec, inputs)
    assert_matches(shared(folder(form), **SHORT).generate([spec], [inputs]), *want)
    for layout in layouts:
        for output in ranks.generate(layout, folder(form), [spec], [inputs], **SHORT):
            assert_matches(output, *want)


@pytest.mark.parametrize("row", ["i2i", "inpaint", "fill", "kontext", "klein"])
def test_a_batch_and_an_interruption_change_nothing(folder, tmp_path, row):
    form, _, fields, *_ = ROWS[row]
    pipeline, spec = (
        shared(folder(form), **SHORT),
        image(**fields, steps=2 if "klein" in row else 3, scheduler="UniPCMultistepScheduler"),
    )
    assert_batch_equals_solo_runs(pipeline, spec, [inputs_of(row), inputs_of(row, seed=1)])
    assert_interruptions_change_nothing(pipeline, spec, inputs_of(row), tmp_path)


@pytest.mark.parametrize("row", ["i2i", "inpaint", "fill", "kontext", "klein"])
def test_bf16_on_the_gpu(gpu, folder, row):
    form, _, fields, *_ = ROWS[row]
    assert_half_precision_is_near(
        folder(form), image(**fields, steps=1), inputs_of(row), "bf16", 0.1, **SHORT
    )


@pytest.mark.parametrize("name", ["UniPCMultistepScheduler", "DPMSolverMultistepScheduler"])
def test_multistep_solvers_start_part_of_the_way_down(folder, theirs, name):
    """The stock pipeline calls only Euler's methods, so the solver's own stand in for them."""
    solver = getattr(diffusers, name)(
        prediction_type="flow_prediction", use_flow_sigmas=True, use_dynamic_shifting=True
    )
    set_timesteps = solver.set_timesteps
    solver.set_timesteps = lambda sigmas, device, mu: set_timesteps(len(sigmas), device, mu=mu)
    solver.scale_noise = lambda sample, timestep, noise: solver.add_noise(sample, noise, timestep)
    spec, inputs = image(task="inpaint", strength=0.6, steps=5, scheduler=name), redrawing("inpaint")
    want = stock_result(theirs("dev-4", "FluxInpaint", scheduler=solver), spec, inputs)
    assert_matches(shared(folder("dev-4"), **SHORT).generate([spec], [inputs]), *want)


def test_kontext_numbers_several_pictures_and_warns(folder, theirs):
    """The stock pipeline takes one picture, so the second one's tokens are added to what it prepares."""
    spec, inputs, pipeline = (
        image(task="edit"),
        references((28, 12), (12, 28)),
        theirs("kontext", "FluxKontext"),
    )
    first, second = inputs.frames("reference_images")
    prepare = pipeline.prepare_latents

    def with_second(pixels, *arguments):
        latents, tokens, own_ids, ids = prepare(pixels, *arguments)
        _, more, _, more_ids = prepare(pipeline.image_processor.preprocess(second), *arguments)
        more_ids[:, 0] = 2
        return latents, torch.cat([tokens, more], 1), own_ids, torch.cat([ids, more_ids])

    pipeline.prepare_latents = with_second
    want = stock(pipeline, spec, image=first, max_area=20 * 12, **SHORT["family"])
    assert_matches(shared(folder("kontext"), **SHORT).generate([spec], [inputs]), *want)
    family = open_family(folder("kontext"))
    assert "trained on one picture" in family.review(inputs.described_in(spec))[0]
    assert family.review(references((28, 12)).described_in(spec)) == []


def test_kontext_still_runs_from_text_alone(folder, theirs):
    want = stock(theirs("kontext", "FluxKontext"), image(), max_area=20 * 12, **SHORT["family"])
    assert_matches(shared(folder("kontext"), **SHORT).generate([image()]), *want)


def test_options_make_dev_a_kontext_that_keeps_the_size_of_its_picture(folder, theirs):
    options = {"kontext": True, "auto_resize": False, **SHORT["family"]}
    spec, inputs = image(task="edit"), references((19, 26))
    want = stock_result(theirs("dev-4", "FluxKontext"), spec, inputs, _auto_resize=False)
    assert_matches(shared(folder("dev-4"), family=options).generate([spec], [inputs]), *want)
    for form, bad in [("dev-4", {"auto_resize": False}), ("fill", {"kontext": True})]:
        with pytest.raises(SetupError, match=next(iter(bad))):
            open_family(folder(form), **bad)


def test_a_lora_applies_to_the_tokens_of_the_pictures_too(folder, tmp_path):
    file = save_lora(folder("kontext"), tmp_path, 1, transformer=["x_embedder", "to_v"])
    spec, inputs = image(task="edit", lora={"style": 1.0}), inputs_of("kontext")
    pipeline = diffusers.FluxKontextPipeline.from_pretrained(folder("kontext"))
    pipeline.load_lora_weights(file)
    ours = load(folder("kontext"), loras={"style": Lora(str(file))}, **SHORT)
    assert_matches(ours.generate([spec], [inputs]), *stock_result(pipeline, spec, inputs))


class Seen(Exception):
    """Stops a run when the pixels reach the VAE."""


@pytest.mark.parametrize(("row", "size"), [("kontext", (301, 170)), ("klein", (1403, 810))])
def test_pictures_reach_the_vae_as_in_stock_at_released_sizes(folder, theirs, monkeypatch, row, size):
    monkeypatch.undo()
    assert list(sizes.KONTEXT_SIZES) == pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
    form, name, fields, *_ = ROWS[row]
    spec, inputs, ours, pipeline = (
        image(**fields),
        references(size),
        shared(folder(form), **SHORT),
        theirs(form, name),
    )
    with mock.patch.object(type(pipeline.vae), "encode", side_effect=Seen) as encode:
        with pytest.raises(Seen):
            stock_result(pipeline, spec, inputs)
        with pytest.raises(Seen):
            ours.generate([spec], [inputs])
    want, got = (call.args[0] for call in encode.call_args_list)
    assert got.equal(want)
    assert ours.vae.family.reference_size(size) == (got.shape[3], got.shape[2])


@pytest.mark.parametrize(
    ("row", "tasks"),
    [
        ("i2i", ("t2v", "i2i", "inpaint")),
        ("inpaint", ("t2v", "i2i", "inpaint")),
        ("fill", ("inpaint",)),
        ("kontext", ("t2v", "edit")),
        ("klein", ("t2v", "edit")),
    ],
)
def test_tasks_have_the_stock_strengths(folder, row, tasks):
    form, name, fields, *_ = ROWS[row]
    family = open_family(folder(form))
    strength = inspect.signature(getattr(diffusers, f"{name}Pipeline").__call__).parameters.get("strength")
    spec = family.card.default_spec(task=fields["task"])
    assert (family.card.tasks, spec.strength) == (tasks, strength and strength.default)
    assert family.review(spec) == []


def test_what_cannot_run_is_refused(folder, tmp_path):
    family = open_family(folder("dev-4"))
    assert family.review(image(task="i2i", strength=0.01)) == []
    with pytest.raises(Refused, match="strength 0 leaves none of the 3 steps"):
        family.review(image(task="i2i", strength=0.0))
    for form, good, bad in [
        ("klein", (64, 64), (63, 64)),
        ("klein", (64, 512), (64, 513)),
        ("kontext", (4, 9), (3, 9)),
    ]:
        open_family(folder(form)).check_picture(image(task="edit"), good)
        with pytest.raises(Refused, match=f"not {bad[0]}x{bad[1]}"):
            open_family(folder(form)).check_picture(image(task="edit"), bad)
    config = shutil.copytree(folder("fill"), tmp_path / "control") / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"in_channels": 32}))
    with pytest.raises(SetupError, match="32 input channels"):
        open_family(tmp_path / "control")
