"""What a test may ask of the `gpu` fixture. It uses only torch's API, so it is the same on either device."""

import contextlib
import gc

import torch

from tests.gpu.standin import standin_gpu


@contextlib.contextmanager
def any_gpu():
    """What the `gpu` fixture gives, for a fixture that lives longer than one test."""
    real = torch.cuda.is_available()
    with contextlib.nullcontext() if real else standin_gpu():
        yield Gpu(real)


class Gpu:
    def __init__(self, real):
        self.real = real

    def allocated(self):
        """Bytes in use, once everything unreachable has been freed."""
        gc.collect()
        if self.real:
            torch._C._cuda_clearCublasWorkspaces()  # cuBLAS keeps one for each thread and stream
        return torch.cuda.memory_allocated()

    @contextlib.contextmanager
    def limited(self, spare=0):
        """Inside the block, allocating more than `spare` further bytes raises torch.OutOfMemoryError.

        A real card's limit is on reserved memory, so small tensors may still fit in blocks it has cached.
        """
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min((torch.cuda.memory_reserved() + spare) / total, 1.0))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
