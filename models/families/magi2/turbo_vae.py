"""MAGI-2's video decoder: TurboVAE, a shallow decoder distilled for Wan 2.2's latents.

Its attributes are named to match the checkpoint's state dict.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import nn
from torch.nn.functional import relu, rms_norm, silu

from models.families.magi2.config import VIDEO_WEIGHTS
from models.families.magi2.constants import LATENT_MEAN
from models.families.magi2.weights import assign_weights, read_pickle
from models.loading.checkpoint import Checkpoint

Activation = Callable[[torch.Tensor], torch.Tensor]


class PaddedConv3d(nn.Module):
    """A convolution that keeps the size. It pads with zeros in space, and repeats the edge frames in time."""

    def __init__(self, inputs: int, outputs: int, time: int = 3, space: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, (time, space, space), padding=(0, space // 2, space // 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.conv.kernel_size[0] > 1:
            x = torch.cat([x[:, :, :1], x, x[:, :, -1:]], dim=2)
        return self.conv(x)


class ResnetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, first: Activation = silu) -> None:
        super().__init__()
        self._first = first
        self.conv1, self.conv2 = PaddedConv3d(inputs, outputs), PaddedConv3d(outputs, outputs)
        self.conv_shortcut = PaddedConv3d(inputs, outputs, 1, 1) if inputs != outputs else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.conv2(silu(_norm(self.conv1(self._first(_norm(x))))))
        return y.add_(self.conv_shortcut(_norm(x, 1e-6)) if self.conv_shortcut else x)


class Upsampler(nn.Module):
    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        self.time_conv = PaddedConv3d(width, 2 * width, space=1) if in_time else None
        self.resample = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))

    def forward(self, x: torch.Tensor, first_window: bool) -> torch.Tensor:
        if self.time_conv:
            x = torch.stack(self.time_conv(x).chunk(2, dim=1), dim=3).flatten(2, 3)
            x = x[:, :, 1:] if first_window else x  # the clip's first latent decodes to a single frame
        frames = x.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return self.resample(frames).unflatten(0, (len(x), -1)).transpose(1, 2)


class DecoderBlock(nn.Module):
    def __init__(self, inputs: int, width: int, layers: int, up: bool = False, flat: bool = False) -> None:
        super().__init__()
        self.conv_in = ResnetBlock(inputs, width) if inputs != width else nn.Identity()
        self.upsamplers = nn.ModuleList([Upsampler(width, not flat)] if up else [])
        self.resnets = nn.Sequential(
            *(ResnetBlock(width, width, relu if up else silu) for _ in range(layers))
        )

    def forward(self, x: torch.Tensor, first_window: bool) -> torch.Tensor:
        x = self.conv_in(x)
        for upsampler in self.upsamplers:
            x = upsampler(x, first_window)
        return self.resnets(x)


class TurboDecoder(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        keys = ("block_out_channels", "layers_per_block", "spatio_temporal_scaling", "spatio_only")
        widths, layers, up, flat = (config[f"decoder_{key}"][::-1] for key in keys)
        self.conv_in = PaddedConv3d(len(LATENT_MEAN), widths[0])
        self.mid_block = DecoderBlock(widths[0], widths[0], layers[0])
        blocks = zip([widths[0], *widths], widths, layers[1:], up, flat, strict=False)
        self.up_blocks = nn.ModuleList(DecoderBlock(*block) for block in blocks)
        self.conv_out = PaddedConv3d(widths[-1], 12)

    def forward(self, latents: torch.Tensor, first_window: bool) -> torch.Tensor:
        x = self.conv_in(latents.contiguous(memory_format=torch.channels_last_3d))
        for block in (self.mid_block, *self.up_blocks):
            x = block(x, first_window)
        return unpatchify(self.conv_out(silu(_norm(x))).contiguous(), 2)


def load_video_decoder(checkpoint: Checkpoint, config: Mapping[str, Any], dtype: torch.dtype) -> TurboDecoder:
    saved = read_pickle(checkpoint, VIDEO_WEIGHTS)
    saved = saved.get("ema_state_dict") or saved.get("state_dict") or saved
    named = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
    state = {name.removeprefix("decoder."): t for name, t in named.items() if name.startswith("decoder.")}
    with torch.device("meta"):
        decoder = TurboDecoder(config)
    assign_weights(decoder, state, f"the decoder of {VIDEO_WEIGHTS} in {checkpoint.source}", dtype)
    return nn.utils.convert_conv3d_weight_memory_format(decoder, torch.channels_last_3d)


def _norm(x: torch.Tensor, eps: float = 1e-8) -> torch.Tensor:
    """RMS norm over the channels. torch computes the statistics in float32."""
    return rms_norm(x.movedim(1, -1), x.shape[1:2], eps=eps).movedim(-1, 1)
