"""Opens each configured model's config files and finds its family, without loading any weights."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from deployments.generation.defaults import card_for_stages
from deployments.planning.hardware import Node
from deployments.planning.lora_dir import plan_lora_dir
from deployments.planning.sharding import check_sharding
from deployments.planning.stage_setup import StageSetup
from deployments.settings.model import ModelSettings, check_settings, compile_obstacle, warm_sizes
from models import demo
from models.errors import SetupError
from models.families import find_family
from models.families.protocol import Family
from models.loading.checkpoint import Checkpoint
from models.loading.components.survey import pinned
from models.loading.options import LoadOptions, Lora, LoraDir
from models.loading.sources import source_name
from models.memory.estimate import check_components, check_files
from models.parallel.layout import ParallelLayout
from models.spec import Spec
from models.spec.card import Card

AUTO_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
# It fits a 12 GB GPU with offload, which keeps its 14 GiB of weights in host memory.
AUTO_GPU_GIB, AUTO_HOST_GIB = 11, 18
DEPLOYMENTS = {"text_encoder": "TextEncoder", "denoiser": "Denoiser", "vae_decoder": "VaeDecoder"}
AMPERE = 8  # the first compute capability with bf16


@dataclass(frozen=True)
class ServedModel:
    name: str
    family: Family
    settings: ModelSettings
    reason: str | None = None  # what `auto` chose, and why
    dtype: str = "fp32"  # the denoiser's
    # By stage, filled in by planning: its setup, and its load options with `auto` resolved.
    stages: dict[str, StageSetup] = field(default_factory=dict)
    stage_options: dict[str, LoadOptions] = field(default_factory=dict)
    lora_dir: LoraDir | None = None
    components: dict[str, str] = field(default_factory=dict)  # as configured, with hub URLs pinned
    layout: ParallelLayout = field(default_factory=ParallelLayout)  # the settings', as planning placed it

    @property
    def card(self) -> Card:
        return self.family.card

    @property
    def max_pixels(self) -> int:
        usual = self.card.defaults
        return self.settings.max_pixels or max(
            2**24, 8 * usual["width"] * usual["height"] * usual["num_frames"]
        )

    def processes(self, stage: str) -> int:
        """How many processes of this stage work on one request."""
        ranks = self.settings.parallel.ranks
        return {"denoiser": ranks, "vae_decoder": self.settings.vae_parallel}.get(stage, 1)

    def max_batch(self, spec: Spec) -> int:
        """The largest batch of such images that fits every stage without extra VAE tiling."""

        def fits(options: LoadOptions, batch: int) -> bool:
            budget, offload = options.budget, options.offload
            return not budget or budget.fits(
                spec, offload, budget.uses_tiling(spec, offload, options.vae_tiling), batch
            )

        sizes = range(self.card.max_batch, 1, -1)
        return next((size for size in sizes if all(fits(o, size) for o in self.stage_options.values())), 1)

    def plan_for(self, stages: Mapping[str, StageSetup]) -> None:
        self.stage_options.update({stage: setup.load_options() for stage, setup in stages.items()})
        self.stages.update(stages)

    def load_options(self, on_gpu: bool, nodes: Sequence[Node] | None = None) -> LoadOptions:
        """The options as configured, before memory planning resolves `offload: auto`."""
        settings = self.settings
        auto_dtype = self.card.dtype if on_gpu else "fp32"
        if on_gpu and any(node.gpus and (node.generation or AMPERE) < AMPERE for node in nodes or ()):
            auto_dtype = "fp16"
            for key in ("dtype", "vae_dtype"):
                if getattr(settings, key) == "bf16":
                    raise SetupError(
                        f"{key}: bf16 needs an Ampere GPU or a later one; valid: auto, fp16, fp32"
                    )
        auto_compile = None if on_gpu and compile_obstacle(settings, self.card) is None else False
        return LoadOptions(
            device="cuda" if on_gpu else "cpu",
            dtype=auto_dtype if settings.dtype == "auto" else settings.dtype,
            vae_dtype=settings.vae_dtype,
            threads=settings.threads,
            attention=settings.attention,
            compile=auto_compile if settings.compile is None else settings.compile,
            hub_kernels=settings.hub_kernels,
            warm_sizes=warm_sizes(settings, self.card),
            cuda_graphs=settings.cuda_graphs,
            cache_negative=settings.cache_negative,
            deterministic=settings.deterministic,
            offload=settings.offload,
            quant=settings.quant,
            components=self.components,
            loras={name: Lora(**lora.model_dump()) for name, lora in settings.loras.items()},
            lora_dir=self.lora_dir,
            vae_tiling=settings.vae_tiling,
        )


def open_models(configured: Sequence[ModelSettings], nodes: Sequence[Node] | None) -> list[ServedModel]:
    models = [_open(settings, nodes) for settings in configured]
    suffixes = [deployment_suffix(model.name) for model in models]
    for model, suffix in zip(models, suffixes, strict=True):
        if suffixes.count(suffix) > 1:
            raise SetupError(f"two models are called {model.name!r}; give each a name of its own")
    return models


def deployment_suffix(name: str) -> str:
    """The model's name in safe characters, because Serve uses deployment names in file names."""
    return "-" + re.sub(r"[^\w.-]", "_", name)


