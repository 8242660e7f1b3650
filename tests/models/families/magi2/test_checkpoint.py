"""Finding the family, and strict loading."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.errors import SetupError
from models.families import find_family
from models.families.magi2 import config as files
from models.loading.checkpoint import Checkpoint
from models.parallel.mesh import Axis, Mesh
from tests.models.families.magi2.on_ranks import loader, transformer
from tests.tiny.magi2 import GOLDEN, save_shards

EXPERTS = "block.layers.1.mlp.moe_mlp.W_up"


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def family(folder):
    return find_family(Checkpoint.open(str(folder)))


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_the_release_is_pinned_and_described_without_torch_or_the_network():
    script = f"""
import sys
from models.loading.checkpoint import Checkpoint
from models.families import find_family
family = find_family(Checkpoint.open("{files.HUB_ID}"))
assert family.checkpoint.revision == "2dea51b64db47ee5b4402d36fd90829a0c58913b"
assert family.card.sequence_degrees == (1, 2, 3, 4, 6, 8, 12, 24) and family.decode_parts(None) == 5
assert (family.config.video_latents, family.config.audio_latents, family.config.num_frames) == (32, 250, 125)
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[4], env={"HF_HUB_OFFLINE": "1"}, check=True
    )


def test_all_missing_files_are_named_at_once(copy):
    gone = [files.IMAGE_VAE, files.AUDIO_CONFIG, "preview/model-00002-of-00003.safetensors"]
    for name in gone:
        (copy / name).unlink()
    with pytest.raises(SetupError, match="lacks " + ", ".join(gone)):
        family(copy)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(EXPERTS), f"lacks the tensors {EXPERTS}"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "unexpected tensors stray"),
        (
            lambda tensors: tensors.update({EXPERTS: torch.ones(40, 32, 24)}),
            r"W_up .*\[40, 32, 24\].*\[32, 32, 24\]",
        ),
    ],
)
def test_wrong_transformer_tensors_are_named(copy, edit, message):
    tensors = load_file(GOLDEN / "transformer.safetensors")
    edit(tensors)
    save_shards(tensors, copy)
    with pytest.raises(SetupError, match=message):
        transformer(Mesh(), copy)


def test_a_cut_off_shard_is_named(copy):
    shard = copy / "preview/model-00001-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(SetupError, match=f"cannot read preview/{shard.name}"):
        transformer(Mesh(), copy)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_maps_its_own_experts_and_copies_nothing(tiny):
    model = transformer(Mesh(sequence=Axis(4, 2)), tiny, dtype="bf16")
    assert torch.equal(
        model.get_parameter(EXPERTS), load_file(GOLDEN / "transformer.safetensors")[EXPERTS][16:24]
    )
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{tiny}/preview" in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(parameter.data_ptr() in span for span in mapped) for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "tensor", "stage", "message"),
    [
        (
            files.AUDIO_WEIGHTS,
            "layers.7.weight_v",
            "load_vae",
            "model.safetensors .* lacks the tensors conv2.weight_v",
        ),
        (files.IMAGE_VAE, "head.0.gamma", "load_vae", "VAE.pth .* lacks the tensors encoder.norm_out.gamma"),
        (
            files.VIDEO_WEIGHTS,
            "conv_out.conv.bias",
            "load_vae",
            "ckpt .* lacks the tensors conv_out.conv.bias",
        ),
        (
            "text_encoder/model.safetensors",
            "0.mlp.up_proj.weight",
            "load_text",
            "lacks the tensors layers.0.mlp.up",
        ),
    ],
)
def test_a_tensor_missing_from_another_part_is_named(copy, name, tensor, stage, message):
    read, write = (load_file, save_file) if name.endswith("safetensors") else (torch.load, torch.save)
    saved = read(copy / name)
    kept = {
        key: t.clone() for key, t in saved.get("ema_state_dict", saved).items() if not key.endswith(tensor)
    }
    write(kept, copy / name)
    with pytest.raises(SetupError, match=message):
        getattr(family(copy), stage)(loader(copy, Mesh()))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", [files.IMAGE_VAE, files.VIDEO_WEIGHTS])
def test_a_pickle_cannot_run_code(copy, name):
    torch.save({"weight": Touches(copy / "ran")}, copy / name)
    with pytest.raises(SetupError, match=f"cannot read {name}"):
        family(copy).load_vae(loader(copy, Mesh()))
    assert not (copy / "ran").exists()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (files.OVERRIDES, {"second": 1}, "no key second; valid: arch_config, resolutions, seconds"),
        (files.OVERRIDES, {"steps": 1.5}, "steps must be a positive integer"),
        (files.OVERRIDES, {"resolutions": {"a": [50, 32]}}, "multiples of 16"),
        (files.OVERRIDES, {"arch_config": {"layers": 2}}, "no key layers"),
        (files.OVERRIDES, {"arch_config": {"attn_softcap": 30}}, "attn_softcap must be -1"),
        (files.OVERRIDES, {"arch_config": {"head_dim": 64}}, "head_dim x num_query_groups"),
        (files.VIDEO_CONFIG, {"decoder_causal": True}, "decoder_causal must be False"),
        (files.VIDEO_CONFIG, {"decoder_is_dw_conv": [False, True]}, "decoder_is_dw_conv"),
        (files.SHARD_INDEX, {"weight_map": {"a": "../b"}}, "tensors to file names"),
    ],
)
def test_a_configuration_that_cannot_be_applied_is_refused(copy, name, values, message):
    change(copy / name, **values)
    with pytest.raises(SetupError, match=message):
        family(copy)
