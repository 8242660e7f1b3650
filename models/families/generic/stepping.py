"""Presents a diffusers pipeline's own denoising loop as a `Sampler`.

The pipeline runs on a thread that pauses after every step, which gives progress and cancellation.
"""

import contextlib
import functools
import inspect
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from models import private_api
from models.errors import GenerationError, Refused, Stopped
from models.families.protocol import Batch, Sampler
from models.loading.loader import Loader
from models.optimize.sdpa_override import SdpaOverride
from models.sampling.noise import Noise
from models.sampling.schedulers import custom_schedule
from models.spec import Spec
from models.tensors import Tensors

PipelineCall = Callable[["PipelineSampler"], Tensors]


class PipelineRunner:
    """Starts a `PipelineSampler` for each batch. `denoisers` are the models that the loop calls."""

    def __init__(self, loader: Loader, denoisers: Sequence[torch.nn.Module]) -> None:
        self.loader = loader
        self.overrides = [SdpaOverride(model, loader) for model in denoisers]
        self._running = threading.local()
        for model in denoisers:
            model.register_forward_pre_hook(self._before_pass, prepend=True)

    def start(self, batch: Batch, work: PipelineCall, count: Callable[[], int]) -> "PipelineSampler":
        """`work` calls `stepped` after each step. `count` says how many, once the loop has been reached."""
        if len(batch.specs) > 1:
            raise ValueError("the generic family takes one item at a time; see its card's max_batch")

        def run(sampler: PipelineSampler) -> Tensors:
            self._running.sampler = sampler
            return work(sampler)

        return PipelineSampler(self, batch, run, count)

    def _before_pass(self, *_: Any) -> None:
        if sampler := getattr(self._running, "sampler", None):
            sampler.reach_loop()


class PipelineSampler(Sampler):
    """Runs the pipeline on its own thread. That and the caller's thread alternate, and never overlap."""

    def __init__(
        self, runner: PipelineRunner, batch: Batch, work: PipelineCall, count: Callable[[], int]
    ) -> None:
        self.latents = torch.empty(1, 0)
        self._runner, self._batch = runner, batch
        self._draws = _Draws(batch.noise)
        self._resume: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True: take a step; False: stop
        self._paused: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._result: Tensors | None = None
        self._steps_run = 0
        for override in runner.overrides:
            override.used = False
        self._thread = threading.Thread(target=self._run, args=(work,), name="pipeline", daemon=True)
        self._thread.start()
        self._wait()
        self.steps = count()

    def branches(self, step: int) -> Sequence[str]:
        return ()  # the pipeline does its own guidance

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        return []

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        if self._thread.is_alive():
            self._resume.put(True)
            self._wait()

    def result(self) -> Tensors:
        while self._thread.is_alive():
            self.advance(self._steps_run, {})
        assert self._result is not None
        loader = self._runner.loader
        backend = loader.options.attention
        if backend != "native" and not any(override.used for override in self._runner.overrides):
            self._batch.warn(0, f"none of this pipeline's attention can run on {backend}, so native ran")
            backend = "native"
        loader.effective |= {"steps_run": self._steps_run, "attention": backend}
        return self._result

    def close(self) -> None:
        self._resume.put(False)
        self._thread.join()

    def reach_loop(self) -> None:
        """Pauses the pipeline's thread before its first forward pass, when the step count is known."""
        if self._draws.before_loop:
            self._draws.before_loop = False
            self._pause()

    def stepped(self, latents: torch.Tensor) -> None:
        self.reach_loop()
        self.latents = latents.float()
        self._steps_run += 1
        self._pause()

    def _pause(self) -> None:
        self._paused.put(None)
        if not self._resume.get():
            raise Stopped

    def _wait(self) -> None:
        error = self._paused.get()
        if error or self._result is not None:
            self._thread.join()
        if isinstance(error, ValueError) and self._draws.before_loop:  # pipelines check their inputs first
            raise Refused(f"the pipeline refuses this request: {error}") from error
        if isinstance(error, ValueError | AssertionError | LookupError):  # other errors may be a GPU fault
            raise GenerationError(f"the pipeline failed: {error!r}") from error
        if error:
            raise error

    def _run(self, work: PipelineCall) -> None:
        device = self._runner.loader.device
        on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        try:
            with torch.no_grad(), on_device, self._draws:
                self._result = work(self)
        except Stopped:
            return
        except BaseException as error:
            self._paused.put(error)
        else:
            self._paused.put(None)


class _Draws(TorchFunctionMode):
    """Makes the pipeline draw its noise in float32. Draws before the loop go into the reported noise hash."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self.before_loop = True
        self._noise = noise

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.randn or kwargs.get("generator") is not self._noise.generators[0]:
            return func(*args, **kwargs)
        shape = kwargs.get("size") or (args if isinstance(args[0], int) else args[0])
        draw = (
            self._noise.draw(*shape)[0]
            if self.before_loop
            else torch.randn(shape, generator=kwargs["generator"])
        )
        return draw.to(kwargs.get("device"), kwargs.get("dtype"))


def after_each_step(scheduler: Any, sampler: PipelineSampler) -> None:
    """Reports steps for a pipeline with no callback. `wraps` keeps the signature, which pipelines read."""
    step = scheduler.step

    @functools.wraps(step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        sampler.stepped(output[0])
        return output

    scheduler.step = watched


def impose_schedule(scheduler: Any, spec: Spec, skipped: int = 0) -> None:
    """Makes the scheduler take the request's `timesteps` or `sigmas`, whatever the pipeline gives it.

    We patch the scheduler because many pipelines lack these arguments, and the rest only pass them on to it.
    `skipped` is how many of its first steps the pipeline will leave out.
    """
    if not (schedule := custom_schedule(spec)):
        return
    set_timesteps = scheduler.set_timesteps

    @functools.wraps(set_timesteps)
    def imposed(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(set_timesteps).bind(*args, **kwargs).arguments
        set_timesteps(**schedule, **{name: given[name] for name in ("device", "mu") if name in given})
        if hasattr(scheduler, "set_begin_index"):  # a lookup by timestep fails where one repeats
            scheduler.set_begin_index(skipped * scheduler.order)

    scheduler.set_timesteps = imposed


def pin_device(pipeline: Any, loader: Loader) -> None:
    """Makes the pipeline run on the stage's device, wherever its weights are at the moment."""
    offloaded = () if loader.options.offload == "none" else loader.modules.values()
    private_api.set_execution_device(pipeline, loader.device, offloaded)
