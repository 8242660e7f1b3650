"""The ingress's memory and /health's latency under heavy but legal loads, on a private demo service.

    python -m benchmarks.ingress_memory [LOAD ...]

Memory is in MiB over the idle size. `ingress` and `proxy` are each process's own memory, and `shared` is the
part of Ray's object store that the ingress has touched. Exits with 1 if a request gets a wrong status, the
ingress grows by over 1.5 GiB, /health takes over a second, or the service logs an error.
"""

import argparse
import asyncio
import base64
import collections
import contextlib
import io
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx
from PIL import Image

from reelserve.launch import Service, serve_config

MIB = 2**20
MAX_GROWTH_MIB, MAX_HEALTH_S = 1536, 1
SETTLE_S, STALL_S = 5, 8
LOGGED_ERROR = re.compile(r"^.*(?: ERROR |/v1/\S+ 500 |\w(?:Error|Exception)(?::|$)).*", re.MULTILINE)
SMALL = {"prompt": "a red circle moving left", "width": 32, "height": 32, "num_frames": 5, "steps": 1}
HUGE = {"output_width": 4096, "output_height": 4096}
DUMP = {"width": 192, "height": 160, "num_frames": 17, "steps": 150, "step_dump": True}
LOADS = (
    "huge_clips",
    "huge_images",
    "many_values",
    "large_bodies",
    "queued_pictures",
    "step_dumps",
    "stalled_downloads",
    "hang_ups",
)


def encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps(SMALL | fields, separators=(",", ":")).encode()


def picture(side: int, image_format: str) -> str:
    Image.new("RGB", (side, side), "red").save(file := io.BytesIO(), image_format)
    return base64.b64encode(file.getvalue()).decode()


