"""`shard_weights` and `tensor_parallel` on a GPU, as the first rank of a fake process group."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from deployments.planning.hardware import Node
from deployments.planning.service_plan import plan_service
from models.engines.denoise import DenoiseEngine
from models.memory.layouts import denoiser_memory
from models.memory.stage import GIB
from models.parallel.fsdp import ShardedModel
from models.parallel.layout import ParallelLayout
from models.parallel.weight_shards import WeightShard, shardable_layers
from reelserve.config import application, read_config, settings_of
from tests.gpu import hollow_models
from tests.gpu.hollow_models import Counted, denoise
from tests.gpu.test_released_sizes import Comparison, open_released, options_of, request_of
from tests.released import released

PROFILES = Path(__file__).parents[2] / "cluster/profiles"


def counted(standin, family, options, mesh):
    """Checks the estimate of one rank against its count, and returns the count."""
    spec = request_of(family)
    spec, comparison = replace(spec, negative_prompt=spec.prompt), Comparison(standin, family)
    text, memory = comparison.text(spec), denoiser_memory(family, options, mesh.layout)
    standin.reset()
    stage = Counted(standin, lambda: DenoiseEngine(family, replace(options, compile=False), mesh))
    loading = standin.peak
    count = stage.peak_of(partial(denoise, spec=spec, text=text))[1]
    comparison.add("weights", spec, memory.weights, stage.weights)
    comparison.add("denoiser", spec, memory.peak(spec), count)
    assert comparison.misses == []
    return count, loading / stage.weights


@pytest.mark.parametrize(("profile", "gpus", "gib"), [("4-small-gpus", 4, 23), ("magi2-sharded", 8, 79)])
def test_a_profile_fits_with_all_its_gpus_denoising(
    standin, monkeypatch, first_rank, tmp_path, profile, gpus, gib
):
    config = read_config(PROFILES / f"{profile}.yaml")
    [entry] = application(config)["args"]["models"]
    if is_wan := "Wan" in entry["source"]:
        entry["source"] = str(released(Path(entry["source"]).name, tmp_path))
    [(model, _)], _ = plan_service(settings_of(config), [Node("a", gpus, gib)])
    options = model.stage_options["denoiser"]
    assert (model.layout.ranks, options.offload) == (gpus, "none")
    hollow_models.install(monkeypatch, standin)
    if not is_wan:
        hollow_models.install_magi2(monkeypatch)
    count, while_loading = counted(standin, model.family, options, first_rank(model.layout))
    print(f"{profile}: budget {options.budget.bytes / GIB:.2f} GiB, loading peak {while_loading:.3f}x")
    assert count <= options.budget.bytes
    assert while_loading < 1.02 or not is_wan  # MAGI-2's hollow weights do not come through its loader


def test_the_estimate_for_tensor_parallelism(standin, monkeypatch, first_rank, tmp_path):
    hollow_models.install(monkeypatch, standin)
    family = open_released("FLUX.1-dev", tmp_path)
    _, while_loading = counted(standin, family, options_of(family), first_rank(ParallelLayout(tensor=4)))
    assert while_loading < 1.02


@pytest.mark.parametrize("offloaded", [False, True])
def test_blocks_are_gathered_and_freed_on_the_gpu(gpu, first_rank, offloaded):
    """A fake all-gather repeats this rank's shard, so each weight is made of two equal halves."""
    device, axis = torch.device("cuda", 0), first_rank(ParallelLayout(cfg=2, shard_weights=True)).shard
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(8))).requires_grad_(
        False
    )
    for layer in model:
        layer.weight[256:] = layer.weight[:256]
    x, block = torch.randn(4, 512).to(device), model[0].weight.nbytes
    want, before = copy.deepcopy(model).to(device)(x), gpu.allocated()
    for layer in shardable_layers(model).values():
        WeightShard(
            layer, layer.weight, torch.float32, axis, torch.device("cpu") if offloaded else device, device
        )
    sharded = ShardedModel(model, axis, device, torch.cuda.Stream(device) if offloaded else None)
    sharded.keep_resident(block)
    during = []
    model[3].register_forward_hook(lambda *_: during.append(gpu.allocated()))
    for _ in range(2):
        assert torch.equal(model(x), want)
    held = block if offloaded else 4 * block
    assert (gpu.allocated() - before) / block == pytest.approx(held / block, abs=0.05)
    assert (during[1] - before - held) / block == pytest.approx(2, abs=0.05)  # this block and the next
    assert sharded.bytes_uploaded == (7 * block if offloaded else 0)
