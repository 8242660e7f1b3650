"""`Pipeline`: loads one model, and generates through the same `GenerationService` as the HTTP routes."""

import os
import queue
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tqdm.auto import tqdm

from deployments.backends.local import LocalBackend
from deployments.generation.progress import OnProgress, Progress
from deployments.generation.service import GenerationService
from deployments.ingress.routes.models import describe
from deployments.runtime.errors import ApiError
from models.errors import GenerationError, Refused
from reelserve.pipeline.arguments import Request, read_request, service_settings
from reelserve.pipeline.background import BackgroundLoop
from reelserve.pipeline.output import PipelineOutput

OnStep = Callable[[int, int], object]


class Pipeline:
    """A model that is loaded in this process. docs/library.md has examples.

    `source` and `model_keys` are the keys of one entry of the config's `models`. `vlm` is a source or the
    config's `vlm` block; `enhance_prompt` and `best_of` need it. Raises `ValueError` for a wrong key.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] = "auto",
        *,
        vlm: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        progress_bar: bool = True,
        **model_keys: Any,
    ) -> None:
        settings = service_settings({"source": source, **model_keys}, vlm)
        backend = LocalBackend(settings)
        self._generation = GenerationService(backend.models, backend.vlms, backend, settings.max_queue)
        self._model, self.progress_bar = backend.models[0], progress_bar
        self._loop = BackgroundLoop(backend.running(wait=True))
        # Unloads a pipeline that is dropped without `close`, as when a notebook's cell is run again.
        weakref.finalize(self, self._loop.request_stop).atexit = False

    @property
    def info(self) -> dict[str, Any]:
        """The model's tasks, valid sizes, defaults and limits, as `/v1/models` lists them."""
        return describe(self._model)

    def generate(self, prompt: str, *, on_step: OnStep | None = None, **fields: Any) -> PipelineOutput:
        """Makes one clip or image. `fields` are those of `/v1/clips`, and `output_format`.

        `on_step(done, total)` is called after each denoising step. If it raises, or on Ctrl-C, the run is
        cancelled. Raises `ValueError` for a wrong request and `RuntimeError` for a failed run.
        """
        request = read_request(self._model, {"prompt": prompt, **fields})
        updates: queue.SimpleQueue[Progress | None] = queue.SimpleQueue()
        run: Future[PipelineOutput] = self._loop.submit(_generate, self._generation, request, updates.put)
        try:
            run.add_done_callback(lambda _: updates.put(None))
            self._follow(updates, request.clips, on_step)
            if run.cancelled():
                raise RuntimeError("the pipeline was closed during the run")
            return run.result()
        finally:
            run.cancel()

    def close(self) -> None:
        """Cancels any run and frees the weights. It waits for the step in progress."""
        self._loop.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(
        self, updates: queue.SimpleQueue[Progress | None], clips: int, on_step: OnStep | None
    ) -> None:
        """Shows progress until the run ends. It runs in the caller's thread, where Ctrl-C arrives."""
        steps_done: dict[int, int] = {}  # by seed, since `best_of` makes several clips
        with tqdm(desc="encode", unit="step", disable=not self.progress_bar) as bar:
            while update := updates.get():
                if step := update.step:
                    steps_done[update.seed] = step.index + 1
                    done, bar.total = sum(steps_done.values()), step.total * clips
                    bar.update(done - bar.n)
                    if on_step:
                        on_step(done, step.total * clips)
                bar.set_description(update.stage)


async def _generate(
    generation: GenerationService, request: Request, on_progress: OnProgress
) -> PipelineOutput:
    try:
        resolved = await generation.resolve(request.fields, request.image_format)
        resolved = replace(resolved, keep_frames=True, warnings=request.warnings + resolved.warnings)
        started = time.time()
        with tempfile.TemporaryDirectory(prefix="reelserve-", ignore_cleanup_errors=True) as scratch:
            return PipelineOutput.read(
                await generation.generate(resolved, Path(scratch), on_progress), started
            )
    except ApiError as error:  # an HTTP status means nothing here
        if error.status < 500:
            raise Refused(str(error), error.param) from None
        raise GenerationError(str(error)) from error
