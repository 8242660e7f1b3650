"""`GET /health`: the state of each deployment."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from deployments.backends.protocol import Backend
from deployments.generation.service import GenerationService
from deployments.ingress.answers.service import Health

MAX_AGE_S = 0.25
SERVING = ("ok", "idle")  # idle: scaled to zero, and starts with the next request


def router(generation: GenerationService, backend: Backend, about: dict[str, Any]) -> APIRouter:
    """`about` is added to every answer."""
    routes = APIRouter()
    needed = [name for runner in generation.runners.values() for name in runner.deployments]
    vlms = generation.vlms.clients.values()  # they are listed, but do not decide the status

    @routes.get("/health", response_model=Health, responses={500: {"model": Health}, 503: {"model": Health}})
    async def health() -> JSONResponse:
        """200 when a clip can start, 503 while a stage loads, 500 if one cannot."""
        states = await backend.states(needed + [vlm.model.deployment for vlm in vlms], MAX_AGE_S)
        for vlm in vlms:
            if vlm.load_error:
                states[vlm.model.deployment] = {"status": "failed", "replicas": 0, "error": vlm.load_error}
        details = {"stages": states, **about}
        if errors := [f"{name}: {states[name]['error']}" for name in needed if "error" in states[name]]:
            return JSONResponse({"status": "failed", "error": "; ".join(errors), **details}, 500)
        if all(states[name]["status"] in SERVING for name in needed):
            return JSONResponse({"status": "ok", **details})
        return JSONResponse({"status": "loading", **details}, 503)

    return routes
