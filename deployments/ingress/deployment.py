"""The Ingress deployment: the FastAPI app inside a Serve replica."""

import gc
from collections.abc import Mapping, Sequence

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.backends.ray_serve import ServeBackend
from deployments.ingress.app import create_app
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.runtime.ray_private import BuildsItsOwnAsgiApp
from deployments.settings.service import Settings


# The app limits its own queue. Serve's limit is high so that /health still answers when that queue is full.
@serve.deployment(max_ongoing_requests=4096, max_constructor_retry_count=2)
@serve.ingress()
class Ingress(BuildsItsOwnAsgiApp):
    def __init__(
        self,
        settings: Settings,
        models: Sequence[ServedModel],
        vlms: Sequence[ServedVlm],
        handles: Mapping[str, DeploymentHandle],
    ) -> None:
        self.asgi_app = create_app(settings, models, vlms, ServeBackend(handles))
        gc.freeze()  # otherwise each full collection walks the imported libraries and stalls every request
