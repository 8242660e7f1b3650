"""Asks NVIDIA's driver about this machine's GPUs, through NVML, because torch is slow to import."""

import contextlib
import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

PCI_DEVICES = Path("/sys/bus/pci/devices")  # a container sees these even without its GPUs
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_MIN_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


@dataclass(frozen=True)
class Gpus:
    """The GPUs that this process may use."""

    count: int = 0
    gib: float | None = None  # of the smallest; 0 if it shares the host's memory or hides its size
    generation: int | None = None  # the oldest one's major compute capability; Ampere is 8
    fault: str | None = None  # why the machine's GPUs cannot be used


def query_gpus(visible: str | None) -> Gpus:
    """`visible` is the value of CUDA_VISIBLE_DEVICES."""
    if visible is not None and not visible_devices(visible):
        return Gpus()
    try:
        pynvml.nvmlInit()
        handles = _handles(visible)
        if not handles:
            return Gpus(fault=visible and f"CUDA_VISIBLE_DEVICES={visible} names no GPU of this machine")
        if fault := _torch_fault():
            return Gpus(fault=fault)
    except pynvml.NVMLError as error:
        if not _has_nvidia_card():
            return Gpus()
        return Gpus(
            fault=f"this machine has an NVIDIA GPU, but its driver does not answer ({error}); "
            "install driver 580 or later, and give a container `--gpus all`"
        )
    gib, generation = 0.0, None
    with contextlib.suppress(pynvml.NVMLError):
        gib = min(pynvml.nvmlDeviceGetMemoryInfo(handle).total for handle in handles) / 2**30
    with contextlib.suppress(pynvml.NVMLError):  # a MIG slice does not tell
        generation = min(pynvml.nvmlDeviceGetCudaComputeCapability(handle)[0] for handle in handles)
    return Gpus(len(handles), gib, generation)


def visible_devices(visible: str) -> list[str]:
    """The indices or UUIDs in CUDA_VISIBLE_DEVICES. As in CUDA, an empty or negative entry ends the list."""
    names = []
    for name in map(str.strip, visible.split(",")):
        if not name or name.startswith("-"):
            break
        names.append(name)
    return names


def _handles(visible: str | None) -> list[Any]:
    every = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if visible is None:
        return every
    handles = []
    for name in visible_devices(visible):
        if name.startswith("MIG-"):
            found = [pynvml.nvmlDeviceGetHandleByUUID(name)]
        elif name.isdigit():
            found = every[int(name) :][:1]
        else:  # CUDA takes the start of a UUID too
            found = [handle for handle in every if pynvml.nvmlDeviceGetUUID(handle).startswith(name)]
        if not found:
            break
        handles += found[:1]
    return handles


def _torch_fault() -> str | None:
    package = importlib.util.find_spec("torch")
    assert package and package.origin
    built_for = runpy.run_path(str(Path(package.origin).with_name("version.py")))["cuda"]
    if built_for is None:
        return "this machine has a GPU, but its torch is built without CUDA; install a CUDA build"
    needed, offered = int(built_for.partition(".")[0]), pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
    if offered >= needed:
        return None
    return (
        f"the NVIDIA driver {pynvml.nvmlSystemGetDriverVersion()} runs CUDA {offered}, but torch is built "
        f"for CUDA {needed}; install driver {_MIN_DRIVER.get(needed, 580)} or later"
    )


def _has_nvidia_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in PCI_DEVICES.glob("*")
    )
