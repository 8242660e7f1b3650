"""`GET /health`: the state of each deployment."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from deployments.backends.protocol import Backend
from deployments.generation.service import GenerationService, with_source
from deployments.generation.vlm_client import VlmClient
from deployments.ingress.answers.service import Health, PlainError
from deployments.ingress.openapi import Responses
from deployments.runtime.errors import ApiError
from deployments.storage.clips import ClipStore

MAX_AGE_S = 0.25
SERVING = ("ok", "idle")  # idle: scaled to zero, and starts with the next request
_ANSWERS: Responses = {"4XX": {"model": PlainError}, 500: {"model": Health}, 503: {"model": Health}}


def router(
    generation: GenerationService, store: ClipStore, backend: Backend, about: dict[str, Any]
) -> APIRouter:
    """`about` is added to every answer."""
    routes = APIRouter()

    def scope_of(model: str | None) -> tuple[list[str], list[VlmClient]]:
        """The deployments that decide the status, and the VLMs to list."""
        runners, vlms = generation.runners, generation.vlms.clients
        if model is None:
            return [name for runner in runners.values() for name in runner.deployments], list(vlms.values())
        if model in runners:
            return runners[model].deployments, []
        if model in vlms:
            return [vlms[model].model.deployment], [vlms[model]]
        if found := with_source(generation.models.values(), model):
            return scope_of(found.name)
        if name := next((name for name, vlm in vlms.items() if vlm.model.source == model), None):
            return scope_of(name)
        raise ApiError(404, f"there is no model {model[:200]!r}; served: {', '.join([*runners, *vlms])}")

    @routes.get("/health", response_model=Health, responses=_ANSWERS)
    async def health(model: str | None = None) -> JSONResponse:
        """200 when a clip can start, 503 while a stage loads, 500 if one cannot or the disk is full.

        `model` names one alone.
        """
        needed, vlms = scope_of(model)
        states = await backend.states(needed + [vlm.model.deployment for vlm in vlms], MAX_AGE_S)
        for vlm in vlms:
            if vlm.load_error:
                states[vlm.model.deployment] = {"status": "failed", "replicas": 0, "error": vlm.load_error}
        details = {"stages": states, **about}
        if model is not None:
            details |= _only(about, generation, needed)
        try:
            store.check_disks()
        except ApiError as error:
            return JSONResponse({"status": "failed", "error": str(error), **details}, 500)
        if errors := [f"{name}: {states[name]['error']}" for name in needed if "error" in states[name]]:
            return JSONResponse({"status": "failed", "error": "; ".join(errors), **details}, 500)
        if all(states[name]["status"] in SERVING for name in needed):
            return JSONResponse({"status": "ok", **details})
        return JSONResponse({"status": "loading", **details}, 503)

    return routes


def _only(about: dict[str, Any], generation: GenerationService, deployments: list[str]) -> dict[str, Any]:
    """The lists of models, cut down to the one that has these deployments."""
    names = [name for name, runner in generation.runners.items() if runner.deployments == deployments]
    names += [name for name, vlm in generation.vlms.clients.items() if vlm.model.deployment in deployments]
    return {kind: [entry for entry in about[kind] if entry["name"] in names] for kind in ("models", "vlms")}
