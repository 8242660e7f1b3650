"""`GET /v1/activity`: each stage's load, and the way of the caller's recent requests through the stages."""

import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request

from deployments.backends.protocol import Backend
from deployments.generation.service import GenerationService
from deployments.ingress.answers.activity import ServiceActivity
from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.openapi import errors
from deployments.runtime.budgets import MIB

MAX_AGE_S = 1


def router(generation: GenerationService, backend: Backend) -> APIRouter:
    routes = APIRouter(responses=errors(OpenAiError))

    @routes.get("/v1/activity")
    async def get_activity(request: Request) -> ServiceActivity:
        """As the ingress replica that answers has seen it since it started."""
        names = [name for runner in generation.runners.values() for name in runner.deployments]
        names += [vlm.model.deployment for vlm in generation.vlms.clients.values()]
        states = await backend.states(names, MAX_AGE_S)
        stages = [*_model_stages(generation, states), *_vlm_stages(generation, states)]
        requests = [
            {"job": each.job, "model": each.model, "kind": each.kind, "spans": list(map(vars, each.spans))}
            for each in generation.activity.of(caller_of(request).owner)
        ]
        return ServiceActivity.model_validate({"now": time.time(), "stages": stages, "requests": requests})

    return routes


def _model_stages(generation: GenerationService, states: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for model in generation.models.values():
        runs = generation.activity.runs_by_phase(model.name)
        loads = {
            "text_encoder": _one_a_replica(runs["text_encode"], states[model.stages["text_encoder"].name]),
            "denoiser": {"running": runs["denoise"], "waiting": runs["queue"] + runs["paused"]},
            "vae_decoder": {"running": runs["vae_decode"], "waiting": runs["decode_queue"]},
        }
        for stage, load in loads.items():
            name, options = model.stages[stage].name, model.stage_options[stage]
            yield (
                states[name]
                | load
                | {
                    "deployment": name,
                    "model": model.name,
                    "stage": stage,
                    "device": options.device,
                    "peak_memory_mb": generation.activity.peak_memory_mb.get(model.name, {}).get(stage),
                    "budget_mb": options.budget.bytes / MIB if options.budget else None,
                }
            )


def _vlm_stages(generation: GenerationService, states: dict[str, Any]) -> Iterator[dict[str, Any]]:
    runs = generation.activity.runs_by_phase()
    for index, client in enumerate(generation.vlms.clients.values()):
        vlm, state = client.model, states[client.model.deployment]
        assisting = 0 if index else runs["enhance_prompt"] + runs["best_of"]  # only the first VLM assists
        yield (
            state
            | _one_a_replica(assisting, state)
            | {
                "deployment": vlm.deployment,
                "model": vlm.name,
                "stage": "vlm",
                "device": "cuda" if vlm.gpus else "cpu",
                "peak_memory_mb": None,
                "budget_mb": vlm.peak_bytes / MIB if vlm.gpus and vlm.peak_bytes else None,
            }
        )


def _one_a_replica(runs: int, state: dict[str, Any]) -> dict[str, int]:
    """These stages do not say when a call's turn comes, so each replica counts as running one."""
    running = min(runs, state["replicas"])
    return {"running": running, "waiting": runs - running}
