"""`GET /health`, from what Serve's controller knows of each deployment."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from ray import serve

from deployments.runtime.ray_private import applications

FRESH_S = 0.25
STALE_S = 1  # a younger answer is used if the controller is slow to give a new one
QUICK_S, PATIENT_S = 0.02, 3
SERVING = ("ok", "idle")  # idle: scaled to zero, and starts with the next request


class Stages:
    """The state of this application's deployments."""

    def __init__(self, failures: Mapping[str, str]) -> None:
        """`failures` is kept up to date with the deployments that run but could not load their model."""
        self._failures = failures
        self._application = serve.get_replica_context().app_name
        self._asking: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "health")  # its own, so that uploads cannot hold it up
        self._known: dict[str, dict[str, Any]] = {}
        self._asked = -math.inf

    async def states(self, names: Iterable[str], max_age_s: float = FRESH_S) -> dict[str, dict[str, Any]]:
        if (age := time.monotonic() - self._asked) > max_age_s:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(self._ask())
            await asyncio.wait([self._asking], timeout=QUICK_S if age < STALE_S else PATIENT_S)
        known = self._known | {
            name: {"status": "failed", "replicas": 0, "error": error}
            for name, error in self._failures.items()
        }
        return {name: known.get(name, {"status": "loading", "replicas": 0}) for name in names}

    def replicas(self, name: str) -> int:
        return self._known.get(name, {}).get("replicas", 0)

    async def _ask(self) -> None:
        try:
            known = await asyncio.wrap_future(self._thread.submit(applications))
        except Exception as error:  # replicas serve on while the controller restarts
            return logging.getLogger("ray.serve").warning("Serve's controller did not answer: %s", error)
        deployments = known.get(self._application, {}).get("deployments", {})
        self._known = {name: _describe(details) for name, details in deployments.items()}
        self._asked = time.monotonic()


def router(stages: Stages, needed: list[str], optional: list[str], about: dict[str, Any]) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> JSONResponse:
        """200 when a clip can start, 503 while a stage loads, 500 if one cannot."""
        states = await stages.states(needed + optional)
        details = {"stages": states, **about}
        if errors := [f"{name}: {states[name]['error']}" for name in needed if "error" in states[name]]:
            return JSONResponse({"status": "failed", "error": "; ".join(errors), **details}, 500)
        if all(states[name]["status"] in SERVING for name in needed):
            return JSONResponse({"status": "ok", **details})
        return JSONResponse({"status": "loading", **details}, 503)

    return routes


def cause_in_log(log: str) -> str:
    """The cause at the end of one of Serve's messages, without its traceback."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", log).strip()
    _, ours, cause = plain.rpartition("SetupError: ")
    return " ".join((cause if ours else plain.rpartition("\n")[2]).split())[:1000]


def _describe(deployment: dict[str, Any]) -> dict[str, Any]:
    status, message, replicas = deployment["status"], deployment["message"], deployment["replicas"]
    if running := sum(replica["state"] == "RUNNING" for replica in replicas):
        return {"status": "ok", "replicas": running}
    if status == "DEPLOY_FAILED" or "failed to start" in message:
        return {"status": "failed", "replicas": 0, "error": cause_in_log(message)}
    idle = status == "HEALTHY" and not replicas
    return {"status": "idle" if idle else "loading", "replicas": 0}
