"""Stable Diffusion's VAE, and the safety checker that some checkpoints come with."""

from collections.abc import Iterator

import torch
from diffusers.image_processor import VaeImageProcessor

from models.families.common.images import decode_images
from models.families.common.picture_encoder import PictureEncoder
from models.families.protocol import Batch, VaeStage
from models.families.sd import starts_from_noise
from models.inputs import Inputs
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors, require_finite

FLAGGED = "the checkpoint's safety checker flagged the image, so it is black; try another prompt or seed"


class SdVae(VaeStage):
    def __init__(self, loader: Loader, xl: bool, check: bool, sees_mask: bool) -> None:
        overflows = (
            xl and loader.dtype == torch.float16 and loader.checkpoint.config("vae").get("force_upcast", True)
        )
        self._dtype = loader.vae_dtype(torch.float32 if overflows else None)
        self._vae, self._sees_mask = loader.model("vae", self._dtype), sees_mask
        config = self._vae.config
        self._standardised = xl and config.get("latents_mean") and config.get("latents_std")
        # Stock SDXL inpainting leaves the statistics out but decodes with them, which ruins the kept part.
        mean, std = (config.latents_mean, config.latents_std) if self._standardised else ([0.0], [1.0])
        scale = [config.scaling_factor / each for each in std]
        self._encoder = PictureEncoder(self._vae, loader.device, self._dtype, mean, scale)
        self._checker = None
        if check:
            self._checker = loader.processor("feature_extractor"), loader.model("safety_checker", self._dtype)
        if "safety_checker" in loader.checkpoint.components():
            loader.effective["safety_checker"] = check

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        tensors = self._encoder.for_redrawing(
            spec, inputs, noise, sees_mask=self._sees_mask, from_noise=starts_from_noise(spec)
        )
        if self._sees_mask:
            del tensors["full_mask"]
            tensors["channels"] = torch.cat([tensors.pop("mask"), tensors.pop("masked")], dim=1)
        return tensors

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        config = self._vae.config
        z = latents["image"] / config.scaling_factor
        if self._standardised:
            z = z * z.new_tensor(config.latents_std).view(-1, 1, 1)
            z = z + z.new_tensor(config.latents_mean).view(-1, 1, 1)
        clips = decode_images(self._vae, z.to(self._dtype), batch)
        for item in self._flagged(clips[:, :, 0]):
            clips[item] = -1
            batch.warn(item, FLAGGED)
        yield clips

    def _flagged(self, images: torch.Tensor) -> list[int]:
        if self._checker is None:
            return []
        require_finite("the VAE", images)  # or blacking out could hide the fault
        extractor, checker = self._checker
        pictures = VaeImageProcessor().postprocess(images, output_type="pil")
        pixels = extractor(pictures, return_tensors="pt").pixel_values.to(images)
        _, flags = checker(clip_input=pixels, images=images)
        return [item for item, flag in enumerate(flags) if flag]
