"""`warm_sizes`, `cuda_graphs` and `hub_kernels` reach the denoiser, or are refused."""

import pytest

from deployments.planning.served_models import open_models
from deployments.settings.model import ModelSettings, check_gpu_settings, check_settings
from models.errors import SetupError
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from tests.released import released


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return find_family(Checkpoint.open(str(released("FLUX.1-schnell", tmp_path_factory.mktemp("flux")))))


def test_a_size_without_frames_has_the_default_requests():
    (model,) = open_models([ModelSettings(source="demo", warm_sizes=["32x64", "64x32x5"])], None)
    frames = model.card.defaults["num_frames"]
    assert model.load_options(on_gpu=True).warm_sizes == ((32, 64, frames), (64, 32, 5))


@pytest.mark.parametrize("sizes", [["64"], ["64x0"], ["64x64x1x1"], [64], ["64x64"] * 17])
def test_a_malformed_or_long_list_of_sizes_is_refused(sizes):
    with pytest.raises(ValueError, match="warm_sizes"):
        ModelSettings(warm_sizes=sizes)


@pytest.mark.parametrize(
    "keys",
    [
        {"offload": "model"},
        {"sequence_parallel": 2},
        {"ring_parallel": 2},
        {"lora_dir": "."},
        {"loras": {"a": {"source": "a"}}},
    ],
)
def test_cuda_graphs_refuse_what_a_replay_would_skip(flux, keys):
    check_settings(ModelSettings.model_validate(keys), flux.card)
    with pytest.raises(SetupError, match=f"cuda_graphs cannot be combined with {next(iter(keys))}"):
        check_settings(ModelSettings.model_validate(keys | {"cuda_graphs": True}), flux.card)


@pytest.mark.parametrize("key", ["cuda_graphs", "hub_kernels"])
def test_gpu_settings_are_refused_on_a_cpu(key):
    check_gpu_settings(ModelSettings(**{key: True}), on_gpu=True)
    with pytest.raises(SetupError, match=f"{key} needs a GPU"):
        check_gpu_settings(ModelSettings(**{key: True}), on_gpu=False)


def test_the_plan_counts_the_memory_that_graphs_keep(flux):
    plain = flux.memory("denoiser", LoadOptions(dtype="bf16"))
    graphed = flux.memory(
        "denoiser", LoadOptions(dtype="bf16", cuda_graphs=True, warm_sizes=((2048, 1024, 1),))
    )
    largest = flux.card.default_spec(width=2048, height=1024)
    assert graphed.weights - plain.weights == plain.activations(largest, 2, False)
