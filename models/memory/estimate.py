"""Estimates a stage's memory: finds the components that it loads, and the rule for its activations.

A family without its own rule gets the general ones, which read layer widths from the tensor shapes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace

from models.errors import SetupError
from models.families.cogvideox import CogVideoX
from models.families.flux import Flux
from models.families.flux2 import Klein
from models.families.generic import Generic, pipeline_table
from models.families.generic.presets import QWEN_EDITS
from models.families.ltx import Ltx
from models.families.ltx.upsampler_config import UPSAMPLER
from models.families.ltx2 import STAGE_2_LORA, Ltx2
from models.families.protocol import Family
from models.families.sd import StableDiffusion
from models.families.wan import Wan
from models.loading.checkpoint import INDEX
from models.loading.components.survey import check_prediction, survey
from models.loading.options import LoadOptions
from models.loading.variants import check_weights
from models.loading.weight_sizes import FLOAT_BYTES, UNPACKED_AT_ONCE, has_weights, is_reachable
from models.memory import denoisers, text_encoders
from models.memory.components import Component, block_of, read_components, read_config, read_folder
from models.memory.editing import edited_pictures, text_tokens_per_picture
from models.memory.loaded_sizes import DENOISERS, is_quantised, module_size
from models.memory.loras import check_merges, lora_memory
from models.memory.stage import Activations, BlockSize, ModuleSize, StageMemory
from models.memory.vaes import FLOAT32, RGB, EncodingOnly, VaeActivations, vae_activations
from models.spec import Spec

_RULES = {
    Wan: denoisers.wan,
    Ltx: denoisers.ltx,
    Ltx2: denoisers.ltx2,
    CogVideoX: denoisers.cogvideox,
    Flux: denoisers.flux,
    Klein: denoisers.flux,
}
_USUAL_TEXT_LENGTH = 512


@dataclass(frozen=True)
class PeakOfParts:
    """The peak of parts that run one after another: only the largest counts."""

    parts: tuple[Activations, ...] = ()

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        return max((part(spec, batch, tiled) for part in self.parts), default=0)


def estimate(family: Family, stage: str, options: LoadOptions, cfg: int, sequence: int) -> StageMemory | None:
    memory = _from_components(family, stage, options, cfg, sequence)
    memory = with_stated_weights(memory, family, Family.weight_bytes, stage, sequence, options.dtype)
    if memory is None:
        return None
    loras = lora_memory([module.name for module in memory.modules], options)
    memory = replace(memory, loras=replace(loras, second_stage=_second_stage_lora(family)))
    graphed = stage == "denoiser" and options.cuda_graphs
    return _with_cuda_graphs(memory, family, options) if graphed else memory


def _with_cuda_graphs(memory: StageMemory, family: Family, options: LoadOptions) -> StageMemory:
    """The graphs keep the activations of their largest pass, a batch of two, so those count as weights."""
    peak = max(memory.activations(spec, 2, False) for spec in family.card.sized_specs(options.warm_sizes))
    return replace(memory, modules=(*memory.modules, ModuleSize("cuda_graphs", peak)))


def read_denoiser(
    family: Family, options: LoadOptions
) -> tuple[Component, denoisers.DenoiserActivations, int] | None:
    """The denoiser's tensors, the rule that counts its tokens, and the longest prompt. None if unknown."""
    checkpoint = family.checkpoint
    if not is_reachable(checkpoint, INDEX) or checkpoint.file(INDEX) is None:
        return None
    classes = {name: entry for name, entry in checkpoint.components().items() if _is_loaded(family, name)}
    names = [name for name in classes if name.startswith(DENOISERS)][:1]
    dtypes = dict.fromkeys(names, options.dtype)
    parts = read_components(checkpoint, classes, names, survey(checkpoint, options), dtypes)
    if not parts or (rule := _denoiser(family, parts, options, 1, 1)) is None:
        return None
    return parts[names[0]], rule, _text_length(family)


def check_components(family: Family, options: LoadOptions, tensor_parallel: int = 1) -> None:
    """Refuses, from file headers, the replaced and quantised components that loading would refuse."""
    surveyed = survey(family.checkpoint, options)
    for name, tensors in surveyed.items():
        if name.startswith(DENOISERS) and any(tensor.quantised for tensor in (tensors or {}).values()):
            check_merges(name, options)
            if tensor_parallel > 1:
                raise SetupError(
                    f"tensor_parallel cannot be combined with a {name} whose file is quantised; "
                    "use shard_weights, or an unquantised file and quant"
                )
    for name in surveyed.keys() & options.components.keys():
        if not _is_loaded(family, name):
            raise SetupError(f"components.{name}: {family.checkpoint.source} does not run it; remove it")
        if name == "unet" and isinstance(family, StableDiffusion):
            check_prediction(options.components[name], family.scheduler.get("prediction_type"))


