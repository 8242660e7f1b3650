"""Mixed requests from many clients against a private demo service, with cancels and bad input among them.

    python -m benchmarks.soak [--requests 2000] [--clients 16]

Exits with 1 if a request is lost or gets a 5xx, memory grows by over 10%, or /health's p99 is over 250 ms.
"""

import argparse
import asyncio
import collections
import contextlib
import hashlib
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from reelserve.launch import Service, serve_config

MIX = {"clip": 20, "job": 20, "image": 20, "delete": 10, "hang_up": 5, "bad": 25}
PROMPTS = ("a red circle moving left", "a blue square moving up", "a green triangle moving down")
BAD: tuple[dict[str, Any], ...] = (
    {"width": 33},
    {"steps": "2"},
    {"prompt": " "},
    {"model": "none"},
    {"image": "AAAA"},
    {"stpes": 2},
)
WARM_UP_SHARE = 0.15
MAX_GROWTH, MAX_HEALTH_P99_MS = 0.10, 250


class Soak:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http
        self.statuses: collections.Counter[int] = collections.Counter()
        self.faults: list[str] = []
        self.health_ms: list[float] = []
        self._hashes: dict[str, str] = {}

    async def call(self, method: str, path: str, expected: tuple[int, ...] = (200,), **more: Any) -> Any:
        answer = await self.http.request(method, path, **more)
        self.statuses[answer.status_code] += 1
        if answer.status_code not in expected:
            raise AssertionError(f"{method} {path}: {answer.status_code} {answer.text[:200]}")
        return answer

    async def verify(self, body: dict[str, Any], result: dict[str, Any]) -> None:
        """The file is whole, and is what the same request gave before."""
        sha256 = hashlib.sha256((await self.call("GET", result["video_url"])).content).hexdigest()
        assert sha256 == result["video_sha256"] == self._hashes.setdefault(json.dumps(body), sha256), body

    async def one(self, number: int) -> None:
        chance = random.Random(number)
        [kind] = chance.choices(list(MIX), list(MIX.values()))
        body = {"prompt": chance.choice(PROMPTS), "width": chance.choice((32, 48)), "height": 32}
        body |= {"num_frames": chance.choice((1, 5)), "steps": 2, "seed": chance.randrange(4)}
        if kind == "clip":
            await self.verify(body, (await self.call("POST", "/v1/clips", json=body)).json())
        elif kind == "image":
            answer = await self.call("POST", "/v1/images/generations", json=body | {"num_frames": 1})
            assert answer.json()["data"][0]["b64_json"]
        elif kind == "job":
            job = (await self.call("POST", "/v1/videos", json=body)).json()
            events = await self.call("GET", f"/v1/videos/{job['id']}/events")
            last = json.loads(events.text.strip().splitlines()[-1].removeprefix("data: "))
            assert last["status"] == "completed", last
            await self.verify(body, last)
        elif kind == "delete":
            job = (await self.call("POST", "/v1/videos", json=body | {"steps": 20})).json()
            await asyncio.sleep(chance.uniform(0, 1.5))
            await self.call("DELETE", f"/v1/videos/{job['id']}")
        elif kind == "hang_up":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(chance.uniform(0.05, 1.5)):
                    await self.call("POST", "/v1/clips", json=body | {"steps": 20})
        else:
            route = chance.choice(("/v1/clips", "/v1/videos"))
            await self.call("POST", route, (400, 404), json=body | chance.choice(BAD))

    async def run(self, numbers: range, clients: int) -> None:
        async def client(shared: Iterator[int]) -> None:
            for number in shared:
                try:
                    await self.one(number)
                except (AssertionError, httpx.HTTPError) as error:
                    self.faults.append(f"request {number}: {error!r}")

        shared, watcher = iter(numbers), asyncio.create_task(self._watch_health())
        await asyncio.gather(*(client(shared) for _ in range(clients)))
        watcher.cancel()

    async def _watch_health(self) -> None:
        while True:
            start = time.perf_counter()
            try:
                await self.call("GET", "/health")
            except (AssertionError, httpx.HTTPError) as error:
                self.faults.append(repr(error))
            self.health_ms.append((time.perf_counter() - start) * 1000)
            await asyncio.sleep(0.2)


def memory_mb(service: Service) -> float:
    """Of all its processes, with shared pages counted once."""
    total = 0
    for process in service.processes():
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total / 2**20


async def measure(service: Service, requests: int, clients: int) -> dict[str, Any]:
    # Idle connections are dropped before the server would drop them under a new request.
    limits = httpx.Limits(keepalive_expiry=2)
    async with httpx.AsyncClient(base_url=service.url, timeout=120, limits=limits, trust_env=False) as http:
        soak, warm, start = Soak(http), round(requests * WARM_UP_SHARE), time.perf_counter()
        await soak.run(range(warm), clients)
        before = memory_mb(service)
        await soak.run(range(warm, requests), clients)
        seconds, after = time.perf_counter() - start, memory_mb(service)
    return {
        "requests": requests,
        "clients": clients,
        "seconds": round(seconds),
        "statuses": dict(sorted(soak.statuses.items())),
        "faults": soak.faults,
        "memory_mb": [round(before), round(after)],
        "memory_growth": round(after / before - 1, 4),
        "health_p50_ms": round(statistics.median(soak.health_ms), 1),
        "health_p99_ms": round(statistics.quantiles(soak.health_ms, n=100, method="inclusive")[98], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data_dir:
        config = serve_config({"models": [{"source": "demo"}], "vlm": None, "data_dir": data_dir})
        with Service(config, {"REELSERVE_API_KEYS": ""}, num_gpus=0) as service:
            result = asyncio.run(measure(service, options.requests, options.clients))
            time.sleep(2)  # for the last hang-up to arrive
            result["unfinished_runs"] = len(list(Path(data_dir).glob("scratch/*/*/")))
    print(json.dumps(result, indent=2))
    over = result["memory_growth"] > MAX_GROWTH or result["health_p99_ms"] > MAX_HEALTH_P99_MS
    sys.exit(bool(over or result["faults"] or result["unfinished_runs"]))


if __name__ == "__main__":
    main()
