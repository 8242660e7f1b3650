import torch
from diffusers import (
    DDIMScheduler,
    EulerAncestralDiscreteScheduler,
    EulerDiscreteScheduler,
    LCMScheduler,
    PNDMScheduler,
    StableDiffusionInpaintPipeline,
    StableDiffusionPipeline,
    StableDiffusionXLImg2ImgPipeline,
    StableDiffusionXLInpaintPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from transformers import CLIPConfig, CLIPImageProcessor

from tests.tiny.image_parts import CLIP_LENGTH, clip, tokenizer, vae

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
SCHEDULERS = {
    "sd1": lambda: PNDMScheduler(skip_prk_steps=True, steps_offset=1, **BETAS),
    "sd2": lambda: DDIMScheduler(prediction_type="v_prediction", **BETAS),
    "sd-turbo": lambda: EulerDiscreteScheduler(timestep_spacing="trailing", **BETAS),
    "sd-lcm": lambda: LCMScheduler(**BETAS),
    "sdxl": lambda: EulerDiscreteScheduler(timestep_spacing="leading", steps_offset=1, **BETAS),
    "sdxl-turbo": lambda: EulerAncestralDiscreteScheduler(timestep_spacing="trailing", **BETAS),
}
FORMS = tuple(SCHEDULERS)
STATISTICS = {"latents_mean": [0.1, 0, -0.2, 0.3], "latents_std": [1, 2, 0.5, 1]}


def save_sd(form, folder, flag_above=None, kind=None):
    """With `flag_above`, a safety checker flags pictures that are more like its concepts than that.

    `kind` is "inpainting", "refiner" or "plain". Their VAEs have no statistics, as in the released SDXL.
    """
    torch.manual_seed(FORMS.index(form))
    xl = "xl" in form
    sizes = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": (5 if kind == "refiner" else 6) * 4 + 12,
    }
    parts = {
        "scheduler": SCHEDULERS[form](),
        "vae": vae(**STATISTICS if form == "sdxl" and not kind else {}),
        "text_encoder": clip(use_attention_mask=form == "sd2"),
        "tokenizer": tokenizer(CLIP_LENGTH),
        "unet": UNet2DConditionModel(
            sample_size=8,
            in_channels=9 if kind == "inpainting" else 4,
            block_out_channels=(8, 16),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=2,
            attention_head_dim=2,
            cross_attention_dim=32 if xl and kind != "refiner" else 16,
            time_cond_proj_dim=8 if form == "sd-lcm" else None,
            **sizes if xl else {},
        ),
    }
    if kind == "refiner":
        pipeline = StableDiffusionXLImg2ImgPipeline(
            **parts | {"text_encoder": None, "tokenizer": None},
            text_encoder_2=clip(projected=True),
            tokenizer_2=tokenizer(CLIP_LENGTH),
            requires_aesthetics_score=True,
            force_zeros_for_empty_prompt=False,
        )
    elif xl:
        pipeline = (StableDiffusionXLInpaintPipeline if kind == "inpainting" else StableDiffusionXLPipeline)(
            **parts,
            text_encoder_2=clip(projected=True),
            tokenizer_2=tokenizer(CLIP_LENGTH),
            force_zeros_for_empty_prompt=form == "sdxl",
        )
    else:
        checked = flag_above is not None
        pipeline = (StableDiffusionInpaintPipeline if kind == "inpainting" else StableDiffusionPipeline)(
            **parts,
            safety_checker=_checker(flag_above) if checked else None,
            feature_extractor=CLIPImageProcessor(size=8, crop_size=8) if checked else None,
            requires_safety_checker=checked,
        )
    pipeline.save_pretrained(folder)
    if form == "sd2":  # an outdated file, which the stock pipeline corrects as it loads
        SCHEDULERS[form]().save_pretrained(folder / "scheduler")
    return folder


def _checker(threshold):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = CLIPConfig(
        text_config=small, vision_config=small | {"image_size": 8, "patch_size": 4}, projection_dim=8
    )
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(threshold)
    return checker