def check_files(family: Family, options: LoadOptions) -> None:
    """Refuses a missing variant or shard, and Git LFS pointers, among the checkpoint's own files."""
    checkpoint = family.checkpoint
    if checkpoint.bundled:
        return
    indexed = is_reachable(checkpoint, INDEX) and checkpoint.file(INDEX)
    names = [name for name in (checkpoint.components() if indexed else ()) if name not in options.components]
    used = [name for name in names if _is_loaded(family, name) or name.startswith("tokenizer")]
    check_weights(checkpoint, {name: _dtype(family, name, options) for name in used})


def with_stated_weights(
    memory: StageMemory | None,
    family: Family,
    inherited: Callable[..., int | None],
    stage: str,
    sequence: int,
    dtype: str,
) -> StageMemory | None:
    """Rescales an estimate to the family's `weight_bytes`, if it overrides the `inherited` method.

    Such a plug-in may shard its weights, or have its own checkpoint layout.
    """
    if type(family).weight_bytes is inherited:
        return memory
    if (stated := family.weight_bytes(stage, sequence, dtype)) is None:
        return memory
    if memory is None or not memory.weights:
        return StageMemory((ModuleSize(stage, stated),), PeakOfParts())
    share = stated / (inherited(family, stage, sequence, dtype) or memory.weights)
    modules = (
        ModuleSize(
            m.name,
            round(m.total * share),
            round(m.in_blocks * share),
            round(m.largest_block * share),
            m.mapped,
            blocks=tuple(BlockSize(*(round(size * share) for size in astuple(b))) for b in m.blocks),
        )
        for m in memory.modules
    )
    return replace(memory, modules=tuple(modules))


def _from_components(
    family: Family, stage: str, options: LoadOptions, cfg: int, sequence: int
) -> StageMemory | None:
    checkpoint = family.checkpoint
    if not is_reachable(checkpoint, INDEX) or checkpoint.file(INDEX) is None:
        return None
    whole = isinstance(family, Generic) and not family.blocks
    if whole and stage != "denoiser":
        # The denoiser runs the whole pipeline, so the other stages only forward data. The VAE stage
        # converts 16 frames at a time to floats.
        passing = VaeActivations(FLOAT32, 3 * RGB, frames=16, streams=True)
        return StageMemory((), passing if stage == "vae_decoder" else PeakOfParts())
    classes = {name: entry for name, entry in checkpoint.components().items() if _is_loaded(family, name)}
    names = [name for name in classes if family.stage_of(name) == stage]
    dtypes = {name: _dtype(family, name, options) for name in names}
    parts = read_components(checkpoint, classes, names, survey(checkpoint, options), dtypes)
    if not parts:
        return None
    if isinstance(family, Klein) and stage == "text_encoder":
        parts = {name: _first_layers(part, max(family.text_layers) + 1) for name, part in parts.items()}
    modules = tuple(
        module_size(part, dtypes[name], options, whole=stage == "vae_decoder") for name, part in parts.items()
    )
    if stage == "text_encoder":
        return StageMemory(modules, _text(family, parts, options))
    if stage == "vae_decoder":
        vae = _vae(family, parts, dtypes)
        if vae is None:
            return None
        return StageMemory(modules, vae, can_tile=vae.tile is not None, encoding=EncodingOnly(vae))
    if (denoiser := _denoiser(family, parts, options, cfg, sequence)) is None:
        return None
    others = filter(None, (_text(family, parts, options), _vae(family, parts, dtypes))) if whole else ()
    modules += _upsampler(family, options)
    return StageMemory(modules, PeakOfParts((denoiser, *others)), denoiser.state)


def _upsampler(family: Family, options: LoadOptions) -> tuple[ModuleSize, ...]:
    """Only its weights count: it runs between two steps, and is much narrower than the transformer."""
    folder = family.upsampler if isinstance(family, Ltx | Ltx2) else None
    model = read_folder(folder, UPSAMPLER) if folder else None
    return (module_size(model, options.dtype, options, whole=True),) if model else ()


def _second_stage_lora(family: Family) -> str | None:
    return family.options.get(STAGE_2_LORA) if isinstance(family, Ltx2) else None


def _is_loaded(family: Family, component: str) -> bool:
    checkpoint = family.checkpoint
    if isinstance(family, Wan) and component == "image_encoder":
        return bool(checkpoint.config("transformer").get("image_dim"))
    if isinstance(family, Wan) and component == "transformer_2":
        return checkpoint.json(INDEX).get("boundary_ratio") is not None
    if isinstance(family, StableDiffusion) and component == "safety_checker":
        return family.safety_checker
    return has_weights(component) and family.stage_of(component) != "none"


def _dtype(family: Family, component: str, options: LoadOptions) -> str:
    if component == "vae" and options.vae_dtype:
        return options.vae_dtype
    if isinstance(family, StableDiffusion) and family.xl and component == "vae" and options.dtype == "fp16":
        return "fp32" if family.checkpoint.config("vae").get("force_upcast", True) else "fp16"
    if isinstance(family, Generic) and not family.blocks and component == "vae":
        config = family.checkpoint.config("vae")
        upcasts = options.dtype == "fp16" and family.upcasts_vae
        if upcasts or config.get("_class_name") == "AutoencoderKLWan":
            return "fp32"
    return "fp32" if component in family.FLOAT32_COMPONENTS else options.dtype


