"""Device memory, which is host memory under another label, and pinned host memory."""

import threading
import weakref

import torch

from tests.gpu.standin import state, streams
from tests.gpu.standin.state import CUDA, META

_counting = threading.RLock()  # re-entrant, because the garbage collector can free a block at any point
_NO_BYTES = 4096  # the address of hollow storage: not null, and never read


def require_room(size):
    if size and state.device.live + size > state.device.limit:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB.")


def to_device(tensor):
    """A CPU or meta tensor relabelled as cuda:0. It shares the bytes, and counts as an allocation."""
    host = tensor.untyped_storage()
    size, block = host.nbytes(), streams.Block()
    allocation = _Allocation(state.device, size, block)
    address = _NO_BYTES if tensor.is_meta else host.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(address, CUDA, size)
    # torch keeps a storage's Python object, and so these attributes, for as long as any tensor uses it.
    storage.host, storage.block, storage.allocation = host, block, allocation
    storage.hollow = tensor.is_meta
    layout = {
        "nbytes": size,
        "data_ptr": address,
        "size": tensor.shape,
        "stride": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
        "dtype": tensor.dtype,
        "device": CUDA,
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def resize(storage, size):
    """FSDP frees a tensor by emptying its storage, and later restores the size. No other change is needed."""
    if size not in (0, storage.host.nbytes()):
        raise NotImplementedError("the stand-in can only empty a device storage, or restore its size")
    if not size:
        storage.allocation = storage.block = None
    elif storage.block is None:
        block = streams.Block()
        storage.allocation, storage.block = _Allocation(state.device, size, block), block
    return storage


class _Allocation:
    """Counts as live memory for as long as this object lives."""

    device = None

    def __init__(self, device, size, block):
        with _counting:
            require_room(size)
            device.live += size
            device.peak = max(device.peak, device.live)
        self.device, self.size, self.block = device, size, block

    def __del__(self):
        if self.device:
            with _counting:
                self.device.live -= self.size
            self.block.free()


def to_host(tensor, meta=False):
    """The CPU tensor that holds a device tensor's bytes, or with `meta` one of the same layout without."""
    if meta and not (tensor.is_cpu and tensor.ndim == 0):
        storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=META)
    elif tensor.is_cuda:
        storage = tensor.untyped_storage().host
    else:
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def hollow(tensor):
    """A device tensor with this one's size and no bytes. Operators on it run on `meta`, and cost nothing."""
    return to_device(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META))


def is_hollow(tensor):
    return tensor.is_meta or (tensor.is_cuda and tensor.untyped_storage().hollow)


def pin(tensor):
    """Mark a new CPU tensor's storage as pinned for as long as it lives."""
    storage, ranges = tensor.untyped_storage(), state.device.pinned_ranges
    if storage.nbytes():
        ranges[storage.data_ptr()] = storage.nbytes()
        weakref.finalize(storage, ranges.pop, storage.data_ptr(), None)
    return tensor


def is_pinned(tensor):
    """Like torch, this asks about the storage's first byte, so it also holds for views."""
    if not tensor.is_cpu:
        return False
    address, ranges = tensor.untyped_storage().data_ptr(), state.device.pinned_ranges
    return address in ranges or any(at <= address < at + size for at, size in ranges.copy().items())


class Runtime:
    """What `torch.cuda.cudart()` returns. As in CUDA, errors are returned and not raised."""

    class cudaError:
        success, invalid_value, already_registered, not_registered = 0, 1, 712, 713

    def cudaHostRegister(self, address, size, flags):
        ranges = state.device.pinned_ranges
        if not address or size <= 0:
            return self.cudaError.invalid_value
        if any(address < at + length and at < address + size for at, length in ranges.copy().items()):
            return self.cudaError.already_registered
        ranges[address] = size
        return self.cudaError.success

    def cudaHostUnregister(self, address):
        # A finalizer can call this after the stand-in has gone.
        known = state.device is None or state.device.pinned_ranges.pop(address, None)
        return self.cudaError.success if known else self.cudaError.not_registered

    def cudaGetErrorString(self, code):
        return f"CUDA error {code}"
