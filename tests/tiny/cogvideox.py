import torch
from diffusers import (
    AutoencoderKLCogVideoX,
    CogVideoXDDIMScheduler,
    CogVideoXDPMScheduler,
    CogVideoXImageToVideoPipeline,
    CogVideoXPipeline,
    CogVideoXTransformer3DModel,
)

from tests.tiny.t5 import t5_parts

ROTARY = {"use_rotary_positional_embeddings": True}
V15 = ROTARY | {"patch_size_t": 2, "patch_bias": False, "sample_height": 12, "sample_width": 12}
FORMS = {
    "2b": {"max_text_seq_length": 15},
    "5b": ROTARY | {"sample_height": 8, "sample_width": 10},
    "5b-i2v": ROTARY | {"use_learned_positional_embeddings": True},
    "1.5": V15,
    "1.5-i2v": V15 | {"ofs_embed_dim": 8},
}
SCHEDULE = {
    "prediction_type": "v_prediction",
    "rescale_betas_zero_snr": True,
    "timestep_spacing": "trailing",
    "snr_shift_scale": 1.0,
    "clip_sample": False,
}


def save_cogvideox(form, folder):
    """Strides are 8 pixels and 4 frames. The learned positions are for 48 x 16 pixels and 9 frames."""
    torch.manual_seed(list(FORMS).index(form))
    i2v = form.endswith("i2v")
    transformer = CogVideoXTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=16,
        in_channels=8 if i2v else 4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=32,
        num_layers=2,
        sample_frames=9,
        **{"sample_height": 2, "sample_width": 6} | FORMS[form],
    )
    vae = AutoencoderKLCogVideoX(
        block_out_channels=(4, 4, 4, 4),
        latent_channels=4,
        layers_per_block=1,
        norm_num_groups=2,
        scaling_factor=0.7,
        invert_scale_latents=form.startswith("1.5"),
    )
    scheduler = (CogVideoXDPMScheduler if form.startswith("1.5") else CogVideoXDDIMScheduler)(**SCHEDULE)
    pipeline = CogVideoXImageToVideoPipeline if i2v else CogVideoXPipeline
    pipeline(vae=vae, transformer=transformer, scheduler=scheduler, **t5_parts()).save_pretrained(folder)
    return folder
