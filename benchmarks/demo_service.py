"""Overhead, memory over 200 requests, and image batching, on the demo: python -m benchmarks.demo_service"""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.serving import serving, timed
from reelserve.launch import Service

PROMPT = "a red circle moving left"
WARM_UP, REQUESTS, IMAGES, ROUNDS = 20, 200, 16, 5


def resident_mib(service: Service) -> dict[str, float]:
    sizes = {}
    for process in service.processes():
        with contextlib.suppress(psutil.Error, IndexError):
            title = process.cmdline()[0]
            if title.startswith(("ray::ServeReplica", "ray::Rank")):
                sizes[title.rpartition(":")[2].partition(".")[0]] = process.memory_info().rss / 2**20
    return sizes


def clips(service: Service, client: httpx.Client) -> None:
    outside, totals, stages = [], [], []
    for seed in range(WARM_UP + REQUESTS):
        if seed == WARM_UP:
            before = resident_mib(service)
        seconds, clip = timed(client, prompt=PROMPT, seed=seed)
        working = sum(ms for stage, ms in clip["stage_ms"].items() if stage not in ("queue", "denoise_steps"))
        outside.append(seconds * 1000 - working)
        totals.append(seconds * 1000)
        stages.append(clip["stage_ms"])
    outside, totals, stages = outside[WARM_UP:], totals[WARM_UP:], stages[WARM_UP:]
    share = median(part / whole for part, whole in zip(outside, totals, strict=True))
    print(f"A clip takes {median(totals):.0f} ms. Outside any stage, counting queue as outside: ", end="")
    print(f"median {median(outside):.0f} ms or {share:.1%}, ", end="")
    print(f"95th percentile {sorted(outside)[int(0.95 * REQUESTS)]:.0f} ms")
    names = [name for name in stages[0] if name != "denoise_steps"]
    print(", ".join(f"{name} {median(each[name] for each in stages):.1f} ms" for name in names))
    for name, after in resident_mib(service).items():
        print(f"{name}: {before[name]:.0f} MiB after {WARM_UP} requests, {after:.0f} after {REQUESTS} more")


def images(client: httpx.Client) -> None:
    def seconds(clients: int, first_seed: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            seeds = range(first_seed, first_seed + IMAGES)
            list(
                pool.map(
                    lambda seed: timed(client, "/v1/images/generations", prompt=PROMPT, seed=seed), seeds
                )
            )
        return time.perf_counter() - start

    _, *ratios = (seconds(1, 100 * k) / seconds(IMAGES, 100 * k + 50) for k in range(ROUNDS + 1))
    print(f"{IMAGES} images at once: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        serving(Path(name), [{"source": "demo"}]) as (service, client),
    ):
        clips(service, client)
        images(client)


if __name__ == "__main__":
    main()
