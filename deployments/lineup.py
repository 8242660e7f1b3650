"""What a config would serve on some hardware, with every check that needs neither Ray nor weights."""

from collections.abc import Sequence
from dataclasses import replace

from deployments.catalog import Model, open_models
from deployments.compatibility import check_offload
from deployments.gpu_memory import check_weights_fit
from deployments.hardware import Node
from deployments.ingress.resolve import check_defaults
from deployments.placement import Placement, plan
from deployments.settings.service import Settings
from deployments.vlm_catalog import VlmModel, open_vlms


def line_up(
    settings: Settings, nodes: Sequence[Node] | None, *, real_gpus: bool = True
) -> tuple[list[tuple[Model, Placement]], list[VlmModel]]:
    """`nodes` is None where the hardware is yet to come. Made-up GPUs place a stage that runs on the CPU."""
    models = open_models(settings.models, nodes)
    shares = plan([(model.settings, model.card) for model in models], nodes, len(settings.vlm))
    vlms = open_vlms(settings.vlm, nodes, shares, [model.name for model in models])
    served = []
    for model, placed in zip(models, shares.models, strict=True):
        model = replace(model, dtype=model.load_options(real_gpus and placed.denoiser > 0).dtype)
        check_defaults(model, has_vlm=bool(settings.vlm))
        check_weights_fit(model, placed, nodes)
        check_offload(model.settings, on_gpu=placed.denoiser > 0)
        served.append((model, placed))
    return served, vlms
