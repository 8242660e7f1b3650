"""Jobs on a private demo service, while its processes are killed and frozen at random.

    python -m benchmarks.chaos [--jobs 200] [--faults 50] [--seed 0]

Exits with 1 if a job is lost, fails or changes, or if a kill costs more than one interval's steps.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
import psutil

from reelserve.launch import Service, StartupError, serve_config

T = TypeVar("T")
CHECKPOINT_EVERY_S = 0.25
CLIP = {"prompt": "a red circle moving left", "steps": 40}
VARIANTS = [CLIP | {"seed": seed, "acceleration": kind} for seed in range(3) for kind in ("exact", "fast")]
# Words of a process's title, and how often it is chosen. After a kill of the last two, everything restarts.
TARGETS: dict[str, float] = {
    "RankActor": 4,
    ":Denoiser": 3,
    "TextEncoder": 3,
    "VaeDecoder": 3,
    "Ingress": 4,
    "ServeController": 1,
}
TARGETS |= {"ProxyActor": 1, "raylet/raylet": 0.5, "gcs_server": 0.5}
FAULTS = {"kill": 6, "freeze for a while": 3, "freeze for good": 1}
REPLACED_WHEN_FROZEN = list(TARGETS)[:5]


class Chaos:
    def __init__(self, data_dir: str) -> None:
        args = {"models": [{"source": "demo"}], "vlm": None, "data_dir": data_dir, "lease_s": 4}
        config = serve_config(args | {"checkpoint_every_s": CHECKPOINT_EVERY_S})
        self.service = Service(config, {"REELSERVE_API_KEYS": ""}, num_gpus=0)
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.service.url, timeout=3, limits=limits, trust_env=False)

    def until(self, condition: Callable[[], T | None]) -> T:
        """Restarts the service if it has exited, as a supervisor would."""
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            try:
                self.service.check_running()
                if value := condition():
                    return value
            except StartupError:
                self.service.stop()
                self.service.start()
            except httpx.HTTPError:
                time.sleep(0.5)
            time.sleep(0.1)
        raise SystemExit(f"the service made no progress for ten minutes\n{self.service.log()[-3000:]}")

    def get(self, job: str) -> dict[str, Any]:
        answer = self.http.get(f"/v1/videos/{job}")
        if answer.status_code == 404 and "video_not_found" in answer.text:
            raise SystemExit(f"{job} is lost")
        return answer.raise_for_status().json()

    def submit(self, body: dict[str, Any], key: str) -> str:
        def post() -> str:
            answer = self.http.post("/v1/videos", json=body, headers={"Idempotency-Key": key})
            return answer.raise_for_status().json()["id"]

        return self.until(post)

    def when(self, job: str, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        return self.until(lambda: now if (now := self.get(job))["completed_at"] or condition(now) else None)

    def ended(self, job: str) -> dict[str, Any]:
        return self.when(job, lambda _: False)

    def process(self, title: str) -> psutil.Process | None:
        for process in self.service.processes():
            with contextlib.suppress(psutil.Error, IndexError):
                if title in process.cmdline()[0] and process.status() != psutil.STATUS_STOPPED:
                    return process
        return None

    def cause(self, fault: str, title: str, seconds: float) -> None:
        process = self.until(lambda: self.process(title))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill() if fault == "kill" else process.suspend()
            if fault == "freeze for a while":
                time.sleep(seconds)
                process.resume()

    def steps_redone(self, title: str) -> dict[str, float]:
        """Kills a process in the middle of one long job."""
        job = self.submit(CLIP | {"steps": 400}, title)
        rank = self.until(lambda: self.process("RankActor"))
        self.when(job, lambda now: now["step"] > 100)
        rank.suspend()  # holds the count still while it is read
        time.sleep(0.5)
        reached = self.get(job)["step"]
        self.cause("kill", title, 0)
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.resume()
        done = self.ended(job)
        interval = CHECKPOINT_EVERY_S * 1000 / statistics.median(done["stage_ms"]["denoise_steps"])
        return {"redone": reached - done["effective"]["resumed_from_step"], "interval": round(interval, 1)}


def run(chaos: Chaos, job_count: int, fault_count: int, seed: int) -> dict[str, Any]:
    chance, start = random.Random(seed), time.monotonic()
    expected = [
        chaos.ended(chaos.submit(body, f"calm {k}"))["video_sha256"] for k, body in enumerate(VARIANTS)
    ]
    redone = {title: chaos.steps_redone(title) for title in ("RankActor", "Ingress")}
    jobs: dict[str, int] = {}
    caused: collections.Counter[str] = collections.Counter()
    for number in range(fault_count):
        fresh = []
        while len(jobs) < job_count * (number + 1) // fault_count:
            variant = chance.randrange(len(VARIANTS))
            fresh.append(chaos.submit(VARIANTS[variant], f"job {len(jobs)}"))
            jobs[fresh[-1]] = variant
        if fresh:  # each fault comes while jobs are running
            chaos.when(fresh[0], lambda now: now["step"])
        time.sleep(chance.uniform(0, 0.7))
        [title], [fault] = (chance.choices(list(each), list(each.values())) for each in (TARGETS, FAULTS))
        if fault == "freeze for good" and title not in REPLACED_WHEN_FROZEN:
            fault = "freeze for a while"
        print(f"{time.monotonic() - start:4.0f} s, fault {number + 1}: {fault}, {title}", file=sys.stderr)
        chaos.cause(fault, title, chance.uniform(1, 6))
        caused[fault] += 1
    ended = {job: chaos.ended(job) for job in jobs}

    def changed(job: str) -> bool:
        file = chaos.until(lambda: chaos.http.get(f"/v1/videos/{job}/content").raise_for_status().content)
        return hashlib.sha256(file).hexdigest() != expected[jobs[job]]

    return {
        "jobs": len(jobs),
        "faults": caused,
        "seconds": round(time.monotonic() - start),
        "failed": [job["error"] for job in ended.values() if job["error"]],
        "changed": [job for job in jobs if not ended[job]["error"] and changed(job)],
        "resumed": sum("resumed_from_step" in job.get("effective", {}) for job in ended.values()),
        "steps_redone_after_killing": redone,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data_dir:
        chaos = Chaos(data_dir)
        with chaos.service, chaos.http:
            result = run(chaos, options.jobs, options.faults, options.seed)
    print(json.dumps(result, indent=2))
    too_many = any(
        each["redone"] > each["interval"] for each in result["steps_redone_after_killing"].values()
    )
    sys.exit(bool(result["failed"] or result["changed"] or too_many))


if __name__ == "__main__":
    main()
