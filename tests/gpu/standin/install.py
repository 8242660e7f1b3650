"""Puts the stand-in in place, and takes it away again."""

import contextlib
import sys
import threading
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode

from tests.gpu.standin import api, dispatch, kernels, state, streams

# These cache what they learn about the machine.
_PROBING_MODULES = (
    "accelerate.utils.environment",
    "accelerate.utils.imports",
    "diffusers.utils.torch_utils",
    "torch._dynamo.device_interface",
    "torch.utils._triton",
    "torchao.utils",
    "transformers.utils.import_utils",
)
_PROBE_WORDS = (
    "cuda",
    "gpu",
    "device",
    "triton",
    "bf16",
    "fp16",
    "tf32",
    "fp8",
    "flash",
    "accelerator",
    "sm_",
)


@contextlib.contextmanager
def standin_gpu(capability=(9, 0), memory=80 * 2**30):
    """Makes `cuda:0` work in this thread and in those started inside the block, and yields its counters."""
    if state.device is not None:
        raise RuntimeError("The stand-in is already installed; set the fields of the one you have.")
    _import_what_probes_on_import()
    # A device guard that does nothing, as FakeTensorMode sets. It stays set, but CPU work never uses it.
    torch._C._ensureCUDADeviceGuardSet()
    with contextlib.ExitStack() as undo:
        state.device = state.Device(capability, memory, limit=memory)
        undo.callback(setattr, state, "device", None)
        undo.callback(streams.forget)
        _forget_probes()
        undo.callback(_forget_probes)
        for owner, name, value in api.replacements():
            undo.enter_context(mock.patch.object(owner, name, value))
        undo.enter_context(_in_new_threads())
        undo.enter_context(_whole_attention())
        undo.enter_context(_tensors_start_on_the_host())
        # Otherwise batch_norm and grid_sample turn into cuDNN operators, which have no CPU kernel.
        undo.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        undo.enter_context(dispatch.Mode())
        yield state.device


def _import_what_probes_on_import():
    import torch._dynamo
    import torch.utils._device

    # These cache torch's functions by identity, so they must see the originals.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    torch.overrides.get_ignored_functions()
    torch.utils._device._device_constructors()
    with contextlib.suppress(ImportError):
        import torchao.quantization  # noqa: F401


def _forget_probes():
    for module in filter(None, map(sys.modules.get, _PROBING_MODULES)):
        members = list(vars(module).items())
        members += [each for _, cls in members if isinstance(cls, type) for each in vars(cls).items()]
        for name, value in members:
            if any(word in name for word in _PROBE_WORDS):
                while callable(value):  # the cache may be under other decorators
                    if hasattr(value, "cache_clear"):
                        value.cache_clear()
                    value = getattr(value, "__wrapped__", None)


@contextlib.contextmanager
def _tensors_start_on_the_host():
    """Makes `torch.tensor(data, device="cuda")` build a CPU tensor and move it where the mode can see."""
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)


def _in_new_threads():
    """A dispatch mode belongs to one thread. `with Mode()` would also set flags that all threads share."""
    start = threading.Thread._bootstrap_inner

    def start_with_mode(thread):
        _push_mode(dispatch.Mode())
        try:
            with _tensors_start_on_the_host():
                start(thread)
        finally:
            _pop_mode()

    return mock.patch.object(threading.Thread, "_bootstrap_inner", start_with_mode)


@contextlib.contextmanager
def _whole_attention():
    """torch asks the driver which attention kernel to use before any mode sees the call, so get in first."""

    def attention(*args, **kwargs):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return dispatch.run(kernels.SDPA.default, args, kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl("scaled_dot_product_attention", attention, "AutogradCUDA")
        yield
