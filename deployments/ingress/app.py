"""Builds the FastAPI app. It is the same whether the stages run on Ray Serve or in this process."""

import logging
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.types import Lifespan

from deployments.backends.protocol import Backend
from deployments.generation.service import GenerationService
from deployments.ingress.middleware.api_keys import ApiKeys
from deployments.ingress.middleware.browsers import add_browser_rules
from deployments.ingress.middleware.caller import CallerMiddleware
from deployments.ingress.middleware.errors import add_error_handlers
from deployments.ingress.own_results import OwnResults
from deployments.ingress.routes import activity, chat, clips, health, images, previews, studio, usage, videos
from deployments.ingress.routes import models as model_list
from deployments.ingress.uploads import Uploads
from deployments.jobs.runner import open_runner
from deployments.jobs.signed_urls import SignedUrls, signing_secret
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.settings.service import Settings
from deployments.storage.clips import ClipStore
from deployments.tenants.usage import UsageMeter
from deployments.webhooks.sender import WebhookSender


def create_app(
    settings: Settings,
    models: Sequence[ServedModel],
    vlms: Sequence[ServedVlm],
    backend: Backend,
    lifespan: Lifespan[FastAPI] | None = None,
) -> FastAPI:
    """`lifespan` starts before the job runner and stops after it."""
    generation = GenerationService(models, vlms, backend, settings.max_queue, settings.embed_prompt)
    keys, store = ApiKeys(settings.api_keys_env, settings.tenants), ClipStore(settings)
    jobs = open_runner(settings, generation, store, backend, keys.tenants)
    results = OwnResults(jobs.executor)
    meter = UsageMeter(table := jobs.executor.table)
    links = SignedUrls(signing_secret(table.engine), settings.signed_url_s)
    webhooks = WebhookSender(table, settings.media)
    about: dict[str, Any] = {
        "models": [{"name": model.name, "reason": model.reason} for model in models],
        "vlms": [{"name": vlm.name, "reason": vlm.reason} for vlm in vlms],
        "jobs": jobs.health,
        "max_queue": settings.max_queue,
        "api_keys": keys.required,
        "dashboard": backend.dashboard_url,
    }
    if warning := keys.warning(backend.http_host):
        logging.getLogger("ray.serve").warning(warning)
        about["warning"] = warning

    # The interactive docs load scripts from other sites, so only the OpenAPI schema is served.
    app = FastAPI(title="reelserve", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.uploads, generation.open_spool = Uploads(store.spool), store.spool

    async def check_disks(request: Request) -> None:
        if request.method == "POST":  # results can still be downloaded and deleted, which makes room
            store.check_disks()

    needs_disk = [Depends(check_disks)]
    add_error_handlers(app)
    add_browser_rules(app, settings, keys.required)
    app.add_middleware(CallerMiddleware, keys=keys, deadline_s=settings.deadline_s)
    app.include_router(health.router(generation, store, backend, about))
    app.include_router(model_list.router(models, vlms))
    app.include_router(chat.router(generation.vlms, settings, meter))
    app.include_router(
        clips.router(generation, store, results, settings.answer, meter), dependencies=needs_disk
    )
    app.include_router(images.router(generation, store, results, meter), dependencies=needs_disk)
    app.include_router(previews.router(results))
    app.include_router(activity.router(generation, backend))
    app.include_router(studio.router())
    app.include_router(videos.router(jobs, results, backend.record, links, webhooks), dependencies=needs_disk)
    app.include_router(usage.router(meter, table))
    app.include_router(APIRouter(lifespan=webhooks.running))  # last, so it stops before the database closes
    return app
