import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

from models.errors import SetupError
from models.vlm.loading import load

SKIP = [
    "model.visual",
    "lm_head",
    *(f"model.language_model.layers.{i}.mlp.gate" for i in range(2)),
    "mlp.gate",
]
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": SKIP}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen3_5"), tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantise_the_mlps(folder):
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if ".mlp." in name and "visual" not in name]:
        blocks = weights[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scale).reshape_as(weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()
    save_file(weights, folder / "model.safetensors")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU keeps the weights in FP8")
def test_fp8_weights_load_with_their_scales(folder):
    exact = load(str(folder))[0].state_dict()
    exact = {name: weight.clone() for name, weight in exact.items()}  # they map the file
    quantise_the_mlps(folder)
    edit_config(folder, quantization_config=FP8)
    for name, weight in load(str(folder))[0].state_dict().items():
        torch.testing.assert_close(weight, exact[name], rtol=0.07, atol=1e-4)


def test_skipping_the_gate_does_not_skip_gate_proj(folder):
    """The step that decides, on a GPU, which layers get their scales."""
    model = replace_with_fp8_linear(load(str(folder))[0], SKIP, FineGrainedFP8Config())
    assert isinstance(model.model.language_model.layers[0].mlp.gate_proj, FP8Linear)
    assert not isinstance(model.lm_head, FP8Linear)


def test_scales_that_would_be_dropped_are_refused(folder):
    quantise_the_mlps(folder)
    with pytest.raises(SetupError, match="without their scales"):
        load(str(folder))


def test_fp8_weights_that_lack_their_scales_are_refused(folder):
    quantise_the_mlps(folder)
    edit_config(folder, quantization_config=FP8)
    weights = load_file(folder / "model.safetensors")
    save_file(
        {k: v for k, v in weights.items() if "gate_proj.weight_scale" not in k}, folder / "model.safetensors"
    )
    with pytest.raises(SetupError, match="scale"):
        load(str(folder))


def test_a_missing_weight_is_refused(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(SetupError, match=r"lacks 1 .* lm_head"):
        load(str(folder))


def test_a_checkpoints_own_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        "import pathlib\n"
        "from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(Qwen3_5Config):\n    model_type = 'own'\n"
        "class Model(Qwen3_5ForConditionalGeneration):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    edit_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(SetupError, match="trust_remote_code"):
        load(str(folder))
    assert not (tmp_path / "ran").exists()
    assert type(load(str(folder), trust_remote_code=True)[0]).__name__ == "Model"
