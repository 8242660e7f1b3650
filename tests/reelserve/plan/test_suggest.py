import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from models import demo
from reelserve.launch import serve_config
from tests.released import CONFIGS, released

A14B, WAN, FLUX = "Wan2.2-T2V-A14B-Diffusers", "Wan2.1-T2V-1.3B-Diffusers", "FLUX.1-dev"
DEGREES = ("cfg_parallel", "sequence_parallel", "ring_parallel", "tensor_parallel")
RANKINGS = ("shortest_wait", "most_per_hour")


def entry(source, **keys):
    return {"source": str(released(source, ".").resolve()) if source in CONFIGS else source, **keys}


@pytest.fixture
def plan(cli):
    def command(models, options, blocks=None, **args):
        config = serve_config({"models": models, "vlm": None} | args, blocks)
        Path("config.yaml").write_text(yaml.safe_dump(config))
        return cli("plan", "config.yaml", *options.split())

    return command


@pytest.fixture
def suggest(plan):
    def command(model, gpus, gib, options="", **args):
        result = plan([model], f"--gpus {gpus} --gpu-memory {gib} --suggest --json {options}", **args)
        assert result.code == 0, result.error
        return result.json

    return command


def degrees(suggestion):
    return tuple(suggestion["keys"][key] for key in DEGREES)