def _first_layers(encoder: Component, count: int) -> Component:
    def layer(name: str) -> int:
        return int((block_of(name) or "0").rpartition(".")[2])

    return replace(encoder, tensors={name: t for name, t in encoder.tensors.items() if layer(name) < count})


def _text_length(family: Family) -> int:
    if isinstance(family, Generic):
        settings = {**family.call.defaults, **family.arguments}
    else:
        settings = dict(getattr(family, "options", None) or {})
    return getattr(family, "text_length", None) or settings.get("max_sequence_length") or _USUAL_TEXT_LENGTH


def _text(family: Family, parts: Mapping[str, Component], options: LoadOptions) -> Activations:
    tokens, itemsize = _text_length(family), FLOAT_BYTES[options.dtype]
    encoders = [part for name, part in parts.items() if name.startswith("text_encoder")]
    unpacked = max((_unpacking_bytes(encoder, options) for encoder in encoders), default=0)
    if isinstance(family, Ltx2) and encoders:  # one prompt at a time
        result = 2 * tokens * encoders[0].widths()[0] * itemsize
        working = text_encoders.ltx2_bytes(encoders[0], tokens, itemsize)
        return text_encoders.TextActivations(family.card, result, working + unpacked)
    each = sum(text_encoders.encoder_bytes(encoder, tokens, itemsize) for encoder in encoders)
    if isinstance(family, Generic):
        seen = text_tokens_per_picture(family)
        picture = text_encoders.picture_bytes(encoders[0], seen, itemsize) if seen and encoders else 0
        return text_encoders.TextActivations(family.card, 0, each + unpacked, picture)
    return text_encoders.TextActivations(family.card, each, unpacked)


def _unpacking_bytes(model: Component, options: LoadOptions) -> int:
    """Quantised weights are turned back to floats, one layer at a time, by way of float32."""
    numbers = [
        min(math.prod(tensor.shape), UNPACKED_AT_ONCE) if tensor.quantised else math.prod(tensor.shape)
        for name, tensor in model.tensors.items()
        if tensor.quantised or is_quantised(model, name, options)
    ]
    return max(numbers, default=0) * (2 * FLOAT_BYTES["fp32"] + FLOAT_BYTES[options.dtype])


def _vae(family: Family, parts: Mapping[str, Component], dtypes: Mapping[str, str]) -> VaeActivations | None:
    if "vae" not in parts:
        return None
    vae = vae_activations(parts["vae"], FLOAT_BYTES[dtypes["vae"]])
    return replace(vae, streams=isinstance(family, Wan), edited=edited_pictures(family))


def _denoiser(
    family: Family, parts: Mapping[str, Component], options: LoadOptions, cfg: int, sequence: int
) -> denoisers.DenoiserActivations | None:
    model = next((part for name, part in parts.items() if name.startswith(DENOISERS)), None)
    if model is None:
        return None
    grid, config = family.card.grid, model.config
    # A size must be a whole number of tokens, so the grid's steps are a token's sides.
    time, space = grid.num_frames.step * (config.get("patch_size_t") or 1), grid.width.step
    pipeline = family.pipeline if isinstance(family, Generic) else ""
    if pipeline in pipeline_table.ODD_LATENT_FRAMES:  # their grid takes two latent frames a step
        time //= 2
    vae = read_config(family.checkpoint, "vae") or {}
    rule = next((rule for cls, rule in _RULES.items() if isinstance(family, cls)), denoisers.transformer)
    if "block_out_channels" in config:
        rule, space = denoisers.unet, 2 ** (len(vae.get("block_out_channels", [0] * 4)) - 1)
    patch = config.get("patch_size") or 1
    cells = math.prod(patch) if isinstance(patch, list) else patch**2 * (config.get("patch_size_t") or 1)
    channels = cells * (config.get("out_channels") or config.get("in_channels") or 4)
    unpacked = max(
        _unpacking_bytes(part, options) for name, part in parts.items() if name.startswith(DENOISERS)
    )
    base = denoisers.DenoiserActivations(family.card, cfg, sequence, (time, space), channels, fixed=unpacked)
    if "InstructPix2Pix" in pipeline:  # its picture is more channels, not more tokens
        base = replace(base, guided_rows=3)
    else:
        base = replace(base, edited=edited_pictures(family), text_per_picture=text_tokens_per_picture(family))
    base = replace(base, second_stage_lora=bool(_second_stage_lora(family)))
    found = rule(base, model, FLOAT_BYTES[options.dtype], _text_length(family))
    return replace(found, max_tokens_to_batch_cfg=0) if pipeline in QWEN_EDITS else found  # a branch a pass
