import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file, save_file

from models import demo
from models.loading.checkpoint import Checkpoint
from models.loading.weight_sizes import component_bytes
from reelserve.launch import serve_config
from reelserve.ports import free_port
from tests.nvml import pretend_driver
from tests.released import released
from tests.tiny import original_names
from tests.tiny.weight_files import write

DIT = "transformer/diffusion_pytorch_model.safetensors"


def parameters(component):
    [file] = (demo.FOLDER / component).glob("*.safetensors")
    return sum(tensor.size for tensor in load_file(file).values())


@pytest.fixture
def plan(cli):
    def command(*options, blocks=None, args=None, **model):
        config = serve_config({"models": [{"source": "demo"} | model], "vlm": None} | (args or {}), blocks)
        Path("config.yaml").write_text(yaml.safe_dump(config))
        return cli("plan", "config.yaml", *options)

    return command


def column(result, name):
    return {process["name"]: process[name] for process in result.json["processes"]}


def test_weights_are_counted_in_the_dtype_that_each_component_loads_in(plan):
    result = plan("--gpus", 1, "--gpu-memory", 24, "--json")
    sizes = [2 * parameters("text_encoder"), 2 * parameters("transformer"), 4 * parameters("vae")]
    assert [weights["bytes"] for weights in column(result, "weights").values()] == sizes
    assert result.json["gpus"][0]["weights"] == {"bytes": sum(sizes), "bound": ""}
    on_cpu = plan("--gpus", 0, "--json")
    assert set(column(on_cpu, "device").values()) == {"cpu"}
    assert column(on_cpu, "weights")["Denoiser"]["bytes"] == 4 * parameters("transformer")
    assert not sys.modules["ray"].is_initialized()


def test_a_replaced_component_is_sized_from_its_file_or_refused(plan):
    state = {key: torch.from_numpy(array) for key, array in load_file(demo.FOLDER / DIT).items()}
    write(Path("demo.gguf"), original_names.wan(state), "Q8_0")
    result = plan("--gpus", 0, "--json", components={"transformer": "demo.gguf"})
    assert column(result, "weights")["Denoiser"]["bytes"] == sum(
        tensor.n_bytes for tensor in gguf.GGUFReader("demo.gguf").tensors
    )
    assert "for another model" in plan("--gpus", 0, components={"vae": "demo.gguf"}).error


def test_shards_are_summed_and_integers_keep_their_size(tmp_path):
    (tmp_path / "unet").mkdir()
    save_file({"a": np.zeros(10, np.float32)}, tmp_path / "unet/1.safetensors")
    save_file({"b": np.zeros(3, np.int64), "c": np.zeros(5, np.float16)}, tmp_path / "unet/2.safetensors")
    index = '{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}}'
    (tmp_path / "unet/diffusion_pytorch_model.safetensors.index.json").write_text(index)
    sizes = [component_bytes(Checkpoint(str(tmp_path)), "unet", dtype) for dtype in ("bf16", "fp32", "auto")]
    assert sizes == [54, 84, 74]
    (tmp_path / "unet/2.safetensors").write_bytes(b"cut")
    assert component_bytes(Checkpoint(str(tmp_path)), "unet", "bf16") is None


def test_config_files_stand_in_for_missing_weights_and_what_cannot_be_known_is_not_guessed(plan):
    shutil.copytree(demo.FOLDER, "partial")
    Path("partial", DIT).unlink()
    whole, partial = (plan("--gpus", 1, "--json", source=path) for path in (str(demo.FOLDER), "./partial"))
    assert column(partial, "peak_gib") == column(whole, "peak_gib")
    for name in ("config.json", "model.safetensors"):
        Path("partial/text_encoder", name).unlink()
    lines = plan("--gpus", 1, source="./partial").out.splitlines()
    assert next(line for line in lines if line.startswith("TextEncoder")).split()[-2:] == ["unknown"] * 2
    total = next(line for line in lines if line.startswith("gpu 0"))
    assert "at least" in total and total.split()[-1] == "unknown"
    assert "give --gpu-memory" in plan("--gpus", 1, source="auto").error
    assert column(plan("--gpus", 1, "--json", args={"vlm": {}}), "model")["Vlm"] == "unknown"
    assert column(plan("--gpus", 1, "--json", quant="int8"), "weights")["Denoiser"]["bound"] == "at most"


def test_ranks_keep_together_and_the_other_stages_take_the_spare_gpu(plan):
    devices = column(plan("--gpus", "1,3", "--json", cfg_parallel=2), "device")
    assert devices == {
        "TextEncoder": "node 0 gpu 0",
        "Denoiser rank 0": "node 1 gpu 0",
        "Denoiser rank 1": "node 1 gpu 1",
        "VaeDecoder": "node 0 gpu 0",
    }


