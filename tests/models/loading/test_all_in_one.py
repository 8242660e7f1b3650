"""An SD or SDXL model in one file, against the same weights in a diffusers folder."""

import json
import pickle
import shutil
import subprocess
import sys
import types

import pytest
import torch
from safetensors.torch import save_file

import reelserve
from models.errors import SetupError
from models.loading.all_in_one import DEFAULT_CONFIGS, UNET
from tests.models.loading.opening import assert_same, generate, opened, sizes
from tests.tiny.all_in_one import all_in_one
from tests.tiny.sd import save_sd
from tests.tiny.weight_files import save

ARCHITECTURES = {"sd1": "SD 1", "sd2": "SD 2", "sdxl": "SDXL"}
EMPTY = torch.zeros(0)


@pytest.fixture
def model(saved, tmp_path):
    """Returns the folder, the file, and the keys that give the file its configs."""

    def make(form="sd1", name="mix.safetensors", extra=(), without="nothing"):
        folder, configs = saved(save_sd, form), tmp_path / f"configs-{form}"
        shutil.copytree(folder, configs, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        state = {key: t for key, t in all_in_one(form, folder).items() if not key.startswith(without)}
        (tmp_path / "files").mkdir(exist_ok=True)
        return folder, save(tmp_path / "files" / name, state | dict(extra)), {"configs": str(configs)}

    return make


@pytest.mark.parametrize("form", ARCHITECTURES)
def test_a_file_equals_the_folder_with_configs_from_the_default_repository(hub, model, form):
    leftovers = {
        "model_ema.decay": torch.tensor(0.9),
        "alphas_cumprod": torch.ones(9),
        "betas": torch.ones(9),
    }
    folder, file, _ = model(form, extra=leftovers)
    hub.add(DEFAULT_CONFIGS[ARCHITECTURES[form]], folder)
    assert (opened(file).name, sizes(opened(file))) == ("mix", sizes(opened(folder)))
    assert_same(generate(file), generate(folder))
    assert not hub.weights_downloaded()


def test_a_file_on_the_hub_is_planned_from_its_header_and_then_starts_offline(hub, model):
    folder, file, _ = model("sdxl", "my mix.safetensors")
    hub.add(DEFAULT_CONFIGS["SDXL"], folder)
    commit = hub.add("org/mixes", file.parent.parent)
    url = "https://huggingface.co/org/mixes/resolve/main/files/my%20mix.safetensors?download=true"
    assert (opened(url).name, opened(url).family.checkpoint.revision) == ("my mix", commit)
    assert sizes(opened(url)) == sizes(opened(folder)) and not hub.weights_downloaded()
    assert_same(generate(url), generate(folder))
    with pytest.raises(SetupError, match=r"has no file other\.safetensors"):
        opened("hf://org/mixes/other.safetensors")
    hub.go_offline()
    assert_same(generate(url), generate(folder))


def test_offline_the_configs_are_beside_the_file_or_given(hub, model):
    folder, file, keys = model()
    hub.go_offline()
    with pytest.raises(SetupError, match=r"is an SD 1 model, and needs the config files .* set `configs`"):
        opened(file)
    assert_same(generate(file, **keys), generate(folder))
    assert_same(generate(shutil.copy(file, keys["configs"])), generate(folder))
    with pytest.raises(SetupError, match=r"configs: .* is an SD 1 model, which .* is not"):
        opened(file, **model("sdxl", "xl.safetensors")[2])


@pytest.mark.parametrize("zipped", [True, False])
def test_a_ckpt_loads_with_its_training_state_but_never_runs_code(model, monkeypatch, zipped):
    folder, file, keys = model(name="mix.ckpt")
    name = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": name})
    content = {"state_dict": torch.load(file), "global_step": 5, "callbacks": {callback: {"best": None}}}
    with monkeypatch.context() as patch:
        for module in ("pytorch_lightning", name):
            patch.setitem(sys.modules, module, types.SimpleNamespace(ModelCheckpoint=callback))
        torch.save(content, file, _use_new_zipfile_serialization=zipped)
    assert_same(generate(file, **keys), generate(folder))
    torch.save({"state_dict": content["state_dict"], "other": pickle.Pickler}, file)
    with pytest.raises(SetupError, match="could run code"):
        opened(file, **keys)


@pytest.mark.parametrize("form", ["sd1", "sdxl"])
def test_markers_set_v_prediction_and_zero_snr(model, tmp_path, form):
    folder, file, keys = model(form, extra={"v_pred": EMPTY, "ztsnr": EMPTY})
    marked = shutil.copytree(folder, tmp_path / "marked")
    settings = {
        "prediction_type": "v_prediction",
        "rescale_betas_zero_snr": True,
        "timestep_spacing": "trailing",
    }
    euler = {"scheduler": ["diffusers", "EulerDiscreteScheduler"]}
    for name, changes in {"scheduler/scheduler_config.json": settings, "model_index.json": euler}.items():
        (marked / name).write_text(json.dumps(json.loads((marked / name).read_text()) | changes))
    assert_same(generate(file, **keys), generate(marked))


def test_what_a_file_predicts_can_be_said_in_other_ways(hub, model, caplog):
    def predicts(file, **keys):
        return opened(file, **keys).family.scheduler["prediction_type"]

    folder, file, _ = model("sd2")
    hub.add(DEFAULT_CONFIGS["SD 2"], folder)
    assert predicts(file) == "v_prediction" and "options.prediction_type" in caplog.text
    assert predicts(file, options={"prediction_type": "epsilon"}) == "epsilon"
    assert predicts(model("sd2", "v2-1_512-ema-pruned.safetensors")[1]) == "epsilon"
    state = {key: tensor.contiguous().clone() for key, tensor in all_in_one("sd2", folder).items()}
    save_file(state, file, {"modelspec.prediction_type": "epsilon"})
    assert predicts(file) == "epsilon"
    file.with_suffix(".yaml").write_text("model: {params: {parameterization: v}}")
    assert predicts(file) == "v_prediction"


@pytest.mark.parametrize(
    ("component", "prefix"),
    [
        ("vae", "first_stage"),
        ("text_encoder", "conditioner.embedders.0"),
        ("text_encoder_2", "conditioner.embedders.1"),
    ],
)
def test_components_supply_a_missing_part(model, component, prefix):
    folder, file, keys = model("sdxl", without=prefix)
    with pytest.raises(SetupError, match=f"has no {component}; give one as components.{component}"):
        opened(file, **keys)
    assert_same(generate(file, components={component: str(folder)}, **keys), generate(folder))


@pytest.mark.parametrize(
    ("changes", "keys", "words"),
    [
        ({"extra": {UNET + "spare.weight": EMPTY}}, {}, r"no use for 1 tensor \(spare.weight"),
        ({"extra": {"edm_vpred.sigma_max": EMPTY}}, {}, "no use for .*edm_vpred.sigma_max"),
        ({"without": UNET + "out.2.bias"}, {}, "lacks 1 tensor"),
        ({"extra": {UNET + "input_blocks.0.0.weight": torch.ones(8, 8, 3, 3)}}, {}, "edits or upscales"),
        ({"extra": {"conditioner.embedders.0.model.logit_scale": EMPTY}}, {}, "refiner"),
        (
            {"without": UNET, "extra": {UNET + "double_blocks.0.w": EMPTY}},
            {},
            "not an all-in-one .* `components`",
        ),
        ({"without": "", "extra": {"lora_unet_a.lora_up.weight": EMPTY}}, {}, "is a LoRA.* `loras`"),
        ({}, {"variant": "fp16"}, "is one file"),
        ({}, {"revision": "main"}, "is a file"),
    ],
)
def test_planning_refuses_what_would_not_load(model, changes, keys, words):
    _, file, configs = model(**changes)
    with pytest.raises(SetupError, match=words):
        opened(file, **keys, **configs)


@pytest.mark.parametrize(("content", "words"), [(b"version https://git-lfs", "LFS"), (b"<html>", "damaged")])
@pytest.mark.parametrize("name", ["mix.safetensors", "mix.ckpt"])
def test_a_failed_download_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=words):
        opened(tmp_path / name)


@pytest.mark.parametrize("settings", [{"offload": "model"}, {"offload": "sequential", "quant": "int8"}])
def test_offload_and_quant_apply(gpu, model, settings):
    folder, file, keys = model("sdxl")
    settings = {"on_gpu": True, "dtype": "fp32", **settings}
    assert_same(generate(file, **settings, **keys), generate(folder, **settings))


def test_the_library_takes_a_file(model):
    folder, file, keys = model()
    fields = {"width": 16, "height": 16, "steps": 2, "seed": 1}
    with reelserve.Pipeline(file, **keys) as ours, reelserve.Pipeline(folder) as theirs:
        assert (ours.generate("a", **fields).frames == theirs.generate("a", **fields).frames).all()


def test_the_architecture_is_told_without_torch(model):
    _, file, keys = model(name="mix.ckpt")
    code = (
        "import sys; from models.loading.checkpoint import Checkpoint; "
        "print(*Checkpoint.open(sys.argv[1], configs=sys.argv[2]).bundled, 'torch' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", code, file, keys["configs"]], text=True)
    assert said == "unet vae text_encoder False\n"
