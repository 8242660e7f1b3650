"""Runs a whole diffusers pipeline, from prompt to pixels, in the denoiser stage.

The text stage then does nothing, and the VAE stage only passes on the inputs and the finished frames.
"""

import copy
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import diffusers
import torch

from models import private_api
from models.errors import GenerationError, SetupError
from models.families.common.text import truncation_warning
from models.families.generic import Generic, media
from models.families.generic.card import DENOISERS, FRAME_RATES
from models.families.generic.stepping import (
    PipelineRunner,
    PipelineSampler,
    after_each_step,
    impose_schedule,
    pin_device,
)
from models.families.generic.tasks import FRAME_COUNTS
from models.families.generic.truncation import TruncationWatcher
from models.families.protocol import Batch, DenoiseStage, Encoding, Prompt, Sampler, VaeStage
from models.families.sd.vae import FLAGGED
from models.inputs import Inputs
from models.loading.checkpoint import INDEX
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.sampling.schedulers import make_scheduler
from models.spec import SCHEDULE_FIELDS, Spec
from models.spec.scheduler_names import read_scheduler_config
from models.tensors import Tensors, require_finite

FRAMES_PER_CHUNK = 16


class NoText:
    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        return [Encoding({}) for _ in prompts]


class ReadyFrames(VaeStage):
    def __init__(self, family: Generic) -> None:
        self._family = family

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        self._family.check_inputs(spec, inputs)
        return media.to_tensors(self._family, spec, inputs)

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        for pixels in latents["pixels"].split(FRAMES_PER_CHUNK, dim=1):
            yield pixels.permute(0, 4, 1, 2, 3) / 127.5 - 1


class WholePipeline(DenoiseStage):
    def __init__(self, loader: Loader, family: Generic) -> None:
        if loader.options.cache_negative:
            raise SetupError(
                f"cache_negative needs a text stage, but {family.pipeline} runs whole; remove it"
            )
        self._family = family
        names = loader.checkpoint.components()
        if loader.options.vae_dtype and "vae" not in names:
            raise SetupError(f"vae_dtype cannot apply, because {family.pipeline} has no vae; valid: auto")
        components = {
            name: _load_vae(loader, family) if name == "vae" else loader.component(name) for name in names
        }
        self._pipeline = _assemble(loader, family.pipeline, components)
        self._scheduler = getattr(self._pipeline, "scheduler", None)
        self._runner = PipelineRunner(
            loader, [m for name, m in loader.modules.items() if name.startswith(DENOISERS)]
        )
        self._cuts = TruncationWatcher(components.values(), family.text_limit)
        loader.effective |= family.arguments
        if "safety_checker" in components:
            loader.effective["safety_checker"] = True

    def start(self, batch: Batch) -> Sampler:
        family, spec = self._family, batch.spec
        skipped = family.skipped_steps(spec)
        inputs = media.to_arguments(family, spec, batch.pictures[0]) if batch.pictures else {}
        if (
            family.pipeline == "HunyuanVideo15ImageToVideoPipeline"
        ):  # its call has no size, and asks this for one
            self._pipeline.video_processor.calculate_default_height_width = lambda **_: (
                spec.height,
                spec.width,
            )
        scheduler = copy.deepcopy(self._scheduler)
        if spec.flow_shift not in (None, family.card.defaults.get("flow_shift")):
            scheduler = make_scheduler(read_scheduler_config(family.checkpoint), spec)
        if scheduler is not None:
            impose_schedule(scheduler, spec, skipped)
            self._pipeline.scheduler = scheduler
        unset = getattr(scheduler, "timesteps", None)
        callback = family.call.first("callback_on_step_end", "callback")

        def count() -> int:
            timesteps: Any = getattr(scheduler, "timesteps", unset)
            # The legacy `callback` is not called for a solver's extra steps.
            if callback == "callback" or timesteps is unset:
                return spec.steps - skipped
            return len(timesteps) - skipped * getattr(scheduler, "order", 1)

        def work(sampler: PipelineSampler) -> Tensors:
            def on_step_end(_pipeline: Any, _step: int, _time: Any, tensors: Tensors) -> Tensors:
                sampler.stepped(tensors["latents"])
                return tensors

            arguments = self._arguments(spec) | inputs | {"generator": batch.noise.generators[0]}
            if callback == "callback_on_step_end":
                arguments[callback] = on_step_end
            elif callback:
                arguments[callback] = lambda _step, _time, latents: sampler.stepped(latents)
            elif scheduler is not None:
                after_each_step(scheduler, sampler)
            self._cuts.clear()
            output = self._pipeline(**arguments)
            self._report(batch, output)
            return {"pixels": self._pixels(spec, output[0])}

        return self._runner.start(batch, work, count)

    def _arguments(self, spec: Spec) -> dict[str, Any]:
        call = self._family.call
        values: dict[str | None, Any] = {
            "prompt": spec.prompt,
            "negative_prompt": spec.negative_prompt,
            "width": spec.width,
            "height": spec.height,
            "num_inference_steps": spec.steps,
            "strength": self._family.strength(spec),
            "output_type": "np",
            "max_area": spec.width * spec.height,  # Kontext scales the size to this area
            call.first(*FRAME_COUNTS): spec.num_frames,
            call.first(*FRAME_RATES): int(spec.fps) if spec.fps == int(spec.fps) else spec.fps,
            **{
                name: getattr(spec, name)
                for name in self._family.card.settings
                if name not in SCHEDULE_FIELDS
            },
        }
        sent = {name: value for name, value in values.items() if name and name in call and value is not None}
        return {**self._family.arguments, **sent}

    def _report(self, batch: Batch, output: Any) -> None:
        spec = batch.spec
        negative = spec.negative_prompt if self._family.card.guided(spec) else None
        if cut := self._cuts.cut(spec.prompt, negative):
            batch.warn(0, truncation_warning(Prompt(spec.prompt, False, spec.task), cut))
        if negative and (cut := self._cuts.cut(negative, spec.prompt)):
            batch.warn(0, truncation_warning(Prompt(negative, True, spec.task), cut))
        if any(any(getattr(output, name, None) or ()) for name in ("nsfw_content_detected", "nsfw_detected")):
            batch.warn(0, FLAGGED)

    def _pixels(self, spec: Spec, pictures: Any) -> torch.Tensor:
        """Converts to uint8 here, because a clip in floats is too large to send to the VAE stage."""
        frames = torch.as_tensor(pictures)
        frames = frames.unsqueeze(1) if frames.ndim == 4 else frames
        wanted = (1, spec.num_frames, spec.height, spec.width, 3)
        if frames.shape != wanted:
            raise GenerationError(
                f"{self._family.pipeline} made (frames, height, width, channels) {tuple(frames.shape[1:])} "
                f"where {wanted[1:]} were asked for; ask for a size that it supports"
            )
        require_finite(self._family.pipeline, frames)
        return frames.float().clamp_(0, 1).mul_(255).round_().to(torch.uint8)


