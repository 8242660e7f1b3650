"""Builds the Ray Serve application: three deployments for each model, and the VLMs, behind one ingress."""

import logging
from collections.abc import Sequence
from typing import Any, cast

from ray import serve
from ray.serve import Application

from deployments.denoiser.bundles import replica_bundles
from deployments.denoiser.deployment import Denoiser
from deployments.ingress.deployment import Ingress
from deployments.planning.cluster import cluster_nodes
from deployments.planning.placement import CPU_SHARE, Placement
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.planning.service_plan import plan_service
from deployments.runtime.ray_private import HEAD_NODE_RESOURCE
from deployments.runtime.ray_worker import RayWorker
from deployments.settings.service import Settings
from deployments.text_encoder import TextEncoder
from deployments.vae_decoder import VaeDecoder
from deployments.vlm import Vlm

logger = logging.getLogger("ray.serve")


STAGE_OPTIONS: dict[str, Any] = {
    # A replica orders its calls itself, so none may wait in Serve's queue, which is first come, first served.
    "max_ongoing_requests": 4096,
    "max_constructor_retry_count": 2,
    "health_check_period_s": 0.5,  # how soon /health learns that a replica has died
    "health_check_timeout_s": 10,  # Serve replaces a frozen replica after three of these
    # A replica that is scaled down first finishes its calls, which may be several long decodes.
    "graceful_shutdown_timeout_s": 600,
}
# A clip may take an hour. The runs that a denoiser still holds after this go on in another replica.
DENOISER_OPTIONS = STAGE_OPTIONS | {"graceful_shutdown_timeout_s": 2 * 3600}
VLM_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 64,  # the engine does its own batching and queueing
    "autoscaling_config": {"min_replicas": 0, "max_replicas": 1, "target_ongoing_requests": 16},
    "health_check_period_s": 2,
}


def build_application(settings: Settings) -> Application:
    placed, vlms = plan_service(settings, None if settings.wait_for_resources else cluster_nodes())
    deployments: dict[str, Application] = {}
    for model, placement in placed:
        if model.reason:
            logger.warning(model.reason)
        deployments |= _bind_stages(model, placement)
    ingress = cast(Any, Ingress).options(ray_actor_options=_ingress_options(settings))
    return ingress.bind(settings, [model for model, _ in placed], vlms, deployments | _bind_vlms(vlms))


def _ingress_options(settings: Settings) -> dict[str, Any]:
    """Pins the ingress to the head node while jobs or files are on a local disk, which other nodes lack."""
    if (settings.database or "").startswith("postgres") and settings.storage:
        return {"num_cpus": CPU_SHARE}
    return {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}}


def _bind_vlms(vlms: Sequence[ServedVlm]) -> dict[str, Application]:
    deployment = serve.deployment(**VLM_OPTIONS)(Vlm)
    if not vlms:  # an empty one, because Serve refuses a config block for a deployment that does not exist
        return {"Vlm": deployment.options(ray_actor_options={"num_cpus": 0}).bind(None, RayWorker())}
    return {
        vlm.deployment: deployment.options(
            name=vlm.deployment, ray_actor_options={"num_cpus": CPU_SHARE, "num_gpus": vlm.gpus}
        ).bind(vlm, RayWorker())
        for vlm in vlms
    }


def _bind_stages(model: ServedModel, placement: Placement) -> dict[str, Application]:
    def bind(stage_class: type, stage: str, *arguments: Any, **options: Any) -> dict[str, Application]:
        setup, gpus = model.stages[stage], getattr(placement, stage)
        options.setdefault("ray_actor_options", {"num_cpus": CPU_SHARE, "num_gpus": gpus})
        defaults = DENOISER_OPTIONS if stage == "denoiser" else STAGE_OPTIONS
        deployment = serve.deployment(**defaults)(stage_class).options(name=setup.name, **options)
        return {setup.name: deployment.bind(model.family, setup, *arguments)}

    layout = model.layout
    denoiser = bind(
        Denoiser,
        "denoiser",
        layout,
        ray_actor_options={"num_cpus": CPU_SHARE},
        placement_group_bundles=replica_bundles(placement, layout.ranks),
        placement_group_strategy="STRICT_PACK" if placement.one_node else "PACK",
    )
    # One call a replica, so that the parts of a parallel decode go to different replicas.
    parts = model.settings.vae_parallel
    vae_options = {"num_replicas": parts, "max_ongoing_requests": 1} if parts > 1 else {}
    vae_decoder = bind(VaeDecoder, "vae_decoder", RayWorker(), **vae_options)
    return bind(TextEncoder, "text_encoder", RayWorker()) | denoiser | vae_decoder
