"""The stand-in's versions of `torch.cuda` and of the few other functions that get past a dispatch mode."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from tests.gpu.standin import graphs, memory, rules, state, streams
from tests.gpu.standin.state import CUDA

NAME = "Stand-in (no GPU)"


class _Selected(contextlib.nullcontext):
    def __init__(self, device):
        super().__init__()


def _nothing(*_, **__):
    pass


def _properties(device=None):
    major, minor = state.device.capability
    return SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=state.device.memory, multi_processor_count=1
    )


def _mem_get_info(device=None):
    """A lowered `limit` looks like another process that holds the rest."""
    gpu = state.device
    return int(max(min(gpu.limit, gpu.memory) - gpu.live, 0)), gpu.memory


def _set_fraction(fraction, device=None):
    state.device.limit = int(fraction * state.device.memory)


def _reset_peak(device=None):
    state.device.peak = state.device.live


def _seed(seed):
    torch.default_generator.manual_seed(seed)


# There is no caching allocator, so reserved memory is allocated memory.
_ACCELERATOR = {
    "device_count": lambda: 1,
    "synchronize": streams.synchronize,
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "empty_cache": lambda: state.device.emptied_at.append(state.device.live),
    "memory_allocated": lambda device=None: state.device.live,
    "memory_reserved": lambda device=None: state.device.live,
    "max_memory_allocated": lambda device=None: state.device.peak,
    "max_memory_reserved": lambda device=None: state.device.peak,
    "reset_peak_memory_stats": _reset_peak,
}
_CUDA = _ACCELERATOR | {
    "_lazy_init": _nothing,
    "init": _nothing,
    "is_available": lambda: True,
    "current_device": lambda: 0,
    "set_device": _nothing,
    "device": _Selected,
    "get_device_name": lambda device=None: NAME,
    "get_device_capability": lambda device=None: state.device.capability,
    "get_device_properties": _properties,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or _properties().major >= 8,
    "mem_get_info": _mem_get_info,
    "set_per_process_memory_fraction": _set_fraction,
    "cudart": memory.Runtime,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.stream,
    "default_stream": streams.default_stream,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture,
    "graph_pool_handle": object,
    "is_current_stream_capturing": lambda: False,
    # The device shares the CPU's default generator.
    "manual_seed": _seed,
    "manual_seed_all": _seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
}


def replacements():
    """Each (owner, attribute, value) to set while the stand-in is installed."""
    show, build, record = torch.Tensor.__repr__, torch.tensor, torch.Tensor.record_stream

    # torch switches dispatch modes off to print a tensor, and to read a list of them.
    def represent(tensor, **options):
        return (
            f"cuda:0 {show(tensor.detach().cpu(), **options)}" if tensor.is_cuda else show(tensor, **options)
        )

    def tensor(data, *args, pin_memory=False, **kwargs):
        if isinstance(data, list | tuple):
            data = tree_map_only(torch.Tensor, lambda each: each.cpu() if each.is_cuda else each, data)
        result = build(data, *args, **kwargs)
        return result.pin_memory() if pin_memory else result

    def record_stream(tensor, stream):
        record(tensor, torch.Stream(stream_id=stream.stream_id, device_index=CUDA.index, device_type=1))

    resize, size = torch.UntypedStorage.resize_, torch.UntypedStorage.size

    def resize_storage(storage, new_size):
        return (memory.resize if storage.is_cuda else resize)(storage, new_size)

    def storage_size(storage):
        return 0 if storage.is_cuda and storage.block is None else size(storage)

    return [
        (torch.UntypedStorage, "resize_", resize_storage),
        (torch.UntypedStorage, "size", storage_size),
        *((torch.cuda, name, value) for name, value in _CUDA.items()),
        *((torch.accelerator, name, value) for name, value in _ACCELERATOR.items()),
        (torch.accelerator, "current_device_index", lambda: 0),
        (torch._subclasses.fake_tensor, "init_gpu_context", _nothing),
        (torch, "Generator", rules.Generator),
        (torch, "tensor", tensor),
        (torch.Tensor, "__repr__", represent),
        (torch.Tensor, "record_stream", record_stream),
    ]
