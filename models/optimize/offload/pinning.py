"""Moves weights into pinned host memory, which the GPU can read while it computes.

torch rounds every pinned allocation up to a power of two, so tensors are packed into slabs of such sizes.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch

from models.optimize.offload.weights import Weight
from models.out_of_memory import is_out_of_memory

SLAB_BYTES = 2**30
ALIGNMENT = 64
KEEP_FREE = 0.25  # pinned memory cannot be paged out, so this share of the host is left to everything else
_CGROUP = Path("/sys/fs/cgroup")


def pin(weights: Sequence[Weight], enabled: bool = True) -> None:
    for index in pin_in_place([weight.host for weight in weights], enabled):
        weights[index].point_at(weights[index].host)


def pin_in_place(lists: Sequence[list[torch.Tensor]], enabled: bool = True) -> Iterator[int]:
    """Replaces the lists' tensors, and yields a list's index each time that it has changed.

    It pins one slab at a time, so the originals are freed as it goes. What does not fit stays pageable.
    """
    slots = [(n, i) for n, own in enumerate(lists) for i, t in enumerate(own) if t.numel() and not t.is_meta]
    pinned: set[int] = set()
    for size, offsets in pack([lists[n][i].nbytes for n, i in slots]) if enabled else ():
        if (slab := _allocate(size)) is None:
            logging.getLogger(__name__).warning(
                "The host has no room to pin all offloaded weights; the rest are copied more slowly"
            )
            break
        for slot, offset in offsets.items():
            number, index = slots[slot]
            tensor = lists[number][index]
            view = slab[offset : offset + tensor.nbytes].view(tensor.dtype)
            lists[number][index] = view.as_strided(tensor.shape, _dense_strides(tensor)).copy_(tensor)
            yield number
        pinned.update(offsets)
    for slot, (number, index) in enumerate(slots):
        tensor = lists[number][index]
        if slot not in pinned and not (tensor.is_cpu and tensor.stride() == _dense_strides(tensor)):
            lists[number][index] = torch.empty_like(tensor, device="cpu").copy_(tensor)
            yield number


def pack(sizes: Sequence[int]) -> Iterator[tuple[int, dict[int, int]]]:
    """Each slab's size, and its tensors' offsets by index. Large tensors go first, and small ones fill up."""
    left = {
        i: -(-sizes[i] // ALIGNMENT) * ALIGNMENT for i in sorted(range(len(sizes)), key=lambda i: -sizes[i])
    }
    while left:
        would_fill = 1 << (min(sum(left.values()), SLAB_BYTES).bit_length() - 1)
        holds_largest = 1 << (max(left.values()) - 1).bit_length()
        slab, used, offsets = max(would_fill, holds_largest), 0, {}
        for index, size in list(left.items()):
            if used + size <= slab:
                offsets[index] = used
                used += left.pop(index)
        yield slab, offsets


def host_memory() -> tuple[int, int]:
    """Available and total bytes, within a container's limit. The page cache counts as available."""
    machine = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError, KeyError):  # no cgroup, or its limit is "max"
        limit = int((_CGROUP / "memory.max").read_text())
        stat = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        cached = int(stat["active_file"]) + int(stat["inactive_file"])
        used = int((_CGROUP / "memory.current").read_text()) - cached
        return min(machine.available, limit - used), min(machine.total, limit)
    return machine.available, machine.total


def _allocate(size: int) -> torch.Tensor | None:
    available, total = host_memory()
    if available - size < KEEP_FREE * total:
        return None
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:  # the driver may have a lower limit, as under WSL
        if not is_out_of_memory(error):
            raise
        return None


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides that a copy on the GPU will have. With equal strides, copying is a single transfer."""
    return torch.empty_like(tensor, device="meta").stride()
