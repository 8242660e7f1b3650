"""The state dict of an all-in-one file, made from a checkpoint of tests/tiny/sd.py."""

import torch
from safetensors.torch import load_file

from tests.tiny.original_names import ldm_vae, open_clip, prefixed, renamed

# For a UNet of two levels with one layer each. The order matters, since the rules apply in turn.
_UNET = {
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.conv1": r"\1.in_layers.2",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    r"(resnets\.\d)\.conv2": r"\1.out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    r"^time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"^add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    "^conv_in": "input_blocks.0.0",
    "^conv_norm_out": "out.0",
    "^conv_out": "out.2",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"down_blocks\.(\d)\.(resnets|attentions)\.0": lambda m: (
        f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'attentions')}"
    ),
    r"mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    "mid_block.attentions.0": "middle_block.1",
    "up_blocks.0.upsamplers.0": "output_blocks.1.2",
    r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)": lambda m: (
        f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'attentions')}"
    ),
}


def all_in_one(form, folder):
    def weights(component):
        return load_file(next((folder / component).glob("*.safetensors")))

    state = prefixed("model.diffusion_model.", renamed(weights("unet"), _UNET))
    state |= prefixed("first_stage_model.", ldm_vae(weights("vae")))
    clip = renamed(weights("text_encoder"), {r"^(text_model\.)?": "text_model."})
    if form == "sd2":  # the file has OpenCLIP's last layer and projection, which the model does not run
        last = renamed({k: t for k, t in clip.items() if ".layers.1." in k}, {r"layers\.1": "layers.2"})
        clip |= last | {"text_projection.weight": torch.ones(16, 16)}
        return state | prefixed("cond_stage_model.model.", open_clip(clip))
    clip["text_model.embeddings.position_ids"] = torch.arange(20)[None]
    if form == "sd1":
        return state | prefixed("cond_stage_model.transformer.", clip)
    state |= prefixed("conditioner.embedders.0.transformer.", clip)
    return state | prefixed("conditioner.embedders.1.model.", open_clip(weights("text_encoder_2")))
