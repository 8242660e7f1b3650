import torch
from diffusers import (
    AutoencoderKLFlux2,
    FlowMatchEulerDiscreteScheduler,
    Flux2KleinPipeline,
    Flux2Transformer2DModel,
    FluxFillPipeline,
    FluxKontextPipeline,
    FluxPipeline,
    FluxTransformer2DModel,
)
from transformers import Qwen3Config, Qwen3ForCausalLM

from tests.tiny.image_parts import CLIP_LENGTH, WORDS, clip, t5, tokenizer, vae

FORMS = ("dev", "schnell", "klein", "klein-base", "fill", "kontext", "dev-4")
CHAT = "a {{ messages[0].content }}{% if add_generation_prompt and not enable_thinking %} up{% endif %}"
SIZES = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 4}


def save_flux(form, folder):
    torch.manual_seed(FORMS.index(form))
    dynamic = form != "schnell"
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0 if dynamic else 1.0, use_dynamic_shifting=dynamic)
    (_klein if "klein" in form else _flux)(form, scheduler).save_pretrained(folder)
    return folder


def _flux(form, scheduler):
    # The stock pipelines would take an RGB picture for latents of three channels, so its tests need four.
    channels = 3 if form in ("dev", "schnell") else 4
    return {"fill": FluxFillPipeline, "kontext": FluxKontextPipeline}.get(form, FluxPipeline)(
        scheduler=scheduler,
        vae=vae(latent_channels=channels, scaling_factor=0.4, shift_factor=0.1, use_post_quant_conv=False),
        text_encoder=clip(),
        tokenizer=tokenizer(CLIP_LENGTH),
        text_encoder_2=t5(),
        tokenizer_2=tokenizer(),
        transformer=FluxTransformer2DModel(
            in_channels=4 * (2 * channels + 4 if form == "fill" else channels),
            out_channels=4 * channels if form == "fill" else None,
            joint_attention_dim=32,
            pooled_projection_dim=16,
            axes_dims_rope=(2, 2, 4),
            guidance_embeds=form != "schnell",
            **SIZES,
        ),
    )


def _klein(form, scheduler):
    autoencoder = vae(AutoencoderKLFlux2, latent_channels=3)
    autoencoder.bn.running_mean.normal_()
    autoencoder.bn.running_var.uniform_(0.5, 2)
    text = Qwen3Config(
        vocab_size=WORDS,
        hidden_size=8,
        intermediate_size=8,
        head_dim=4,
        num_hidden_layers=29,  # the stock pipeline reads layers 9, 18 and 27
        num_attention_heads=1,
        num_key_value_heads=1,
        initializer_range=0.3,
    )
    return Flux2KleinPipeline(
        scheduler=scheduler,
        vae=autoencoder,
        text_encoder=Qwen3ForCausalLM(text),
        tokenizer=tokenizer(chat_template=CHAT),
        transformer=Flux2Transformer2DModel(
            in_channels=12,
            joint_attention_dim=24,
            timestep_guidance_channels=16,
            axes_dims_rope=(2, 2, 2, 2),
            guidance_embeds=False,
            **SIZES,
        ),
        is_distilled=form == "klein",
    )
