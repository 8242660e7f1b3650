"""LTX-2: video with sound, from text and pictures."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import Field

from models.errors import Refused, SetupError
from models.families.common.options import Option, boolean, integer, integer_list, number, read_options
from models.families.ltx.config import decode_options, is_distilled, read_grid, schedule_warnings
from models.families.ltx.tasks import check_overlap, extension_inputs
from models.families.ltx.upsampler_config import (
    UPSAMPLER,
    check_two_stages,
    find_upsampler,
    offering_two_stages,
    reported,
    upsampler_options,
)
from models.families.ltx2.keyframes import keyframe_warnings
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import Checkpoint
from models.spec import Spec
from models.spec.card import Card, divisors
from models.spec.custom_schedules import schedule_settings
from models.spec.scheduler_names import default_shift, scheduler_choices

if TYPE_CHECKING:
    from models.loading.loader import Loader

PIPELINES = ("LTX2Pipeline", "LTX2ImageToVideoPipeline")
# A checkpoint may also list a prompt enhancer, a duration head and upsamplers.
LOADED = ("tokenizer", "text_encoder", "connectors", "transformer", "vae", "audio_vae", "vocoder")
GUIDED_BY = ("guidance_scale", "audio_guidance_scale")
MAX_SECONDS = 120  # the sound's tokens grow with the duration, however few the frames
STG_BLOCKS = "spatio_temporal_guidance_blocks"
STG_BLOCK = 28
STAGE_2_LORA = "stage_2_lora"
# Lightricks' default. diffusers has it too, but importing it from there would load torch.
NEGATIVE_PROMPT = (
    "blurry, out of focus, overexposed, underexposed, low contrast, washed out colors, excessive noise, "
    "grainy texture, poor lighting, flickering, motion blur, distorted proportions, unnatural skin tones, "
    "deformed facial features, asymmetrical face, missing facial features, extra limbs, disfigured hands, "
    "wrong hand count, artifacts around text, inconsistent perspective, camera shake, incorrect depth of "
    "field, background too sharp, background clutter, distracting reflections, harsh shadows, inconsistent "
    "lighting direction, color banding, cartoonish rendering, 3D CGI look, unrealistic materials, uncanny "
    "valley effect, incorrect ethnicity, wrong gender, exaggerated expressions, wrong gaze direction, "
    "mismatched lip sync, silent or muted audio, distorted voice, robotic voice, echo, background noise, "
    "off-sync audio, incorrect dialogue, added dialogue, repetitive speech, jittery movement, awkward "
    "pauses, incorrect timing, unnatural transitions, inconsistent framing, tilted camera, flat lighting, "
    "inconsistent tone, cinematic oversaturation, stylized filters, or AI artifacts."
)


@dataclass
class Ltx2(Family):
    options: Mapping[str, Any]
    upsampler: Checkpoint | None = None  # its folder
    FLOAT32_COMPONENTS = ("audio_vae", "vocoder")
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        if (seconds := spec.num_frames / spec.fps) > MAX_SECONDS:
            raise Refused(
                f"{spec.num_frames} frames at fps {spec.fps:g} last {seconds:.0f} s, and the limit is "
                f"{MAX_SECONDS} s; raise fps or lower num_frames",
                "fps",
            )
        check_overlap(self.card, spec)
        check_two_stages(self.card, spec)
        return keyframe_warnings(spec, self.card.grid.num_frames.step) + schedule_warnings(self.options, spec)

    def stage_of(self, component: str) -> str:
        return super().stage_of(component) if component in LOADED else "none"

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.ltx2.text import Ltx2Text

        return Ltx2Text(loader, self.options["max_sequence_length"])

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.ltx2.denoise import Ltx2Denoiser

        loader.effective["options"] = reported(self.options)
        return Ltx2Denoiser(loader, self.options, self.upsampler)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.ltx2.vae import Ltx2Vae

        return Ltx2Vae(loader, self.options)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    grid = read_grid(checkpoint, "ltx2", "LTX2VideoTransformer3DModel")
    dit, scheduler = checkpoint.config("transformer"), checkpoint.config("scheduler")
    shift = default_shift(scheduler)
    # LTX-2.5 ships its distilled transformer as the main one, with a schedule that does not shift.
    marked = bool(dit.get("use_keyframes_abs_pos_embedding")) and shift == 1
    distilled = is_distilled(checkpoint, options, marked)
    chosen = read_options("ltx2", options, _option_table(checkpoint, options, distilled))
    _check_applicable(checkpoint, options, chosen)

    defaults: dict[str, Any] = grid.nearest(width=768, height=512, num_frames=121) | {"fps": 24}
    if distilled:
        defaults |= {"steps": 8, "guidance_scale": 1.0, "audio_guidance_scale": 1.0}
    else:
        defaults |= {"steps": 30, "guidance_scale": 3.0, "audio_guidance_scale": 7.0}
        defaults["negative_prompt"] = NEGATIVE_PROMPT
    settings = {*GUIDED_BY, *schedule_settings(scheduler, scheduler_choices(scheduler, ()))}
    if shift is not None:
        settings.add("flow_shift")
        defaults["flow_shift"] = shift
    card = Card(
        family="ltx2",
        tasks=("t2v", "i2v", "keyframes", "extend"),
        task_inputs={"extend": extension_inputs(grid)},
        grid=grid,
        defaults=defaults,
        settings=frozenset(settings),
        guided_by=GUIDED_BY,
        schedulers=scheduler_choices(scheduler, ()),
        compiles=True,
        onednn_attention=True,
        sequence_degrees=divisors(
            math.gcd(dit["num_attention_heads"], dit.get("audio_num_attention_heads", 32))
        ),
        sample_rate=checkpoint.config("vocoder")["output_sampling_rate"],
        scheduler_config=scheduler,
    )
    upsampler = find_upsampler(checkpoint, chosen, "LTX2LatentUpsamplerModel")
    return Ltx2(checkpoint, offering_two_stages(card) if upsampler else card, chosen, upsampler)


def _option_table(checkpoint: Checkpoint, given: Mapping[str, Any], distilled: bool) -> dict[str, Option]:
    """Names, meanings and defaults are the stock pipeline's; a distilled model has all guidance off."""
    dit = checkpoint.config("transformer")
    gemma4 = checkpoint.config("text_encoder").get("model_type", "").startswith("gemma4")
    table = {
        "distilled": boolean(distilled),
        "max_sequence_length": integer(1024, 2, 4096),
        "use_cross_timestep": boolean(True),
        "image_crf": integer(18 if gemma4 else 33, high=51),
        **decode_options(checkpoint, 0.0, None),
        **upsampler_options(given),
    }
    if given.get(UPSAMPLER) and not distilled:
        table[STAGE_2_LORA] = str, Field("", description="a name under loras")
    for modality in ("", "audio_"):
        table[f"{modality}modality_scale"] = number(1.0 if distilled else 3.0, low=1)
        table[f"{modality}guidance_rescale"] = number(0.0 if distilled else 0.7, high=1)
    if dit.get("perturbed_attn"):  # otherwise the perturbed pass equals the plain one
        layers = dit["num_layers"]
        table[STG_BLOCKS] = integer_list([STG_BLOCK] if layers > STG_BLOCK else [], high=layers - 1)
        table["stg_scale"] = table["audio_stg_scale"] = number(0.0 if distilled else 1.0)
    return table


def _check_applicable(checkpoint: Checkpoint, given: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    if (given.get("stg_scale") or given.get("audio_stg_scale")) and not chosen[STG_BLOCKS]:
        raise SetupError(f"options: this transformer has no block {STG_BLOCK} to perturb; set {STG_BLOCKS}")
    if STG_BLOCKS in given and not (chosen["stg_scale"] or chosen["audio_stg_scale"]):
        raise SetupError(f"options: {STG_BLOCKS} has no effect unless stg_scale is above 0")
    if chosen.get(STAGE_2_LORA) == "":
        raise SetupError(
            "options: the second stage takes three unguided steps, which a model that is not distilled can "
            f"only do with its authors' distilled LoRA; add that to loras, and set {STAGE_2_LORA} to its name"
        )
    connectors = checkpoint.config("connectors")
    for modality in ("video", "audio"):
        registers = connectors.get(f"{modality}_connector_num_learnable_registers") or 1
        if chosen["max_sequence_length"] % registers:
            raise SetupError(f"options: max_sequence_length must be a multiple of {registers}")
