"""A private service for a benchmark, and requests timed by the client's clock."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from reelserve.launch import Service, serve_config


@contextlib.contextmanager
def serving(folder: Path, models: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Service, httpx.Client]]:
    config = serve_config({"models": list(models), "vlm": None, "data_dir": str(folder / "data")})
    with (
        Service(config, num_gpus=0) as service,
        httpx.Client(base_url=service.url, timeout=600, trust_env=False) as client,
    ):
        yield service, client


def timed(client: httpx.Client, route: str = "/v1/clips", /, **fields: Any) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    answer = client.post(route, json=fields)
    seconds = time.perf_counter() - start
    if answer.status_code != 200:
        raise SystemExit(f"{route} answered {answer.status_code}: {answer.text}")
    return seconds, answer.json()
