"""Turns the configured models into what the deployments need, without loading any weights."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from deployments.compatibility import check_settings, compile_obstacle
from deployments.hardware import Node
from deployments.settings.model import ModelSettings
from models import demo
from models.card import Card
from models.checkpoint import Checkpoint
from models.errors import SetupError
from models.families import find_family
from models.families.protocol import Family
from models.options import LoadOptions, Lora

AUTO_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
# Estimates: 14 GiB of weights, and the activations of an 832x480 clip.
AUTO_GIB_ON_ONE_GPU, AUTO_GIB_ON_SEVERAL = 30, 21


@dataclass(frozen=True)
class Model:
    name: str
    family: Family
    settings: ModelSettings
    reason: str | None = None  # why `auto` chose it
    dtype: str = "fp32"  # the denoiser's

    @property
    def card(self) -> Card:
        return self.family.card

    @property
    def max_pixels(self) -> int:
        usual = self.card.defaults
        return self.settings.max_pixels or max(
            2**24, 8 * usual["width"] * usual["height"] * usual["num_frames"]
        )

    def load_options(self, on_gpu: bool) -> LoadOptions:
        settings = self.settings
        auto_dtype = self.card.dtype if on_gpu else "fp32"
        auto_compile = None if on_gpu and compile_obstacle(settings, self.card) is None else False
        return LoadOptions(
            device="cuda" if on_gpu else "cpu",
            dtype=auto_dtype if settings.dtype == "auto" else settings.dtype,
            vae_dtype=settings.vae_dtype,
            threads=settings.threads,
            attention=settings.attention,
            compile=auto_compile if settings.compile is None else settings.compile,
            cache_negative=settings.cache_negative,
            deterministic=settings.deterministic,
            offload=settings.offload,
            quant=settings.quant,
            loras={name: Lora(**lora.model_dump()) for name, lora in settings.loras.items()},
            vae_tiling=settings.vae_tiling,
        )


def open_models(configured: Sequence[ModelSettings], nodes: Sequence[Node] | None) -> list[Model]:
    models = [_open(settings, nodes) for settings in configured]
    suffixes = [deployment_suffix(model.name) for model in models]
    for model, suffix in zip(models, suffixes, strict=True):
        if suffixes.count(suffix) > 1:
            raise SetupError(f"two models are called {model.name!r}; give each a name of its own")
    return models


def deployment_suffix(name: str) -> str:
    """Serve puts deployment names in file names and actor names."""
    return "-" + re.sub(r"[^\w.-]", "_", name)


def _open(settings: ModelSettings, nodes: Sequence[Node] | None) -> Model:
    source, reason = _choose(nodes) if settings.source == "auto" else (settings.source, None)
    checkpoint = Checkpoint.open(str(demo.FOLDER) if source == "demo" else source, settings.revision)
    is_demo = source == "demo" and settings.family in ("auto", "wan")
    try:
        if is_demo:
            family = demo.open_family(checkpoint, settings.options)
        else:
            family = find_family(checkpoint, settings.family, settings.options)
    except TypeError as error:
        raise SetupError(f"family {settings.family} cannot open {source}: {error}") from error
    except KeyError as error:
        raise SetupError(
            f"the config files of {source} lack the key {json.dumps(str(error.args[0]))}"
        ) from error
    check_settings(settings, family.card)
    # The stages see only the card: it says which negative prompt to keep, and at what size to warm up.
    shared = ("negative_prompt", "width", "height", "num_frames")
    chosen = {key: settings.defaults[key] for key in shared if settings.defaults.get(key) is not None}
    family.card = replace(family.card, defaults={**family.card.defaults, **chosen})
    if settings.deterministic:  # otherwise the last bits depend on who else is in the batch
        family.card = replace(family.card, max_batch=1)
    name = settings.name or PurePath(source).name or PurePath(checkpoint.source).name
    return Model(name, family, settings, reason)


def _choose(nodes: Sequence[Node] | None) -> tuple[str, str]:
    if nodes is None:
        raise SetupError("source: auto goes by the GPUs present now, so with wait_for_resources name a model")
    sizes = [node.gpu_gib for node in nodes if node.gpu_gib is not None for _ in range(node.gpus)]
    needed = AUTO_GIB_ON_SEVERAL if len(sizes) > 1 else AUTO_GIB_ON_ONE_GPU
    if not sizes:
        return "demo", "auto chose demo, a miniature that draws shapes, because the cluster has no GPU"
    if min(sizes) < needed:
        return "demo", (
            f"auto chose demo, a miniature that draws shapes, because {AUTO_MODEL} needs about "
            f"{needed} GiB a GPU and the smallest here has {min(sizes):.0f}"
        )
    return AUTO_MODEL, f"auto chose {AUTO_MODEL} because it fits the cluster's {min(sizes):.0f} GiB GPUs"
