"""LTX-Video's VAE stage, which LTX-2's extends."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from diffusers.video_processor import VideoProcessor
from PIL.Image import Image

from models.families.ltx.tasks import encoded_name
from models.families.ltx.upsampler_config import at_half_size
from models.families.protocol import Batch, VaeStage
from models.inputs import Inputs
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


class LtxVae(VaeStage):
    resample = "lanczos"

    def __init__(self, loader: Loader, options: Mapping[str, Any]) -> None:
        self._options, self._device, self._dtype = options, loader.device, loader.vae_dtype()
        self._vae = loader.model("vae", self._dtype)
        self._mean, self._std = (
            values.to(self._device, torch.float32).view(1, -1, 1, 1, 1)
            for values in (self._vae.latents_mean, self._vae.latents_std)
        )

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        sizes, encoded = [at_half_size(spec), spec] if spec.two_stage else [spec], {}
        for index, media in enumerate(inputs):
            # A video is only where the first stage starts. Other inputs hold the clip in both.
            for sized in sizes[:1] if media.role == "video" else sizes:
                for moment, values in self._encode(self._pixels(sized, media.frames)).items():
                    encoded[encoded_name(sized, index, moment)] = values
        return encoded

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        inputs = self._decoder_input(latents["video"], batch.noise).to(self._dtype)
        timestep = self._options.get("decode_timestep")
        times = None if timestep is None else inputs.new_full((1,), timestep)
        clips = []
        for spec, item in zip(batch.specs, inputs.split(1), strict=True):
            # The decoder of 0.9.1 adds noise from torch's global generator.
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                torch.manual_seed(spec.noise_seed)
                clips.append(self._vae.decode(item, times).sample)
        yield torch.cat(clips)

    def _pixels(self, spec: Spec, frames: Sequence[Image]) -> torch.Tensor:
        """[1, 3, frames, height, width], from -1 to 1."""
        resizer = VideoProcessor(vae_scale_factor=self._vae.spatial_compression_ratio, resample=self.resample)
        if len(frames) == 1:
            return resizer.preprocess(frames[0], spec.height, spec.width).unsqueeze(2)
        return resizer.preprocess_video(list(frames), spec.height, spec.width)

    def _encode(self, pixels: torch.Tensor) -> Tensors:
        posterior = self._vae.encode(pixels.to(self._device, self._dtype)).latent_dist
        # The reference applies `scaling_factor` only when it decodes.
        return {"mean": (posterior.mean - self._mean) / self._std, "std": posterior.std / self._std}

    def _decoder_input(self, video: torch.Tensor, noise: Noise) -> torch.Tensor:
        return self._add_noise(self._denormalize(video), noise)

    def _denormalize(self, video: torch.Tensor) -> torch.Tensor:
        return video * self._std / self._vae.config.scaling_factor + self._mean

    def _add_noise(self, video: torch.Tensor, noise: Noise) -> torch.Tensor:
        scale = self._options.get("decode_noise_scale")
        scale = self._options.get("decode_timestep") if scale is None else scale
        return video.lerp(noise.draw(*video.shape[1:]).to(video), scale) if scale else video
