"""The Ingress deployment: the FastAPI app inside a Serve replica."""

import gc
from collections.abc import Mapping, Sequence

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.backends.ray_serve import ServeBackend
from deployments.ingress.app import create_app
from deployments.ingress.middleware.disconnects import DisconnectMiddleware
from deployments.ingress.middleware.downloads import DownloadMiddleware
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.runtime.budgets import unmap_large_blocks
from deployments.runtime.ray_private import BuildsItsOwnAsgiApp
from deployments.settings.service import Settings


# The app limits its own queue. Serve's limit is high so that /health still answers when that queue is full.
# Serve replaces a replica that misses three health checks in a row, so one that is silent for about 16 s.
@serve.deployment(
    max_ongoing_requests=4096,
    max_constructor_retry_count=2,
    health_check_period_s=1,
    health_check_timeout_s=5,
)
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
        self.asgi_app.add_middleware(DownloadMiddleware)
        self.asgi_app.add_middleware(DisconnectMiddleware)
        unmap_large_blocks()
        gc.freeze()  # otherwise each full collection walks the imported libraries and stalls every request

    async def check_health(self) -> None:
        """Serve runs this on the app's event loop. Without it, a loop that hangs would pass for healthy."""
