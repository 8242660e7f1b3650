"""MAGI-2's VAE stage. It holds three small models: the image encoder, and the video and audio decoders."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from PIL.Image import Image

from models.families.magi2.constants import LATENT_MEAN, LATENT_STD
from models.families.magi2.decode_windows import check_video_config, windows
from models.families.magi2.picture_encoder import letterbox, load_picture_encoder
from models.families.magi2.sound_decoder import load_sound_decoder, resample
from models.families.magi2.turbo_vae import load_video_decoder
from models.families.protocol import Batch, VaeStage
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


class Magi2Vae(VaeStage):
    truncates = True

    def __init__(self, loader: Loader, video_config: Mapping[str, Any]) -> None:
        check_video_config(video_config)
        checkpoint, self._config = loader.checkpoint, video_config
        self._device, self._dtype = loader.device, loader.vae_dtype()
        self._video = loader.adopt("video_decoder", load_video_decoder(checkpoint, video_config, self._dtype))
        self._sound = loader.adopt("sound_decoder", load_sound_decoder(checkpoint))
        self._picture = loader.adopt("picture_encoder", load_picture_encoder(checkpoint))
        self._mean, self._std = torch.tensor([LATENT_MEAN, LATENT_STD], device=self._device)[
            ..., None, None, None
        ]

    def encode_picture(self, spec: Spec, picture: Image, noise: Noise) -> Tensors:
        pixels = letterbox(picture, max(spec.width, spec.height)).to(self._device)
        return {"image": (self._picture(pixels) - self._mean) / self._std}

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        return self.decode_part(batch, latents, 0, 1)

    def decode_part(self, batch: Batch, latents: Tensors, part: int, parts: int) -> Iterator[torch.Tensor]:
        z = (latents["video"] * self._std + self._mean).to(self._dtype)
        cut = windows(z.shape[2], self._config)
        # Round down, so that the first part is never the longer one: its replica also decodes the audio.
        for window in cut[len(cut) * part // parts : len(cut) * (part + 1) // parts]:
            yield self._video(z[:, :, window.latents], window.first)[:, :, window.frames]

    def decode_audio(self, batch: Batch, latents: Tensors) -> torch.Tensor:
        return resample(self._sound(latents["audio"].transpose(1, 2)))
