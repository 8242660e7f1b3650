"""The denoising loop of every family.

The caller runs `start`, then `step` once for each step, then `finish`, in lockstep on all ranks. Between
two steps, `save` gives a state from which a later `start` goes on, here or in another process.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

from models.engines.base import Engine
from models.engines.identity import model_identity, request_identity
from models.engines.run import Run, Staged, UnusableState, Usage
from models.engines.warm_up import compile_and_warm_up
from models.errors import SetupError
from models.families.protocol import Batch, DenoiseStage, Family, Sampler, can_pause, optional_hook
from models.loading.device import device_for, set_deterministic
from models.loading.options import LoadOptions
from models.optimize.attention_choice import choose_backend, is_lossy
from models.optimize.cuda_graphs import GraphedForward
from models.optimize.lora.adapters import LoraAdapters
from models.optimize.quant import DENOISERS, check_device, quantise
from models.out_of_memory import clear_frames
from models.parallel.cfg import run_cfg_parallel
from models.parallel.mesh import Mesh
from models.parallel.tensor import shares_in
from models.sampling.host_syncs import without_host_syncs
from models.sampling.noise import Noise
from models.sampling.step_cache import PRESETS, StepCache
from models.spec import Spec
from models.tensors import pack, pack_all, read_if_finite, require_finite, unpack_all
from models.wire import Denoised, EncodedPictures, EncodedText, Latents, Notes, SavedRun, Step, Trace

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _abandons_on_error(
    method: Callable[Concatenate["DenoiseEngine", Arguments], Result],
) -> Callable[Concatenate["DenoiseEngine", Arguments], Result]:
    """Frees the batch's tensors when `method` fails. Inside it, its own locals would keep them alive."""

    @wraps(method)
    def guarded(engine: "DenoiseEngine", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return method(engine, *args, **kwargs)
        except BaseException as error:
            clear_frames(error)
            engine._drop_run()
            engine._adapters.end_request()
            gc.collect()
            engine.release()
            raise

    return guarded


class DenoiseEngine(Engine[DenoiseStage]):
    def __init__(self, family: Family, options: LoadOptions, mesh: Mesh = Mesh()) -> None:  # noqa: B008
        check_device(options, device_for(options))
        set_deterministic(options.deterministic)  # first, because it rules out some attention kernels
        options = replace(options, attention=choose_backend(options, family, mesh))
        super().__init__("denoiser", family, family.load_denoiser, options, mesh)
        self._run: Run | None = None
        self._identity = model_identity(family, self.stage, self.loader) if can_pause(family) else {}
        denoiser = (module for name, module in self.loader.modules.items() if name.startswith(DENOISERS))
        self._graphs = GraphedForward(next(denoiser)) if options.cuda_graphs else None
        # A plug-in may inherit a card that compiles, with a stage that cannot be warmed up.
        warms_up = getattr(type(self.stage), "warm_up", DenoiseStage.warm_up) is not DenoiseStage.warm_up
        self._compiled = bool(warms_up or options.compile) and compile_and_warm_up(
            self.loader, self.card, self._adapters, self._warm_up
        )

    def adapt(self) -> None:
        # A plug-in may inherit a card with `tensor_degrees`, and load its model by its own means.
        if self.loader.mesh.tensor.size > 1 and not any(map(shares_in, self.loader.modules.values())):
            raise SetupError("tensor_parallel: the family has no plan for its denoiser; valid: 1")
        quantise(self.loader)
        self._adapters = LoraAdapters(self.loader, self.family, self.name)

    def release(self) -> None:
        self._adapters.release()
        super().release()

    def end_request(self) -> None:
        self._adapters.end_request()
        super().end_request()

    def read_loras(self, spec: Spec) -> None:
        """Reads the request's files from `lora_dir`. `start` does so too, if this was not called."""
        with self.running():
            self._adapters.prepare(spec)

    @_abandons_on_error
    def _warm_up(self, spec: Spec) -> None:
        self.offloader.begin_request(spec, 1)
        with self.running(), self._graphs.recording() if self._graphs else contextlib.nullcontext():
            optional_hook(self.stage, DenoiseStage.warm_up)(spec)
        self.release()

    @_abandons_on_error
    def start(
        self,
        specs: Sequence[Spec],
        text: EncodedText,
        pictures: EncodedPictures | None,
        saved: SavedRun | None = None,
    ) -> int:
        """Begins a batch, or goes on from `saved`, and returns its total number of steps.

        If `saved` cannot be used, the batch starts over with a warning, and `steps_done` is 0. That depends
        only on things that all ranks have in common, so they agree without communicating.
        """
        self._begin(specs, text, pictures)
        if saved is not None and (fault := self._restore(saved)):
            self._begin(specs, text, pictures)  # again, because a part of the state may have been loaded
            for item in range(len(specs)):
                self._current().batch.warn(item, f"denoising started over, because the saved state {fault}")
        return self._current().sampler.steps

    @property
    def steps_done(self) -> int:
        """Of the current batch, with those from before it was restored."""
        return self._current().steps_run

    def save(self) -> SavedRun:
        """A copy of the current run in host memory. The run goes on, and one rank alone may call this."""
        if not can_pause(self.family):
            raise RuntimeError(f"the {self.card.family} family cannot save a run")
        with self.running():
            return self._current().save(self._usage(), self.device)

    def _restore(self, saved: SavedRun) -> str | None:
        """Returns what is wrong with `saved`, if it cannot be used."""
        if not can_pause(self.family):
            return "cannot be used by this model's family"
        try:
            with self.running():
                self._current().restore(saved, self.device)
        except UnusableState as error:
            return str(error)
        return None

    def _usage(self) -> Usage:
        return self._current().usage(self.peak_memory_mb(), self.offloader.bytes_moved)

    def _begin(self, specs: Sequence[Spec], text: EncodedText, pictures: EncodedPictures | None) -> None:
        self._drop_run()
        self.offloader.begin_request(specs[0], len(specs))
        self.reset_peak_memory()
        started, moved = time.time(), self.offloader.bytes_moved
        with self.running():
            batch = Batch(
                specs,
                Noise([spec.noise_seed for spec in specs], pictures.noise if pictures else ()),
                [unpack_all(arrays, self.device) for arrays in text.prompts],
                [unpack_all(arrays, self.device) for arrays in text.negatives],
                [unpack_all(arrays, self.device) for arrays in (pictures.pictures if pictures else ())],
            )
            self._adapters.select(batch.spec)
            sampler = self.stage.start(batch)
            # The last step has all the LoRAs, which the identity must cover and the response must list.
            added = self._add_loras(batch.spec, sampler, sampler.steps - 1, {})
        trace = text.trace | pictures.trace if pictures else text.trace
        step_cache = StepCache(PRESETS[batch.spec.acceleration], sampler.steps, len(specs))
        identity = self._identity | request_identity(specs, text, pictures, self._adapters.identity())
        drawn = batch.noise.bytes_drawn()
        self._run = Run(batch, sampler, text.notes, trace, started, step_cache, moved, identity, drawn)
        self._run.added_loras = added

    def _add_loras(
        self, spec: Spec, sampler: Sampler, step: int, applied: Mapping[str, float]
    ) -> Mapping[str, float]:
        """Applies the LoRAs that the sampler adds for this step, in place of `applied`, and returns them."""
        wanted = sampler.added_loras(step) if isinstance(sampler, Staged) else {}
        if wanted != applied:
            self._adapters.select(replace(spec, lora={**spec.lora, **wanted}))
        return wanted

    @_abandons_on_error
    def step_and_preview(self) -> Step:
        """`step` with a preview. Previews need the starting noise, so use this for the first step too."""
        run = self._current()
        with self.running():
            run.begin_previews()
            step = self._step()
            picture = run.preview()
        return step if picture is None else replace(step, preview=picture.numpy())

    @_abandons_on_error
    def step(self) -> Step:
        return self._step()

    def _step(self) -> Step:
        run, start = self._current(), time.perf_counter()
        sampler, index = run.sampler, run.steps_run
        with self.running(synchronize=False):
            run.added_loras = self._add_loras(run.batch.spec, sampler, index, run.added_loras)
            mesh, predict = self.loader.mesh, partial(sampler.predict, index)
            compute = partial(run_cfg_parallel, mesh.cfg, predict=predict, even=mesh.shard_weights)
            phase = optional_hook(sampler, Sampler.phase)(index)
            predictions = run.step_cache.predict(index, sampler.branches(index), phase, compute)
            with without_host_syncs(self.device):
                sampler.advance(index, predictions)
            errors = run.step_cache.errors(mesh)
            run.step_cache.plan(read_if_finite(f"denoising step {index + 1}", sampler.latents, errors))
        run.steps_run += 1
        run.resident_blocks = self.offloader.resident_blocks or run.resident_blocks
        dump = pack(sampler.latents.float()) if run.batch.spec.step_dump else None
        return Step(index, sampler.steps, (time.perf_counter() - start) * 1000, dump)

    @_abandons_on_error
    def finish(self) -> tuple[Latents, Denoised]:
        result = self._result()
        self.abandon()
        return result

    def _result(self) -> tuple[Latents, Denoised]:
        run, mesh = self._current(), self.loader.mesh
        noise = run.batch.noise
        with self.running():
            result = run.sampler.result()
            require_finite("the denoiser", *result.values())
            latents = Latents(pack_all(result), noise.states(with_draws=False))
        usage = self._usage()
        sequential = self.loader.options.offload == "sequential"
        trace = Trace(
            usage.spans,
            {self.name: usage.peak_memory_mb},
            {
                "steps_run": run.steps_run,
                "device": self.device.type,
                "dtype": self.loader.options.dtype,
                "attention": self.loader.options.attention,
                **({"attention_lossy": True} if is_lossy(self.loader.options.attention) else {}),
                "compile": self._compiled,
                **({"cuda_graphs": self._graphs.replayed} if self._graphs else {}),
                "offload_bytes_per_step": usage.bytes_moved // max(1, run.steps_run),
                "resident_blocks": run.resident_blocks if sequential else None,
                "quant": self.loader.options.quant,
                **mesh.layout.as_settings(),
                **run.step_cache.skipped(),
                **self._adapters.effective(),
                **self.loader.effective,
            },
        )
        notes = [self._notes(item) for item in range(len(run.notes))]
        return latents, Denoised(noise.sha256(), notes, run.trace | trace)

    def _notes(self, item: int) -> Notes:
        run = self._current()
        earlier, skipped = run.notes[item], run.step_cache.skipped(item)
        warnings = earlier.warnings + run.batch.warnings.get(item, []) + self._adapters.warnings()
        return Notes(warnings, earlier.cache + (["denoise_steps"] if skipped else []), skipped)

    def abandon(self) -> None:
        """Ends the current batch. Its tensors are dropped first, so that their memory can be released."""
        self._drop_run()
        self.end_request()

    def _drop_run(self) -> None:
        run, self._run = self._run, None
        if run:
            optional_hook(run.sampler, Sampler.close)()

    def _current(self) -> Run:
        if self._run is None:
            raise RuntimeError("no batch has been started")
        return self._run
