"""Pipelines that have no family of their own."""

import diffusers
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler

from tests.tiny.image_parts import CLIP_LENGTH, WORDS, clip, t5, tokenizer, vae

LANGUAGE = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
DIT = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}


def save_generic(form, folder):
    torch.manual_seed(0)
    FORMS[form]().save_pretrained(folder)
    return folder


def _sd3(with_t5=True):
    return diffusers.StableDiffusion3Pipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae(scaling_factor=1.5, shift_factor=0.06),
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            joint_attention_dim=32,
            caption_projection_dim=16,
            pooled_projection_dim=24,
            pos_embed_max_size=12,
            **DIT,
        ),
        text_encoder=clip(projected=True),
        tokenizer=tokenizer(CLIP_LENGTH),
        text_encoder_2=clip(projected=True),
        tokenizer_2=tokenizer(CLIP_LENGTH),
        text_encoder_3=t5() if with_t5 else None,
        tokenizer_3=tokenizer() if with_t5 else None,
    )


def _qwen_image():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    text = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 16,
        },
    )
    return diffusers.QwenImagePipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 2, 2],
            num_res_blocks=1,
            temperal_downsample=[False, True],
            latents_mean=[0.1, 0.0, -0.1, 0.2],
            latents_std=[1.0, 2.0, 0.5, 1.0],
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(text),
        tokenizer=tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, joint_attention_dim=16, axes_dims_rope=(4, 2, 2), **DIT
        ),
    )


def _z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=16,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=16,
        axes_dims=[4, 2, 2],
    )
    for padding in (transformer.x_pad_token, transformer.cap_pad_token):  # they start uninitialised
        padding.data.normal_()
    return diffusers.ZImagePipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae(scaling_factor=0.4, shift_factor=0.1),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(head_dim=8, **LANGUAGE)),
        tokenizer=tokenizer(chat_template="a {{ messages[0].content }}"),
        transformer=transformer,
    )


def _flux2():
    deep = {"num_hidden_layers": 31, "head_dim": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = transformers.Mistral3Config(
        text_config=LANGUAGE | deep | {"model_type": "mistral"},
        vision_config=vision | {"model_type": "pixtral"},
    )
    return diffusers.Flux2Pipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae(diffusers.AutoencoderKLFlux2),
        text_encoder=transformers.Mistral3ForConditionalGeneration(text),
        tokenizer=tokenizer(chat_template="a {{ messages[-1].content[0].text }}"),
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16, num_single_layers=1, joint_attention_dim=48, axes_dims_rope=(2, 2, 2, 2), **DIT
        ),
    )


def _pixart():
    return diffusers.PixArtSigmaPipeline(
        scheduler=diffusers.EulerAncestralDiscreteScheduler(),
        vae=vae(),
        text_encoder=t5(),
        tokenizer=tokenizer(),
        transformer=diffusers.PixArtTransformer2DModel(
            sample_size=8, cross_attention_dim=16, caption_channels=32, use_additional_conditions=False, **DIT
        ),
    )


def _sana():
    return diffusers.SanaPipeline(
        scheduler=diffusers.DPMSolverMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        vae=diffusers.AutoencoderDC(
            latent_channels=4,
            attention_head_dim=2,
            encoder_block_out_channels=(8, 8),
            decoder_block_out_channels=(8, 8),
            encoder_layers_per_block=(1, 1),
            decoder_layers_per_block=(1, 1),
            encoder_qkv_multiscales=((), ()),
            decoder_qkv_multiscales=((), ()),
        ),
        text_encoder=transformers.Gemma2Model(transformers.Gemma2Config(head_dim=8, **LANGUAGE)),
        tokenizer=tokenizer(),
        transformer=diffusers.SanaTransformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_cross_attention_heads=2,
            cross_attention_head_dim=8,
            cross_attention_dim=16,
            caption_channels=16,
            **DIT,
        ),
    )


def _mochi():
    return diffusers.MochiPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(invert_sigmas=True),
        vae=diffusers.AutoencoderKLMochi(
            encoder_block_out_channels=(32,) * 4,
            decoder_block_out_channels=(32,) * 4,
            layers_per_block=(1,) * 5,
        ),
        text_encoder=t5(),
        tokenizer=tokenizer(),
        transformer=diffusers.MochiTransformer3DModel(
            pooled_projection_dim=16, text_embed_dim=32, time_embed_dim=4, **DIT
        ),
    )


def _hunyuan_video():
    return diffusers.HunyuanVideoPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=7.0),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4
        ),
        text_encoder=transformers.LlamaModel(transformers.LlamaConfig(**LANGUAGE)),
        tokenizer=tokenizer(),
        text_encoder_2=clip(length=77),
        tokenizer_2=tokenizer(77),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_single_layers=1,
            num_refiner_layers=1,
            text_embed_dim=16,
            pooled_projection_dim=16,
            rope_axes_dim=(2, 2, 4),
            **DIT,
        ),
    )


FORMS = {
    "sd3": _sd3,
    "sd3-without-t5": lambda: _sd3(with_t5=False),
    "qwen-image": _qwen_image,
    "z-image": _z_image,
    "flux2": _flux2,
    "pixart": _pixart,
    "sana": _sana,
    "mochi": _mochi,
    "hunyuan-video": _hunyuan_video,
}
