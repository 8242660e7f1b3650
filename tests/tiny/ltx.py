import torch
from diffusers import (
    AutoencoderKLLTXVideo,
    FlowMatchEulerDiscreteScheduler,
    LTXConditionPipeline,
    LTXLatentUpsamplerModel,
    LTXPipeline,
    LTXVideoTransformer3DModel,
)

from tests.tiny.t5 import t5_parts

FORMS = ("0.9.0", "0.9.1", "0.9.5")
SHIFTING = {
    "use_dynamic_shifting": True,
    "base_image_seq_len": 1024,
    "base_shift": 0.95,
    "max_shift": 2.05,
    "shift_terminal": 0.1,
}


def give_statistics(vae):
    """New VAEs have mean 0 and deviation 1, which would hide a missing normalisation."""
    vae.latents_mean.normal_(std=0.3)
    vae.latents_std.uniform_(0.6, 1.5)
    return vae


def save_ltx(form, folder):
    """Strides are 32 pixels and 4 frames."""
    torch.manual_seed(FORMS.index(form))
    vae = AutoencoderKLLTXVideo(
        latent_channels=8,
        block_out_channels=(8, 8),
        decoder_block_out_channels=(8, 8),
        down_block_types=("LTXVideoDownBlock3D",) * 2,
        layers_per_block=(1, 1, 1),
        decoder_layers_per_block=(1, 1, 1),
        spatio_temporal_scaling=(True, True),
        decoder_spatio_temporal_scaling=(True, True),
        decoder_inject_noise=(form == "0.9.1",) * 3,
        upsample_residual=(False, False),
        upsample_factor=(1, 1),
        timestep_conditioning=form != "0.9.0",
        patch_size=8,
        scaling_factor=0.9,
    )
    for name, parameter in vae.named_parameters():
        if "per_channel_scale" in name:
            parameter.data.fill_(0.3)
    transformer = LTXVideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=4,
        attention_head_dim=8,
        cross_attention_dim=32,
        num_layers=2,
        caption_channels=32,
    )
    pipeline, shifting = (LTXConditionPipeline, {}) if form == "0.9.5" else (LTXPipeline, SHIFTING)
    scheduler = FlowMatchEulerDiscreteScheduler(**shifting)
    parts = {"vae": give_statistics(vae), "transformer": transformer, "scheduler": scheduler}
    pipeline(**parts, **t5_parts()).save_pretrained(folder)
    return folder


def save_ltx_upsampler(form, folder):
    """`form` is "spatial" or "temporal". It is saved on its own, as 0.9.8's was released."""
    torch.manual_seed(0)
    axes = {"spatial_upsample": form == "spatial", "temporal_upsample": form == "temporal"}
    LTXLatentUpsamplerModel(8, 64, num_blocks_per_stage=1, **axes).save_pretrained(folder)
    return folder
