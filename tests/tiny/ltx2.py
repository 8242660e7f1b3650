import torch
from diffusers import (
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    FlowMatchEulerDiscreteScheduler,
    LTX2LatentUpsamplerModel,
    LTX2Pipeline,
    LTX2TextConnectors,
    LTX2VideoTransformer3DModel,
)
from diffusers.pipelines.ltx2 import LTX2Vocoder
from transformers import AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration

from models import demo
from tests.tiny.ltx import SHIFTING, give_statistics

FORMS = ("2.0", "2.3")
SAMPLE_RATE = 1600


def save_ltx2(form, folder):
    """Strides are 32 pixels and 2 frames. The two forms take opposite sides of every switch."""
    torch.manual_seed(FORMS.index(form))
    new = form == "2.3"
    rope = "split" if new else "interleaved"
    switches = ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn")
    transformer = LTX2VideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=4,
        attention_head_dim=4,
        cross_attention_dim=16,
        vae_scale_factors=(2, 32, 32),
        audio_in_channels=4,
        audio_out_channels=4,
        audio_num_attention_heads=4 if new else 2,
        audio_attention_head_dim=4 if new else 8,
        audio_cross_attention_dim=16,
        num_layers=2,
        caption_channels=16,
        rope_type=rope,
        use_prompt_embeddings=not new,
        **dict.fromkeys(switches, new),
    )
    connector = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 1}
    connector["num_learnable_registers"] = 16 if new else None
    connectors = LTX2TextConnectors(
        caption_channels=16,
        text_proj_in_factor=3,
        rope_type=rope,
        per_modality_projections=new,
        proj_bias=new,
        video_hidden_dim=16,
        audio_hidden_dim=16,
        **{f"{sense}_connector_{k}": v for sense in ("video", "audio") for k, v in connector.items()},
    )
    vae = AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8,),
        decoder_block_out_channels=(8,),
        layers_per_block=(1,),
        decoder_layers_per_block=(1, 1),
        spatio_temporal_scaling=(True,),
        decoder_spatio_temporal_scaling=(True,),
        decoder_inject_noise=(False, False),
        downsample_type=("spatiotemporal",),
        upsample_residual=(False,),
        upsample_factor=(1,),
        timestep_conditioning=new,
        patch_size=16,
        scaling_factor=0.9,
        decoder_causal=False,
        decoder_spatial_padding_mode="zeros",
    )
    audio_vae = AutoencoderKLLTX2Audio(
        base_channels=4, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=8
    )
    vocoder = LTX2Vocoder(
        in_channels=16,
        hidden_channels=32,
        upsample_kernel_sizes=[8, 8],
        upsample_factors=[4, 4],
        resnet_kernel_sizes=[3],
        resnet_dilations=[[1, 3]],
        output_sampling_rate=SAMPLE_RATE,
    )
    LTX2Pipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(**SHIFTING if new else {}),
        vae=give_statistics(vae),
        audio_vae=give_statistics(audio_vae),
        text_encoder=_gemma(),
        tokenizer=AutoTokenizer.from_pretrained(demo.FOLDER / "tokenizer"),
        connectors=connectors,
        transformer=transformer,
        vocoder=vocoder,
    ).save_pretrained(folder)
    # As in the released repositories, it has a folder but is no part of the pipeline.
    LTX2LatentUpsamplerModel(4, 64, num_blocks_per_stage=1).save_pretrained(folder / "latent_upsampler")
    return folder


def _gemma():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    text = {
        "vocab_size": 39,
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "initializer_range": 0.3,
    }
    vision = {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=sizes | text, vision_config=sizes | vision, mm_tokens_per_image=4)
    return Gemma3ForConditionalGeneration(config)
