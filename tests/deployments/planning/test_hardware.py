"""What start-up makes of the driver, and of a machine whose GPUs cannot be used."""

import pynvml
import pytest

from deployments.planning import nvml as driver
from deployments.planning.hardware import NO_DRIVER, Node, this_node
from deployments.planning.service_plan import plan_service
from deployments.settings.service import read_settings
from models.errors import SetupError
from tests.nvml import pretend_driver
from tests.released import released

ON_CPU = {"text_encoder": 0, "denoiser": 0, "vae_decoder": 0}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return str(released("Wan2.2-TI2V-5B-Diffusers", tmp_path_factory.mktemp("wan")))


def served(node, source, **model):
    [(model, _)], _ = plan_service(
        read_settings({"models": [{"source": source, **model}], "vlm": None}), [node]
    )
    return model


@pytest.mark.parametrize(
    ("visible", "count", "gib"),
    [
        (None, 3, 8),
        ("1", 1, 80),
        ("2, 1", 2, 24),
        ("GPU-222", 1, 24),
        ("1,7,0", 1, 80),
        ("", 0, None),
        ("-1", 0, None),
    ],
)
def test_only_the_visible_gpus_count(monkeypatch, visible, count, gib):
    pretend_driver(monkeypatch, 8, 80, 24)
    found = driver.query_gpus(visible)
    assert (found.count, found.gib, found.fault) == (count, gib, None)


def test_this_node_goes_by_the_environment(monkeypatch):
    pretend_driver(monkeypatch, 8, 80)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert (this_node().gpus, this_node().gpu_gib) == (1, 80)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert "CUDA_VISIBLE_DEVICES=2 names no GPU" in this_node().gpu_fault


def test_an_old_driver_is_named(monkeypatch):
    pretend_driver(monkeypatch, 24, cuda=12040)
    assert (
        "550.54 runs CUDA 12, but torch is built for CUDA 13; install driver 580"
        in driver.query_gpus(None).fault
    )


@pytest.mark.parametrize(
    ("vendor", "kind", "faulty"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x030000", False)],
)
def test_a_card_without_its_driver_is_a_fault_and_no_card_is_not(monkeypatch, tmp_path, vendor, kind, faulty):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/vendor").write_text(f"{vendor}\n")
    (tmp_path / "0000:01:00.0/class").write_text(f"{kind}\n")
    monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert ("`--gpus all`" in (driver.query_gpus(None).fault or "")) == faulty
    assert driver.query_gpus("").fault is None


@pytest.mark.parametrize("host_gib", [8, 512])
@pytest.mark.parametrize("counted_by_ray", [0, 1])
def test_a_real_model_never_falls_to_the_cpu_unasked(wan, counted_by_ray, host_gib):
    node = Node("a", counted_by_ray, host_gib=host_gib, gpu_fault=NO_DRIVER)
    with pytest.raises(SetupError, match=r"no NVIDIA driver .* To run on the CPU, set gpus"):
        served(node, wan)


def test_the_cpu_is_used_when_asked_for_and_by_the_demo(wan):
    node = Node("a", 1, host_gib=512, gpu_fault=NO_DRIVER)
    assert served(node, wan, gpus=ON_CPU).stage_options["denoiser"].device == "cpu"
    assert "runs on the CPU because Ray counts a GPU" in served(node, "demo").reason


def test_gpus_before_ampere_get_fp16_and_refuse_bf16(wan):
    turing = Node("a", 1, 48, generation=7)
    model = served(turing, wan)
    assert {options.dtype for options in model.stage_options.values()} == {model.dtype} == {"fp16"}
    assert "fp16 because GPUs before Ampere" in model.reason
    for key in ("dtype", "vae_dtype"):
        with pytest.raises(SetupError, match=f"^{key}: bf16 needs an Ampere GPU"):
            served(turing, wan, **{key: "bf16"})
    assert served(Node("a", 1, 48, generation=8), wan).dtype == "bf16"
