"""Planning and loading refuse the same wrong files, and name the cause."""

import re
import shutil
import sys

import pytest
import torch

from deployments.planning.served_models import open_models
from deployments.settings.model import ModelSettings
from models.errors import SetupError
from models.loading.components import survey
from models.loading.components.location import locate
from tests.models.loading.replacing import loader
from tests.tiny import original_names as names
from tests.tiny.flux import save_flux
from tests.tiny.lora import save_lora
from tests.tiny.ltx import save_ltx
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan
from tests.tiny.weight_files import save, write

QUERY = "blocks.0.self_attn.q"
FP8 = torch.ones(48, 48).to(torch.float8_e4m3fn)


@pytest.fixture
def wan(saved):
    return saved(save_wan, "2.1-t2v")


@pytest.fixture
def state(wan):
    return names.wan(loader(wan).model("transformer").state_dict())


def assert_refused(folder, path, message, component="transformer", **settings):
    settings["components"] = {component: str(path)}
    with pytest.raises(SetupError, match=re.escape(message)):
        open_models([ModelSettings(source=str(folder), **settings)], [])
    with pytest.raises(SetupError, match=re.escape(message)):
        loader(folder, **settings).model(component)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vace_blocks.0.gate": torch.ones(1)}, "no use for 1 tensor (vace_blocks.0.gate)"),
        ({"blocks.0.attn1.to_q.bias": torch.ones(48)}, "no use for 1 tensor"),
        ({"blocks.9.ffn.0.scale_weight": torch.ones(1)}, "no use for 1 tensor (blocks.9.ffn.0.scale_weight)"),
        ({f"{QUERY}.bias": None}, "lacks 1 tensor (blocks.0.attn1.to_q.bias)"),
        ({f"{QUERY}.weight": torch.ones(48, 47)}, f"{QUERY}.weight is [48, 47], not [48, 48]"),
        ({f"{QUERY}.weight": torch.ones(48, 24, dtype=torch.uint8)}, "stored as U8, which is not supported"),
        ({f"{QUERY}.weight": FP8, f"{QUERY}.weight_scale": torch.ones(3, 3)}, "scales of shape [3, 3]"),
        (
            {
                f"{QUERY}.weight": FP8,
                f"{QUERY}.weight_scale": torch.ones(1),
                "blocks.1.self_attn.k.weight": FP8,
            },
            "lacks the scales of 1 tensor (blocks.1.self_attn.k.weight)",
        ),
    ],
)
def test_a_faulty_tensor_is_named(wan, state, tmp_path, change, message):
    changed = {key: tensor for key, tensor in (state | change).items() if tensor is not None}
    assert_refused(wan, save(tmp_path / "wan.safetensors", changed), message)


def test_what_a_converter_would_drop_or_trip_over_is_named(saved, tmp_path):
    flux = saved(save_flux, "dev")
    state = names.flux(loader(flux).model("transformer").state_dict())
    path = save(tmp_path / "dev.safetensors", state | {"pulid.weight": torch.ones(2)})
    assert_refused(flux, path, "no use for 1 tensor (pulid.weight)")
    assert_refused(saved(save_flux, "schnell"), path, "guidance_in.in_layer.weight")
    del state["double_blocks.0.img_attn.qkv.weight"]
    assert_refused(
        flux, save(tmp_path / "cut.safetensors", state), "lacks 3 tensors (transformer_blocks.0.attn.to_q"
    )


def test_a_file_for_another_model_says_so(saved, wan, state, tmp_path):
    path = save(tmp_path / "wan.safetensors", state)
    assert_refused(
        saved(save_ltx, "0.9.1"), path, "for another model, not for this LTXVideoTransformer3DModel"
    )
    assert_refused(wan, path, "for another model, not for this AutoencoderKLWan", "vae")
    assert_refused(saved(save_wan, "2.2-i2v-a14b"), path, "patch_embedding.weight is [48, 4, 1, 2, 2]")
    lora = save(
        tmp_path / "lora.safetensors", {f"diffusion_model.{QUERY}.lora_down.weight": torch.ones(2, 48)}
    )
    assert_refused(wan, lora, "a LoRA, which belongs under `loras`")


