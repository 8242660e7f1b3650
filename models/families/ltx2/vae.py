"""LTX-2's video VAE, and the audio VAE and vocoder that make its sound."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf
from PIL import Image
from torch.nn.functional import interpolate, pad

from models.families.ltx.vae import LtxVae
from models.families.ltx2.keyframes import uses_condition_pipeline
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

    def decode_audio(self, batch: Batch, latents: Tensors) -> torch.Tensor:
        tokens = latents["audio"] * self._audio_std + self._audio_mean
        spectrum = tokens.unflatten(2, (self._audio_vae.config.latent_channels, -1)).transpose(1, 2)
        wave = self._vocoder(self._audio_vae.decode(spectrum).sample)
        # Sound comes in whole latents. Silence is added, or the end is cut, to last as long as the frames.
        seconds = batch.spec.num_frames / batch.spec.fps
        return pad(wave, (0, round(seconds * self._vocoder.config.output_sampling_rate) - wave.shape[2]))

    def _pixels(self, spec: Spec, frames: Sequence[Image.Image]) -> torch.Tensor:
        frames = [self._compressed(spec, frames[0])] if len(frames) == 1 else frames
        if not uses_condition_pipeline(spec):
            return super()._pixels(spec, frames)
        # That pipeline resizes without smoothing. It would also crop, which is left to the request's `fit`.
        pixels = torch.from_numpy(np.stack([np.array(frame) for frame in frames])).permute(0, 3, 1, 2)
        resized = interpolate(pixels.float(), (spec.height, spec.width), mode="bilinear")
        return resized.transpose(0, 1)[None] / 127.5 - 1

    def _compressed(self, spec: Spec, picture: Image.Image) -> Image.Image:
        """The model learnt from compressed video, so a picture passes through H.264 first."""
        if any(side not in H264_SIDES for side in picture.size):
            picture = picture.resize((spec.width, spec.height), Image.Resampling.BILINEAR)
        pixels = apply_image_conditioning_crf(np.array(picture.convert("RGB")), self._options["image_crf"])
        return Image.fromarray(pixels)

    def _encode(self, pixels: torch.Tensor) -> Tensors:
        return {"mean": super()._encode(pixels)["mean"]}

    def _decoder_input(self, video: torch.Tensor, noise: Noise) -> torch.Tensor:
        return self._denormalize(self._add_noise(video, noise))
