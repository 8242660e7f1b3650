"""Turns a request's pictures and mask into latents, for the image families' VAE stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from PIL.Image import Image
from torch.nn.functional import interpolate

from models.families.common.configs import vae_stride
from models.inputs import Inputs
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


def to_pixels(picture: Image, width: int, height: int) -> torch.Tensor:
    """[1, 3, height, width] from -1 to 1, resized as the stock pipelines do."""
    return VaeImageProcessor(vae_scale_factor=1).preprocess(picture, height, width)


def to_mask(mask: Image, width: int, height: int) -> torch.Tensor:
    """[1, 1, height, width]: 1 where the picture is repainted, and otherwise 0."""
    processor = VaeImageProcessor(
        vae_scale_factor=1, do_normalize=False, do_binarize=True, do_convert_grayscale=True
    )
    return processor.preprocess(mask, height, width)


@dataclass(frozen=True)
class PictureEncoder:
    """Its latents are float32, less `mean` and times `scale`. Either may have a value for each channel."""

    vae: Any
    device: torch.device
    dtype: torch.dtype
    mean: float | Sequence[float] = 0.0
    scale: float | Sequence[float] = 1.0

    def encode(self, pixels: torch.Tensor, noise: Noise | None = None) -> torch.Tensor:
        """A sample of the VAE's distribution or, without `noise`, its mean."""
        return self._encode(pixels, noise)[0]

    def for_redrawing(
        self, spec: Spec, inputs: Inputs, noise: Noise, *, sees_mask: bool, from_noise: bool = False
    ) -> Tensors:
        """The tensors of "i2i" and "inpaint". `sees_mask` is true for a model that was trained to inpaint.

        - "source": the picture's latents, unless the run starts `from_noise` and the model `sees_mask`.
        - "noise": the starting noise. It is drawn here, because its turn is between the two encodings.
        - "mask": for inpainting, with a value for each latent pixel.
        - "masked" and "full_mask": if the model `sees_mask`, the latents of the picture with the repainted
          part made grey, and the mask with a value for each pixel.
        """
        stride = vae_stride(self.vae.config)
        shape = self.vae.config.latent_channels, spec.height // stride, spec.width // stride
        pixels = to_pixels(inputs.frames("image")[0], spec.width, spec.height)
        tensors: Tensors = {}
        sampled = False
        if not (sees_mask and from_noise):
            tensors["source"], sampled = self._encode(pixels, noise)
        tensors["noise"] = noise.draw(*shape).to(self.device)
        if spec.task != "inpaint":
            return tensors
        mask = to_mask(inputs.frames("mask")[0], spec.width, spec.height)
        tensors["mask"] = interpolate(mask, shape[1:]).to(self.device)
        if sees_mask:
            tensors["masked"] = self.encode(pixels * (1 - mask), noise)
            tensors["full_mask"] = mask.to(self.device)
        elif sampled:
            # The stock pipelines encode the masked picture and never use it. Only their draw matters.
            noise.draw(*shape)
        return tensors

    def _encode(self, pixels: torch.Tensor, noise: Noise | None) -> tuple[torch.Tensor, bool]:
        """The latents, and whether noise was drawn for them. A tiny autoencoder has no distribution."""
        output = self.vae.encode(pixels.to(self.device, self.dtype))
        spread = getattr(output, "latent_dist", None)
        z = (output.latents if spread is None else spread.mean).float()
        sampled = False
        if spread is not None and noise is not None:
            z, sampled = z + spread.std.float() * noise.draw(*z.shape[1:]).to(self.device), True
        mean, scale = (z.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.scale))
        return (z - mean) * scale, sampled
