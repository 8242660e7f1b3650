"""Continuous batching: requests join and leave between any two tokens."""

import logging
import queue
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from models.errors import GenerationError, OutOfMemory, Stopped
from models.out_of_memory import RecoveringLimit, is_out_of_memory
from models.vlm.batch import RunningBatch
from models.vlm.jobs import Job

log = logging.getLogger(__name__)

_READ_BETWEEN_STEPS = 512  # prompt tokens; then the running answers get their turn
_PATIENCE = 32  # how many smaller requests may pass one that is waiting for room
_FREE_PADDING = 4096  # tokens; past this, padding may at most double a batch
RETRY_AFTER_S = (0.5, 2.0, 8.0)  # for a request that ran out of memory alone: a neighbour may free some


@dataclass(eq=False)
class _Group:
    batch: RunningBatch
    jobs: list[Job]


class Scheduler:
    """`max_batch` bounds the rows of a forward pass, and `max_tokens` the tokens cached in all.

    Requests that do not fit one batch form another, and the batches take turns. One that must give up
    its memory waits, and later reads its prompt and its answer so far again.
    """

    def __init__(self, model: Any, max_batch: int, max_tokens: int) -> None:
        self._model = model
        self._max_batch, self._max_tokens = RecoveringLimit(max_batch), RecoveringLimit(max_tokens)
        self.broken = False
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._groups: list[_Group] = []

    @property
    def max_batch(self) -> int:
        return self._max_batch.value

    @property
    def max_tokens(self) -> int:
        return self._max_tokens.value

    def submit(self, job: Job | None) -> None:
        """From any thread. None ends `run`."""
        self._inbox.put(job)

    @torch.inference_mode()
    def run(self) -> None:
        while self._receive():
            self._admit()
            self._merge()
            self._step_all()
            self._shed()
            if self._idle_s() != 0:
                self._rest()
        for job in [*self._waiting, *self._running]:
            job.finish(Stopped("the VLM has shut down"))

    @property
    def _running(self) -> list[Job]:
        return [job for group in self._groups for job in group.jobs]

    @property
    def _held(self) -> int:
        return sum(group.batch.size for group in self._groups)

    def _idle_s(self) -> float | None:
        """How long there is nothing to do. None is until a request arrives."""
        if self._groups:
            return 0
        due = min((job.not_before for job in self._waiting), default=None)
        return None if due is None else max(0, due - time.monotonic())

    def _receive(self) -> bool:
        try:
            while (job := self._inbox.get(timeout=self._idle_s())) is not None:
                self._waiting.append(job)
        except queue.Empty:
            return True
        return False

    def _rest(self) -> None:
        try:
            torch.cuda.empty_cache()  # other stages may share this GPU
            torch.zeros(1, device=self._model.device).item()
        except RuntimeError as error:  # after some CUDA errors, every call fails until the process ends
            self.broken = not is_out_of_memory(error)

    def _admit(self) -> None:
        read = 0
        while read < _READ_BETWEEN_STEPS and (job := self._next()):
            read += job.length
            group = _Group(RunningBatch(self._model), [job])
            try:
                job.start(group.batch)
            except Exception as error:
                self._recover([job], job.length, error)
                return
            if not job.done:
                self._groups.append(group)

    def _next(self) -> Job | None:
        self._waiting = deque(job for job in self._waiting if not job.done)
        # With room to grow, so that what was just shed does not come straight back.
        room = self.max_tokens * 7 // 8 - self._held
        now = time.monotonic()
        due = [job for job in self._waiting if job.not_before <= now]
        for job in due:
            if not self._groups or job.length <= room:
                due[0].passed_over += job is not due[0]
                self._waiting.remove(job)
                return job
            if job.passed_over >= _PATIENCE:
                break
        return None

    def _merge(self) -> None:
        for group in self._groups[1:]:
            earlier = self._groups[: self._groups.index(group)]
            if host := next((other for other in earlier if self._fit_together(other, group)), None):
                self._groups.remove(group)
                host.jobs += group.jobs
                try:
                    host.batch.join(group.batch)
                except Exception as error:
                    self._drop(host, error)

    def _fit_together(self, one: _Group, other: _Group) -> bool:
        lengths = one.batch.lengths + other.batch.lengths
        size = len(lengths) * max(lengths)
        return (
            len(lengths) <= self.max_batch
            and size <= 2 * sum(lengths) + _FREE_PADDING
            and self._held - one.batch.size - other.batch.size + size <= self.max_tokens * 7 // 8
            and not any(job.suspect for job in one.jobs + other.jobs)
            and one.batch.can_join
        )

    def _step_all(self) -> None:
        for group in list(self._groups):
            self._step(group)

    def _step(self, group: _Group) -> None:
        try:
            logits = group.batch.step([job.tokens[-1:] for job in group.jobs])
            for job, row in zip(group.jobs, logits, strict=True):
                try:
                    job.advance(row[-1])
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    _fail(job, error)
            self._keep(group, [row for row, job in enumerate(group.jobs) if not job.done])
        except Exception as error:
            self._drop(group, error)

    def _keep(self, group: _Group, rows: list[int]) -> None:
        if not rows:
            self._groups.remove(group)
        elif len(rows) < len(group.jobs):
            group.jobs = [group.jobs[row] for row in rows]
            group.batch.keep(rows)

    def _shed(self) -> None:
        """Answers grow. Past the bound, the newest gives way."""
        while self._held > self.max_tokens and len(self._running) > 1:
            group = self._groups[-1]
            self._waiting.appendleft(group.jobs[-1])
            try:
                self._keep(group, list(range(len(group.jobs) - 1)))
            except Exception as error:
                self._drop(group, error)

    def _drop(self, group: _Group, error: Exception) -> None:
        self._groups.remove(group)
        self._recover(group.jobs, group.batch.size, error)

    def _recover(self, jobs: list[Job], size: int, error: Exception) -> None:
        """Fail a request only once it is the one that can be at fault."""
        full = is_out_of_memory(error)
        if full and (len(jobs) > 1 or self._groups):
            if len(jobs) > 1:
                self._max_batch.lower_to(len(jobs) // 2)
            self._max_tokens.lower_to((self._held + size) // 2)
            log.warning(
                "out of memory; for now %d rows a pass, %d tokens in all", self.max_batch, self.max_tokens
            )
        elif full and jobs[0].retries < len(RETRY_AFTER_S):
            wait = RETRY_AFTER_S[jobs[0].retries]
            jobs[0].retries += 1
            jobs[0].not_before = time.monotonic() + wait
            log.warning("out of memory with one request; trying it again in %g s", wait)
        elif len(jobs) > 1:
            log.warning("a batch failed, so its requests now run alone", exc_info=error)
            for job in jobs:
                job.suspect = True
        else:
            _fail(jobs[0], error)
        self._waiting.extendleft(reversed(jobs))  # `_next` drops the finished


def _fail(job: Job, error: Exception) -> None:
    if is_out_of_memory(error):
        job.finish(OutOfMemory(f"the VLM ran out of memory at {job.length} tokens; send less at a time"))
    elif not job.done:
        log.error("a request failed", exc_info=error)
        job.finish(GenerationError(f"the VLM failed: {error}"))
