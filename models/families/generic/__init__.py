"""Any other diffusers pipeline that makes pictures or clips from a prompt, run by diffusers' own code."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from models.errors import Refused, SetupError
from models.families import check_options
from models.families.common.options import boolean, read_options
from models.families.generic import pipeline_table as table
from models.families.generic.card import FRAME_RATES, denoiser_config, read_card
from models.families.generic.presets import QWEN_EDITS, TURBO, looks_turbo
from models.families.generic.references import check_instruction, check_reference
from models.families.generic.signature import Signature, read_signature
from models.families.generic.tasks import FRAME_COUNTS, input_parameters, input_tasks
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import INDEX, Checkpoint
from models.spec import GUIDANCE_FIELDS, SCHEDULE_FIELDS, Spec
from models.spec.tasks import TASKS, TaskInputs

if TYPE_CHECKING:
    from models.inputs import Inputs
    from models.loading.loader import Loader

PIPELINES = ()  # it serves what no other family claims
# The Modular Diffusers blocks that the tests show to equal the stock pipeline.
BLOCKS = {
    "StableDiffusion3Pipeline": "StableDiffusion3AutoBlocks",
    "QwenImagePipeline": "QwenImageAutoBlocks",
    "QwenImageEditPipeline": "QwenImageEditAutoBlocks",
    "QwenImageEditPlusPipeline": "QwenImageEditPlusAutoBlocks",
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
# With inputs, these would take the place of the request's pictures or of its strength.
REPLACE_INPUTS = re.compile(
    r"^(image|video|strength|denoising_start|(masked_|control_)?(image|video)_latents)$"
)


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
        upcasts = table.base_of(self.pipeline) in table.UPCASTS_VAE
        return upcasts and self.checkpoint.config("vae").get("force_upcast", True)

    def strength(self, spec: Spec) -> float | None:
        """None for a task that has no strength."""
        default = self.card.inputs_of(spec.task).strength
        return default if default is None or spec.strength is None else spec.strength

    def skipped_steps(self, spec: Spec) -> int:
        """How many of the schedule's first steps the pipeline leaves out for the request's strength."""
        if (strength := self.strength(spec)) is None:
            return 0
        steps = next(
            (len(given) for name in SCHEDULE_FIELDS if (given := self.arguments.get(name))), spec.steps
        )
        rounds_up = table.base_of(self.pipeline) in table.ROUNDS_STEPS_UP
        skipped = int(steps - steps * strength) if rounds_up else steps - int(steps * strength)
        if skipped >= steps:
            raise Refused(
                f"strength {strength:g} leaves none of the {steps} steps to run; raise strength or steps",
                "strength",
            )
        return skipped

    def check_picture(self, spec: Spec, size: tuple[int, int]) -> None:
        if spec.task == "edit":
            check_reference(self.pipeline, *size)

    def check_inputs(self, spec: Spec, inputs: Inputs) -> None:
        """Refuses what the pipeline would drop, for callers that have not validated the request."""
        roles, wanted = [media.role for media in inputs], self.card.inputs_of(spec.task)
        if spec.task not in self.card.tasks or not wanted.fits(roles):
            raise Refused(
                f"{self.pipeline} cannot do {spec.task} with {', '.join(roles)}; "
                f"its tasks: {', '.join(self.card.tasks)}",
                "task",
            )
        if roles.count("reference_images") > wanted.max_references:
            raise Refused(
                f"{self.pipeline} takes at most {wanted.max_references} reference_images", "reference_images"
            )
        for media in inputs:
            self.check_picture(spec, media.frames[0].size)

    def review(self, spec: Spec) -> list[str]:
        self.skipped_steps(spec)
        if spec.task == "flf2v" and spec.num_frames == 1:
            raise Refused("a clip of one frame has no room for last_image; raise num_frames", "num_frames")
        if self.pipeline in QWEN_EDITS:
            check_instruction("prompt", spec.prompt)
            check_instruction("negative_prompt", spec.negative_prompt)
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
        if not self.blocks:
            return "denoiser"
        return "text_encoder" if component == "processor" else super().stage_of(component)

    @property
    def text_limit(self) -> int | None:
        """Where the pipeline cuts a prompt. Qwen-Image-Edit has the argument, but reads the whole prompt."""
        if self.pipeline in QWEN_EDITS:
            return None
        return {**self.call.defaults, **self.arguments}.get("max_sequence_length")

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.generic import modular, whole

        return modular.BlockText(loader, self) if self.blocks else whole.NoText()

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.generic import modular, whole

        loader.effective |= {"pipeline": self.pipeline, "split": "modular" if self.blocks else "whole"}
        return modular.BlockDenoiser(loader, self) if self.blocks else whole.WholePipeline(loader, self)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.generic import modular, whole

        return modular.BlockVae(loader, self) if self.blocks else whole.ReadyFrames(self)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    pipeline = checkpoint.json(INDEX).get("_class_name")
    base = table.base_of(str(pipeline))
    has_turbo = base in TURBO
    check_options("generic", options, ("arguments", "turbo") if has_turbo else ("arguments",))
    call = read_signature(pipeline) if isinstance(pipeline, str) else None
    advice = "or set family to a built-in one that fits its components, or to your own MODULE:FUNCTION"
    if call is None:
        raise SetupError(
            f"no family serves {checkpoint.source}: the installed diffusers has no pipeline {pipeline}; "
            f"check _class_name in its {INDEX}, {advice}"
        )
    if not (tasks := _tasks(checkpoint, str(pipeline), call)):
        raise SetupError(
            f"no family serves {checkpoint.source}: {pipeline} does not make pictures of a given size from "
            f"text alone, or from inputs that a request can send; give another checkpoint, {advice}"
        )
    arguments, denoiser = _arguments(options, call, tasks), denoiser_config(checkpoint)
    if lacking := [name for name in NEEDED_ARGUMENTS if name in call and name not in arguments]:
        raise SetupError(
            f"{pipeline} needs {' and '.join(lacking)}, which a request cannot send; "
            "set them in options.arguments, or give a text-to-image checkpoint"
        )
    # The blocks take other arguments than the stock call, and Qwen-Image's feed no guidance embedding.
    distilled_qwen = base == "QwenImagePipeline" and denoiser.get("guidance_embeds")
    blocks = None if arguments or distilled_qwen else BLOCKS.get(str(pipeline))
    if call.defaults.get("use_resolution_binning"):  # its tables cover the released sizes only
        sizes = table.BINNED_SAMPLE_SIZES.get(base)
        arguments.setdefault("use_resolution_binning", not sizes or denoiser.get("sample_size") in sizes)
    turbo = options.get("turbo", has_turbo and looks_turbo(checkpoint, base))
    read_options("generic", {"turbo": turbo}, {"turbo": boolean(False)})
    card = read_card(checkpoint, str(pipeline), call, tasks, turbo)
    if blocks and pipeline in QWEN_EDITS:
        card = replace(card, text_sees_inputs=True)
    if arguments.keys() & SCHEDULE_FIELDS:  # the option fixes the schedule of every call
        card = replace(card, settings=card.settings.difference(SCHEDULE_FIELDS))
    return Generic(checkpoint, card, str(pipeline), call, arguments, blocks)


def _tasks(checkpoint: Checkpoint, pipeline: str, call: Signature) -> dict[str, TaskInputs]:
    """Text alone comes first, if the pipeline can do with it. Empty if the pipeline cannot be served."""
    from_text = not (
        NOT_FROM_TEXT.search(pipeline) or set(call.required) - set(NEEDED) or set(NEEDED) - set(call.defaults)
    )
    if not from_text and pipeline not in table.VARIANT_OF:
        return {}
    configs = checkpoint.json(INDEX) | denoiser_config(checkpoint)
    if (
        pipeline == "HunyuanVideoImageToVideoPipeline"
        and configs.get("image_condition_type") == "latent_concat"
    ):
        return {}  # it cuts four frames off what was asked for
    text_alone = {"t2v": TASKS["t2v"]} if pipeline not in table.VARIANT_OF else {}
    return text_alone | input_tasks(pipeline, call, configs)


def _arguments(
    options: Mapping[str, Any], call: Signature, tasks: Mapping[str, TaskInputs]
) -> dict[str, Any]:
    arguments = options.get("arguments", {})
    valid = [name for name in call.defaults if name not in FROM_REQUEST and "embeds" not in name]
    if filled := input_parameters(call, tasks):
        valid = [name for name in valid if name not in filled and not REPLACE_INPUTS.match(name)]
    if not isinstance(arguments, Mapping) or set(arguments) - set(valid):
        raise SetupError(
            f"options: arguments must map names to values, not {arguments!r}; valid names: {', '.join(valid)}"
        )
    return dict(arguments)