def test_a_v_prediction_unet_needs_that_scheduler(saved, tmp_path):
    folder = saved(save_sd, "sdxl")
    state = loader(folder).model("unet").state_dict() | {"v_pred": torch.ones(0)}
    settings = {"source": str(folder), "components": {"unet": str(save(tmp_path / "v.safetensors", state))}}
    with pytest.raises(SetupError, match="prediction_type: v_prediction"):
        open_models([ModelSettings(**settings)], [])
    assert open_models([ModelSettings(**settings, options={"prediction_type": "v_prediction"})], [])


def test_planning_refuses_to_merge_a_lora_into_a_quantised_file(wan, state, tmp_path):
    write(tmp_path / "wan.gguf", state, "Q8_0")
    lora = {"source": str(save_lora(wan, tmp_path, 1, transformer=["to_q"])), "merge": True}
    components = {"transformer": str(tmp_path / "wan.gguf")}
    with pytest.raises(SetupError, match="is quantised; remove merge"):
        open_models([ModelSettings(source=str(wan), components=components, loras={"ink": lora})], [])


class Payload:
    def __reduce__(self):
        return print, ("the pickle ran",)


def test_unusable_files_and_names_are_refused(wan, state, tmp_path, monkeypatch, capsys):
    assert_refused(wan, tmp_path / "absent.gguf", "absent.gguf does not exist")
    assert_refused(wan, tmp_path, "has no weight files")
    assert_refused(wan, wan / "model_index.json", "is not a weight file")
    assert_refused(wan, wan, "has no unet to replace; valid: text_encoder, transformer, vae", "unet")
    for name, form in {"cut.gguf": "Q8_0", "cut.safetensors": "bfloat16"}.items():
        write(tmp_path / name, state, form)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1000])
        assert_refused(wan, tmp_path / name, f"{name} is damaged or incomplete")
    assert_refused(wan, tmp_path, "several weight files; name one of cut.gguf, cut.safetensors")
    torch.save(state | {"hook": Payload()}, tmp_path / "code.pth")
    assert_refused(wan, tmp_path / "code.pth", "could run code")
    assert "the pickle ran" not in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_refused(wan, tmp_path / "cut.gguf", "pip install '.[gguf]'")


@pytest.mark.parametrize("setting", [{"quant": "int8"}, {"compile": True}, {"cuda_graphs": True}])
def test_a_quantised_denoiser_refuses_quant_and_compile(wan, state, tmp_path, setting):
    write(tmp_path / "wan.gguf", state, "Q8_0")
    assert_refused(wan, tmp_path / "wan.gguf", f"{next(iter(setting))} cannot be combined", **setting)


@pytest.mark.parametrize("component", ["transformer", "text_encoder"])
def test_an_unused_tensor_in_the_checkpoints_own_folder_stops_loading(wan, tmp_path, component):
    folder = shutil.copytree(wan, tmp_path / "source")
    (path,) = (folder / component).glob("*.safetensors")
    save(path, loader(wan).model(component).state_dict() | {"extra.weight": torch.ones(2)})
    with pytest.raises(SetupError, match=r"no use for 1 tensor \(extra.weight\)"):
        loader(folder).model(component)


def test_a_planner_without_torch_gets_the_same_sizes(wan, state, tmp_path):
    write(tmp_path / "wan.gguf", state, "Q8_0")
    loading = loader(wan, components={"transformer": str(tmp_path / "wan.gguf")})
    files = {"transformer": locate("transformer", str(tmp_path / "wan.gguf"))}
    assert survey._survey_in_child(loading.checkpoint, files) == survey.survey(
        loading.checkpoint, loading.options
    )
