"""Checks the driver, torch, the GPUs, the link between them and the attention kernels."""

import os
import platform
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from huggingface_hub.constants import HF_HUB_CACHE

from models.check.collectives import check_collectives
from models.check.measuring import free_host_bytes
from models.check.report import MachineResult, describe_error
from models.check.tolerances import relative_error
from models.loading.options import cores
from models.memory.stage import GIB

# The oldest NVIDIA driver for each major CUDA version that torch may be built with.
MIN_DRIVER = {11: 450, 12: 525, 13: 580}
PCI_DEVICES = Path("/sys/bus/pci/devices")
GPU_KERNELS = ("native", "_native_flash", "_native_efficient", "_native_cudnn", "flash", "_flash_3")
KERNEL_LIMITS = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.02}


def check_machine() -> list[MachineResult]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    driver = check_driver(gpus)
    findings = [check_host(), driver, check_torch(gpus, has_driver=driver.status == "ok")]
    findings += [_guarded(f"gpu {index}", check_gpu, index) for index in range(gpus)]
    if gpus > 1:
        findings.append(check_collectives("cuda", gpus))
    else:
        findings.append(MachineResult("nccl", "skipped", "it needs two GPUs"))
    return [*findings, _guarded("attention", check_attention, "cuda" if gpus else "cpu")]


def check_host() -> MachineResult:
    cache = Path(HF_HUB_CACHE)
    disk = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    return MachineResult(
        "host",
        "ok",
        f"{cores()} cores, {free_host_bytes() / GIB:.0f} GiB of memory free, "
        f"{disk / GIB:.0f} GiB of disk for models",
    )


def check_driver(gpus: int) -> MachineResult:
    """`gpus` is the number of GPUs that torch can use."""
    try:
        version = _driver_version()
    except Exception as error:  # pynvml may be absent too
        cause = f"NVML does not start ({describe_error(error)})"
        if gpus:
            return MachineResult("driver", "warning", f"{cause}; the service needs it to plan memory")
        if _has_nvidia_card() and not _gpus_hidden():
            fix = "install driver 580 or later, or start the container with --gpus all"
            return MachineResult("driver", "failed", f"this machine has an NVIDIA card, but {cause}; {fix}")
        return MachineResult("driver", "skipped", "there is no NVIDIA driver")
    least = MIN_DRIVER.get(int((torch.version.cuda or "0").split(".")[0]), 0)
    # A data-centre card with NVIDIA's compatibility package works on an older driver.
    if int(version.split(".")[0]) < least and not gpus:
        return MachineResult(
            "driver",
            "failed",
            f"{version} is too old for CUDA {torch.version.cuda}; install {least} or later",
        )
    return MachineResult("driver", "ok", version)


def check_torch(gpus: int, *, has_driver: bool) -> MachineResult:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    build = f"{torch.__version__} with {cuda}, on Python {platform.python_version()}"
    if gpus:
        return MachineResult("torch", "ok", build)
    if has_driver and not _gpus_hidden():
        fix = "check CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build"
        return MachineResult("torch", "failed", f"{build}, cannot use the driver's GPUs; {fix}")
    return MachineResult("torch", "ok", f"{build}; no GPU, so the models run on the CPU")


def check_gpu(index: int) -> MachineResult:
    card, name = torch.cuda.get_device_properties(index), f"gpu {index}"
    free, total = torch.cuda.mem_get_info(index)
    ones = torch.ones(8, 8, device=f"cuda:{index}")
    (ones @ ones).cpu()  # raises if this torch has no kernels for the card
    detail = (
        f"{card.name}, capability {card.major}.{card.minor}, {free / GIB:.1f} of {total / GIB:.1f} GiB free"
    )
    if total - free > max(1.5 * GIB, total / 10):
        return MachineResult(
            name, "warning", f"{detail}; the plan counts on all of it, so stop what is using it"
        )
    return MachineResult(name, "ok", detail if card.major >= 8 else f"{detail}; it has no bf16")


def check_attention(device: str) -> MachineResult:
    """Compares each attention backend with a float64 reference. An unavailable backend is not a failure."""
    dtype = torch.float32
    if device == "cuda":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    inputs = torch.randn(3, 1, 333, 2, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    q, k, v = inputs.double().transpose(2, 3)
    want = ((q @ k.mT / 128**0.5).softmax(-1) @ v).transpose(1, 2)
    agree: list[str] = []
    wrong: list[str] = []
    absent: list[str] = []
    for name in GPU_KERNELS if device == "cuda" else GPU_KERNELS[:2]:
        try:
            with attention_backend(name):
                error = relative_error(dispatch_attention_fn(*inputs.to(device)), want)
        except Exception:  # each backend's package raises its own classes
            absent.append(name)
        else:
            (agree if error <= KERNEL_LIMITS[dtype] else wrong).append(name)
    groups = {"agree": agree, "give wrong values": wrong, "do not run": absent}
    detail = "; ".join(f"{verdict}: {', '.join(names)}" for verdict, names in groups.items() if names)
    return MachineResult("attention", "failed" if wrong or "native" in absent else "ok", detail)


def _driver_version() -> str:
    import pynvml

    pynvml.nvmlInit()
    return str(pynvml.nvmlSystemGetDriverVersion())


def _has_nvidia_card() -> bool:
    """Looks on the PCI bus for an NVIDIA display controller, which is listed even without a driver."""
    return any(
        vendor.read_text().strip() == "0x10de" and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def _gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _guarded(name: str, check: Callable[..., MachineResult], *arguments: object) -> MachineResult:
    try:
        return check(*arguments)
    except Exception as error:
        return MachineResult(name, "failed", describe_error(error))