def test_the_printed_keys_can_be_pasted_and_start_as_promised(plan):
    model, machine = entry(WAN), "--gpus 4 --gpu-memory 48"
    scaling = {"min_replicas": 1, "initial_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 3}
    blocks, vlm = [{"name": "Denoiser", "autoscaling_config": scaling}], {"source": "demo-vlm"}
    out = plan([model], f"{machine} --suggest --top 1", blocks, vlm=vlm).out
    assert "from a model, not a measurement" in out and "--tflops 500" in out
    pasted = [yaml.safe_load(text) for text in re.findall(r"^# .*\n((?:[^#\n].*\n)+)", out, re.MULTILINE)]
    quickest, quickest_blocks, busiest, vlm_keys, busiest_blocks = pasted
    assert busiest_blocks[0]["autoscaling_config"] == {
        "min_replicas": 4,
        "max_replicas": 4,
        "target_ongoing_requests": 3,
    }
    for keys, changed, blocks in ((quickest, {}, quickest_blocks), (busiest, vlm_keys, busiest_blocks)):
        result = plan([model | keys], f"{machine} --json", blocks, vlm=vlm | changed)
        assert result.code == 0
        assert len({p["device"] for p in result.json["processes"] if p["deployment"] == "Denoiser"}) == 4


def test_the_rankings_are_in_order_and_a_short_list_is_the_start_of_the_whole_one(suggest):
    whole, short = (suggest(entry(WAN), 3, 24, f"--top {top}") for top in (50, 2))
    waits = [each["wait_seconds"] for each in whole["shortest_wait"]]
    rates = [each["per_hour"] for each in whole["most_per_hour"]]
    assert waits == sorted(waits) and rates == sorted(rates, reverse=True)
    assert [short[name] for name in RANKINGS] == [whole[name][:2] for name in RANKINGS]
    assert {degrees(each) for each in whole["shortest_wait"]} == {
        (1, 1, 1, 1),
        (2, 1, 1, 1),
        (1, 2, 1, 1),
        (1, 3, 1, 1),
        (1, 1, 2, 1),
        (1, 1, 3, 1),
        (1, 1, 1, 2),
    }
    for each in whole["most_per_hour"]:
        assert each["per_hour"] == pytest.approx(3600 * each["replicas"] / each["wait_seconds"])


def test_a_model_larger_than_a_card_is_divided_and_is_refused_on_one(plan, suggest):
    model = entry(A14B, offload="none", gpus={"text_encoder": 0, "vae_decoder": 0})
    found = suggest(model, 4, 24, "--top 50")["shortest_wait"]
    assert found[0]["keys"]["shard_weights"] and found[0]["step"]["bytes_in_node"] > 20e9
    assert all(each["keys"]["shard_weights"] or degrees(each)[3] == 4 for each in found)
    assert all(each["ranks"] == 4 and each["peak_gib"] < 24 and "gpus" not in each["keys"] for each in found)
    error = plan([model], "--gpus 1 --gpu-memory 24 --suggest").error
    assert "no layout of Wan2.2-T2V-A14B-Diffusers fits" in error and "Denoiser needs" in error


def test_a_model_that_cannot_split_its_tokens_gets_ranks_for_its_shards_or_offload(suggest):
    model = entry("stable-diffusion-3.5-large", gpus={"text_encoder": 0})
    slow, fast = (suggest(model, 4, 16, f"--host-link-speed {speed}")["shortest_wait"] for speed in (1, 25))
    assert [(each["keys"]["shard_weights"], each["offload"]["denoiser"]) for each in (*slow, *fast)] == [
        (2, "none"),
        (False, "sequential"),
    ]


def test_host_memory_limits_the_replicas_that_offload(suggest):
    model = entry(A14B, offload="sequential", cfg_parallel=2)
    free, limited = (suggest(model, 2, 24, f"--top 1 {option}") for option in ("", "--host-memory 100"))
    assert free["most_per_hour"][0]["replicas"] == 2 and "--host-memory" in free["notes"][-1]
    assert free["most_per_hour"][0]["host_gib"] > 100 > limited["most_per_hour"][0]["host_gib"] > 50
    assert limited["most_per_hour"][0]["replicas"] == 1 and len(limited["notes"]) == 1


def test_a_slow_network_keeps_the_tokens_of_a_branch_on_one_node(suggest):
    fast, slow = (suggest(entry(WAN), "2,2,2,2", 48, f"--top 1 --network-speed {s}") for s in (100, 0.1))
    assert [found["shortest_wait"][0]["ranks"] for found in (fast, slow)] == [8, 4]
    assert slow["shortest_wait"][0]["keys"]["cfg_parallel"] == 2


def test_no_group_that_needs_fast_links_is_suggested_across_nodes(suggest):
    found = suggest(entry(WAN, defaults={"guidance_scale": 1}), "3,3", 48, "--top 50")["shortest_wait"]
    assert {degrees(each) for each in found if each["ranks"] > 3} == {(1, 3, 2, 1), (1, 1, 6, 1)}


def test_a_layout_in_the_config_is_replaced_even_if_it_is_invalid(suggest):
    model = entry("demo", shard_weights=True, defaults={"acceleration": "fast"})
    found = suggest(model, 1, 24)
    assert [each["keys"]["shard_weights"] for each in found["shortest_wait"]] == [False]
    assert "acceleration: fast skips some" in found["notes"][-1]


def test_the_other_keys_rule_layouts_out(suggest):
    unguided = suggest(entry(WAN, defaults={"guidance_scale": 1, "num_frames": 5}), 2, 48, "--top 50")
    assert unguided["request"]["num_frames"] == 5
    assert {degrees(each)[0] for each in unguided["shortest_wait"]} == {1}
    graphed = suggest(entry("sdxl-turbo", cuda_graphs=True), 2, 48, "--top 50")
    assert [degrees(each) for each in graphed["shortest_wait"]] == [(1, 1, 1, 1)]


def test_one_of_several_models_gets_the_gpus_that_the_others_leave(plan):
    models = [entry(WAN, name="a", cfg_parallel=2), entry(WAN, name="b")]
    options = "--gpus 5 --gpu-memory 80 --suggest --json --top 1"
    assert "several models, so give --model; valid: a, b" in plan(models, options).error
    assert "there is no model 'c'" in plan(models, f"{options} --model c").error
    assert "there is no model ''" in plan(models, f"{options} --model=").error
    best = plan(models, f"{options} --model b").json["shortest_wait"][0]
    assert best["ranks"] == 3 and best["deployment"] == {"name": "Denoiser-b", "num_replicas": 1}


def test_nodes_that_are_still_to_come_are_held_to_their_memory_too(suggest):
    found = suggest(entry(FLUX, offload="none"), "2,2", 20, "--top 50", wait_for_resources=True)
    assert all(each["ranks"] > 1 and each["peak_gib"] < 20 for each in found["shortest_wait"])


def test_a_model_whose_shapes_are_unknown_is_not_guessed_at(plan):
    shutil.copytree(demo.FOLDER, "other")
    Path("other/transformer/diffusion_pytorch_model.safetensors").unlink()
    index = json.loads(Path("other/model_index.json").read_text())
    Path("other/model_index.json").write_text(json.dumps(index | {"transformer": ["diffusers", "Unheard"]}))
    result = plan([entry("./other")], "--gpus 2 --gpu-memory 24 --suggest")
    assert result.code == 2 and "cannot count the work of other: its config files" in result.error


@pytest.mark.parametrize(
    ("options", "keys", "words"),
    [
        *(
            (f"--gpus 1 {flag} 5", {}, f"{flag} needs --suggest")
            for flag in (
                "--tflops",
                "--link-speed",
                "--network-speed",
                "--host-link-speed",
                "--top",
                "--model",
            )
        ),
        ("--suggest --gpus 0", {}, "needs GPUs"),
        ("--suggest --gpus 2", {}, "give --gpu-memory"),
        ("--suggest --gpus 2 --gpu-memory 24", {"gpus": {"denoiser": 0}}, "has gpus.denoiser: 0"),
        ("--suggest --gpus 2 --link-speed nan", {}, "--link-speed"),
        ("--suggest --gpus 2 --tflops 0", {}, "--tflops"),
        ("--suggest --gpus 2 --top 51", {}, "--top"),
    ],
)
def test_refusals(plan, options, keys, words):
    result = plan([entry("demo", **keys)], options)
    assert result.code == 2 and words in result.error
