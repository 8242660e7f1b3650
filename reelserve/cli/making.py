"""Sends the requests of `generate`, `edit` and `extend`, shows their progress, and saves the files."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from reelserve.batch.concurrently import InFlight
from reelserve.cli.console import Exit, Failure, bar, err, out, progress, say, show, show_json, table
from reelserve.cli.targets import Target
from reelserve.client import Client, Job, Output, Report, ServiceError, Unreachable
from reelserve.files import FORMATS, BadInput, write_whole
from reelserve.media_fields import makes_clip

if TYPE_CHECKING:
    from reelserve.batch.manifest import Manifest

MAX_JOBS_AT_ONCE = 4  # enough to keep all three stages busy
MAX_IMAGES_AT_ONCE = 32  # two full batches: one waits while the other runs


@dataclasses.dataclass(frozen=True)
class Request:
    target: Target
    fields: Mapping[str, Any]
    ending: str  # of its files
    label: str  # names it in a message
    action: Literal["generate", "edit", "extend"] = "generate"

    @property
    def format(self) -> str:
        return FORMATS[self.ending.lower()]

    @property
    def is_clip(self) -> bool:
        return makes_clip(self.format, self.fields)

    @property
    def paths(self) -> list[Path]:
        return self.target.paths(self.ending)


def default_ending(models: Sequence[Mapping[str, Any]], name: str | None) -> str:
    """png for a model that makes only images, otherwise mp4."""
    model = next((m for m in models if m["id"] == name and m.get("grid")), models[0])
    return "png" if model["grid"]["num_frames"]["last"] == 1 else "mp4"


def queue_limit(client: Client) -> int:
    """An older service does not report its limit, so the default is assumed."""
    return client.health().get("max_queue", 64)


def affects_one_request(error: Exception) -> bool:
    """False if the next request would fail in the same way, as when the service is down."""
    if isinstance(error, ServiceError):
        return not isinstance(error, Unreachable) and error.status in (None, 400, 413, 500)
    return True


class Maker:
    """With `batch`, a request that fails does not stop the others, and no existing file is replaced."""

    def __init__(
        self, client: Client, as_json: bool, *, batch: bool, manifest: "Manifest | None" = None
    ) -> None:
        self._client, self._as_json, self._batch, self._manifest = client, as_json, batch, manifest
        self._max_queue = queue_limit(client) if batch else 1
        self._jobs: dict[Target, Job] = {}  # submitted and not yet saved
        self._failures: list[str] = []
        self._attempts = 0
        self._bars = progress()
        self._unit = "rows" if manifest else "prompts"
        self._total = self._bars.add_task(self._unit, visible=batch)

    def make(self, requests: Sequence[Request]) -> None:
        self._bars.update(self._total, total=len(requests))
        with self._bars:
            self._make_images([request for request in requests if not request.is_clip])
            self._make_clips([request for request in requests if request.is_clip])
        if self._failures:
            count = f"{len(self._failures)} of {len(requests)} {self._unit}"
            raise Failure(f"{count} failed; run it again to retry them", Exit.FAILED)

    def _make_images(self, requests: Sequence[Request]) -> None:
        """The service batches the images that are waiting together, so many requests are sent at once."""
        per_request = max((request.target.n for request in requests), default=1)
        limit = min(self._max_queue, max(2, MAX_IMAGES_AT_ONCE // per_request))
        in_flight = InFlight(self._fetch_images, requests, limit)
        try:
            for request, future in in_flight:
                self._finish(request, partial(self._wait_for_images, future))
        except (KeyboardInterrupt, ServiceError):
            for request, future in in_flight.pending:  # keep what arrived ahead of its turn
                if self._batch and future.done() and not future.exception():
                    self._save(request, future.result(), 0)
            raise

    def _make_clips(self, requests: Sequence[Request]) -> None:
        limit = min(self._max_queue, MAX_JOBS_AT_ONCE)
        try:
            for index, request in enumerate(requests):
                self._finish(request, partial(self._wait_for_clips, request, requests[index : index + limit]))
        except KeyboardInterrupt:
            for target in list(self._jobs):
                self._delete_job(target)
            raise

    def _finish(self, request: Request, wait: Callable[[], list[Output]]) -> None:
        began = time.monotonic()
        self._attempts += 1
        try:
            outputs = wait()
        except (ServiceError, BadInput, OSError) as error:  # the last two: a row's file has gone
            if not (self._batch and affects_one_request(error)):
                raise
            self._delete_job(request.target)
            self._note_failure(request, error)
        else:
            if not self._batch:
                self._bars.stop()
            self._save(request, outputs, time.monotonic() - began)
            if self._batch:  # the service would otherwise keep a second copy of every clip
                self._delete_job(request.target)
            self._jobs.pop(request.target, None)
        self._bars.advance(self._total)
        if self._manifest:
            self._manifest.refresh()

    def _note_failure(self, request: Request, error: Exception) -> None:
        self._failures.append(message := str(error))
        if self._manifest:
            for path in request.paths:
                if not path.exists():
                    self._manifest.record_failure(path, message)
        elif self._attempts == 3 and self._failures == [message] * 3 and getattr(error, "status", 0) == 400:
            raise error  # the first three prompts were refused alike, so the shared options are at fault
        say(f"failed: {request.label}: {message}", "red")

    def _fetch_images(self, request: Request) -> list[Output]:
        send = self._client.edit_image if request.action == "edit" else self._client.images
        return send(**_arguments(request))

    def _wait_for_images(self, future: futures.Future[list[Output]]) -> list[Output]:
        with self._progress_bar():
            return future.result()

    def _wait_for_clips(self, request: Request, upcoming: Sequence[Request]) -> list[Output]:
        with self._progress_bar() as show_progress:
            job = self._submit(request)
            # A request that fails here is tried again, and reported, in its own turn.
            with contextlib.suppress(ServiceError, BadInput, OSError):
                for later in upcoming:
                    self._submit(later)
            return self._client.download(self._client.wait(job, show_progress))

    @contextlib.contextmanager
    def _progress_bar(self) -> Iterator[Callable[[Job], None]]:
        task, reasons_shown = self._bars.add_task("waiting", total=None), set[str]()

        def show_progress(job: Job) -> None:
            step = f" {job.step}/{job.steps}" if job.stage == "denoise" else ""
            description = f"{job.stage or 'done'}{step}"
            self._bars.update(task, total=100, completed=job.progress, description=description)
            if job.waiting_for and job.waiting_for not in reasons_shown:
                reasons_shown.add(job.waiting_for)
                say(f"The job is waiting for {job.waiting_for}")

        try:
            yield show_progress
        finally:
            self._bars.remove_task(task)

    def _submit(self, request: Request) -> Job:
        if (target := request.target) not in self._jobs:
            # With this idempotency key, a batch that was killed finds its jobs again.
            # At another priority or in another format it is another request, which the service would
            # refuse under the same key.
            variant = f"{request.fields.get('priority') or ''}.{request.format}".encode()
            key = hashlib.sha256(bytes(target.stem.absolute()) + variant).hexdigest() if self._batch else None
            client = self._client
            senders: dict[str, Callable[..., Job]] = {
                "generate": client.submit,
                "edit": client.edit_video,
                "extend": client.extend,
            }
            self._jobs[target] = senders[request.action](key=key, **_arguments(request))
        return self._jobs[target]

    def _delete_job(self, target: Target) -> None:
        if job := self._jobs.pop(target, None):
            with contextlib.suppress(ServiceError):
                self._client.delete(job.id)

    def _save(self, request: Request, outputs: Sequence[Output], seconds: float) -> None:
        for path, output in zip(request.paths, outputs, strict=True):
            if self._batch and path.exists():  # an earlier run saved some of this request's files
                continue
            if self._manifest:
                self._manifest.record(path, output.report)
            if request.fields.get("step_dump"):  # first, since a batch takes a saved file as finished
                write_whole(Path(f"{path}.steps.safetensors"), self._client.step_dump(output))
            output.save(path)
            self._announce(request, path, output.report, seconds)
        for path, output in zip(request.target.last_frame_paths, outputs, strict=False):
            say(f"Last frame: {output.last_frame().save(path)}")

    def _announce(self, request: Request, path: Path, report: Report, seconds: float) -> None:
        for warning in report.warnings:
            say(f"warning: {request.label}: {warning}" if self._manifest else f"warning: {warning}", "yellow")
        if self._as_json:
            show_json({"path": str(path), "prompt": request.target.prompt, **dataclasses.asdict(report)})
            return
        if not self._batch:
            _show_timings(report, seconds)
        # Only the console that draws the bars can print above them.
        (say if out.is_terminal and err.is_terminal else show)(str(path))


def _arguments(request: Request) -> dict[str, Any]:
    """The format is always named, because a file's ending must be true whatever the service's default is."""
    target = request.target
    return {**request.fields, "prompt": target.prompt, "n": target.n, "output_format": request.format}


def _show_timings(report: Report, seconds: float) -> None:
    stages = {name: ms for name, ms in report.stage_ms.items() if not isinstance(ms, list)}
    rows = [(name, f"{ms:,.0f}", bar(ms / 1000 / seconds)) for name, ms in stages.items()]
    err.print(table(["stage", ">ms", ""], [*rows, ("total, by our clock", f"{seconds * 1000:,.0f}", "")]))
    effective = report.effective
    length = f", {effective['frames']} frames at {effective['fps']:g} fps" if effective["frames"] > 1 else ""
    size = f"{effective['width']}x{effective['height']}{length}"
    say(f"{effective['model']}: {size}, {effective['steps_run']} steps, seed {effective['seed']}")
