"""Trains the demo's VAE to reconstruct clips, with noise added to the latents."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, patchify
from torch import Tensor, nn

from training.clips import FRAMES, SIZE, Scene, centres, draw, grid_aligned_scenes, random_scene
from training.optimise import optimise

CHANNELS = 8
PATCH = 2
CELL = 8
CROP = 32
LEARNING_RATE = 3e-3
# The standard deviation of the normalised latents. At 1, a shape would emerge from the noise within one
# denoising step, before the prompt could influence it.
LATENT_SCALE = 0.5


@torch.no_grad()
def _init_near_identity(name: str, conv: nn.Module) -> None:
    """Initialises a convolution as an orthogonal map of the current pixel's channels.

    With the default initialisation, a chain of narrow layers passes little but brightness, and training
    stalls on gray clips.
    """
    weight = nn.init.orthogonal_(conv.get_parameter("weight"), gain=0.1)
    nn.init.zeros_(conv.get_parameter("bias"))
    latest = weight[:, :, -1] if weight.ndim == 5 else weight
    tap = latest[:, :, latest.shape[2] // 2, latest.shape[3] // 2]
    outputs, inputs = tap.shape
    if name.endswith("time_conv"):
        tap += torch.eye(inputs).repeat(outputs // inputs, 1)
    elif not name.endswith("conv2"):  # a residual branch stays small
        tap += nn.init.orthogonal_(torch.empty(outputs, inputs))


def build() -> AutoencoderKLWan:
    vae = AutoencoderKLWan(
        base_dim=16,
        decoder_base_dim=32,
        z_dim=CHANNELS,
        dim_mult=[1, 1, 1],
        num_res_blocks=0,
        temperal_downsample=[True, True],
        in_channels=3 * PATCH**2,
        out_channels=3 * PATCH**2,
        patch_size=PATCH,
        scale_factor_spatial=CELL,
    )
    for name, conv in vae.named_modules():
        if isinstance(conv, nn.Conv2d | nn.Conv3d):
            _init_near_identity(name, conv)
    # Attention learnt on crops would not generalise to whole frames, so freeze it at zero.
    for half in (vae.encoder, vae.decoder):
        for weight in half.mid_block.attentions.requires_grad_(False).parameters():
            nn.init.zeros_(weight)
    # Freeze the 1x1 convolutions around the latents as identities, with a posterior variance near zero.
    for conv in (vae.quant_conv, vae.post_quant_conv):
        nn.init.dirac_(conv.requires_grad_(False).weight)
        nn.init.zeros_(conv.bias)
    vae.quant_conv.weight[CHANNELS:] = 0
    vae.quant_conv.bias[CHANNELS:] = -20
    return vae


def _double_frames(module: WanResample, inputs: tuple[Tensor]) -> Tensor:
    (x,) = inputs
    pairs = module.time_conv(x[:, :, 1:]).unflatten(1, (2, -1)).permute(0, 2, 3, 1, 4, 5)
    return torch.cat([x[:, :, :1], pairs.flatten(2, 3)], 2).contiguous(memory_format=torch.channels_last_3d)


def _halve_frames(module: WanResample, inputs: tuple[Tensor], x: Tensor) -> Tensor:
    return torch.cat([x[:, :, :1], module.time_conv(x)], 2)


@contextmanager
def whole_clips(vae: AutoencoderKLWan) -> Iterator[None]:
    """Lets `vae.encoder` and `vae.decoder` process a clip in one pass instead of frame by frame.

    Without their feature cache they skip only the temporal resampling. These hooks restore it, so the result
    is the same.
    """
    with ExitStack() as hooks:
        for module in vae.modules():
            if isinstance(module, WanResample) and module.mode == "upsample3d":
                hooks.enter_context(module.register_forward_pre_hook(_double_frames))
            elif isinstance(module, WanResample):
                hooks.enter_context(module.register_forward_hook(_halve_frames))
        yield


def as_input(clips: Sequence[np.ndarray]) -> Tensor:
    pixels = patchify(torch.from_numpy(np.stack(clips)).permute(0, 4, 1, 2, 3), PATCH)
    return pixels.contiguous(memory_format=torch.channels_last_3d) / 127.5 - 1


@torch.no_grad()
def encode(vae: AutoencoderKLWan, scenes: Sequence[Scene]) -> Tensor:
    """The scenes' latents, before normalisation."""
    with whole_clips(vae):
        batches = (as_input([draw(scene) for scene in scenes[i : i + 4]]) for i in range(0, len(scenes), 4))
        return torch.cat([vae.encoder(batch)[:, :CHANNELS] for batch in batches]).contiguous()


def _crop(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """A crop, aligned to the latent grid, that the shape passes through."""
    corner = centres(scene)[rng.integers(FRAMES)] - CROP / 2 + rng.uniform(-CELL / 2, CELL / 2, 2)
    x, y = np.clip((corner / CELL).round().astype(int) * CELL, 0, SIZE - CROP)
    return draw(scene)[:, y : y + CROP, x : x + CROP]


def train(steps: int, rng: np.random.Generator) -> AutoencoderKLWan:
    vae, grid_aligned = build(), grid_aligned_scenes()

    def scene() -> Scene:
        return grid_aligned[rng.integers(len(grid_aligned))] if rng.random() < 0.65 else random_scene(rng)

    def loss_at(step: int) -> Tensor:
        # Crops show more shape per unit of compute. Whole frames train the cells far from any border.
        clips = as_input([draw(scene())] if step % 8 == 7 else [_crop(scene(), rng) for _ in range(2)])
        latents = vae.encoder(clips)[:, :CHANNELS].float()
        # Noise teaches the decoder to draw a clean shape from the transformer's imperfect latents. It ramps
        # up slowly, so that the latents first learn to carry colour.
        ramp = min(1, 2 * step / steps)
        noise = torch.randn_like(latents) * torch.rand(len(clips), 1, 1, 1, 1) * 0.3 * ramp
        error = vae.decoder(latents + noise).float() - clips
        # During the ramp, three latent channels are also pulled towards a thumbnail of the clip.
        thumbnail = nn.functional.avg_pool3d(clips[:, :: PATCH**2, ::4], (1, CELL // PATCH, CELL // PATCH))
        hint = 0.5 * (1 - ramp) ** 4 * (latents[:, :3] - thumbnail).square().mean()
        return (error.square() + 0.2 * error.abs()).mean() + 4e-3 * ramp * latents.square().mean() + hint

    with whole_clips(vae):
        optimise(vae, loss_at, steps, LEARNING_RATE)
    sample = encode(vae, [scene() for _ in range(min(steps, 256))])
    axes = (0, 2, 3, 4)
    std = sample.std(axes) / LATENT_SCALE
    vae.register_to_config(latents_mean=sample.mean(axes).tolist(), latents_std=std.tolist())
    return vae
