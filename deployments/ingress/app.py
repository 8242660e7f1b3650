"""The Ingress deployment: puts the routes together."""

import gc
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.generation.generator import GenerationService
from deployments.generation.stage_runner import StageRunner
from deployments.generation.vlm_assist import VlmAssistant
from deployments.generation.vlm_client import VlmClients
from deployments.ingress.middleware.api_keys import ApiKeys, bound_host
from deployments.ingress.middleware.caller import CallerMiddleware
from deployments.ingress.middleware.errors import add_error_handlers
from deployments.ingress.routes import chat, clips, health, images, videos
from deployments.ingress.routes import models as listing
from deployments.ingress.routes import studio as page
from deployments.jobs.runner import open_runner
from deployments.planning.hardware import dashboard_url
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.settings.service import Settings
from deployments.storage.clips import ClipStore


# The ingress does its own admission, and must stay reachable for /health when the queue is full.
@serve.deployment(max_ongoing_requests=4096, max_constructor_retry_count=2)
@serve.ingress()
class Ingress:
    def __init__(
        self,
        settings: Settings,
        models: Sequence[ServedModel],
        handles: Mapping[str, Sequence[DeploymentHandle]],
        vlm_models: Sequence[ServedVlm],
        vlm_handles: Sequence[DeploymentHandle],
    ) -> None:
        vlms = VlmClients(vlm_models, vlm_handles)
        stages = health.Stages(vlms.failures)
        chains = {model.name: StageRunner(model, stages, *handles[model.name]) for model in models}
        generation = GenerationService(models, chains, settings.max_queue, VlmAssistant(vlms))
        store, keys = ClipStore(settings), ApiKeys(settings.api_keys_env)
        runner = open_runner(settings, generation, store)
        needed = [name for chain in chains.values() for name in chain.deployments]
        about: dict[str, Any] = {"models": [{"name": model.name, "reason": model.reason} for model in models]}
        about["vlms"] = [{"name": model.name, "reason": model.reason} for model in vlm_models]
        about |= {"jobs": runner.health, "api_keys": keys.required}
        about["dashboard"] = dashboard_url()
        if warning := keys.warning(bound_host()):
            logging.getLogger("ray.serve").warning(warning)
            about["warning"] = warning

        # The interactive docs load scripts from other sites, so only the schema is served.
        self._app = FastAPI(title="reelserve", docs_url=None, redoc_url=None)
        add_error_handlers(self._app)
        self._app.add_middleware(CallerMiddleware, keys=keys, deadline_s=settings.deadline_s)
        self._app.include_router(health.router(stages, needed, vlms.deployments, about))
        self._app.include_router(listing.router([*map(listing.describe, models), *vlms.descriptions]))
        self._app.include_router(chat.router(vlms, settings))
        self._app.include_router(clips.router(generation, store, settings.answer))
        self._app.include_router(images.router(generation, store))
        self._app.include_router(page.router())
        self._app.include_router(videos.router(runner))
        gc.freeze()  # walking the imported libraries would stall every request now and then

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app
