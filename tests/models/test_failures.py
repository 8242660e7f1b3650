import shutil
import weakref

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

from models.demo import FOLDER
from models.errors import DeviceFailed, OutOfMemory, SetupError
from tests.models.parity import load


@pytest.fixture(scope="module")
def engine():
    return load(FOLDER).vae


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
    ],
)
def test_out_of_memory_frees_the_failed_calls_tensors(engine, error):
    held = []

    def work():
        activations = torch.zeros(8)
        held.append(weakref.ref(activations))
        raise error

    with pytest.raises(OutOfMemory), engine.running():
        work()
    assert held[0]() is None


def test_a_broken_device_is_told_apart_from_a_bad_request(engine):
    with pytest.raises(DeviceFailed, match="illegal memory access"), engine.running():
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


def test_missing_weights_are_named(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "copy")
    weights = folder / "text_encoder/model.safetensors"
    save_file({k: t for k, t in load_file(weights).items() if "final_layer_norm" not in k}, folder / "fewer")
    (folder / "fewer").replace(weights)
    with pytest.raises(SetupError, match=r"text_encoder .* lacks 1 tensors .*final_layer_norm"):
        load(folder)
    weights.unlink()
    with pytest.raises(SetupError, match="cannot load text_encoder"):
        load(folder)


def test_a_cached_hub_model_in_shards_starts_offline(tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--org--shapes"
    snapshot = shutil.copytree(FOLDER, repository / "snapshots" / commit)
    shutil.rmtree(snapshot / "transformer")
    transformer = WanTransformer3DModel.from_pretrained(FOLDER / "transformer")
    transformer.save_pretrained(snapshot / "transformer", max_shard_size="2MB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load("org/shapes").denoiser.loader.checkpoint.revision == commit