def _load_vae(loader: Loader, family: Generic) -> Any:
    """Loads the VAE in `vae_dtype`. Most pipelines call it in their own dtype, so we cast."""
    config = loader.checkpoint.config("vae")
    upcasts = family.upcasts_vae
    overflows = upcasts and loader.dtype == torch.float16
    is_wan = config.get("_class_name") == "AutoencoderKLWan"  # its model cards advise float32
    dtype = loader.vae_dtype(torch.float32 if overflows or is_wan else None)
    vae = loader.model("vae", dtype)
    if upcasts:  # or the pipeline would override an explicit fp16
        vae.register_to_config(force_upcast=False)
    decode = vae.decode

    @functools.wraps(decode)
    def cast_and_decode(latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return decode(latents.to(dtype), *args, **kwargs)

    vae.decode = cast_and_decode
    if any(inputs.roles for inputs in family.card.task_inputs.values()):
        _cast_for_encoding(vae, dtype)
    return vae


def _cast_for_encoding(vae: Any, dtype: torch.dtype) -> None:
    """The latents come back in the dtype of the pixels, as the pipeline expects."""
    encode = vae.encode

    @functools.wraps(encode)
    def cast_and_encode(pixels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        output = encode(pixels.to(dtype), *args, **kwargs)
        if pixels.dtype == dtype:
            return output
        found = output[0]  # latents, or a distribution of them
        cast = (
            found.to(pixels.dtype)
            if torch.is_tensor(found)
            else type(found)(found.parameters.to(pixels.dtype))
        )
        return (cast,) if isinstance(output, tuple) else type(output)(cast)

    vae.encode = cast_and_encode


def _assemble(loader: Loader, name: str, components: dict[str, Any]) -> Any:
    index = loader.checkpoint.json(INDEX)
    try:
        cls = getattr(diffusers, name)
        arguments = {}
        for key, parameter in list(inspect.signature(cls.__init__).parameters.items())[1:]:
            if key in components:
                arguments[key] = components[key]
            elif key in index:  # a setting, or [null, null] for a component that is left out
                arguments[key] = None if index[key] == [None, None] else index[key]
            elif key in private_api.optional_components(cls) and parameter.default is parameter.empty:
                arguments[key] = None
        pipeline = cls(**arguments)
    except Exception as error:
        raise SetupError(f"cannot build a {name} from {loader.checkpoint.source}: {error}") from error
    pipeline.set_progress_bar_config(disable=True)
    pin_device(pipeline, loader)
    return pipeline
