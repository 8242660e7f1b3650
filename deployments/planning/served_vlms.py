"""Chooses each configured VLM's checkpoint, name and share of a GPU, without loading any weights."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deployments.planning.hardware import Node
from deployments.planning.placement import SharePlan, take_share
from deployments.planning.served_models import deployment_suffix
from deployments.settings.vlm import VlmSettings
from models.errors import SetupError
from models.memory.stage import FixedActivations, ModuleSize, StageMemory
from models.memory.vlm import vlm_memory
from models.spec import Spec

CPU_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# What `auto` chooses, each with the smallest GPU in GiB that suits it.
# The memory plan moves the VLM to the CPU if a model needs the room.
GPU_MODELS = ((39, "Qwen/Qwen3.5-4B"), (10, "Qwen/Qwen3.5-2B"))
OUTSIDE_NAME = "vlm"  # of an entry that has a `url` and no `name`
ANY_REQUEST = Spec("", 1, 1, 1, 1, 1)  # a VLM's memory does not depend on a clip's size


@dataclass(frozen=True)
class ServedVlm:
    name: str
    source: str
    settings: VlmSettings
    gpus: float
    reason: str | None = None  # why `auto` chose it
    deployment: str = "Vlm"
    memory: StageMemory | None = None
    gpu_offset: int = 0  # this and `spread_over` are as in `StageSetup`
    spread_over: int = 1

    @property
    def dtype(self) -> str:
        on_our_cpu = not (self.gpus or self.settings.url)
        return "fp32" if self.settings.dtype == "auto" and on_our_cpu else self.settings.dtype

    @property
    def peak_bytes(self) -> int:
        return self.memory.peak(ANY_REQUEST) if self.memory else 0

    @property
    def judge_frames(self) -> int:
        """A frame takes a CPU over a second."""
        return self.settings.judge_frames or (8 if self.gpus or self.settings.url else 2)


def open_vlms(
    configured: Sequence[VlmSettings],
    nodes: Sequence[Node] | None,
    shares: SharePlan,
    taken: Sequence[str],
    *,
    real_gpus: bool = True,
    small: bool = False,
) -> list[ServedVlm]:
    """`nodes` is None with `wait_for_resources`. `taken` has the other models' names.

    With `small`, `auto` skips the larger of its two models for a GPU.
    """
    vlms, free, suffixes = [], list(shares.free), [deployment_suffix(name) for name in taken]
    for settings in configured:
        gpus = 0 if settings.url else shares.small_share if settings.gpus is None else settings.gpus
        if nodes is not None and gpus and not take_share(free, gpus):
            if settings.gpus is not None:
                most = max(free, default=0)
                raise SetupError(
                    f"vlm.gpus: {gpus:g} does not fit beside the models; valid: auto, 0 to {most:g}"
                )
            gpus = 0
        gpus = gpus if real_gpus else 0
        source, reason = settings.url or settings.source, None
        if source == "auto":
            source, reason = _choose(settings, nodes, gpus, small)
        name = settings.name or (OUTSIDE_NAME if settings.url else Path(source).absolute().name)
        if deployment_suffix(name) in suffixes:
            raise SetupError(f"two models are called {name!r}; give each a name of its own")
        suffixes.append(deployment_suffix(name))
        deployment = "Vlm" + (deployment_suffix(name) if len(configured) > 1 else "")
        vlm = ServedVlm(name, source, settings, gpus, reason, deployment)
        if settings.url:
            memory: StageMemory | None = StageMemory((), FixedActivations(0))
        else:
            memory = _memory(source, settings.revision, vlm.dtype, settings.max_batch_tokens)
        vlms.append(replace(vlm, memory=memory))
    return vlms


@functools.cache
def _memory(source: str, revision: str | None, dtype: str, max_batch_tokens: int) -> StageMemory | None:
    """A VLM does not take turns on its GPU, so its working memory counts as always in use."""
    source = str(Path(source).resolve()) if Path(source).is_dir() else source
    if (sizes := vlm_memory(source, revision, dtype, max_batch_tokens)) is None:
        return None
    weights, working = sizes
    return StageMemory(
        (ModuleSize("model", weights),), FixedActivations(working), state=FixedActivations(working)
    )


def _choose(settings: VlmSettings, nodes: Sequence[Node] | None, gpus: float, small: bool) -> tuple[str, str]:
    if settings.revision:
        raise SetupError("vlm.revision belongs to one model, so name it in vlm.source")
    if not gpus:
        return CPU_MODEL, f"auto chose {CPU_MODEL} because no GPU has room for a VLM"
    if nodes is None:
        if "source" in settings.model_fields_set:
            raise SetupError(
                "vlm.source: auto goes by the GPUs present now; with wait_for_resources name one"
            )
        return GPU_MODELS[-1][1], f"{GPU_MODELS[-1][1]} is the default for GPUs that are still to come"
    size = min(node.gpu_gib or 0 for node in nodes if node.gpus)
    source = next((source for least, source in GPU_MODELS[small:] if size >= least), CPU_MODEL)
    return source, f"auto chose {source} because it fits beside the models on GPUs of {size:.0f} GiB"
