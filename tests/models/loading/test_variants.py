"""`variant`: which of a component's weight files are sized, downloaded and loaded."""

import shutil

import pytest
import torch
from diffusers import DiffusionPipeline

from models.errors import SetupError
from models.loading.checkpoint import Checkpoint
from models.loading.variants import choose_weights
from tests.models.loading.opening import assert_same, generate, opened, sizes
from tests.tiny.sd import save_sd

SHARDED = {"max_shard_size": "20KB"}
FORMS = {"whole": {}, "sharded": SHARDED, "bin": {"safe_serialization": False}}
FORMS["sharded-bin"] = SHARDED | FORMS["bin"]


@pytest.fixture(scope="module")
def folders(saved, tmp_path_factory):
    """The plain checkpoint, its fp16 variant in each form, both together, and the variant saved as plain."""
    root, plain = tmp_path_factory.mktemp("variants"), saved(save_sd, "sd1")
    pipeline = DiffusionPipeline.from_pretrained(plain, dtype=torch.float16)
    for form, arguments in FORMS.items():
        pipeline.save_pretrained(root / form, variant="fp16", **arguments)
    pipeline.save_pretrained(root / "rounded")
    shutil.copytree(plain, root / "plain")
    shutil.copytree(root / "sharded", shutil.copytree(plain, root / "both"), dirs_exist_ok=True)
    return root


@pytest.mark.parametrize(
    ("files", "dtype", "wanted"),
    [
        ("model.safetensors model.fp16.safetensors", "fp16", "model.fp16.safetensors"),
        ("model.safetensors model.fp16.safetensors", "bf16", "model.safetensors"),
        ("model.bf16.safetensors model.fp16.safetensors", "bf16", "model.bf16.safetensors"),
        ("model.bf16.safetensors model.fp16.safetensors", "fp32", "model.fp16.safetensors"),
        ("pytorch_model.fp16.bin model.fp16.safetensors", "fp16", "model.fp16.safetensors"),
        ("model.non_ema.safetensors pytorch_model.bin", "fp16", "pytorch_model.bin"),
        ("model.ema.safetensors", "fp16", "model.ema.safetensors"),
        ("model.safetensors.fp16.index.json", "fp32", "model.safetensors.fp16.index.json"),
    ],
)
def test_auto_takes_the_one_that_suits_the_dtype(tmp_path, files, dtype, wanted):
    (tmp_path / "part").mkdir()
    for name in files.split():
        (tmp_path / "part" / name).touch()
    assert choose_weights(Checkpoint(str(tmp_path)), "part", dtype).entry == f"part/{wanted}"


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_only_variant_loads(hub, folders, form, on_hub):
    hub.add("org/tiny", folders / form)
    source = "org/tiny" if on_hub else folders / form
    assert sizes(opened(source)) == sizes(opened(folders / "plain")) and not hub.weights_downloaded()
    output = generate(source)
    assert output.trace.effective["unet_variant"] == "fp16"
    assert_same(output, generate(folders / "rounded"))


@pytest.mark.parametrize(
    ("keys", "half", "like"),
    [
        ({}, False, "plain"),
        ({"variant": "fp16"}, True, "rounded"),
        ({"dtype": "fp16"}, True, "rounded"),
        ({"dtype": "fp16", "variant": "plain"}, False, "plain"),
    ],
)
def test_only_the_chosen_variant_is_downloaded_and_then_it_starts_offline(hub, folders, keys, half, like):
    hub.add("org/tiny", folders / "both")
    wanted = generate(folders / like, dtype=keys.get("dtype", "auto"))
    assert_same(generate("org/tiny", **keys), wanted)
    assert {"fp16" in name for name in hub.weights_downloaded()} == {half}
    hub.go_offline()
    assert_same(generate("org/tiny", **keys), wanted)


def test_a_component_without_the_named_variant_takes_its_own(folders, tmp_path):
    mixed = shutil.copytree(folders / "plain", tmp_path / "mixed")
    shutil.copytree(folders / "whole/unet", mixed / "unet", dirs_exist_ok=True)
    effective = generate(mixed, variant="fp16").trace.effective
    assert [key for key in effective if key.endswith("_variant")] == ["unet_variant"]


def test_a_missing_variant_or_shard_is_refused_before_any_download(hub, folders, tmp_path):
    partial = shutil.copytree(folders / "sharded", tmp_path / "partial")
    (lost := min((partial / "unet").glob("*.safetensors"))).unlink()
    hub.add("org/both", folders / "both")
    hub.add("org/partial", partial)
    for source in (folders / "both", "org/both"):
        with pytest.raises(SetupError, match="has no bf16 files; valid: auto, fp16, plain"):
            opened(source, variant="bf16")
    for source in (partial, "org/partial"):
        with pytest.raises(SetupError, match=f"lacks unet/{lost.name}"):
            opened(source)
    assert not hub.weights_downloaded()


def test_config_files_alone_are_still_planned(folders, tmp_path):
    bare = shutil.copytree(
        folders / "whole", tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert sizes(opened(bare, variant="fp16")) == sizes(opened(folders / "plain"))
