"""Builds the whole service as a plain FastAPI app, with the stages in this process and no Ray."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI

from deployments.backends.local import LocalBackend
from deployments.ingress.app import create_app
from deployments.ingress.middleware.proxy import ProxyMiddleware
from deployments.settings.service import read_settings


def build_app(args: Mapping[str, Any]) -> FastAPI:
    """`args` are those of the Serve config. Raises `SetupError` for any that one process cannot apply.

    The app's lifespan loads the stages in the background, and `/health` answers 200 once they are ready.
    """
    settings = read_settings(args)
    backend = LocalBackend(settings)
    app = create_app(settings, backend.models, backend.vlms, backend, lambda _: backend.running())
    app.state.backend = backend
    # Not `add_middleware`, which would put it inside the handler that answers 500.
    app.middleware_stack = ProxyMiddleware(app.build_middleware_stack())
    return app
