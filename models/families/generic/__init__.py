"""Any other diffusers text-to-image or text-to-video pipeline, run by diffusers' own code."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from models.errors import Refused, SetupError
from models.families import check_options
from models.families.common.options import boolean, read_options
from models.families.generic.card import FRAME_COUNTS, FRAME_RATES, denoiser_config, read_card
from models.families.generic.pipeline_table import BINNED_SAMPLE_SIZES, UPCASTS_VAE
from models.families.generic.presets import TURBO, looks_turbo
from models.families.generic.signature import Signature, read_signature
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import INDEX, Checkpoint
from models.spec import GUIDANCE_FIELDS, SCHEDULE_FIELDS, Spec

if TYPE_CHECKING:
    from models.loading.loader import Loader

PIPELINES = ()  # it serves what no other family claims
# The Modular Diffusers blocks that the tests show to equal the stock pipeline.
BLOCKS = {
    "StableDiffusion3Pipeline": "StableDiffusion3AutoBlocks",
    "QwenImagePipeline": "QwenImageAutoBlocks",
    "ZImagePipeline": "ZImageAutoBlocks",
    "Flux2Pipeline": "Flux2AutoBlocks",
}
NEEDED = ("prompt", "width", "height", "num_inference_steps", "generator", "output_type")
# These need a picture or a video, though their signatures give it a default.
NOT_FROM_TEXT = re.compile(
    "Img2Img|Inpaint|Control|GLIGENTextImage|Adapter|Edit|Fill|Pix2Pix|Upscale|SuperResolution|Refiner|Prior|VACE"
    "|(Image|Video)To(Image|Video|World)|[IV]2[IV]|HDR"
)
# These have a default too, but the call fails without them. The `arguments` option can give them.
NEEDED_ARGUMENTS = ("gligen_phrases", "gligen_boxes")
# The arguments that we set from each request, so that the `arguments` option may not.
FROM_REQUEST = {
    *NEEDED,
    *GUIDANCE_FIELDS,
    *FRAME_COUNTS,
    *FRAME_RATES,
    *("negative_prompt", "latents", "return_dict", "num_images_per_prompt", "num_videos_per_prompt"),
    *("callback", "callback_steps", "callback_on_step_end", "callback_on_step_end_tensor_inputs"),
}


@dataclass
class Generic(Family):
    pipeline: str
    call: Signature
    arguments: Mapping[str, Any]  # from the `arguments` option, passed to every call
    blocks: str | None  # the Modular Diffusers class that splits it into stages; None runs it whole
    pausable_decode = True  # but not `pausable`: a run's state is inside diffusers' own loop

    @property
    def upcasts_vae(self) -> bool:
        """Whether the stock pipeline would run this checkpoint's VAE in float32 when the rest is fp16."""
        return self.pipeline in UPCASTS_VAE and self.checkpoint.config("vae").get("force_upcast", True)

    def review(self, spec: Spec) -> list[str]:
        if spec.step_dump and not self.call.first("callback_on_step_end", "callback"):
            raise Refused(f"{self.pipeline} has no step callback; omit step_dump", "step_dump")
        if (area := self.arguments.get("max_area")) not in (None, spec.width * spec.height):
            raise Refused(f"the option max_area fixes width x height at {area}; ask for such a size", "width")
        if (
            "true_cfg_scale" in self.card.guided_by
            and self.card.guided(spec)
            and spec.negative_prompt is None
        ):
            unused = "true_cfg_scale has no effect without a negative_prompt; send one, even an empty one"
            if spec.true_cfg_scale != self.card.defaults.get("true_cfg_scale"):
                raise Refused(unused, "true_cfg_scale")
            return [unused]  # the pipeline's own default
        return []

    def stage_of(self, component: str) -> str:
        return super().stage_of(component) if self.blocks else "denoiser"

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.generic import modular, whole

        return modular.BlockText(loader, self) if self.blocks else whole.NoText()

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.generic import modular, whole

        loader.effective |= {"pipeline": self.pipeline, "split": "modular" if self.blocks else "whole"}
        return modular.BlockDenoiser(loader, self) if self.blocks else whole.WholePipeline(loader, self)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.generic import modular, whole

        return modular.BlockVae(loader, self) if self.blocks else whole.ReadyFrames()


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    pipeline = checkpoint.json(INDEX).get("_class_name")
    has_turbo = str(pipeline) in TURBO
    check_options("generic", options, ("arguments", "turbo") if has_turbo else ("arguments",))
    call = read_signature(pipeline) if isinstance(pipeline, str) else None
    advice = "or set family to a built-in one that fits its components, or to your own MODULE:FUNCTION"
    if call is None:
        raise SetupError(
            f"no family serves {checkpoint.source}: the installed diffusers has no pipeline {pipeline}; "
            f"check _class_name in its {INDEX}, {advice}"
        )
    if (
        NOT_FROM_TEXT.search(str(pipeline))
        or set(call.required) - set(NEEDED)
        or set(NEEDED) - set(call.defaults)
    ):
        raise SetupError(
            f"no family serves {checkpoint.source}: {pipeline} does not make pictures of a given size from "
            f"text alone; give a text-to-image or text-to-video checkpoint, {advice}"
        )
    arguments, denoiser = _arguments(options, call), denoiser_config(checkpoint)
    if lacking := [name for name in NEEDED_ARGUMENTS if name in call and name not in arguments]:
        raise SetupError(
            f"{pipeline} needs {' and '.join(lacking)}, which a request cannot send; "
            "set them in options.arguments, or give a text-to-image checkpoint"
        )
    # The blocks take other arguments than the stock call, and Qwen-Image's feed no guidance embedding.
    distilled_qwen = pipeline == "QwenImagePipeline" and denoiser.get("guidance_embeds")
    blocks = None if arguments or distilled_qwen else BLOCKS.get(str(pipeline))
    if call.defaults.get("use_resolution_binning"):  # its tables cover the released sizes only
        sizes = BINNED_SAMPLE_SIZES.get(str(pipeline))
        arguments.setdefault("use_resolution_binning", not sizes or denoiser.get("sample_size") in sizes)
    turbo = options.get("turbo", has_turbo and looks_turbo(checkpoint, str(pipeline)))
    read_options("generic", {"turbo": turbo}, {"turbo": boolean(False)})
    card = read_card(checkpoint, str(pipeline), call, turbo)
    if arguments.keys() & SCHEDULE_FIELDS:  # the option fixes the schedule of every call
        card = replace(card, settings=card.settings.difference(SCHEDULE_FIELDS))
    return Generic(checkpoint, card, str(pipeline), call, arguments, blocks)


def _arguments(options: Mapping[str, Any], call: Signature) -> dict[str, Any]:
    arguments = options.get("arguments", {})
    valid = [name for name in call.defaults if name not in FROM_REQUEST and "embeds" not in name]
    if not isinstance(arguments, Mapping) or set(arguments) - set(valid):
        raise SetupError(
            f"options: arguments must map names to values, not {arguments!r}; valid names: {', '.join(valid)}"
        )
    return dict(arguments)
