"""Builds the Serve application: a chain of three deployments per model, and the VLMs, behind one ingress."""

import logging
from collections.abc import Sequence
from typing import Any, cast

from ray.serve import Application

from deployments.denoiser.deployment import Denoiser
from deployments.ingress.app import Ingress
from deployments.planning import hardware
from deployments.planning.placement import CPU_SHARE, Placement
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.planning.service_plan import plan_service
from deployments.settings.service import Settings
from deployments.text_encoder import TextEncoder
from deployments.vae_decoder import VaeDecoder
from deployments.vlm import Vlm

logger = logging.getLogger("ray.serve")


def build_application(settings: Settings) -> Application:
    nodes = None if settings.wait_for_resources else hardware.cluster_nodes()
    served, vlms = plan_service(settings, nodes)
    models, chains = [model for model, _ in served], {}
    for model, placed in served:
        if model.reason:
            logger.warning(model.reason)
        chains[model.name] = _chain(model, placed)
    ingress = cast(Any, Ingress).options(ray_actor_options=_ingress_options(settings))
    return ingress.bind(settings, models, chains, vlms, _vlms(vlms))


def _ingress_options(settings: Settings) -> dict[str, Any]:
    """While jobs or files are on a local disk, a replica on another node would not find them."""
    if (settings.database or "").startswith("postgres") and settings.storage:
        return {"num_cpus": CPU_SHARE}
    return {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def _vlms(vlms: Sequence[ServedVlm]) -> list[Application]:
    deployment: Any = Vlm
    if not vlms:  # Serve refuses a config block for a deployment that is not there
        return [deployment.options(ray_actor_options={"num_cpus": 0}).bind(None)]
    return [
        deployment.options(
            name=vlm.deployment,
            ray_actor_options={"num_cpus": CPU_SHARE, "num_gpus": vlm.gpus},
        ).bind(vlm)
        for vlm in vlms
    ]


def _chain(model: ServedModel, placed: Placement) -> list[Application]:
    def bind(deployment: Any, stage: str, *arguments: Any, **options: Any) -> Application:
        setup = model.stages[stage]
        options.setdefault("ray_actor_options", {"num_cpus": CPU_SHARE, "num_gpus": getattr(placed, stage)})
        return deployment.options(name=setup.name, **options).bind(model.family, setup, *arguments)

    cfg, sequence = model.settings.cfg_parallel, model.settings.sequence_parallel
    parts = model.settings.vae_parallel
    shared_decode = {"num_replicas": parts, "max_ongoing_requests": 1}  # so that parts go to different ones
    rank = {"CPU": CPU_SHARE} | ({"GPU": placed.denoiser} if placed.denoiser else {})
    return [
        bind(TextEncoder, "text_encoder"),
        bind(
            Denoiser,
            "denoiser",
            cfg,
            sequence,
            ray_actor_options={"num_cpus": CPU_SHARE},
            placement_group_bundles=[{"CPU": CPU_SHARE}, *[rank] * (cfg * sequence)],
            placement_group_strategy="STRICT_PACK" if placed.one_node else "PACK",
        ),
        bind(VaeDecoder, "vae_decoder", **(shared_decode if parts > 1 else {})),
    ]
