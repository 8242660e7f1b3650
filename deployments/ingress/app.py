"""The Ingress deployment: puts the routes together."""

from collections.abc import Mapping, Sequence

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.catalog import Model
from deployments.ingress import clips, health, listing
from deployments.ingress.assist import Assistant
from deployments.ingress.chain import Chain
from deployments.ingress.chat import routes as chat
from deployments.ingress.chat.vlms import Vlms
from deployments.ingress.errors import add_error_handlers
from deployments.ingress.generation import Generation
from deployments.ingress.store import Store
from deployments.settings.service import Settings
from deployments.vlm_catalog import VlmModel


# The ingress does its own admission, and must stay reachable for /health when the queue is full.
@serve.deployment(max_ongoing_requests=4096, max_constructor_retry_count=2)
@serve.ingress()
class Ingress:
    def __init__(
        self,
        settings: Settings,
        models: Sequence[Model],
        handles: Mapping[str, Sequence[DeploymentHandle]],
        vlm_models: Sequence[VlmModel],
        vlm_handles: Sequence[DeploymentHandle],
    ) -> None:
        chains = {name: Chain(*stages) for name, stages in handles.items()}
        vlms = Vlms(vlm_models, vlm_handles)
        generation = Generation(models, chains, settings.max_queue, Assistant(vlms))
        stages = health.Stages(vlms.failures)
        needed = [name for chain in chains.values() for name in chain.deployments]
        about = {"models": [{"name": model.name, "reason": model.reason} for model in models]}
        about["vlms"] = [{"name": model.name, "reason": model.reason} for model in vlm_models]

        # The interactive docs load scripts from other sites, so only the schema is served.
        self._app = FastAPI(title="reelserve", docs_url=None, redoc_url=None)
        add_error_handlers(self._app)
        self._app.include_router(health.router(stages, needed, vlms.deployments, about))
        self._app.include_router(listing.router([*map(listing.describe, models), *vlms.descriptions]))
        self._app.include_router(chat.router(vlms, settings))
        self._app.include_router(clips.router(generation, Store(settings), settings.answer))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app
