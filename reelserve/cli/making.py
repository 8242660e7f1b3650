"""`reelserve generate`: runs the requests and saves what they make."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reelserve.cli.console import Exit, Failure, bar, err, out, progress, say, show, show_json, table
from reelserve.cli.targets import FORMATS, Target
from reelserve.client import Client, Job, Output, Report, ServiceError, Unreachable

AHEAD = 4  # jobs submitted at a time, so that the stages overlap


class Maker:
    def __init__(self, client: Client, fields: dict[str, Any], as_json: bool, *, batch: bool) -> None:
        self._client, self._fields, self._as_json, self._batch = client, fields, as_json, batch
        self._jobs: dict[Target, Job] = {}  # submitted and not yet saved
        self._bars = progress()

    def make(self, targets: Sequence[Target]) -> None:
        ending, failed = targets[0].ending or self._usual_ending(), list[str]()
        with self._bars:
            total = self._bars.add_task("prompts", total=len(targets), visible=self._batch)
            try:
                for index, target in enumerate(targets):
                    try:
                        self._make(target, targets[index + 1 : index + AHEAD], ending)
                    except ServiceError as error:
                        if not self._batch or not _of_one_prompt(error):
                            raise
                        self._forget(target)
                        failed.append(str(error))
                        if error.status == 400 and failed == [str(error)] * (index + 1) and index >= 2:
                            raise  # it is about the settings, which all prompts share
                        say(f"failed: {target.prompt[:60]}: {error}", "red")
                    self._bars.advance(total)
            except KeyboardInterrupt:
                for target in list(self._jobs):
                    self._forget(target)
                raise
        if failed:
            raise Failure(
                f"{len(failed)} of {len(targets)} prompts failed; run it again to retry them", Exit.FAILED
            )

    def _make(self, target: Target, following: Sequence[Target], ending: str) -> None:
        began, task = time.monotonic(), self._bars.add_task("waiting", total=None)

        told: set[str] = set()

        def follow(job: Job) -> None:
            step = f" {job.step}/{job.steps}" if job.stage == "denoise" else ""
            self._bars.update(
                task, total=100, completed=job.progress, description=f"{job.stage or 'done'}{step}"
            )
            if job.waiting_for and job.waiting_for not in told:
                told.add(job.waiting_for)
                say(f"The job is waiting for {job.waiting_for}")

        try:
            if (kind := FORMATS[ending.lower()]) == "mp4":
                job = self._submit(target)
                with contextlib.suppress(ServiceError):  # it comes up again in that prompt's own turn
                    for later in following:
                        self._submit(later)
                outputs = self._client.download(self._client.wait(job, follow))
            else:
                outputs = self._client.images(target.prompt, target.n, kind, **self._fields)  # type: ignore[arg-type]
        finally:
            self._bars.remove_task(task)
        if not self._batch:
            self._bars.stop()
        for path, output in zip(target.paths(ending), outputs, strict=True):
            self._announce(target, output.save(path), output, time.monotonic() - began)
        if self._batch:  # the service would otherwise keep a second copy of every clip
            self._forget(target)
        self._jobs.pop(target, None)

    def _submit(self, target: Target) -> Job:
        if target not in self._jobs:
            # With this key, a batch that was killed finds its jobs again.
            key = hashlib.sha256(bytes(target.stem.absolute())).hexdigest() if self._batch else None
            self._jobs[target] = self._client.submit(target.prompt, target.n, key, **self._fields)
        return self._jobs[target]

    def _forget(self, target: Target) -> None:
        if job := self._jobs.pop(target, None):
            with contextlib.suppress(ServiceError):
                self._client.delete(job.id)

    def _usual_ending(self) -> str:
        models = self._client.models()
        model = next((m for m in models if m["id"] == self._fields.get("model") and m.get("grid")), models[0])
        return "png" if model["grid"]["num_frames"]["last"] == 1 else "mp4"

    def _announce(self, target: Target, path: Path, output: Output, seconds: float) -> None:
        report = output.report
        for warning in report.warnings:
            say(f"warning: {warning}", "yellow")
        if self._as_json:
            show_json({"path": str(path), "prompt": target.prompt, **dataclasses.asdict(report)})
            return
        if not self._batch:
            _show_timings(report, seconds)
        # Only the console that draws the bars can print above them.
        (say if out.is_terminal and err.is_terminal else show)(str(path))


def _of_one_prompt(error: ServiceError) -> bool:
    """Otherwise the next prompt would meet it too."""
    return not isinstance(error, Unreachable) and error.status in (None, 400, 413, 500)


def _show_timings(report: Report, seconds: float) -> None:
    stages = {name: ms for name, ms in report.stage_ms.items() if not isinstance(ms, list)}
    rows = [(name, f"{ms:,.0f}", bar(ms / 1000 / seconds)) for name, ms in stages.items()]
    err.print(table(["stage", ">ms", ""], [*rows, ("total, by our clock", f"{seconds * 1000:,.0f}", "")]))
    ran = report.effective
    length = f", {ran['frames']} frames at {ran['fps']:g} fps" if ran["frames"] > 1 else ""
    size = f"{ran['width']}x{ran['height']}{length}"
    say(f"{ran['model']}: {size}, {ran['steps_run']} steps, seed {ran['seed']}")
