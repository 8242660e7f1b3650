"""LTX-2's video VAE, and the audio VAE and vocoder that make its sound."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf
from PIL import Image
from torch.nn.functional import pad

from models.families.ltx.vae import LtxVae
from models.families.protocol import Batch
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors

H264_SIDES = range(2, 8193)


class Ltx2Vae(LtxVae):
    resample = "bilinear"

    def __init__(self, loader: Loader, options: Mapping[str, Any]) -> None:
        super().__init__(loader, options)
        # Both are small, and half precision has too few bits for a waveform.
        self._audio_vae = loader.model("audio_vae", torch.float32)
        self._vocoder = loader.model("vocoder", torch.float32)
        self._audio_mean = self._audio_vae.latents_mean.to(self._device)
        self._audio_std = self._audio_vae.latents_std.to(self._device)

    def encode_picture(self, spec: Spec, picture: Image.Image, noise: Noise) -> Tensors:
        """The model learnt from compressed video, so the picture passes through H.264 first."""
        if any(side not in H264_SIDES for side in picture.size):
            picture = picture.resize((spec.width, spec.height), Image.Resampling.BILINEAR)
        pixels = apply_image_conditioning_crf(np.array(picture.convert("RGB")), self._options["image_crf"])
        return {"mean": super().encode_picture(spec, Image.fromarray(pixels), noise)["mean"]}

    def decode_audio(self, batch: Batch, latents: Tensors) -> torch.Tensor:
        tokens = latents["audio"] * self._audio_std + self._audio_mean
        spectrum = tokens.unflatten(2, (self._audio_vae.config.latent_channels, -1)).transpose(1, 2)
        wave = self._vocoder(self._audio_vae.decode(spectrum).sample)
        # Sound comes in whole latents. Silence is added, or the end is cut, to last as long as the frames.
        seconds = batch.spec.num_frames / batch.spec.fps
        return pad(wave, (0, round(seconds * self._vocoder.config.output_sampling_rate) - wave.shape[2]))

    def _decoder_input(self, video: torch.Tensor, noise: Noise) -> torch.Tensor:
        return self._denormalize(self._add_noise(video, noise))
