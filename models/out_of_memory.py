"""Detects out-of-memory errors for every stage, and helps to avoid them and to recover from them.

Importing this module does not import torch.
"""

import contextlib
import ctypes
import os
import sys
import traceback
from collections.abc import Iterator
from time import monotonic

# torch.OutOfMemoryError comes only from the CUDA allocator. The CPU allocator, the driver, cuBLAS and cuDNN
# raise plain runtime errors with these words.
_MESSAGES = "can't allocate memory", "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED"
_ALLOCATOR_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _MESSAGES)


def clear_frames(error: BaseException | None) -> None:
    """Frees the tensors that are kept alive by the tracebacks of an error and of its causes.

    Even a cleared frame keeps its function's closure, so each traceback is replaced by its text.
    """
    while error is not None:
        if error.__traceback__:
            error.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
            traceback.clear_frames(error.__traceback__)
            error.__traceback__ = None
        error = error.__context__


@contextlib.contextmanager
def host_tensors_unmapped_when_freed() -> Iterator[None]:
    """Makes glibc return freed tensors to the operating system at once, while weights are being replaced.

    By default it keeps freed blocks of up to 32 MiB, which adds up to a second copy of the model. Setting
    the threshold turns off its automatic growth for good, so on exit we set it to that maximum.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 2**20)
    try:
        yield
    finally:
        if mallopt:
            mallopt(_M_MMAP_THRESHOLD, 2**25)
            mallopt(_M_TRIM_THRESHOLD, 2**26)


def use_expandable_segments() -> None:
    """Turns on the allocator mode that fragments least, unless the user has configured the allocator.

    torch reads the variable once, so call this before the process first uses CUDA.
    """
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


FIRST_HOLD_S, LONGEST_HOLD_S = 30.0, 600.0


class RecoveringLimit:
    """A limit, such as a batch size, that is lowered for a while after running out of memory.

    Another process may have caused that and may finish, so the configured value is tried again later. Each
    failed try wastes a batch, so the wait doubles for as long as memory keeps running out.
    """

    def __init__(self, configured: int) -> None:
        self._configured = self._lowered = configured
        self._hold_s, self._until = FIRST_HOLD_S, float("-inf")

    @property
    def value(self) -> int:
        return self._lowered if monotonic() < self._until else self._configured

    def lower_to(self, value: int) -> None:
        self._lowered, now = min(value, self.value), monotonic()
        if now >= self._until:
            came_back = now < self._until + LONGEST_HOLD_S
            self._hold_s = min(2 * self._hold_s, LONGEST_HOLD_S) if came_back else FIRST_HOLD_S
        self._until = now + self._hold_s
