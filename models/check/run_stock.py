"""Loads and runs a model's stock diffusers pipeline, with the least CPU offload that fits."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch

from models.check.cases import ModelCase
from models.check.measuring import RunOutput, release_memory
from models.check.stock_arguments import set_scheduler, stock_arguments
from models.check.stock_classes import stock_class
from models.check.timed_pipeline import TimedPipeline, to_uint8
from models.families.sd import StableDiffusion
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.components.survey import survey
from models.loading.loader import Loader
from models.loading.options import DTYPES, LoadOptions
from models.loading.variants import variant_arguments
from models.loading.weight_sizes import has_weights
from models.optimize.lora.adapters import LoraAdapters
from models.optimize.packed import PackedWeight
from models.optimize.quant import dequantize, quantise
from models.out_of_memory import clear_frames, is_out_of_memory
from models.parallel.mesh import Mesh
from models.private_api import tree_map_only
from models.spec import Spec
from models.spec.scheduler_names import read_scheduler_config

# Each is an offload mode and whether to force VAE tiling. After running out of memory, the next is tried.
ATTEMPTS = (("none", False), ("model", False), ("sequential", False), ("sequential", True))
# All other timings belong to the VAE stage.
STAGE_OF = {"text_encode": "text_encoder", "denoise": "denoiser"}


@dataclass(frozen=True)
class StockRuns:
    runs: list[RunOutput]
    offload: str
    forced_tiles: bool


def run_stock(
    case: ModelCase, specs: Sequence[Spec], effective: Sequence[Mapping[str, Any]], *, float32: bool = False
) -> StockRuns:
    """`effective` has the settings that our engines used for each request.

    The `float32` reference run is neither quantised nor timed.
    """
    device = case.options.device
    attempts = list(ATTEMPTS)

    def attempt() -> StockRuns:
        pipeline = _load(case, specs[0], effective[0], float32)
        while not _weights_fit(pipeline, device, attempts[0][0]):
            attempts.pop(0)
        offload, tiles = attempts[0]
        _place(pipeline, device, offload)
        timed, runs = TimedPipeline(pipeline), []
        for index in [*([] if float32 else [0]), *range(len(specs))]:  # the extra first run warms up
            if hasattr(getattr(pipeline, "vae", None), "use_tiling"):
                pipeline.vae.use_tiling = bool(effective[index].get("vae_tiling") or (tiles and index == 0))
            runs.append(_run(timed, case, specs[index]))
        return StockRuns(runs[-len(specs) :], offload, tiles)

    while True:
        try:
            return attempt()
        except Exception as error:
            attempts.pop(0)
            if not (attempts and device == "cuda" and is_out_of_memory(error)):
                raise
            clear_frames(error)
        finally:
            release_memory(device)


def _load(case: ModelCase, spec: Spec, effective: Mapping[str, Any], float32: bool) -> Any:
    family, options = case.family, case.options
    checkpoint, cls = family.checkpoint, stock_class(family, spec.task)
    dtypes = {"default": "fp32" if float32 else options.dtype}
    if not float32:
        dtypes |= dict.fromkeys(family.FLOAT32_COMPONENTS, "fp32")
        dtypes["vae"] = effective.get("vae_dtype") or dtypes.get("vae", options.dtype)
    absent = [name for name, entry in checkpoint.json(INDEX).items() if entry == [None, None]]
    absent += [name for name in checkpoint.components() if family.stage_of(name) == "none"]
    absent += ["safety_checker"] if effective.get("safety_checker") is False else []
    components = {name: None for name in absent if name in inspect.signature(cls.__init__).parameters}
    components.pop("scheduler", None)
    components |= _from_own_files(case, dtypes)
    source, revision = checkpoint.source, checkpoint.revision
    if _is_unusual(checkpoint, dtypes):
        components |= _one_by_one(case, dtypes, [n for n in checkpoint.components() if n not in components])
        source, revision = str(Path(str(checkpoint.file(INDEX))).parent), None
    pipeline = cls.from_pretrained(
        source,
        revision=revision,
        dtype={name: getattr(torch, DTYPES[dtype]) for name, dtype in dtypes.items()},
        **components,
    )
    if "scheduler" in checkpoint.components():
        set_scheduler(pipeline, family, spec)
    if getattr(pipeline, "vae", None) is not None:
        _cast_inputs(pipeline.vae)
        _cast_pixels(pipeline.vae)
    if isinstance(family, StableDiffusion) and family.xl and spec.task == "inpaint":
        _apply_statistics(pipeline)
    # Stock diffusers drops a LoRA's alphas and differences, so it gets our code for them, as for `quant`.
    on_host = replace(options, offload="model", dtype=dtypes["default"])
    loader = Loader(checkpoint, on_host, Mesh())
    for name, module in _modules(pipeline).items():
        loader.adopt(name, module)
    if options.quant and not float32:
        quantise(loader)
    LoraAdapters(loader, family, "denoiser").select(spec)
    return pipeline


def _from_own_files(case: ModelCase, dtypes: Mapping[str, str]) -> dict[str, Any]:
    """The components that diffusers cannot load from the checkpoint, with their weights dequantised."""
    checkpoint = case.family.checkpoint
    options = LoadOptions(components=case.options.components)
    loader = Loader(checkpoint, options, Mesh())
    for name in survey(checkpoint, options):
        model = loader.model(name, getattr(torch, DTYPES[dtypes.get(name, dtypes["default"])]))
        for layer in model.modules():
            if isinstance(weight := getattr(layer, "weight", None), PackedWeight):
                layer.weight = torch.nn.Parameter(dequantize(weight), requires_grad=False)
    return dict(loader.modules)


def _is_unusual(checkpoint: Checkpoint, dtypes: Mapping[str, str]) -> bool:
    """Whether a pipeline's `from_pretrained` would not find, or not choose, the files that we load."""
    return bool(checkpoint.bundled or checkpoint.subfolder) or any(
        variant_arguments(checkpoint, name, dtypes.get(name, dtypes["default"]))
        for name in filter(has_weights, checkpoint.components())
    )


