"""`/v1/models`: what each model accepts."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter

from deployments.generation.schedules import resolve_schedule
from deployments.ingress.body import MAX_BODY_BYTES
from deployments.ingress.middleware.errors import ApiError
from deployments.ingress.schemas.clips import MAX_BEST_OF, MAX_PROMPT_CHARACTERS, MAX_STEPS
from deployments.planning.served_models import ServedModel
from models.scheduler_names import class_name


def describe(model: ServedModel) -> dict[str, Any]:
    card = model.card
    configured = {name: value for name, value in model.settings.defaults.items() if value is not None}
    defaults = {**card.defaults, **configured, **resolve_schedule(card, configured)}
    defaults = {name: value for name, value in defaults.items() if value is not None}
    if defaults.get("scheduler"):
        defaults["scheduler"] = class_name(defaults["scheduler"], card.schedulers)
    return {
        "id": model.name,
        "family": card.family,
        "revision": model.family.checkpoint.revision,
        "dtype": model.dtype,
        "quant": model.settings.quant,
        "reason": model.reason,
        "tasks": card.tasks,
        "audio": card.sample_rate is not None,
        "grid": dataclasses.asdict(card.grid),
        "resolutions": card.resolutions,
        "defaults": defaults,
        "settings": sorted(card.settings | ({"negative_prompt"} if card.guided_by else set())),
        "schedulers": card.schedulers,
        "accelerations": ["exact", "fast", "fastest"] if card.accelerates else ["exact"],
        "examples": card.examples,
        "loras": list(model.settings.loras),
        "limits": {
            "steps": MAX_STEPS,
            "best_of": MAX_BEST_OF,
            "pixels": model.max_pixels,
            "prompt_characters": MAX_PROMPT_CHARACTERS,
            "body_bytes": MAX_BODY_BYTES,
        },
    }


def router(descriptions: Sequence[dict[str, Any]]) -> APIRouter:
    routes = APIRouter()
    common = {"object": "model", "created": int(time.time()), "owned_by": "reelserve"}
    entries = {entry["id"]: common | entry for entry in descriptions}

    @routes.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """Every model with its tasks, grid, defaults and limits. The first is the default."""
        return {"object": "list", "data": list(entries.values())}

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        if name not in entries:
            message = f"there is no model {name[:200]!r}; served: {', '.join(entries)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return entries[name]

    return routes