class Loads:
    """The bodies are made beforehand, so that making them does not count as /health's latency."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http
        self.statuses: collections.Counter[int] = collections.Counter()
        self.faults: list[str] = []
        self._unknown = encoded({f"{k:x}": 0 for k in range(800_000)})
        self._nested = encoded({"metadata": {"a": [[[]]] * (2 * MIB)}})
        self._large = encoded({"image": picture(3960, "BMP")})
        self._picture = encoded({"image": picture(4096, "PNG"), "steps": 20})

    async def post(self, route: str, body: bytes, expected: int = 200) -> Any:
        async def chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(body), MIB):
                yield body[start : start + MIB]

        answer = await self._http.post(route, content=chunks())
        self.statuses[answer.status_code] += 1
        if answer.status_code != expected:
            self.faults.append(f"{route}: {answer.status_code} {answer.text[:200]}")
        return answer.json()

    async def job(self, body: bytes) -> str:
        path = f"/v1/videos/{(await self.post('/v1/videos', body))['id']}"
        while not (job := (await self._http.get(path)).json())["completed_at"]:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        if job["error"]:
            self.faults.append(f"a job failed: {job['error']}")
        return path

    async def huge_clips(self) -> None:
        """`n: 3` at 4096x4096, and then eight thumbnails of it at once."""
        path = await self.job(encoded(HUGE | {"n": 3, "num_frames": 9}))
        answers = await asyncio.gather(
            *(self._http.get(f"{path}/content?variant=thumbnail") for _ in range(8))
        )
        self.faults += [f"a thumbnail: {answer.text}" for answer in answers if answer.is_error]

    async def huge_images(self) -> None:
        await self.post("/v1/images/generations", encoded(HUGE | {"n": 8, "num_frames": 1}))

    async def many_values(self) -> None:
        await asyncio.gather(*(self.post("/v1/videos", body, 400) for body in (self._unknown, self._nested)))

    async def large_bodies(self) -> None:
        """Eight of 60 MiB."""
        await asyncio.gather(*(self.post(route, self._large) for route in ("/v1/clips", "/v1/videos") * 4))

    async def queued_pictures(self) -> None:
        """Ten of 4096x4096."""
        await asyncio.gather(*(self.job(self._picture) for _ in range(10)))

    async def step_dumps(self) -> None:
        await self.post("/v1/clips", encoded(DUMP | {"guidance_scale": 1, "acceleration": "fastest"}))

    async def stalled_downloads(self) -> None:
        """Ten of 200 MiB whose clients read nothing, and then one that is read."""
        clip = await self.post("/v1/clips", encoded({}))
        os.truncate(clip["video_path"], 200 * MIB)  # the demo makes no file this large
        url = self._http.base_url
        with contextlib.ExitStack() as connections:
            for _ in range(10):
                _, writer = await asyncio.open_connection(url.host, url.port)
                connections.callback(writer.close)
                writer.write(f"GET {clip['video_url']} HTTP/1.1\r\nHost: {url.host}\r\n\r\n".encode())
            await asyncio.sleep(STALL_S)
            await self._http.get((await self.post("/v1/clips", encoded({})))["video_url"])
        async with self._http.stream("GET", clip["video_url"]) as answer:
            if (size := sum([len(chunk) async for chunk in answer.aiter_raw()])) != 200 * MIB:
                self.faults.append(f"a download had {size} bytes")

    async def hang_ups(self) -> None:
        for k in range(20):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.02 + 0.02 * k):
                    await self.post("/v1/clips", encoded({"steps": 200}))

    async def mix(self) -> None:
        await asyncio.gather(*(getattr(self, name)() for name in LOADS))


class Gauge:
    def __init__(self, service: Service) -> None:
        titled = [(process, " ".join(process.cmdline()[:1])) for process in service.processes()]
        self._ingress, self._proxy = (
            next(process for process, title in titled if name in title) for name in (":Ingress", "ProxyActor")
        )
        self._idle = self._sizes()

    def _sizes(self) -> dict[str, int]:
        ours, proxy = self._ingress.memory_info(), self._proxy.memory_info()
        return {"ingress": ours.rss - ours.shared, "proxy": proxy.rss - proxy.shared, "shared": ours.shared}

    def growth(self) -> dict[str, int]:
        return {name: (size - self._idle[name]) // MIB for name, size in self._sizes().items()}


async def measure(loads: Loads, name: str, gauge: Gauge, http: httpx.AsyncClient) -> dict[str, Any]:
    peak, waits = gauge.growth(), []

    async def watch_memory() -> None:
        while True:
            peak.update({key: max(peak[key], size) for key, size in gauge.growth().items()})
            await asyncio.sleep(0.02)

    async def watch_health() -> None:
        while True:
            start = time.perf_counter()
            (await http.get("/health")).raise_for_status()
            waits.append(time.perf_counter() - start)
            await asyncio.sleep(0.1)

    loads.statuses.clear()
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        watchers = group.create_task(watch_memory()), group.create_task(watch_health())
        await getattr(loads, name)()
        seconds = round(time.perf_counter() - start, 1)
        await asyncio.sleep(SETTLE_S)
        for watcher in watchers:
            watcher.cancel()
    result = {"peak": peak, "final": gauge.growth(), "health_s": round(max(waits), 2)}
    return {"load": name, "seconds": seconds, **result, "statuses": dict(loads.statuses)}


async def run(service: Service, names: list[str]) -> list[str]:
    """Prints a line for each load, and returns the faults."""
    limits = httpx.Limits(keepalive_expiry=2)
    async with httpx.AsyncClient(base_url=service.url, timeout=600, limits=limits, trust_env=False) as http:
        loads = Loads(http)
        await loads.job(encoded({"image": picture(32, "PNG")}))
        gauge = Gauge(service)
        for name in names:
            print(json.dumps(result := await measure(loads, name, gauge, http)), flush=True)
            if result["peak"]["ingress"] > MAX_GROWTH_MIB or result["health_s"] > MAX_HEALTH_S:
                loads.faults.append(f"{name} is over a limit")
    return loads.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=f"{', '.join(LOADS)} or mix. Default: all")
    names = parser.parse_args().loads or [*LOADS, "mix"]
    if unknown := set(names) - {*LOADS, "mix"}:
        parser.error(f"there is no load {unknown.pop()}")
    with tempfile.TemporaryDirectory() as data_dir:
        config = serve_config({"models": [{"source": "demo"}], "vlm": None, "data_dir": data_dir})
        with Service(config, {"REELSERVE_API_KEYS": ""}, num_gpus=0) as service:
            faults = asyncio.run(run(service, names))
            faults += LOGGED_ERROR.findall(service.log())
    print(*faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
