"""The base class of the three engines: loading weights, handling device errors, and measuring the work."""

import contextlib
import gc
import resource
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import torch

from models.errors import DeviceFailed, OutOfMemory, SetupError
from models.families.protocol import Family
from models.loading.device import set_deterministic
from models.loading.loader import Loader
from models.loading.options import LoadOptions, cores
from models.optimize.cpu_kernels import speed_up_linear_layers
from models.optimize.offload import Offloader
from models.out_of_memory import clear_frames, host_tensors_unmapped_when_freed, is_out_of_memory
from models.parallel.mesh import Mesh
from models.wire import Span, Trace

if TYPE_CHECKING:
    from models.parallel.fsdp import ShardedModel

Stage = TypeVar("Stage")
_OFFLOAD_KEYS = {"text_encoder": "text_encoder_offload", "denoiser": "offload", "vae_decoder": "vae_offload"}


class Engine(Generic[Stage]):
    """Not thread-safe: call it from one thread at a time."""

    def __init__(
        self, name: str, family: Family, load: Callable[[Loader], Stage], options: LoadOptions, mesh: Mesh
    ) -> None:
        self.name = name
        self.family, self.card = family, family.card
        torch.set_num_threads(options.threads or family.card.cpu_threads or max(1, cores() // mesh.size))
        set_deterministic(options.deterministic)
        options = replace(options, offload=_offload_mode(name, options))
        self.loader = Loader(family.checkpoint, options, mesh)
        self.loader.effective[_OFFLOAD_KEYS[name]] = options.offload
        self.loader.effective["deterministic"] = torch.are_deterministic_algorithms_enabled()
        self.device = self.loader.device
        replaces_weights = options.quant or options.offload != "none" or mesh.shard_weights
        try:
            with host_tensors_unmapped_when_freed() if replaces_weights else contextlib.nullcontext():
                self.stage = load(self.loader)
                _check_replaced(name, family, self.loader)
                self.adapt()
                self._sharded = _shard(self.loader)
                if self.device.type == "cpu":
                    # Only the denoiser uses its weights often enough to repay leaving their mapped file.
                    prepack = name == "denoiser" and not (self.loader.mapped or self._sharded)
                    speed_up_linear_layers(self.loader.modules.values(), prepack=prepack)
                self.offloader = Offloader(self.loader, self._sharded)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            clear_frames(error)
            self.loader.modules.clear()
            raise SetupError(_loading_error_message(name, self.loader)) from error
        self.release()  # loading leaves cached memory that another stage may need

    def adapt(self) -> None:
        """A subclass applies quantisation and LoRAs here: after loading, and before offload is set up."""

    def release(self) -> None:
        """Gives offloaded weights and cached memory back to the GPU's driver, so that another stage can run.

        It is safe between any two steps or chunks, and does not change the request's result.
        """
        with self._on_device():
            self.offloader.release()

    def end_request(self) -> None:
        """Call it after dropping the request's tensors, because it may empty torch's CUDA cache."""
        with self._on_device():
            self.offloader.end_request()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                yield
        except (torch.AcceleratorError, torch.distributed.DistBackendError) as error:
            if is_out_of_memory(error):
                raise
            raise DeviceFailed(f"the {self.name}'s device failed: {error}") from error

    @contextlib.contextmanager
    def running(self, *, synchronize: bool = True) -> Iterator[None]:
        """Wraps all tensor work: sets this thread's device and no-grad mode, and raises `OutOfMemory`.

        A block that ends by reading a result from the GPU has waited already, and need not `synchronize`.
        """
        try:
            with torch.no_grad(), self._on_device(), self._nothing_left_gathered():
                yield
                if synchronize and self.device.type == "cuda":
                    torch.cuda.current_stream().synchronize()  # offload's copy stream may keep prefetching
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            clear_frames(error)
            gc.collect()
            self.release()
            raise OutOfMemory(
                f"the {self.name} ran out of memory; ask for a smaller size or fewer frames"
            ) from None

    @contextlib.contextmanager
    def _nothing_left_gathered(self) -> Iterator[None]:
        """After a failure, a rank must not answer while it has an all-gather that the others never joined.

        The ranks would seem to have failed alike, and go on out of step. Waiting gets them all replaced.
        """
        try:
            yield
        finally:
            interrupted = [model.free_gathered() for model in self._sharded.values()]
            if any(interrupted) and self.device.type == "cuda":
                torch.cuda.current_stream().synchronize()

    @contextlib.contextmanager
    def measured(self, stage: str) -> Iterator[Trace]:
        """Like `running`, and on exit fills in the trace with the time and peak memory."""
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
            with contextlib.suppress(OSError):  # only Linux can reset a process's peak
                Path("/proc/self/clear_refs").write_text("5")

    def peak_memory_mb(self) -> float:
        if self.device.type == "cuda":
            return round(torch.cuda.max_memory_allocated(self.device) / 2**20, 1)
        with contextlib.suppress(OSError, IndexError):
            return round(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024, 1)
        unit = 2**20 if sys.platform == "darwin" else 1024
        return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, 1)


def _shard(loader: Loader) -> "dict[str, ShardedModel]":
    if not loader.mesh.shard_weights:
        return {}
    from models.parallel.fsdp import shard_transformers  # importing FSDP takes a second

    return shard_transformers(loader)


def _check_replaced(stage: str, family: Family, loader: Loader) -> None:
    """A plug-in may load a component by its own means, and so miss `components`."""
    for name in loader.options.components.keys() - loader.replaced:
        if family.stage_of(name) == stage:
            raise SetupError(
                f"components.{name}: the {family.card.family} family does not load it; remove it"
            )


def _offload_mode(stage: str, options: LoadOptions) -> str:
    """The mode to use. `auto` gets this far only when there is no memory plan, and then means none."""
    if options.device == "cpu" or options.offload in ("none", "auto"):
        return "none"
    # Moving a VAE block by block would cost more than it saves.
    return "model" if stage == "vae_decoder" else options.offload


def _loading_error_message(stage: str, loader: Loader) -> str:
    quant = stage == "denoiser" and not loader.options.quant
    if loader.weights_device.type == "cuda":
        place, fixes = "GPU", ["set offload: sequential"]
    else:
        place, fixes = "host", ["use a machine with more memory"]
    fixes += ["set shard_weights: true"] if loader.mesh.size > 1 and not loader.mesh.shard_weights else []
    fixes += ["set quant: int8"] if quant else []
    return f"the {stage} ran out of {place} memory while loading; free some, or {', or '.join(fixes)}"
