"""What CUDA refuses and the CPU kernels would let through."""

import weakref

import torch

_HOST_GENERATOR = torch.Generator
_device_generators = weakref.WeakValueDictionary()


class _AnyGenerator(type(_HOST_GENERATOR)):
    def __instancecheck__(cls, value):
        return isinstance(value, _HOST_GENERATOR)


class _DeviceGenerator(_HOST_GENERATOR):
    device = torch.device("cuda", 0)


class Generator(_HOST_GENERATOR, metaclass=_AnyGenerator):
    """Replaces `torch.Generator`. One for "cuda" draws the CPU's numbers, but only into device tensors."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return _HOST_GENERATOR(device)
        generator = _DeviceGenerator()
        _device_generators[generator._cdata] = generator
        return generator


def check_generator(generator, on_device):
    if generator is not None and (generator._cdata in _device_generators) != on_device:
        wanted, found = ("cuda", "cpu") if on_device else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def check_devices(op, args, tensors, written):
    if not op.is_copy and _mixes_devices(op, args, tensors, written):
        found = ", ".join(str(tensor.device) for tensor in tensors)
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op.func} got {found}")


def check_dtypes(op, tensors):
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError(
            f"{op.func}: expected scalar type {tensors[0].dtype} but found {tensors[-1].dtype}"
        )


def _mixes_devices(op, args, tensors, written):
    """A CPU tensor of no dimensions counts as a number, and the CPU may hold a device tensor's indices."""
    if op.is_indexing:
        if not args[0].is_cuda:
            return any(tensor.is_cuda and tensor.ndim for tensor in tensors)
        return any(not values.is_cuda and values.ndim for values in args[2:3])
    if not any(tensor.is_cuda for tensor in tensors):
        return False
    if op.name != "fill_" and any(tensor.is_cpu for tensor in written):
        return True
    # `cat` skips the empty one-dimensional tensors that caches start from.
    return any(not tensor.is_cuda and tensor.ndim and tensor.numel() for tensor in tensors)
