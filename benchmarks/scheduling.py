"""What pre-emption gains for a short request, and what it and checkpoints cost long ones.

python -m benchmarks.scheduling [--rounds 5] [--baseline d2281a0]

The baseline is a commit of this repository. Both services run at once, and take the rounds in turn.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.serving import timed
from reelserve.launch import serve_config

ROOT = Path(__file__).parents[1]
PROMPT = "a red circle moving left"
LONG = {"prompt": PROMPT, "width": 128, "height": 128, "num_frames": 17, "steps": 40}
IMAGE = {"prompt": PROMPT, "steps": 4}
JOBS, IMAGES = 6, 20
CHECKPOINT_EVERY_S = 1  # thirty times as often as the default, because these clips take only seconds
# Each tree's own launcher, in a process of its own. It stops when its input is closed.
SERVE = """
import json, sys
from reelserve.launch import Service
with Service(json.loads(sys.argv[1]), {"REELSERVE_API_KEYS": ""}, num_gpus=0) as service:
    print(service.url, flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def service_from(tree: Path, data: Path, **args: Any) -> Iterator[httpx.Client]:
    config = serve_config({"models": [{"source": "demo"}], "vlm": None, "data_dir": str(data), **args})
    command = [sys.executable, "-c", SERVE, json.dumps(config)]
    with subprocess.Popen(
        command, cwd=tree, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdin and child.stdout
        with (
            contextlib.closing(child.stdin),
            httpx.Client(base_url=child.stdout.readline().strip(), timeout=600, trust_env=False) as client,
        ):
            yield client


def submit(client: httpx.Client, **fields: Any) -> list[str]:
    return [timed(client, "/v1/videos", **LONG | fields, seed=seed)[1]["id"] for seed in range(JOBS)]


def wait_for(client: httpx.Client, job: str) -> None:
    while (status := client.get(f"/v1/videos/{job}").json()["status"]) != "completed":
        assert status != "failed"
        time.sleep(0.1)


def six_jobs_s(client: httpx.Client) -> float:
    start = time.perf_counter()
    for job in submit(client):
        wait_for(client, job)
    return time.perf_counter() - start


def image_s(client: httpx.Client) -> float:
    return timed(client, "/v1/images/generations", **IMAGE)[0]


def behind_long_jobs(client: httpx.Client, images: int) -> dict[str, float]:
    """Each image comes at a random moment, with six unfinished jobs ahead of it."""
    idle = statistics.median(image_s(client) for _ in range(15))
    jobs, chance, ratios = submit(client), random.Random(0), []
    for _ in range(images):
        time.sleep(chance.uniform(0.2, 1))
        for done in [job for job in jobs if client.get(f"/v1/videos/{job}").json()["completed_at"]]:
            jobs[jobs.index(done)] = timed(client, "/v1/videos", **LONG)[1]["id"]
        ratios.append(image_s(client) / idle)
    for job in jobs:
        client.delete(f"/v1/videos/{job}")
    return {
        "idle_ms": idle * 1000,
        "median_over_idle": statistics.median(ratios),
        "worst_over_idle": max(ratios),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--baseline", default="d2281a0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (tree := Path(name, "baseline")).mkdir()
        archive = subprocess.check_output(["git", "archive", options.baseline], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        with (
            service_from(tree, Path(name, "old")) as old,
            service_from(ROOT, Path(name, "new"), checkpoint_every_s=CHECKPOINT_EVERY_S) as new,
        ):
            for client in (old, new):
                timed(client, **LONG)
            rounds = [(six_jobs_s(old), six_jobs_s(new)) for _ in range(options.rounds)]
            ratios = sorted(before / now for before, now in rounds)
            result = {
                "six_jobs_s": rounds,
                "throughput_over_baseline": {"median": statistics.median(ratios), "all": ratios},
                "image": behind_long_jobs(new, IMAGES),
                "image_at_baseline": behind_long_jobs(old, 1),
            }
    print(
        json.dumps(json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 3)), indent=2)
    )


if __name__ == "__main__":
    main()