def deployment_names(name: str, models: int) -> dict[str, str]:
    """Each stage's deployment name. It has the model's name only if several `models` are served."""
    suffix = deployment_suffix(name) if models > 1 else ""
    return {stage: deployment + suffix for stage, deployment in DEPLOYMENTS.items()}


def _open(settings: ModelSettings, nodes: Sequence[Node] | None) -> ServedModel:
    source, reason = _choose(nodes) if settings.source == "auto" else (settings.source, None)
    where = str(demo.FOLDER) if source == "demo" else source
    checkpoint = Checkpoint.open(where, settings.revision, settings.variant, settings.configs)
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
    check_sharding(settings, family)
    family.card = card_for_stages(family.card, settings)
    if settings.deterministic:  # otherwise the last bits depend on who else is in the batch
        family.card = replace(family.card, max_batch=1)
    name = settings.name or source_name(source) or PurePath(checkpoint.source).name
    model = ServedModel(name, family, settings, reason, lora_dir=plan_lora_dir(settings, family))
    model = replace(model, components=pinned(settings.components))
    check_files(family, model.load_options(on_gpu=any(node.gpus for node in nodes or ())))
    check_components(family, model.load_options(on_gpu=False), settings.tensor_parallel)
    return model


def _choose(nodes: Sequence[Node] | None) -> tuple[str, str]:
    if nodes is None:
        raise SetupError("source: auto goes by the GPUs present now, so with wait_for_resources name a model")
    usable = [node for node in nodes if node.gpus and node.gpu_gib is not None]
    demo_because = "auto chose demo, a miniature that draws shapes, because"
    if not usable:
        return "demo", f"{demo_because} the cluster has no GPU"
    gpu = min(node.gpu_gib or 0 for node in usable)
    if gpu < AUTO_GPU_GIB:
        needs = f"{AUTO_MODEL} needs {AUTO_GPU_GIB} GiB a GPU"
        return "demo", f"{demo_because} {needs} and the smallest here has {gpu:.0f}"
    host = min(node.host_gib or AUTO_HOST_GIB for node in usable)
    if host < AUTO_HOST_GIB and gpu < 2 * AUTO_GPU_GIB:
        needs = f"{AUTO_MODEL} needs {AUTO_HOST_GIB} GiB of host memory beside a GPU of {gpu:.0f}"
        return "demo", f"{demo_because} {needs}, and there are {host:.0f}"
    return AUTO_MODEL, f"auto chose {AUTO_MODEL} because it fits the cluster's {gpu:.0f} GiB GPUs"
