"""What the stand-in needs to know about an operator, worked out once because every call asks."""

import torch
from torch.utils.flop_counter import flop_registry

from tests.gpu.standin.kernels import KERNELS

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
_METADATA_ONLY = {aten._has_compatible_shallow_copy_type, aten.set_, aten._unsafe_view}
_known = {}


class Operator:
    def __init__(self, func):
        op, arguments = func.overloadpacket, list(enumerate(func._schema.arguments))
        self.func, self.name = func, op.__name__
        self.kernel = KERNELS.get(op, func)
        self._flop_formula = None if op in KERNELS else flop_registry.get(op)
        self.is_composite = (
            func.namespace == "aten"
            and op not in KERNELS
            and op is not aten._has_compatible_shallow_copy_type
            and torch._C._dispatch_has_kernel(func.name())
            and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        )
        self.touches_no_bytes = not self.is_composite and (
            func.is_view or torch.Tag.inplace_view in func.tags or op in _METADATA_ONLY
        )
        self.is_copy = op in (aten.copy_, aten._to_copy)
        self.is_indexing = op in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
        self.is_norm = op in (aten.native_layer_norm, aten.native_group_norm)
        self.waits = op in _WAITING
        self.initialises = op not in _UNINITIALISED
        self._outputs = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
        self.updates_first_argument = self._outputs == [(0, "self")] and len(func._schema.returns) == 1
        if op.__name__ == "_allgather_base_":  # its schema does not say what it writes
            self._outputs = [(0, "output_tensor")]
        self._devices = [i for i, a in arguments if "Device" in str(a.real_type) and not a.kwarg_only]

    def outputs(self, args, kwargs):
        """The arguments that this call writes to."""
        return [args[i] if i < len(args) else kwargs.get(name) for i, name in self._outputs]

    def flops(self, args, kwargs, result):
        if self._flop_formula is None:
            return 0
        # The formulas take shapes. torch's wrapper gets them through pytree, which is slow.
        shapes = [getattr(arg, "shape", arg) for arg in args]
        if isinstance(result, torch.Tensor) and hasattr(self._flop_formula, "__wrapped__"):
            return self._flop_formula.__wrapped__(*shapes, **kwargs, out_shape=result.shape)
        return self._flop_formula(*args, **kwargs, out_val=result)

    def target(self, args, kwargs):
        """The device that this call names, if any."""
        for i in self._devices:
            if i < len(args) and args[i]:
                return args[i]
        return kwargs.get("device")


def describe(func):
    # By id, since hashing an operator runs Python code. The entry keeps `func` alive.
    return _known.get(id(func)) or _known.setdefault(id(func), Operator(func))
