"""Image to image and inpainting with Stable Diffusion and SDXL."""

import functools
import inspect
import json
import shutil

import diffusers
import pytest
import torch

from models.errors import Refused, SetupError
from models.families.sd import SCHEDULERS
from models.loading.all_in_one import DEFAULT_CONFIGS
from models.local import LocalPipeline
from tests.models.families.image_parity import open_family, request
from tests.models.families.image_tasks import (
    assert_batch_equals_solo_runs,
    assert_half_precision_is_near,
    assert_interruptions_change_nothing,
    redrawing,
    stock_redrawing,
)
from tests.models.loading.opening import assert_same, opened
from tests.models.parity import assert_matches, load, shared, shared_stock
from tests.tiny.all_in_one import all_in_one
from tests.tiny.sd import STATISTICS, save_sd
from tests.tiny.weight_files import save

MODELS = {
    "sd1": ("sd1", {}),
    "sd2": ("sd2", {}),
    "sdxl": ("sdxl", {"kind": "plain"}),
    "sdxl-statistics": ("sdxl", {}),
    "sd1-inpainting": ("sd1", {"kind": "inpainting"}),
    "sd2-inpainting": ("sd2", {"kind": "inpainting"}),
    "sdxl-inpainting": ("sdxl", {"kind": "inpainting"}),
    "refiner": ("sdxl", {"kind": "refiner"}),
}
ROWS = [
    *((model, task, 0.7) for model in ("sd1", "sdxl") for task in ("i2i", "inpaint")),
    ("sd1-inpainting", "inpaint", 1.0),
    ("sdxl-inpainting", "inpaint", 0.9999),
]
image = functools.partial(request, width=24, height=16, guidance_scale=4.0, steps=4, strength=0.7)


@pytest.fixture(scope="module")
def folder(saved):
    return lambda model: saved(save_sd, MODELS[model][0], **MODELS[model][1])


def stock_class(model, task):
    size = "" if model.startswith(("sd1", "sd2")) else "XL"
    return getattr(diffusers, f"StableDiffusion{size}{'Img2Img' if task == 'i2i' else 'Inpaint'}Pipeline")


@pytest.fixture(scope="module")
def theirs(folder):
    def build(model, task, scheduler=None):
        own, cls = shared_stock(diffusers.DiffusionPipeline, folder(model)), stock_class(model, task)
        kind = getattr(diffusers, scheduler) if scheduler else type(own.scheduler)
        parts = {"scheduler": kind.from_config({**own.scheduler.config, "clip_sample": False})}
        known = inspect.signature(cls).parameters
        return cls(
            **{key: value for key, value in own.config.items() if key in known} | own.components | parts
        )

    return build


def changed(folder, copy, name, **changes):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    return copy


@pytest.mark.parametrize(("model", "task", "strength"), ROWS)
def test_one_rank_and_two_match_stock(folder, theirs, ranks, model, task, strength):
    spec, inputs = image(task=task, strength=strength), redrawing(task)
    want = stock_redrawing(theirs(model, task), spec, inputs)
    assert_matches(shared(folder(model)).generate([spec], [inputs]), *want)
    for output in ranks.generate((2, 1), folder(model), [spec], [inputs]):
        assert_matches(output, *want)


@pytest.mark.parametrize(
    ("model", "task", "fields"),
    [
        ("sd2", "i2i", {}),
        ("sd2", "inpaint", {"guidance_scale": 0.0}),
        ("sdxl", "i2i", {"strength": 1.0}),
        ("sdxl", "inpaint", {"strength": 1.0}),
        ("sdxl", "inpaint", {"timesteps": (900, 600, 350, 20)}),
        ("sdxl-statistics", "i2i", {}),
        ("sd1-inpainting", "inpaint", {"scheduler": "EulerAncestralDiscreteScheduler"}),
        ("refiner", "i2i", {}),
        ("refiner", "inpaint", {}),
        *(("sd1", "inpaint", {"scheduler": name, "strength": 0.8}) for name in SCHEDULERS),
    ],
)
def test_other_models_and_settings_match_stock(folder, theirs, model, task, fields):
    spec, inputs = image(task=task, **fields), redrawing(task)
    schedule = {"timesteps": list(spec.timesteps)} if spec.timesteps else {}
    want = stock_redrawing(theirs(model, task, spec.scheduler), spec, inputs, **schedule)
    assert_matches(shared(folder(model)).generate([spec], [inputs]), *want)


@pytest.mark.parametrize("name", ["HeunDiscreteScheduler", "KDPM2DiscreteScheduler"])
def test_a_second_order_scheduler_skips_whole_steps(folder, theirs, tmp_path, name):
    pipeline = load(changed(folder("sd1"), tmp_path, "model_index.json", scheduler=["diffusers", name]))
    for task in ("i2i", "inpaint"):
        spec, inputs = image(task=task), redrawing(task)
        output = pipeline.generate([spec], [inputs])
        assert_matches(output, *stock_redrawing(theirs("sd1", task, name), spec, inputs))
        assert len(output.steps) == 3
    assert_interruptions_change_nothing(pipeline, spec, inputs, tmp_path)


