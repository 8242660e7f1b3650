"""Works out each unfinished job's `queue_position` and `eta_s`, from the jobs of all ingress replicas."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.generation.stage_runner import StageRunner
from deployments.jobs.active import ActiveJob
from deployments.jobs.executor import JobExecutor
from deployments.jobs.job import UNFINISHED, Job
from deployments.jobs.table import DatabaseDown
from deployments.scheduling.forecast import finish_times
from deployments.scheduling.policy import Run
from deployments.scheduling.ticket import latent_volume

MAX_AGE_S = 0.5  # however many clients poll, the table is read only this often
_NO_PLACE = {"queue_position": None, "eta_s": None}


class JobQueue:
    def __init__(self, executor: JobExecutor, active: Mapping[str, ActiveJob]) -> None:
        self._executor, self._active = executor, active
        self._stored: dict[str, Job] = {}
        self._ours: set[str] = set()  # the jobs that this replica was running when it read the table
        self._abandoned: set[str] = set()  # those that no replica holds
        self._read_at = -math.inf

    async def places(self, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        """The two fields for each of `jobs`, which may be newer than the table.

        A job whose ingress has died also gets a `phase`, since the stored one is no longer true.
        """
        asked = {job.id: job for job in jobs if job.status in UNFINISHED}
        if asked and time.monotonic() - self._read_at > MAX_AGE_S:
            self._read_at, ours = time.monotonic(), set(self._active)
            with contextlib.suppress(DatabaseDown):
                self._stored = {job.id: job for job in await self._executor.table.unfinished()}
                self._ours = ours
                self._abandoned = set(await self._executor.table.claimable())
        places: dict[str, dict[str, Any]] = {}
        if asked:
            known = {job_id: job for job_id, job in self._stored.items() if job_id not in self._ours}
            known |= {job_id: active.job for job_id, active in self._active.items()} | asked
            by_model = defaultdict(list)
            for job in known.values():
                if not job.state.get("waiting_for"):
                    by_model[job.request["fields"]["model"]].append(job)
            runners = self._executor.generation.runners
            for model in {job.request["fields"]["model"] for job in asked.values()} & runners.keys():
                places |= self._forecast(by_model[model], runners[model])
            for job_id in (asked.keys() & self._abandoned) - self._active.keys():
                if asked[job_id].state.get("progress") or asked[job_id].status == "in_progress":
                    places[job_id] = places.get(job_id, _NO_PLACE) | {"phase": "recovering"}
        return [places.get(job.id, _NO_PLACE) if job.id in asked else _NO_PLACE for job in jobs]

    def _forecast(self, jobs: Sequence[Job], runner: StageRunner) -> dict[str, dict[str, Any]]:
        by_run, times = {self._run_of(job): job for job in jobs}, runner.times
        for run, job in by_run.items():
            if job.id not in self._active and "step_s" in job.state:  # another replica has timed it
                times.record("step", int(run.step_cost), job.state["step_s"])
        timed = times.estimate("step", 1) is not None

        def seconds_left(run: Run) -> float:
            step_s = times.estimate("step", int(run.step_cost)) if timed else run.step_cost
            return (run.steps - run.steps_done) * (step_s or 0)

        ends = finish_times(list(by_run), seconds_left)
        places, ahead = {}, 0
        for run in sorted(ends, key=lambda run: (ends[run], run.ticket.arrived)):
            job = by_run[run]
            waits = job.state.get("stage", "queue") == "queue"
            ahead += waits
            # Replicas share the queue, but each clip runs on only one.
            denoised_s = max(ends[run] / runner.denoisers(), seconds_left(run) / job.runs)
            eta_s = denoised_s + (times.estimate("decode", int(run.step_cost)) or 0)
            places[job.id] = {
                "queue_position": ahead if waits else 0,
                "eta_s": round(eta_s, 1) if timed else None,
            }
        return places

    def _run_of(self, job: Job) -> Run:
        """All of a job's clips, as one run."""
        fields, state = job.request["fields"], job.state
        steps = state.get("steps", fields["steps"]) * job.runs
        volume = latent_volume(fields["width"], fields["height"], fields["num_frames"])
        done = state.get("step", 0) if job.runs == 1 else steps * state.get("progress", 0) // 99
        return Run(self._executor.ticket(job), steps, volume, done)
