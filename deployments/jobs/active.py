"""The in-memory state of a job that this replica is running: its progress and its event subscribers."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, get_args

from PIL import Image

from deployments.generation.progress import Phase, Progress
from deployments.generation.timeline import Timeline
from deployments.jobs.deadline import RunningTime
from deployments.jobs.job import Job
from deployments.media.thumbnails import data_url

_BACKLOG = 64  # events kept for a watcher who reads slowly
_REPEAT_S = 1  # a job that only waits still moves up the queue


class ActiveJob:
    def __init__(self, job: Job) -> None:
        self.job = replace(job, status="queued", state={"progress": job.state.get("progress", 0)})
        self.stored = job  # as last written to the database
        self.began = asyncio.Event()
        self.task: asyncio.Task[None]
        self.finishing = False  # true while its result is being stored, which must not be cancelled
        self.running_time = RunningTime()
        self._done: dict[int, float] = {}  # by seed, the fraction of steps done
        self._timelines: dict[int, Timeline] = {}  # by clip
        self._interrupted = job.state.get("progress", 0) > 0  # until its next step shows where it goes on
        self._watchers: set[asyncio.Queue[Job | None]] = set()

    def on_progress(self, index: int, update: Progress) -> None:
        """Records the progress of clip `index`."""
        self.running_time.update(update)
        if not update.running:
            if self.began.is_set() and not self.running_time.running:
                stage = "queue" if update.stage == "denoise" else update.stage
                self._publish(replace(self.job, state=self.job.state | {"stage": stage}))
            return
        state: dict[str, Any] = self.job.state | {"stage": update.stage, "index": index, "waiting_for": None}
        if step := update.step:
            if self._interrupted or (step.index and not self._done):
                state["resumed_from_step"], self._interrupted = step.index, False
            self._done[update.seed] = (step.index + 1) / step.total
            # Progress stays below 100 until the job completes, and never goes back during a retry.
            progress = max(self.job.state["progress"], int(99 * sum(self._done.values()) / self.job.runs))
            state |= {"step": step.index + 1, "steps": step.total, "progress": progress}
            state["step_s"] = step.ms / 1000
            if step.preview is not None:
                state["preview"] = data_url(Image.fromarray(step.preview))
        elif update.stage == "denoise":
            state["step"] = round(self._done.get(update.seed, 0) * state.get("steps", 0))
        starts = self.job.starts + (not self.began.is_set())
        self.began.set()
        self._publish(replace(self.job, status="in_progress", state=state, starts=starts))

    def on_timeline(self, index: int, timeline: Timeline) -> None:
        self._timelines[index] = timeline
        timelines = [self._timelines[each] for each in sorted(self._timelines)]
        phases = [span.phase for each in timelines for span in each.current.values()]
        self._interrupted |= "recovering" in phases and self.began.is_set()
        state = {
            "phase": min(phases, key=get_args(Phase).index, default=self.job.state.get("phase", "queue")),
            "revised_prompt": timelines[0].revised_prompt,
            "scores": [[seed, score] for each in timelines for seed, score in each.scores.items()],
        }
        self.job = replace(self.job, state=self.job.state | state)
        # Not at once: progress usually follows, and watchers should get both in one event.
        asyncio.get_running_loop().call_soon(lambda: self._publish(self.job))

    def on_checkpoint(self) -> None:
        """The job is getting somewhere, so the earlier deaths of its ingress were not its doing."""
        self._publish(replace(self.job, starts=1))

    def wait_for(self, reason: str) -> None:
        self._publish(replace(self.job, state=self.job.state | {"waiting_for": reason, "phase": "queue"}))

    def unsaved(self) -> dict[str, Any]:
        """The columns that have changed since the last write."""
        job, stored = vars(self.job), vars(self.stored)
        return {name: job[name] for name in ("status", "state", "starts") if job[name] != stored[name]}

    async def changes(self) -> AsyncIterator[Job]:
        """The job now and after each change, until this replica stops running it."""
        queue: asyncio.Queue[Job | None] = asyncio.Queue(_BACKLOG)
        self._watchers.add(queue)
        try:
            job = None if self.task.done() else self.job
            while job:
                yield job
                try:
                    job = await asyncio.wait_for(queue.get(), _REPEAT_S)
                except TimeoutError:
                    job = self.job
        finally:
            self._watchers.discard(queue)

    def close(self) -> None:
        self._publish(None)

    def _publish(self, job: Job | None) -> None:
        self.job = job or self.job
        for queue in self._watchers:
            if queue.full():
                queue.get_nowait()
            queue.put_nowait(job)