def test_inpainting_applies_the_statistics_that_decoding_undoes(folder, theirs):
    spec, inputs, pipeline = image(task="inpaint"), redrawing("inpaint"), theirs("sdxl-statistics", "inpaint")
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in STATISTICS.values())
    encode, scale = pipeline._encode_vae_image, pipeline.vae.config.scaling_factor
    pipeline._encode_vae_image = lambda image, generator: (encode(image, generator) - mean * scale) / std
    output = shared(folder("sdxl-statistics")).generate([spec], [inputs])
    assert_matches(output, *stock_redrawing(pipeline, spec, inputs))


@pytest.mark.parametrize(
    ("model", "task"), [("refiner", "i2i"), ("sd1", "inpaint"), ("sd1-inpainting", "inpaint")]
)
def test_a_batch_and_an_interruption_change_nothing(folder, tmp_path, model, task):
    pipeline, spec = shared(folder(model)), image(task=task, scheduler="EulerAncestralDiscreteScheduler")
    assert_batch_equals_solo_runs(pipeline, spec, [redrawing(task), redrawing(task, seed=1)])
    assert_interruptions_change_nothing(pipeline, spec, redrawing(task), tmp_path)


def test_acceleration_counts_the_steps_that_run_and_keeps_the_rest_of_the_picture(folder, tolerant_presets):
    pipeline, inputs = shared(folder("sdxl")), redrawing("inpaint")
    spec = image(task="inpaint", steps=14, strength=0.5, acceleration="fast", guidance_scale=1.0)
    output = pipeline.generate([spec], [inputs])
    assert (len(output.steps), output.trace.effective["skipped_steps"]) == (7, [2, 3])
    short = pipeline.generate([image(task="inpaint", guidance_scale=1.0)], [inputs])
    assert output.steps[-1][..., -1].equal(short.steps[-1][..., -1])  # the mask ends before the last column


@pytest.mark.parametrize(
    ("model", "task"), [("sd1", "i2i"), ("sdxl", "inpaint"), ("sdxl-inpainting", "inpaint")]
)
def test_fp16_on_the_gpu(gpu, folder, model, task):
    spec = image(task=task, steps=2, strength=0.5 if "xl" in model else 0.7)
    pipeline = assert_half_precision_is_near(folder(model), spec, redrawing(task), "fp16", 0.02)
    assert pipeline.vae.loader.effective["vae_dtype"] == ("fp32" if "xl" in model else "fp16")


@pytest.mark.parametrize(
    ("model", "tasks"),
    [
        ("sd1", ("t2v", "i2i", "inpaint")),
        ("sdxl", ("t2v", "i2i", "inpaint")),
        ("sdxl-inpainting", ("inpaint",)),
        ("refiner", ("i2i", "inpaint")),
    ],
)
def test_tasks_have_the_stock_strengths(folder, model, tasks):
    family = open_family(folder(model))
    assert family.card.tasks == tasks
    for task in set(tasks) - {"t2v"}:
        stock = inspect.signature(stock_class(model, task).__call__).parameters
        assert family.card.inputs_of(task).strength == stock["strength"].default


def test_a_strength_that_leaves_no_step_is_refused_but_never_a_default(folder):
    family = open_family(folder("sdxl"), turbo=True)
    for task in family.card.tasks:
        assert family.review(family.card.default_spec(task=task)) == []
    for fields in ({}, {"timesteps": (900, 600, 350, 20)}):
        assert family.review(image(task="i2i", strength=0.25, **fields)) == []
        with pytest.raises(Refused, match=r"strength 0\.24 leaves none of the 4 steps") as refusal:
            family.review(image(task="i2i", strength=0.24, **fields))
        assert refusal.value.param == "strength"


def test_the_unet_decides_the_tasks_whatever_the_index_names(folder, tmp_path):
    changed(folder("sd1"), tmp_path, "model_index.json", _class_name="StableDiffusionImg2ImgPipeline")
    assert open_family(tmp_path).card.tasks == ("t2v", "i2i", "inpaint")
    with pytest.raises(SetupError, match="8 input channels"):
        open_family(changed(folder("sd1"), tmp_path, "unet/config.json", in_channels=8))


@pytest.mark.parametrize(("form", "name"), [("sd1", "mix-inpainting.ckpt"), ("sdxl", "mix.safetensors")])
def test_an_all_in_one_inpainting_file_takes_the_configs_of_its_base_model(folder, tmp_path, form, name):
    source, spec, inputs = folder(f"{form}-inpainting"), image(task="inpaint"), [redrawing("inpaint")]
    model = opened(save(tmp_path / name, all_in_one(form, source)), configs=str(folder(form)))
    output = LocalPipeline(model.family, model.load_options(False)).generate([spec], inputs)
    assert model.family.card.tasks == ("inpaint",)
    assert_same(output, shared(source).generate([spec], inputs))


def test_an_sd2_inpainting_file_predicts_noise_unlike_its_default_configs(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(DEFAULT_CONFIGS, "SD 2", str(folder("sd2")))
    family = opened(save(tmp_path / "mix.safetensors", all_in_one("sd2", folder("sd2-inpainting")))).family
    assert (family.card.tasks, family.scheduler["prediction_type"]) == (("inpaint",), "epsilon")
