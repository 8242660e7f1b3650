import json
import subprocess
import sys

import psutil
import pynvml
import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from models.check import machine
from models.check.collectives import check_collectives
from tests.manual import ROOT
from tests.nvml import pretend_driver


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with no driver, no card, and a torch built for CUDA 13."""

    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def findings():
    return {finding.name: finding for finding in machine.check_machine()}


def failures():
    return {name: finding.detail for name, finding in findings().items() if finding.status == "failed"}


def test_no_gpu_is_no_failure(bare):
    assert not failures() and "the models run on the CPU" in findings()["torch"].detail


def test_a_card_without_a_driver_fails_unless_it_is_hidden(bare, tmp_path, monkeypatch):
    (card := tmp_path / "0000:01:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert "--gpus all" in failures()["driver"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not failures()


def test_an_old_driver_or_a_torch_without_cuda_is_named(bare, monkeypatch):
    pretend_driver(monkeypatch, 24, cuda=12040)
    assert failures() == {"driver": "550.54 is too old for CUDA 13.0; install 580 or later"}
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "install a CUDA build" in failures()["torch"]


def test_a_card_and_its_kernels_are_listed(standin, monkeypatch):
    pretend_driver(monkeypatch, 80)
    found = findings()
    assert {finding.status for name, finding in found.items() if name != "nccl"} == {"ok"}
    assert "capability 9.0, 80.0 of 80.0 GiB free" in found["gpu 0"].detail
    assert found["attention"].detail.startswith("agree: native, _native_flash")
    standin.limit = 40 * 2**30
    assert findings()["gpu 0"].status == "warning"


def test_a_kernel_with_wrong_values_fails(monkeypatch):
    name, kernels = AttentionBackendName("_native_flash"), _AttentionBackendRegistry._backends
    kernel = kernels[name]
    monkeypatch.setitem(kernels, name, lambda **given: kernel(**given) * 1.01)
    finding = machine.check_attention("cpu")
    assert (finding.status, finding.detail) == ("failed", "agree: native; give wrong values: _native_flash")


def test_ranks_exchange_checked_values():
    finding = check_collectives("cpu", 2)
    assert finding.status == "ok" and "among 2 ranks" in finding.detail


def test_ranks_that_hang_or_die_are_reported_and_ended(monkeypatch):
    before = psutil.Process().children()
    assert "did not finish an all-to-all in 0.1 s" in check_collectives("cpu", 2, timeout_s=0.1).detail
    monkeypatch.setenv("PYTHONHASHSEED", "wrong")  # so Python does not start
    assert "exited with 1" in check_collectives("cpu", 2).detail
    assert psutil.Process().children() == before


def test_the_core_runs_with_models_alone():
    script = (
        "import runpy, sys\n"
        "sys.modules.update(dict.fromkeys(['ray', 'fastapi', 'typer', 'av', 'deployments', 'reelserve']))\n"
        "runpy.run_module('models.check', run_name='__main__')"
    )
    arguments = ["demo", "--json", "--random-weights", "--size", "32x32", "--steps", "2", "--no-compile"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, cwd=ROOT, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()
    [model] = json.loads(done.stdout)["models"]
    assert (model["status"], model["settings"]["weights"], model["settings"]["steps"]) == ("ok", "random", 2)
