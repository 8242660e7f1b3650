import os
import shutil
import weakref
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

from models.demo import FOLDER
from models.errors import DeviceFailed, OutOfMemory, SetupError
from models.out_of_memory import use_expandable_segments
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


def test_missing_weights_are_named_when_loading_to_a_gpu(gpu, tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "copy")
    weights = folder / "transformer/diffusion_pytorch_model.safetensors"
    save_file({k: t for k, t in load_file(weights).items() if k != "proj_out.bias"}, folder / "fewer")
    (folder / "fewer").replace(weights)
    with pytest.raises(SetupError, match=r"transformer .* lacks 1 tensors .*proj_out\.bias"):
        load(folder, device="cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")
def test_an_unusable_gpu_is_explained():
    cause = "driver 580" if torch.version.cuda else "built without CUDA"
    with pytest.raises(SetupError, match=f"PyTorch cannot use: .*{cause}"):
        load(FOLDER, device="cuda")


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_are_on_unless_the_user_configures_the_allocator(own):
    theirs = {own: "max_split_size_mb:512"} if own else {}
    with mock.patch.dict(os.environ, theirs, clear=True):
        use_expandable_segments()
        assert dict(os.environ) == (theirs or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})


def _warm_up_with_the_second_rank_short_of_memory(mesh):
    def compiled(forward, **_):
        return mock.Mock(side_effect=torch.OutOfMemoryError) if mesh.sequence.rank == 1 else forward

    with mock.patch.object(torch, "compile", compiled):
        load(FOLDER, mesh, compile=None)


def test_one_rank_running_out_of_memory_in_warm_up_fails_start_up_at_once(ranks):
    """Like a replica, the fixture ends every rank when one fails. The first is then in a collective."""
    with pytest.raises(AssertionError, match="SetupError: a rank ran out of memory while warming up"):
        ranks.run((1, 2), _warm_up_with_the_second_rank_short_of_memory)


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
