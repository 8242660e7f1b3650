"""`lora_dir` and the four-step recipe, through the HTTP app on a tiny Wan2.2."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
import yaml
from safetensors.torch import load_file, save

from deployments.generation import service as generation
from deployments.planning.served_models import open_models
from deployments.settings.model import ModelSettings
from models.spec import Spec
from tests.http.calls import PROMPT, SMALL, completed, make_clip, submit
from tests.http.server import serving
from tests.models.parity import TOLERANCE, relative_error, run_stock
from tests.tiny.lora import merged_by_hand, wan_lora
from tests.tiny.wan import save_wan

INK, GLOW = (save(wan_lora(seed)[0]) for seed in (0, 1))


def recipe(root):
    """The manual's config, with our files in place of the released ones."""
    page = (Path(__file__).parents[2] / "docs/loras.md").read_text()
    (model,) = yaml.safe_load(re.search(r"in four steps\n.*?```yaml\n(.*?)```", page, re.DOTALL)[1])
    for lora, content in zip(model["loras"].values(), (INK, GLOW), strict=True):
        lora["source"] = str(root / "lightning")
        (file := root / "lightning" / lora["weight_name"]).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return model | {"source": str(root / "wan"), "name": "fast", "threads": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("loras")
    save_wan("2.2-t2v-a14b", root / "wan")
    return root


@pytest.fixture(scope="module")
def service(root):
    wan = {"source": str(root / "wan"), "lora_dir": str(root / "dir"), "lora_dir_gib": 0.001, "threads": 1}
    folders = {"data_dir": str(root / "data"), "step_dump_dir": str(root / "dumps")}
    with serving({"models": [wan, recipe(root)], "vlm": None, **folders}) as started:
        yield started


@pytest.fixture
def put(root):
    """Writes a file into a `lora_dir` that starts empty."""

    def write(name, content):
        (file := root / "dir" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return file

    shutil.rmtree(root / "dir", ignore_errors=True)
    return write


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def latents(service, root, **fields):
    clip = make_clip(service, **SMALL | {"steps": 4, "step_dump": True} | fields)
    return load_file(root / f"dumps/{clip['video_sha256']}.safetensors")["step_003"], clip["effective"]


def refusal(service, name, **fields):
    answer = service.http.post("/v1/clips", json={"prompt": PROMPT, **SMALL, "lora": {name: 1}, **fields})
    assert answer.status_code == 400, answer.text
    return answer.json()["error"]


def test_a_file_is_noticed_when_it_comes_changes_and_goes(service, root, put):
    plain, effective = latents(service, root)
    assert "lora_sha256" not in effective
    assert "configured: none" in refusal(service, "ink v1.5")
    results = []
    for content in (INK, GLOW):
        file = put("ink v1.5.safetensors", content)
        assert service.http.get("/v1/models/wan").json()["loras"] == ["ink v1.5"]
        result, effective = latents(service, root, lora={"ink v1.5": 0.5})
        assert (effective["lora"], effective["lora_sha256"]) == (
            {"ink v1.5": 0.5},
            {"ink v1.5": sha256(content)},
        )
        assert str(root) not in json.dumps(effective)
        results.append(result)
    assert min(relative_error(*results), relative_error(results[0], plain)) > 0.01
    file.unlink()
    assert "no lora 'ink v1.5'" in refusal(service, "ink v1.5")
    assert service.http.get("/v1/models").json()["data"][0]["loras"] == []
    assert torch.equal(latents(service, root)[0], plain)


def test_a_bad_file_fails_only_its_own_requests(service, root, put):
    put("ink.safetensors", INK)
    before, _ = latents(service, root, lora={"ink": 1})
    for content, cause in [
        (INK[:-100], "still being copied"),
        (b"", "not a safetensors file"),
        (b"<!doctype html><title>Log in</title>", "not a safetensors file"),
        (INK + bytes(2**21), "lora_dir_gib allows"),
        (save({"proj_out.weight": torch.ones(2)}), "no LoRA tensors"),
        (save({"blocks.9.diff_m": torch.ones(1, 6, 48)}), "blocks.9.diff_m"),
    ]:
        put("bad.safetensors", content)
        assert cause in refusal(service, "bad")
    assert torch.equal(latents(service, root, lora={"ink": 1})[0], before)


def test_names_are_never_paths(service, root, put):
    put("../outside.safetensors", INK)
    put("high/ink.safetensors", INK)
    put(".hidden.safetensors", INK)
    for name in ("../outside", str(root / "outside"), "high/ink", "./ink", "ink.safetensors", ".hidden", "*"):
        assert "has no lora" in refusal(service, name)


def test_experts_and_peft_folders(service, root, put):
    put("a_low_noise.safetensors", INK)
    put("low_poly.safetensors", INK)
    put("both/b.safetensors", INK)
    _, effective = latents(service, root, lora={"a_low_noise": 1, "low_poly": 1, "b": 1})
    assert effective["lora_experts"] == {"a_low_noise": "low", "low_poly": "high", "both/b": "both"}
    put("b.safetensors", INK)
    assert "twice" in refusal(service, "b")

    tensors = {
        k.replace("diffusion_model", "base_model.model"): t
        for k, t in wan_lora(0)[0].items()
        if ".head.lora" in k
    }
    put("peft/adapter_model.safetensors", save(tensors))
    assert "no adapter_config.json" in make_clip(service, **SMALL, lora={"peft": 1})["warnings"][0]
    want, _ = latents(service, root, lora={"peft": 0.5})
    put("peft/adapter_config.json", b'{"r": 2, "lora_alpha": 1}')
    assert torch.equal(latents(service, root, lora={"peft": 1})[0], want)


def test_a_file_replaced_after_the_request_was_accepted(service, put, monkeypatch):
    file, pin = put("late.safetensors", INK), generation.with_lora_files

    async def pin_then_replace(model, spec):
        pinned = await pin(model, spec)
        file.write_bytes(GLOW)
        return pinned

    monkeypatch.setattr(generation, "with_lora_files", pin_then_replace)
    assert make_clip(service, **SMALL, lora={"late": 1})["effective"]["lora_sha256"] == {"late": sha256(GLOW)}


def test_jobs_and_images(service, put):
    put("ink.safetensors", INK)
    job = completed(service, submit(service, lora={"ink": 1}))
    images = service.http.post(
        "/v1/images/generations",
        json={"prompt": PROMPT, "size": "32x32", "steps": 2, "n": 2, "lora": {"ink": 1}},
    )
    assert job["effective"]["lora_sha256"] == {"ink": sha256(INK)}
    assert (images.status_code, sha256(INK) in images.text) == (200, True)


def test_the_four_step_recipe_equals_the_experts_merged_by_hand(service, root, put):
    by_hand = merged_by_hand(
        root / "wan", root / "by_hand", transformer=wan_lora(0)[1], transformer_2=wan_lora(1)[1]
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5)
    stock, set_timesteps = (
        diffusers.WanPipeline.from_pretrained(by_hand, scheduler=scheduler),
        scheduler.set_timesteps,
    )
    scheduler.set_timesteps = lambda *_, **__: set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    steps, _ = run_stock(stock, Spec(PROMPT, 32, 32, 5, 16, 4, noise_seed=7), num_frames=5, guidance_scale=1)
    assert scheduler.timesteps.tolist() == pytest.approx([1000, 937.5, 833.3, 625], abs=0.1)

    sized = {key: value for key, value in SMALL.items() if key != "steps"}
    clip = make_clip(service, **sized, model="fast", step_dump=True)
    got = load_file(root / f"dumps/{clip['video_sha256']}.safetensors")["step_003"]
    assert relative_error(got, steps[-1]) < TOLERANCE
    assert (clip["effective"]["steps_run"], clip["warnings"]) == (4, [])
    listed = service.http.get("/v1/models/fast").json()
    assert (listed["loras"], listed["merged_loras"]) == ([], {"fast-high": 1, "fast-low": 1})
    assert "always on" in refusal(service, "fast-low", model="fast")

    put("high/pair.safetensors", INK)
    put("low/pair.safetensors", GLOW)
    paired, _ = latents(service, root, **service.args["models"][1]["defaults"], lora={"pair": 1})
    assert relative_error(paired, steps[-1]) < TOLERANCE


def test_all_loras_compile(root):
    def opened(**keys):
        return open_models([ModelSettings.model_validate({"source": str(root / "wan"), **keys})], None)[0]

    assert opened(loras={"a": {"source": "a", "merge": True}}).load_options(on_gpu=True).compile is None
    for keys in ({"loras": {"a": {"source": "a"}}}, {"lora_dir": str(root)}):
        assert opened(**keys).load_options(on_gpu=True).compile is None
        assert opened(**keys, compile=True).load_options(on_gpu=False).compile is True
    with pytest.raises(ValueError, match="strength needs merge"):
        opened(loras={"a": {"source": "a", "strength": 0.5}})
