"""Turns frames into Wan's latents, a few at a time, so that a long video is never on the device whole."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify
from diffusers.video_processor import VideoProcessor
from PIL.Image import Image

from models.spec import Spec


class WanEncoder:
    def __init__(self, vae: Any, dtype: torch.dtype, mean: torch.Tensor, std: torch.Tensor) -> None:
        self._vae, self._dtype, self._mean, self._std = vae, dtype, mean, std
        self.device = mean.device
        self.time: int = vae.config.scale_factor_temporal
        self.space: int = vae.config.scale_factor_spatial
        self._resizer = VideoProcessor(vae_scale_factor=self.space)

    def resized(self, picture: Image, width: int, height: int) -> torch.Tensor:
        """[channels, height, width] from -1 to 1, on the host."""
        return self._resizer.preprocess(picture, height, width)[0]

    def pixels(self, spec: Spec, picture: Image | None) -> torch.Tensor:
        """One frame of the request's size, on the device. A frame that is not given is grey."""
        if picture is None:
            return torch.zeros(3, spec.height, spec.width, device=self.device)
        return self.resized(picture, spec.width, spec.height).to(self.device)

    def encode_pictures(self, spec: Spec, pictures: Iterable[Image | None]) -> torch.Tensor:
        return self.encode(self.pixels(spec, picture) for picture in pictures)

    def encode(self, frames: Iterable[torch.Tensor]) -> torch.Tensor:
        """Normalised float32 latents [1, channels, frames, height, width] of 4k+1 frames."""
        chunks = self._chunks(iter(frames))
        latents = self._in_tiles(chunks) if self._vae.use_tiling else self._in_turn(chunks)
        return (latents.float() - self._mean) / self._std

    def _chunks(self, frames: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        """The frames of each latent frame. The first has only one."""
        count = 1
        while chunk := [frame.to(self._dtype) for frame in islice(frames, count)]:
            yield torch.stack(chunk, dim=1).unsqueeze(0)
            count = self.time

    def _in_turn(self, chunks: Iterable[torch.Tensor]) -> torch.Tensor:
        vae, patch = self._vae, self._vae.config.patch_size or 1
        cache = [None] * sum(isinstance(module, torch.nn.Conv3d) for module in vae.encoder.modules())
        parts = [vae.encoder(patchify(chunk, patch), feat_cache=cache, feat_idx=[0]) for chunk in chunks]
        mean, _log_variance = vae.quant_conv(torch.cat(parts, dim=2)).chunk(2, dim=1)
        return mean

    def _in_tiles(self, chunks: Iterable[torch.Tensor]) -> torch.Tensor:
        """Each tile goes through all the frames before the next begins, so this needs the whole clip."""
        try:
            return self._vae.encode(torch.cat(list(chunks), dim=2)).latent_dist.mode()
        finally:
            self._vae.clear_cache()
