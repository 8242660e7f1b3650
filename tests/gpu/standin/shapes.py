"""Remembers the layout of each result on the meta device, where torch works many out slowly in Python."""

import torch

from tests.gpu.standin.state import META

_layouts = {}


class _HasValues(Exception):
    """The result may depend on a tensor's values, as with a mask."""


def infer(op, args, kwargs):
    """The result of an operator that is no view, on meta tensors."""
    if op.kernel is not op.func:  # our own kernels count FLOPs and read settings
        return op.kernel(*args, **kwargs)
    try:
        key = op, _key(args), _key(list(kwargs.items())), torch.get_default_dtype()
    except _HasValues:
        return op.func(*args, **kwargs)
    if key in _layouts:
        if op.updates_first_argument:
            return args[0]
        pack, layouts = _layouts[key]
        made = [
            torch.empty_strided(size, stride, dtype=dtype, device=META) for size, stride, dtype in layouts
        ]
        return pack(made) if pack else made[0]
    result = op.func(*args, **kwargs)
    pack = type(result) if type(result) in (list, tuple) else None
    tensors = result if pack else [result]
    repeatable = op.updates_first_argument or not op.outputs(args, kwargs)  # `out=` may resize a tensor
    if repeatable and all(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in tensors):
        _layouts[key] = pack, [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
    return result


def _key(value):
    if isinstance(value, torch.Tensor):
        if not value.is_meta and (value.ndim or value.dtype == torch.bool):
            raise _HasValues
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (list, tuple)):
        return tuple([_key(each) for each in value])
    return type(value), value  # 1 and 1.0 are equal, but give results of different dtypes
