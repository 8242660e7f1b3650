"""Settles each configured VLM's model, name and share of a GPU, without downloading anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deployments.catalog import deployment_suffix
from deployments.hardware import Node
from deployments.placement import Plan, take_share
from deployments.settings.vlm import VlmSettings
from models.errors import SetupError

CPU_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# The least GiB a GPU. Estimates, which leave room for a video model on the same GPU.
GPU_MODELS = ((39, "Qwen/Qwen3.5-4B"), (10, "Qwen/Qwen3.5-2B"))


@dataclass(frozen=True)
class VlmModel:
    name: str
    source: str
    settings: VlmSettings
    gpus: float
    reason: str | None = None  # why `auto` chose it

    @property
    def judge_frames(self) -> int:
        return self.settings.judge_frames or (8 if self.gpus else 2)  # a frame takes a CPU over a second


def open_vlms(
    configured: Sequence[VlmSettings], nodes: Sequence[Node] | None, shares: Plan, taken: Sequence[str]
) -> list[VlmModel]:
    """`nodes` is None if they are still to come. `taken` has the other models' names."""
    vlms, free, suffixes = [], list(shares.free), [deployment_suffix(name) for name in taken]
    for settings in configured:
        gpus = shares.small_share if settings.gpus is None else settings.gpus
        if nodes is not None and gpus and not take_share(free, gpus):
            if settings.gpus is not None:
                most = max(free, default=0)
                raise SetupError(
                    f"vlm.gpus: {gpus:g} does not fit beside the models; valid: auto, 0 to {most:g}"
                )
            gpus = 0
        source, reason = (
            _choose(settings, nodes, gpus) if settings.source == "auto" else (settings.source, None)
        )
        name = settings.name or Path(source).absolute().name
        if deployment_suffix(name) in suffixes:
            raise SetupError(f"two models are called {name!r}; give each a name of its own")
        suffixes.append(deployment_suffix(name))
        vlms.append(VlmModel(name, source, settings, gpus, reason))
    return vlms


def _choose(settings: VlmSettings, nodes: Sequence[Node] | None, gpus: float) -> tuple[str, str]:
    if settings.revision:
        raise SetupError("vlm.revision belongs to one model, so name it in vlm.source")
    if not gpus:
        return CPU_MODEL, f"auto chose {CPU_MODEL} because no GPU is free for it"
    if nodes is None:
        if "source" in settings.model_fields_set:
            raise SetupError(
                "vlm.source: auto goes by the GPUs present now; with wait_for_resources name one"
            )
        return GPU_MODELS[-1][1], f"{GPU_MODELS[-1][1]} is the default for GPUs that are still to come"
    size = min(node.gpu_gib or 0 for node in nodes if node.gpus)
    source = next((source for least, source in GPU_MODELS if size >= least), CPU_MODEL)
    return source, f"auto chose {source} because the cluster's smallest GPU has {size:.0f} GiB"