def test_serves_own_blocks_count(plan):
    two = [{"name": "Denoiser", "autoscaling_config": {"min_replicas": 2, "max_replicas": 2}}]
    devices = column(plan("--gpus", 3, "--json", blocks=two), "device")
    assert len({devices[name] for name in ("Denoiser #1", "Denoiser #2", "VaeDecoder")}) == 3
    assert "no GPU has room for Denoiser #2" in plan("--gpus", 1, blocks=two).error
    later = plan("--gpus", 1, blocks=two, args={"wait_for_resources": True})
    assert later.code == 0 and "wait for more nodes" in later.out
    replaced = [{"name": "VaeDecoder", "ray_actor_options": {"num_cpus": 1}}]
    assert column(plan("--gpus", 1, "--json", blocks=replaced), "device")["VaeDecoder"] == "cpu"


def test_what_overflows_a_gpu_or_the_host_fails_the_plan_and_is_still_shown(plan):
    source, card = str(released("Wan2.2-TI2V-5B-Diffusers", ".").resolve()), ("--gpus", 1, "--gpu-memory", 24)
    result = plan(*card, "--json", source=source, offload="none")
    assert result.code == 2 and "It would fit with offload: auto" in result.error
    assert (
        result.json["problems"] and result.json["gpus"][0]["peak_gib"] > result.json["gpus"][0]["gib"] == 24
    )
    result = plan(*card, "--json", source=source)
    assert (
        result.code == 0
        and max(column(result, "peak_gib").values()) <= result.json["gpus"][0]["peak_gib"] < 24
    )
    assert plan(*card, source=source, offload="sequential").code == 0
    assert "host memory" in plan(*card, "--host-memory", 8, source=source).error


def test_up_refuses_replicas_that_do_not_fit_before_it_starts_ray(cli, monkeypatch):
    pretend_driver(monkeypatch, 24, 24, 24, 24)
    model = {"source": str(released("Wan2.2-T2V-A14B-Diffusers", ".").resolve())}
    monkeypatch.setattr("deployments.planning.hardware._host_bytes", lambda: 100 * 2**30)
    config = serve_config({"models": [model], "vlm": None}, [{"name": "Denoiser", "num_replicas": 3}])
    Path("config.yaml").write_text(yaml.safe_dump(config))
    assert "lower the replicas" in cli("up", "config.yaml", "--port", free_port()).error


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cfg_parallel": 2}, "needs 2 GPUs"),
        ({"sequence_parallel": 7}, "sequence_parallel: 7 does not suit"),
        ({"cfg_paralel": 1}, "did you mean cfg_parallel?"),
        ({"defaults": {"width": 65}}, "width"),
        ({"blocks": [{"name": "Denoisr"}]}, "there is no Denoisr; valid: TextEncoder, Denoiser"),
        ({"blocks": [{"name": "Denoiser", "num_replica": 2}]}, "unknown key Denoiser.num_replica"),
        ({"blocks": [{"name": "Denoiser", "autoscaling_config": {"max_replica": 2}}]}, "max_replica"),
        ({"blocks": [{"name": "Denoiser", "autoscaling_config": {"min_replicas": 3}}]}, "max_replicas"),
    ],
)
def test_what_would_stop_the_start_up_fails_the_plan(plan, change, words):
    result = plan("--gpus", 1, **change)
    assert result.code == 2 and words in result.error


def test_the_parallel_keys_show_in_the_ranks_their_nodes_and_their_weights(plan):
    source, machine = str(released("Wan2.1-T2V-14B-Diffusers", ".").resolve()), ("--gpus", "4,4")
    keys = {"source": source, "sequence_parallel": 2, "ring_parallel": 2}
    whole, split, sharded = (
        plan(*machine, "--gpu-memory", 80, "--json", **keys, **more)
        for more in (
            {"cfg_parallel": 2},
            {"tensor_parallel": 2},
            {"tensor_parallel": 2, "shard_weights": True},
        )
    )
    sizes = [column(result, "weights")["Denoiser rank 7"]["bytes"] for result in (whole, split, sharded)]
    assert [size / sizes[0] for size in sizes] == pytest.approx([1, 1 / 2, 1 / 4], abs=0.03)
    devices = column(sharded, "device")
    assert [devices[f"Denoiser rank {rank}"][:6] for rank in range(8)] == ["node 0"] * 4 + ["node 1"] * 4
    degrees = {"cfg_parallel": 1, "sequence_parallel": 2, "ring_parallel": 2, "tensor_parallel": 2}
    assert sharded.json["parallel"] == {"Denoiser": degrees | {"shard_weights": True}}
    assert (
        "A Denoiser replica has 8 ranks: sequence_parallel 2 x ring_parallel 2 x tensor_parallel 2, "
        "and every 4 share one copy of the weights"
    ) in sharded.json["notes"]
