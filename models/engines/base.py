"""What the three engines share: loading, and running a piece of work under measurement."""

import contextlib
import gc
import resource
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

import torch

from models.determinism import set_deterministic
from models.errors import DeviceFailed, OutOfMemory
from models.families.protocol import Family
from models.fitting.cpu_kernels import speed_up_linear_layers
from models.fitting.offload import Residence
from models.loading import Loader
from models.options import LoadOptions, cores
from models.parallel.mesh import Mesh
from models.wire import Span, Trace

Stage = TypeVar("Stage")


class Engine(Generic[Stage]):
    """Not thread-safe: call it from one thread at a time."""

    def __init__(
        self, name: str, family: Family, load: Callable[[Loader], Stage], options: LoadOptions, mesh: Mesh
    ) -> None:
        self.name = name
        self.card = family.card
        torch.set_num_threads(options.threads or family.card.cpu_threads or max(1, cores() // mesh.size))
        set_deterministic(options.deterministic)
        self.loader = Loader(family.checkpoint, options, mesh)
        self.loader.effective["deterministic"] = torch.are_deterministic_algorithms_enabled()
        self.device = self.loader.device
        self.stage = load(self.loader)
        self.adapt()
        if self.device.type == "cpu" and not options.compile:
            speed_up_linear_layers(self.loader.modules.values())
        # Moving a VAE layer by layer would cost more than it saves.
        mode = "model" if name == "vae_decoder" and options.offload != "none" else options.offload
        self.residence = Residence(self.loader, mode)

    def adapt(self) -> None:
        """Changes to the weights, made while they are still in host memory."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Device and gradient mode belong to the thread, so each call sets them."""
        on_gpu = self.device.type == "cuda"
        try:
            with torch.no_grad(), torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
                yield
                if on_gpu:
                    torch.cuda.synchronize()
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error):
                if isinstance(error, torch.AcceleratorError | torch.distributed.DistBackendError):
                    raise DeviceFailed(f"the {self.name}'s device failed: {error}") from error
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the tensors
            self.residence.release()
            gc.collect()
            torch.cuda.empty_cache()
            raise OutOfMemory(
                f"the {self.name} ran out of memory; ask for a smaller size or fewer frames"
            ) from None

    @contextlib.contextmanager
    def measured(self, stage: str) -> Iterator[Trace]:
        """Like `running`; the trace is filled in on the way out, after the device has finished."""
        trace, start = Trace(), time.time()
        with self.running():
            yield trace
        trace.spans.append(Span(stage, start, time.time()))
        trace.peak_memory_mb[self.name] = self.peak_memory_mb()
        trace.effective |= self.loader.effective

    def reset_peak_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            with contextlib.suppress(OSError):  # elsewhere than Linux the peak is the process's
                Path("/proc/self/clear_refs").write_text("5")

    def peak_memory_mb(self) -> float:
        if self.device.type == "cuda":
            return round(torch.cuda.max_memory_allocated(self.device) / 2**20, 1)
        with contextlib.suppress(OSError, IndexError):
            return round(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024, 1)
        unit = 2**20 if sys.platform == "darwin" else 1024
        return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, 1)


def _out_of_memory(error: BaseException) -> bool:
    # The CPU allocator, the driver, cuBLAS and cuDNN each have their own words for it.
    words = "can't allocate memory", "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(w in str(error) for w in words)
