"""Keeps a running job's state in its storage, so that it can go on from there after any crash.

The files are in the job's folder, and go when the job ends. The ingress writes them while the denoiser
takes its next steps.
"""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from deployments.jobs.job import Job
from deployments.runtime.budgets import CODECS, MIB
from deployments.storage.files import FileStorage
from models.sampling.state_file import DamagedState, read_state, write_state
from models.wire import Array, SavedRun, Step

logger = logging.getLogger("ray.serve")


class JobCheckpoints:
    """A fault here never fails the job. It costs steps, and adds to `warnings`."""

    def __init__(
        self, job: Job, files: FileStorage, scratch: Path, every_s: float, on_stored: Callable[[], None]
    ) -> None:
        self.every_s = every_s
        # The finished clips of a job wait in scratch for the others, and would be lost with the ingress.
        self.at_end = job.runs > 1
        self.warnings: dict[str, str] = {}  # by cause, so that each is told once
        self._job, self._files, self._scratch, self._on_stored = job, files, scratch, on_stored
        self._step_ms: dict[int, dict[int, float]] = {}  # by seed and step

    async def store(self, seed: int, event: Step | SavedRun) -> None:
        step_ms = self._step_ms.setdefault(seed, {})
        if isinstance(event, SavedRun):
            timings = {"step_ms": [step_ms.get(index, 0.0) for index in range(event.step)]}
            if await self._write(f"state-{seed}", replace(event, values=event.values | timings)):
                self._on_stored()
            return
        step_ms[event.index] = event.ms
        if event.latents:  # a step dump needs the steps before the checkpoint too
            await self._write(
                f"state-{seed}-{event.index}", SavedRun(event.index, {"latents": event.latents}, {})
            )

    async def load(self, seed: int) -> SavedRun | None:
        try:
            saved = await self._read(f"state-{seed}")
        except FileNotFoundError:
            return None
        except Exception as error:
            self._start_over(error)
            return None
        try:
            self._step_ms[seed] = dict(enumerate(saved.values.get("step_ms", ())))
            # Read every step now: a dump with a gap would be worse than a new start.
            async for _ in self.steps_before(seed, saved):
                pass
        except Exception as error:
            self._start_over(error)
            return None
        return saved

    async def steps_before(self, seed: int, saved: SavedRun) -> AsyncIterator[Step]:
        fields = self._job.request["fields"]
        for index in range(saved.step):
            latents = None
            if fields.get("step_dump"):
                latents = (await self._read(f"state-{seed}-{index}")).arrays["latents"]
            yield Step(
                index,
                saved.values.get("steps", fields["steps"]),
                self._step_ms[seed].get(index, 0.0),
                latents,
            )

    def _start_over(self, error: Exception) -> None:
        logger.warning("Job %s starts over, because its state cannot be read: %s", self._job.id, error)
        cause = error if isinstance(error, DamagedState) else type(error).__name__
        self.warnings["load"] = f"the job started over, because its saved state cannot be used: {cause}"

    async def _read(self, name: str) -> SavedRun:
        def size() -> int:
            with self._files.open(self._stored_name(name)) as file:
                return file.seek(0, os.SEEK_END)

        def read() -> SavedRun:
            with self._files.open(self._stored_name(name)) as file:
                saved = read_state(file.read())
            return replace(saved, arrays={key: self._on_disk(each) for key, each in saved.arrays.items()})

        return await CODECS.run(2 * await asyncio.to_thread(size), read)

    def _on_disk(self, array: Array) -> Array:
        """Every resumed clip keeps its state while it waits for a denoiser, which may take hours."""
        if array.data.nbytes < MIB:
            return array
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            file.write(array.data.data)
            file.flush()
            return replace(array, data=np.asarray(np.memmap(file, array.data.dtype, "c")))

    async def _write(self, name: str, saved: SavedRun) -> bool:
        def write() -> None:
            path = self._scratch / f"{name}.safetensors"
            try:
                write_state(saved, path)
                self._files.move_in(path, self._stored_name(name), durable=True)
            finally:
                path.unlink(missing_ok=True)

        try:
            await asyncio.to_thread(write)
        except Exception as error:
            logger.warning("Cannot store the state of job %s: %s", self._job.id, error)
            self.warnings["store"] = "a checkpoint could not be stored; the service's log says why"
            return False
        return True

    def _stored_name(self, name: str) -> str:
        return f"{self._job.folder}/{name}.safetensors"
