"""`/v1/models`: what each model accepts."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from deployments.generation.defaults import listed_defaults
from deployments.generation.loras import lora_names, merged_loras
from deployments.generation.service import with_source
from deployments.generation.tasks import offered_tasks
from deployments.ingress import chat_media
from deployments.ingress.answers.service import Model, ModelList, OpenAiError, TaskInputs
from deployments.ingress.openapi import errors
from deployments.ingress.schemas import chat
from deployments.ingress.schemas.clips import MAX_BEST_OF, MAX_PROMPT_CHARACTERS, MAX_STEPS
from deployments.ingress.uploads import MAX_BODY_BYTES
from deployments.media import pictures, timeline
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.runtime.errors import ApiError
from models.families.protocol import can_pause


def describe(model: ServedModel) -> dict[str, Any]:
    card, tasks = model.card, offered_tasks(model.card)
    return {
        "id": model.name,
        "family": card.family,
        "revision": model.family.checkpoint.revision,
        "dtype": model.dtype,
        "quant": model.settings.quant,
        "components": {
            name: PurePath(where.partition("?")[0]).name for name, where in model.settings.components.items()
        },
        "reason": model.reason,
        "tasks": list(tasks),
        "inputs": {
            task: {name: getattr(inputs, name) for name in TaskInputs.model_fields}
            for task, inputs in tasks.items()
        },
        "audio": card.sample_rate is not None,
        "grid": dataclasses.asdict(card.grid),
        "resolutions": card.resolutions,
        "defaults": listed_defaults(model),
        "settings": sorted(card.settings | ({"negative_prompt"} if card.guided_by else set())),
        "schedulers": card.schedulers,
        "accelerations": ["exact", "fast", "fastest"] if card.accelerates else ["exact"],
        "pausable": can_pause(model.family),
        "examples": card.examples,
        "loras": lora_names(model),
        "merged_loras": merged_loras(model),
        "limits": {
            "steps": MAX_STEPS,
            "best_of": MAX_BEST_OF,
            "pixels": model.max_pixels,
            "prompt_characters": MAX_PROMPT_CHARACTERS,
            "body_bytes": MAX_BODY_BYTES,
        },
    }


def describe_vlm(model: ServedVlm) -> dict[str, Any]:
    """From the config alone, because a VLM's checkpoint is not read until its first use."""
    settings = model.settings
    return {
        "id": model.name,
        "family": "vlm",
        "revision": settings.revision,
        "dtype": settings.dtype,
        "reason": model.reason,
        "tasks": ["chat"] if settings.url else ["chat", "score"],
        "grid": None,
        "defaults": {"detail": "auto", "fps": settings.video_fps},
        "limits": {
            "max_context": None if settings.url else settings.max_context,
            "messages": chat.MAX_MESSAGES,
            "text_characters": chat.MAX_TEXT_CHARACTERS,
            "media": chat.MAX_MEDIA,
            "picture_pixels": pictures.MAX_PIXELS,
            "frame_pixels": timeline.MAX_FRAME_PIXELS,
            "video_seconds": timeline.MAX_SECONDS,
            "frames_shown": settings.max_frames,
            "pixels_shown": chat_media.MAX_PIXELS_SHOWN,
            "body_bytes": MAX_BODY_BYTES,
        },
    }


def router(models: Sequence[ServedModel], vlms: Sequence[ServedVlm]) -> APIRouter:
    routes = APIRouter(responses=errors(OpenAiError))
    common = {"object": "model", "created": int(time.time()), "owned_by": "reelserve"}

    def entries_now() -> dict[str, dict[str, Any]]:
        """Made for each request, because the files in a `lora_dir` come and go."""
        return {entry["id"]: common | entry for entry in (*map(describe, models), *map(describe_vlm, vlms))}

    @routes.get("/v1/models", response_model=ModelList)
    async def list_models() -> JSONResponse:
        """Every model with its tasks, grid, defaults and limits. The first is the default."""
        return JSONResponse({"object": "list", "data": list(entries_now().values())})

    @routes.get("/v1/models/{name:path}", response_model=Model)
    async def get_model(name: str) -> JSONResponse:
        """One model, by its name or its `source`."""
        if name not in (entries := entries_now()):
            if found := with_source(models, name) or next((vlm for vlm in vlms if vlm.source == name), None):
                return JSONResponse(entries[found.name])
            message = f"there is no model {name[:200]!r}; served: {', '.join(entries)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return JSONResponse(entries[name])

    return routes
