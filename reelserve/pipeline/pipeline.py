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
from deployments.generation.progress import Progress
from deployments.generation.service import GenerationService
from deployments.ingress.routes.models import describe
from deployments.runtime.errors import ApiError
from models.errors import GenerationError, Refused
from reelserve.pipeline.arguments import Action, Request, read_request, service_settings
from reelserve.pipeline.background import BackgroundLoop
from reelserve.pipeline.media import holds_video
from reelserve.pipeline.output import PipelineOutput

OnStep = Callable[[int, int], object]
_Update = tuple[Progress, int]  # with how often the request runs the model in all


class Pipeline:
    """A model that is loaded in this process. docs/library.md has examples.

    `source` and `model_keys` are the keys of one entry of the config's `models`. `vlm` is a source or the
    config's `vlm` block; `enhance_prompt` and `best_of` need it. `embed_prompt` puts the prompt in each
    file's metadata. Raises `ValueError` for a wrong key.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] = "auto",
        *,
        vlm: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        progress_bar: bool = True,
        embed_prompt: bool = False,
        **model_keys: Any,
    ) -> None:
        settings = service_settings({"source": source, **model_keys}, vlm, embed_prompt)
        backend = LocalBackend(settings)
        self._generation = GenerationService(
            backend.models, backend.vlms, backend, settings.max_queue, settings.embed_prompt
        )
        self._model, self.progress_bar = backend.models[0], progress_bar
        self._loop = BackgroundLoop(backend.running(wait=True))
        # Unloads a pipeline that is dropped without `close`, as when a notebook's cell is run again.
        weakref.finalize(self, self._loop.request_stop).atexit = False

    @property
    def info(self) -> dict[str, Any]:
        """The model's tasks, valid sizes, defaults and limits, as `/v1/models` lists them."""
        return describe(self._model)

    def generate(self, prompt: str, *, on_step: OnStep | None = None, **fields: Any) -> PipelineOutput:
        """Makes one clip or image. `fields` are those of `/v1/clips`.

        `on_step(done, total)` is called after each denoising step. If it raises, or on Ctrl-C, the run is
        cancelled. Raises `ValueError` for a wrong request and `RuntimeError` for a failed run.
        """
        return self._run("generate", {"prompt": prompt, **fields}, on_step)

    def edit(
        self, source: Any, prompt: str, *, on_step: OnStep | None = None, **fields: Any
    ) -> PipelineOutput:
        """Redraws a picture as `/v1/images/edits` does, or a video as `/v1/videos/edits` does."""
        name = "video" if holds_video(source) else "image"
        if fields.get(name) is not None or fields.get("video") is not None:
            twice = name if fields.get(name) is not None else "video"
            raise Refused(f"the source is the first argument, so omit {twice}", twice)
        return self._run("edit", {**fields, "prompt": prompt, name: source}, on_step)

    def extend(
        self, video: Any, prompt: str, seconds: float, *, on_step: OnStep | None = None, **fields: Any
    ) -> PipelineOutput:
        """Makes a clip that is `video` followed by `seconds` more, as `/v1/videos/extensions` does."""
        if video is None:
            raise Refused("video is required: it is the source of the extension", "video")
        return self._run("extend", {**fields, "prompt": prompt, "video": video, "seconds": seconds}, on_step)

    def close(self) -> None:
        """Cancels any run and frees the weights. It waits for the step in progress."""
        self._loop.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, action: Action, arguments: Mapping[str, Any], on_step: OnStep | None) -> PipelineOutput:
        request = read_request(self._model, arguments, action)
        updates: queue.SimpleQueue[_Update | None] = queue.SimpleQueue()
        run: Future[PipelineOutput] = self._loop.submit(_generate, self._generation, request, updates.put)
        try:
            run.add_done_callback(lambda _: updates.put(None))
            self._follow(updates, on_step)
            if run.cancelled():
                raise RuntimeError("the pipeline was closed during the run")
            return run.result()
        finally:
            run.cancel()

    def _follow(self, updates: queue.SimpleQueue[_Update | None], on_step: OnStep | None) -> None:
        """Shows progress until the run ends. It runs in the caller's thread, where Ctrl-C arrives."""
        steps_done: dict[int, int] = {}  # by seed, which each candidate and each generation has its own of
        with tqdm(desc="encode", unit="step", disable=not self.progress_bar) as bar:
            while item := updates.get():
                update, runs = item
                if step := update.step:
                    steps_done[update.seed] = step.index + 1
                    done, bar.total = sum(steps_done.values()), step.total * runs
                    bar.update(done - bar.n)
                    if on_step:
                        on_step(done, step.total * runs)
                bar.set_description(update.stage)


async def _generate(
    generation: GenerationService, request: Request, on_update: Callable[[_Update], None]
) -> PipelineOutput:
    try:
        resolved = await generation.resolve(
            request.fields, request.image_format, like_source=request.like_source
        )
        resolved = replace(resolved, keep_frames=True, warnings=request.warnings + resolved.warnings)
        started, runs = time.time(), resolved.fields.get("best_of", 1) * resolved.generations
        with tempfile.TemporaryDirectory(prefix="reelserve-", ignore_cleanup_errors=True) as scratch:
            file = await generation.generate(
                resolved, Path(scratch), lambda update: on_update((update, runs))
            )
            return PipelineOutput.read(file, started, is_clip=request.image_format is None)
    except ApiError as error:  # an HTTP status means nothing here
        if error.status < 500:
            raise Refused(str(error), error.param) from None
        raise GenerationError(str(error)) from error
