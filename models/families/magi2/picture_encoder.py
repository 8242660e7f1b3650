"""Encodes MAGI-2's input image: letterboxes it as in training, then runs the encoder of Wan 2.2's VAE."""

import re

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanEncoder3d, patchify
from PIL import Image

from models.families.magi2.config import CANVAS_MULTIPLE, IMAGE_VAE, canvas_size
from models.families.magi2.constants import LATENT_MEAN
from models.families.magi2.weights import assign_weights, check_names, read_pickle
from models.loading.checkpoint import Checkpoint

_WIDTH_FROM = "encoder.conv_in.weight"
# From the checkpoint's tensor names to diffusers'. diffusers' own converter misses a third of them.
_RENAMES = {
    r"^conv1\.": "quant_conv.",
    r"^encoder\.conv1\.": "encoder.conv_in.",
    r"downsamples\.(\d+)\.downsamples\.([01])\.": r"down_blocks.\1.resnets.\2.",
    r"downsamples\.(\d+)\.downsamples\.2\.": r"down_blocks.\1.downsampler.",
    r"middle\.0\.": "mid_block.resnets.0.",
    r"middle\.1\.": "mid_block.attentions.0.",
    r"middle\.2\.": "mid_block.resnets.1.",
    r"head\.0\.": "norm_out.",
    r"head\.2\.": "conv_out.",
    r"residual\.0\.": "norm1.",
    r"residual\.2\.": "conv1.",
    r"residual\.3\.": "norm2.",
    r"residual\.6\.": "conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
}


def letterbox(picture: Image.Image, side: int) -> torch.Tensor:
    """Centres the image on a white canvas. Returns [1, 3, 1, height, width], with values from -1 to 1."""
    w, h = picture.size
    canvas = canvas_size(picture.size, side)
    scale = min(canvas[0] / w, canvas[1] / h)
    size = max(1, round(w * scale)), max(1, round(h * scale))
    padded = Image.new("RGB", canvas, "white")
    corner = (canvas[0] - size[0]) // 2, (canvas[1] - size[1]) // 2
    padded.paste(picture.resize(size, Image.Resampling.LANCZOS), corner)
    padded = padded.resize(
        (canvas[0] // CANVAS_MULTIPLE * CANVAS_MULTIPLE, canvas[1] // CANVAS_MULTIPLE * CANVAS_MULTIPLE),
        Image.Resampling.LANCZOS,
    )
    pixels = torch.from_numpy(np.array(padded)).permute(2, 0, 1)[None, :, None]
    return pixels.float() / 255 * 2 - 1


class PictureEncoder(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        moments = 2 * len(LATENT_MEAN)
        self.encoder = WanEncoder3d(
            12, width, moments, temperal_downsample=[False, True, True], is_residual=True
        )
        self.quant_conv = WanCausalConv3d(moments, moments, 1)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """The posterior's mean. An empty feature cache tells the encoder that this is a first frame."""
        cache = [None] * sum(isinstance(module, WanCausalConv3d) for module in self.encoder.modules())
        return self.quant_conv(self.encoder(patchify(pixels, 2), feat_cache=cache, feat_idx=[0])).chunk(2, 1)[
            0
        ]


def load_picture_encoder(checkpoint: Checkpoint) -> PictureEncoder:
    state, where = {}, f"{IMAGE_VAE} in {checkpoint.source} (in diffusers' names)"
    for name, tensor in read_pickle(checkpoint, IMAGE_VAE).items():
        if not name.startswith(("decoder.", "conv2.")):
            for pattern, replacement in _RENAMES.items():
                name = re.sub(pattern, replacement, name)
            state[name] = tensor
    check_names(where, [_WIDTH_FROM], state.keys() & {_WIDTH_FROM})
    with torch.device("meta"):
        encoder = PictureEncoder(len(state[_WIDTH_FROM]))
    assign_weights(encoder, state, where, torch.float32)
    return encoder