def _one_by_one(case: ModelCase, dtypes: Mapping[str, str], names: Sequence[str]) -> dict[str, Any]:
    checkpoint = case.family.checkpoint
    loader, loaded = Loader(checkpoint, LoadOptions(), Mesh()), {}
    for name in names:
        if name == "scheduler":
            config = read_scheduler_config(checkpoint)
            loaded[name] = getattr(diffusers, config["_class_name"]).from_config(config)
        elif has_weights(name):
            loaded[name] = loader.model(name, getattr(torch, DTYPES[dtypes.get(name, dtypes["default"])]))
        else:
            loaded[name] = loader.processor(name)
    return loaded


def _modules(pipeline: Any) -> dict[str, torch.nn.Module]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def _cast_inputs(vae: Any) -> None:
    """Casts latents to the VAE's dtype. Most pipelines assume the denoiser's, but `vae_dtype` may differ."""

    def casting(method: Any) -> Any:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(vae.dtype) if tensor.is_floating_point() else tensor

        return lambda *arguments, **keywords: method(
            *tree_map_only(torch.Tensor, cast, arguments), **keywords
        )

    vae.decode = casting(vae.decode)


def _cast_pixels(vae: Any) -> None:
    """Likewise for encoding. The latents come back in the pixels' dtype, as the pipeline expects."""
    encode = vae.encode

    def cast_and_encode(pixels: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        output = encode(pixels.to(vae.dtype), *arguments, **keywords)
        if pixels.dtype == vae.dtype:
            return output
        found = output[0]  # latents, or a distribution of them
        plain = torch.is_tensor(found)
        cast = found.to(pixels.dtype) if plain else type(found)(found.parameters.to(pixels.dtype))
        return (cast,) if isinstance(output, tuple) else type(output)(cast)

    vae.encode = cast_and_encode


def _apply_statistics(pipeline: Any) -> None:
    """SDXL's stock inpainting undoes a VAE's statistics when it decodes, but omits them when it encodes."""
    config, encode = pipeline.vae.config, pipeline._encode_vae_image
    if config.get("latents_mean") is None or config.get("latents_std") is None:
        return

    def normalised(image: torch.Tensor, generator: Any) -> torch.Tensor:
        latents = encode(image, generator)
        mean, std = (
            latents.new_tensor(config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std")
        )
        return (latents - mean * config.scaling_factor) / std

    pipeline._encode_vae_image = normalised


def _weights_fit(pipeline: Any, device: str, offload: str) -> bool:
    if device == "cpu" or offload == "sequential":
        return True
    sizes = [sum(p.nbytes for p in module.parameters()) for module in _modules(pipeline).values()]
    return (sum(sizes) if offload == "none" else max(sizes)) <= torch.cuda.mem_get_info()[0]


def _place(pipeline: Any, device: str, offload: str) -> None:
    if offload == "none":
        pipeline.to(device)
    elif offload == "model":
        pipeline.enable_model_cpu_offload(device=device)
    else:
        pipeline.enable_sequential_cpu_offload(device=device)


def _run(timed: TimedPipeline, case: ModelCase, spec: Spec) -> RunOutput:
    arguments = stock_arguments(timed.pipeline, case.family, spec)
    if type(timed.pipeline).__name__ == "HunyuanVideo15ImageToVideoPipeline":  # its call takes no size
        timed.pipeline.video_processor.calculate_default_height_width = lambda **_: (spec.height, spec.width)
    torch.manual_seed(spec.noise_seed)  # for a decoder that draws from the global generator
    with _float32_noise():
        output = timed.call(arguments, spec.noise_seed)
    frames = output[0][0] if output[0][0].ndim == 4 else output[0]
    seconds: dict[str, float] = {}
    for span, taken in timed.seconds.items():
        stage = STAGE_OF.get(span, "vae_decoder")
        seconds[stage] = seconds.get(stage, 0) + taken
    sound = getattr(output, "audio", None)
    return RunOutput(
        to_uint8(frames[-spec.num_frames :]),  # CogVideoX pads some lengths at the front
        None if timed.latents is None else timed.latents.float().cpu(),
        None if sound is None else torch.as_tensor(sound[0]).float().cpu().clamp(-1, 1).numpy(),
        seconds,
    )


@contextlib.contextmanager
def _float32_noise() -> Iterator[None]:
    """Makes the pipeline draw its noise in float32, as we do. Another dtype would give different noise."""
    randn = torch.randn

    def draw(*size: Any, dtype: torch.dtype | None = None, **keywords: Any) -> torch.Tensor:
        if keywords.get("generator") is None:
            return randn(*size, dtype=dtype, **keywords)
        return randn(*size, dtype=torch.float32, **keywords).to(dtype or torch.float32)

    with mock.patch.object(torch, "randn", draw):
        yield
