import gc
import shutil

import pytest
import yaml

from models import demo
from models.check import released_wan, run
from models.check.report import ModelResult
from models.loading.checkpoint import Checkpoint
from tests.nvml import pretend_driver
from tests.released import released

QUICK = "--size", "32x32", "--frames", "5", "--steps", "2"
ON_CPU = {"gpus": {"text_encoder": 0, "denoiser": 0, "vae_decoder": 0}}


@pytest.fixture(autouse=True)
def contained(monkeypatch):
    import models.check.machine  # noqa: F401 - so that it is frozen too

    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gc.freeze()  # a check collects garbage after every stage
    yield
    gc.unfreeze()


@pytest.fixture
def config(tmp_path):
    def write(*models, **args):
        application = {"import_path": "reelserve.app:build", "args": {"models": models, "vlm": None} | args}
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": [application]}))
        return path

    return write


def test_the_table_has_the_machine_the_stages_and_the_errors(cli, config):
    result = cli("check", config({"source": "demo", **ON_CPU}), *QUICK)
    assert result.code == 0, result.out
    starts = [line.split(" ")[0] for line in result.out.splitlines()]
    assert {"driver", "torch", "attention", "demo:", "denoiser", "total", "latents", "pixels"} <= set(starts)
    assert "size 32x32x5, steps 2, device cpu, dtype fp32" in result.out


def test_the_configs_settings_apply_and_several_ranks_are_checked_as_one(cli, config):
    defaults = {
        "width": 48,
        "height": 16,
        "num_frames": 5,
        "steps": 3,
        "flow_shift": 9,
        "acceleration": "fast",
    }
    model = {"source": "demo", "dtype": "bf16", "attention": "_native_math", "cfg_parallel": 2, **ON_CPU}
    result = cli("check", config(model | {"defaults": defaults}), "--json")
    [checked] = result.json["models"]
    assert (result.code, result.json["passed"], checked["status"]) == (0, True, "ok")
    wanted = {"size": "48x16x5", "steps": 3, "dtype": "bf16", "attention": "_native_math"}
    assert wanted.items() <= checked["settings"].items()
    assert "2 ranks; it was checked on one" in checked["notes"][0] and "lossy" in checked["notes"][1]


def test_models_that_fail_do_not_hide_the_others(cli, config, tmp_path):
    damaged = shutil.copytree(demo.FOLDER, tmp_path / "damaged")
    (damaged / "text_encoder/model.safetensors").write_bytes(b"nothing")
    path = config(*({"source": str(source), **ON_CPU} for source in (tmp_path / "absent", damaged, "demo")))
    result = cli("check", path, "--json", *QUICK)
    assert [model["status"] for model in result.json["models"]] == ["failed", "failed", "ok"]
    assert "cannot load text_encoder" in result.json["models"][1]["failures"][0]
    assert (result.code, result.error) == (1, "error: failed: config, absent, damaged")
    only = cli("check", path, "--json", "--model", "demo", "--size", "33x32").json["models"]
    assert len(only) == 1 and "nearest valid: 32 or 48" in only[0]["failures"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--size", "big"], "WIDTHxHEIGHT"), (["--steps", "0"], "1 to 1000"), (["--model", "x"], "valid: demo")],
)
def test_bad_options_are_refused(cli, config, arguments, message):
    result = cli("check", config({"source": "demo"}), *arguments)
    assert result.code == 2 and message in result.error


def test_on_a_gpu_the_peaks_are_held_against_the_services_plan(cli, config, standin, monkeypatch):
    pretend_driver(monkeypatch, 80)
    result = cli("check", config({"source": "demo", "compile": False, "offload": "model"}), "--json", *QUICK)
    [checked] = result.json["models"]
    assert (result.code, checked["status"], checked["settings"]["dtype"]) == (0, "ok", "bf16"), checked
    assert all(s["peak_bytes"] and s["planned_bytes"] and s["offload"] == "model" for s in checked["stages"])


def test_random_weights_plan_the_default_model_with_no_network(cli, config, standin, monkeypatch):
    """Up to the point where its 14 GiB would be written."""
    pretend_driver(monkeypatch, 24)
    monkeypatch.setattr("deployments.planning.hardware._host_bytes", lambda: 64 * 2**30)
    monkeypatch.setattr("models.loading.checkpoint.hf_hub_download", None)
    seen = []

    def record(case, **options):
        seen.append(
            (case, options["random_weights"], Checkpoint.config(case.family.checkpoint, "transformer"))
        )
        return ModelResult(case.name)

    monkeypatch.setattr(run, "check_case", record)
    assert cli("check", config({"source": "auto"}), "--random-weights").code == 0
    [(case, random_weights, transformer)] = seen
    assert released_wan.HUB_ID.endswith(case.name) and random_weights and transformer["num_layers"] == 30
    assert (case.spec.width, case.spec.num_frames, case.spec.steps) == (832, 81, 4)
    assert all(options.device == "cuda" and options.budget for options in case.stage_options.values())


@pytest.mark.parametrize(
    "keys", [{"compile": True}, {"offload": "none", "gpus": {"text_encoder": 0}}], ids=["compile", "offload"]
)
def test_a_model_that_fits_only_sharded_is_checked_offloaded(
    cli, config, standin, monkeypatch, tmp_path, keys
):
    pretend_driver(monkeypatch, 24, 24, 24, 24)
    monkeypatch.setattr("deployments.planning.hardware._host_bytes", lambda: 128 * 2**30)
    monkeypatch.setattr("models.check.machine.check_machine", list)  # the stand-in has one GPU, and no NCCL
    seen = []
    monkeypatch.setattr(run, "check_case", lambda case, **_: seen.append(case) or ModelResult(case.name))
    source = str(released("Wan2.2-T2V-A14B-Diffusers", tmp_path))
    result = cli("check", config({"source": source, "sequence_parallel": 4, "shard_weights": True, **keys}))
    assert result.code == 0, result.out
    [case] = seen
    assert case.stage_options["denoiser"].offload == "sequential"
    assert "checked offloaded and uncompiled" in case.notes[-1]
