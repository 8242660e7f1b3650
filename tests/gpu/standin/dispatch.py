"""The dispatch mode: it checks and counts each operator on device tensors, and runs it on the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from tests.gpu.standin import memory, rules, shapes, state, streams
from tests.gpu.standin.operators import describe
from tests.gpu.standin.state import CPU, META

_FAKE = torch._C._TorchDispatchModeKey.FAKE


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if state.device is None:  # in a thread that has outlived the stand-in
            return func(*args, **(kwargs or {}))
        if torch._C._get_dispatch_mode(_FAKE):  # DTensor works out its results' shapes on fake tensors
            return func(*args, **(kwargs or {}))
        for kind in types:
            if hasattr(kind, "__tensor_flatten__"):
                return NotImplemented  # torchao's tensors unwrap themselves first
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    op = describe(func)
    if op.name == "is_pinned":
        return memory.is_pinned(args[0])
    if op.name in ("pin_memory", "_pin_memory"):
        if not args[0].is_cpu:
            raise RuntimeError(f"cannot pin '{args[0].type()}' only dense CPU tensors can be pinned")
        return args[0] if memory.is_pinned(args[0]) else memory.pin(args[0].clone())
    if op.touches_no_bytes:
        return func(*args, **kwargs)
    if kwargs.get("pin_memory"):
        result = run(func, args, kwargs | {"pin_memory": False})
        if result.is_cuda:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return memory.pin(result)

    tensors = _tensors_in((*args, *kwargs.values()) if kwargs else args)
    target = op.target(args, kwargs)
    to_device = target is not None and target.type == "cuda"
    from_device = [tensor for tensor in tensors if tensor.is_cuda]
    if not (from_device or to_device):
        rules.check_generator(kwargs.get("generator"), on_device=False)
        on_meta = tensors and tensors[0].is_meta and func.namespace == "aten" and not op.is_composite
        return shapes.infer(op, args, kwargs) if on_meta and op.kernel is func else func(*args, **kwargs)
    if to_device and target.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if op.name == "record_stream":
        return args[0].untyped_storage().block.recorded.add(args[1].stream_id)
    if op.is_composite or op.name == "all_gather_copy_in":  # composites arrive whole under inference_mode
        _push_mode(Mode())
        try:
            if op.is_composite:
                return func.decompose(*args, **kwargs)
            # FSDP's operator is Python, and returns a view, which would count as a new allocation.
            return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        finally:
            _pop_mode()
    if target is None:
        to_device = args[0].is_cuda if op.name == "copy_" or op.is_indexing else True
    result = _compute(op, args, kwargs, tensors, from_device, to_device)
    if state.device.captured is not None:
        state.device.captured.append((func, args, kwargs, result))
    return result


def _compute(op, args, kwargs, tensors, from_device, on_device):
    written = _tensors_in(op.outputs(args, kwargs))
    if len(from_device) < len(tensors):
        rules.check_devices(op, args, tensors, written)
    if op.is_norm:
        rules.check_dtypes(op, tensors)
    rules.check_generator(kwargs.get("generator"), on_device)

    stream = streams.begin_operator()
    if op.initialises:
        for tensor in from_device:
            stream.use(tensor, bool(written) and any(tensor is other for other in written))
    result = _on_host(op, args, kwargs, tensors, on_device, bool(written))
    if op.initialises:
        for tensor in _tensors_in([result]):
            if tensor.is_cuda:
                stream.use(tensor, True)

    if op.is_copy:
        _count_copy(op, args, kwargs, result)
    elif op.waits or (op.name == "index" and any(index.dtype == torch.bool for index in tensors[1:])):
        stream.synchronize(op.name)
    return result


def _on_host(op, args, kwargs, tensors, on_device, in_place):
    # Unless a test asks for hollow tensors, `empty_like(on_meta, device="cuda")` has bytes, as on a GPU.
    hollowing, meta = state.device.hollow_above < float("inf"), False
    for tensor in tensors:
        meta = meta or (memory.is_hollow(tensor) and (hollowing or tensor.is_cuda))
    if meta and op.name == "_local_scalar_dense":
        return True if args[0].dtype == torch.bool else 1
    if meta and op.is_copy and not on_device and kwargs.get("device", CPU).type == "cpu":
        dtype = kwargs.get("dtype") or args[0].dtype  # hollow tensors read back as zeros
        return args[0] if op.name == "copy_" else torch.zeros(args[0].shape, dtype=dtype)
    if on_device and kwargs.get("device"):
        if op.name == "empty":  # before the host is asked for more than it has
            memory.require_room(_elements_made(args) * (kwargs.get("dtype") or torch.float32).itemsize)
        meta = meta or _elements_made(args) > state.device.hollow_above
        kwargs = kwargs | {"device": META if meta else CPU}

    originals = {}

    def lower(tensor):
        # A mask's values decide the result's shape, so it keeps them.
        is_mask = op.is_indexing and tensor.dtype == torch.bool and not memory.is_hollow(tensor)
        lowered = memory.to_host(tensor, meta and not is_mask)
        if in_place:
            originals[id(lowered)] = tensor
        return lowered

    def lift(tensor):
        original = originals.get(id(tensor))
        if original is None:
            if on_device and hollowing and _has_grown_large(op, tensor):
                return memory.hollow(tensor)
            return memory.to_device(tensor) if on_device else tensor
        if original.is_cuda and (original.shape != tensor.shape or (meta and not memory.is_hollow(original))):
            original.data = memory.to_device(tensor)  # it was resized, or written from a hollow tensor
        return original

    args = _map(lower, args)
    if kwargs:
        kwargs = dict(zip(kwargs, _map(lower, list(kwargs.values())), strict=True))
    result = shapes.infer(op, args, kwargs) if meta else op.kernel(*args, **kwargs)
    if flops := op.flops(args, kwargs, result):
        state.device.flops += flops
    return _map(lift, [result])[0]


def _has_grown_large(op, result):
    """A table of positions is made from small tensors, and would otherwise be computed in full."""
    return not op.is_copy and result.is_floating_point() and result.numel() > state.device.hollow_above


def _count_copy(op, args, kwargs, result):
    device, stream = state.device, streams.current_stream()
    source = args[1] if op.name == "copy_" else args[0]
    non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
    if source.is_cuda and result.is_cpu:
        device.d2h += result.nbytes
        if non_blocking and op.name == "_to_copy":
            memory.pin(result)
        if not (non_blocking and memory.is_pinned(result)):
            stream.synchronize("to host")
    elif result.is_cuda and not source.is_cuda:
        device.h2d += result.nbytes  # torch converts the dtype on the host
        device.h2d_by_stream[stream.stream_id] += result.nbytes
        if not (non_blocking and memory.is_pinned(source)):
            device.blocking_h2d += result.nbytes
        if not non_blocking:
            stream.synchronize("to device")


def _elements_made(args):
    size = next((arg for arg in args if isinstance(arg, list)), None)
    if size is None:
        return args[0].numel() if args and isinstance(args[0], torch.Tensor) else 0
    return torch.Size(size).numel()


# Operators nest tensors only in lists and tuples, and these two are several times faster than pytree.
# isinstance is quicker with the base class, whose metaclass has no check of its own.
_Tensor = torch._C.TensorBase


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, _Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += _tensors_in(value)
    return found


def _map(function, values):
    mapped = list(values)
    for i, value in enumerate(values):
        if isinstance(value, _Tensor):
            mapped[i] = function(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            mapped[i] = type(value)(_map(function, value))
    return mapped
