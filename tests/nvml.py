"""A stand-in for NVIDIA's management library, on a machine that has no driver."""

from types import SimpleNamespace

import pynvml


def nvml_functions(*gib, generation=8, cuda=13000):
    """Replacements for pynvml's functions, by name, for GPUs of these sizes."""
    return {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gib),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}{index}{index}-abc",
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(total=int(gib[index] * 2**30)),
        "nvmlDeviceGetCudaComputeCapability": lambda index: (generation, 0),
        "nvmlSystemGetCudaDriverVersion_v2": lambda: cuda,
        "nvmlSystemGetDriverVersion": lambda: "550.54" if cuda < 13000 else "580.65",
    }


def pretend_driver(monkeypatch, *gib, **details):
    for name, function in nvml_functions(*gib, **details).items():
        monkeypatch.setattr(pynvml, name, function)
