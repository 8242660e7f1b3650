"""The dispatch mode: it checks and counts each operator on device tensors, and runs it on the host."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils.flop_counter import flop_registry

from tests.gpu.standin import memory, rules, state, streams
from tests.gpu.standin.kernels import KERNELS
from tests.gpu.standin.rules import COPIES, INDEXING
from tests.gpu.standin.state import CPU, META

aten = torch.ops.aten
# The host needs these operators' results, or the sizes of their results, before it can go on.
_WAITING = {
    aten._local_scalar_dense,
    aten._linalg_check_errors,
    aten._unique2,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if state.device is None:  # in a thread that has outlived the stand-in
            return func(*args, **(kwargs or {}))
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # torchao's tensors unwrap themselves first
        return run(func, args, dict(kwargs or {}))


def run(func, args, kwargs):
    op = func.overloadpacket
    if op is aten.is_pinned:
        return memory.is_pinned(args[0])
    if op in (aten.pin_memory, aten._pin_memory):
        if not args[0].is_cpu:
            raise RuntimeError(f"cannot pin '{args[0].type()}' only dense CPU tensors can be pinned")
        return args[0] if memory.is_pinned(args[0]) else memory.pin(args[0].clone())
    if kwargs.get("pin_memory"):
        result = run(func, args, kwargs | {"pin_memory": False})
        if result.is_cuda:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return memory.pin(result)

    tensors = _tensors_in((*args, *kwargs.values()))
    target = kwargs.get("device") or next((arg for arg in args if isinstance(arg, torch.device)), None)
    if not any(tensor.is_cuda for tensor in tensors) and not (target and target.type == "cuda"):
        rules.check_generator(kwargs.get("generator"), on_device=False)
        return func(*args, **kwargs)
    if target and target.type == "cuda" and target.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if op is aten.record_stream:
        return args[0].untyped_storage().block.recorded.add(args[1].stream_id)
    if _is_composite(func):  # these arrive whole under inference_mode
        _push_mode(Mode())
        try:
            return func.decompose(*args, **kwargs)
        finally:
            _pop_mode()
    if _touches_no_bytes(func):
        return func(*args, **kwargs)
    return _compute(func, args, kwargs, tensors, target)


def _compute(func, args, kwargs, tensors, target):
    op = func.overloadpacket
    written = _tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in _outputs(func)])
    if target:
        on_device = target.type == "cuda"
    else:
        on_device = args[0].is_cuda if op is aten.copy_ or op in INDEXING else True
    rules.check_operands(func, args, tensors, written)
    rules.check_generator(kwargs.get("generator"), on_device)

    streams.begin_operator()
    if op not in _UNINITIALISED:
        for tensor in tensors:
            streams.use(tensor, writes=any(tensor is other for other in written))
    result = _on_host(func, args, kwargs, tensors, on_device)
    if op not in _UNINITIALISED:
        for tensor in _tensors_in([result]):
            streams.use(tensor, writes=True)

    if op in COPIES:
        _count_copy(op, args, kwargs, result)
    elif op in _WAITING or (op is aten.index and any(index.dtype == torch.bool for index in tensors[1:])):
        streams.current_stream().synchronize(op.__name__)
    return result


def _on_host(func, args, kwargs, tensors, on_device):
    op = func.overloadpacket
    # Unless a test asks for hollow tensors, `empty_like(on_meta, device="cuda")` has bytes, as on a GPU.
    hollowing = state.device.hollow_above < float("inf")
    meta = any(memory.is_hollow(tensor) and (hollowing or tensor.is_cuda) for tensor in tensors)
    if meta and op is aten._local_scalar_dense:
        return True if args[0].dtype == torch.bool else 1
    if meta and op in COPIES and not on_device and kwargs.get("device", CPU).type == "cpu":
        dtype = kwargs.get("dtype") or args[0].dtype  # hollow tensors read back as zeros
        return args[0] if op is aten.copy_ else torch.zeros(args[0].shape, dtype=dtype)
    if on_device and kwargs.get("device"):
        if op is aten.empty:  # before the host is asked for more than it has
            memory.require_room(_elements_made(args) * (kwargs.get("dtype") or torch.float32).itemsize)
        meta = meta or _elements_made(args) > state.device.hollow_above
        kwargs = kwargs | {"device": META if meta else CPU}

    originals = {}

    def lower(tensor):
        # A mask's values decide the result's shape, so it keeps them.
        is_mask = op in INDEXING and tensor.dtype == torch.bool and not memory.is_hollow(tensor)
        lowered = memory.to_host(tensor, meta and not is_mask)
        originals[id(lowered)] = tensor
        return lowered

    def lift(tensor):
        original = originals.get(id(tensor)) if _outputs(func) else None
        if original is None:
            return memory.to_device(tensor) if on_device else tensor
        if original.is_cuda and (original.shape != tensor.shape or (meta and not memory.is_hollow(original))):
            original.data = memory.to_device(tensor)  # it was resized, or written from a hollow tensor
        return original

    args, kwargs = _map(lower, args), {name: _map(lower, value) for name, value in kwargs.items()}
    result = KERNELS.get(op, func)(*args, **kwargs)
    if op in flop_registry and op not in KERNELS:
        state.device.flops += flop_registry[op](*args, **kwargs, out_val=result)
    return _map(lift, result)


def _count_copy(op, args, kwargs, result):
    device, stream = state.device, streams.current_stream()
    source = args[1] if op is aten.copy_ else args[0]
    non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
    if source.is_cuda and result.is_cpu:
        device.d2h += result.nbytes
        if non_blocking and op is aten._to_copy:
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


@functools.cache
def _is_composite(func):
    return (
        func.namespace == "aten"
        and func.overloadpacket not in KERNELS
        and func.overloadpacket is not aten._has_compatible_shallow_copy_type
        and torch._C._dispatch_has_kernel(func.name())
        and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    )


@functools.cache
def _touches_no_bytes(func):
    return (
        func.is_view
        or torch.Tag.inplace_view in func.tags
        or func.overloadpacket in (aten._has_compatible_shallow_copy_type, aten.set_, aten._unsafe_view)
    )


@functools.cache
def _outputs(func):
    """The positions and names of the arguments that an operator writes to."""
    arguments = enumerate(func._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


# Operators nest tensors only in lists and tuples, and these two are several times faster than pytree.
def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _map(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map(function, each) for each in value])
    return value
