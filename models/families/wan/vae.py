"""Wan's VAE, and the CLIP encoder that Wan 2.1 adds for an input picture."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from diffusers.video_processor import VideoProcessor
from PIL.Image import Image
from torch.nn.functional import pad

from models.families.protocol import Batch, VaeStage
from models.families.wan.strips import only_columns, strip
from models.families.wan.vae_speed import speed_up
from models.loading.checkpoint import INDEX
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors

# A small clip is decoded several latent frames at a time, up to this many pixels.
PIXELS_PER_CALL = 2**17


class WanVae(VaeStage):
    def __init__(self, loader: Loader) -> None:
        self._dtype = loader.vae_dtype(torch.float32)  # the model cards advise float32
        self._vae = loader.model("vae", self._dtype)
        speed_up(self._vae)
        self._device = loader.device
        config = self._vae.config
        self._mean = torch.tensor(config.latents_mean, device=self._device).view(1, -1, 1, 1, 1)
        self._std = torch.tensor(config.latents_std, device=self._device).view(1, -1, 1, 1, 1)
        self._picture_is_first_frame = loader.checkpoint.json(INDEX).get("expand_timesteps", False)
        self._clip = None
        if loader.checkpoint.config("transformer").get("image_dim"):
            self._clip = loader.processor("image_processor"), loader.model("image_encoder", torch.float32)

    def encode_picture(self, spec: Spec, picture: Image, noise: Noise) -> Tensors:
        config = self._vae.config
        resizer = VideoProcessor(vae_scale_factor=config.scale_factor_spatial)
        video = resizer.preprocess(picture, spec.height, spec.width).unsqueeze(2)
        video = video.to(self._device, self._dtype)
        if not self._picture_is_first_frame:
            video = pad(video, (0, 0, 0, 0, 0, spec.num_frames - 1))
        try:
            latents = (self._vae.encode(video).latent_dist.mode() - self._mean) / self._std
        finally:
            self._vae.clear_cache()
        if not self._picture_is_first_frame:  # extra channels mark the frame that is given
            given = latents.new_zeros(1, config.scale_factor_temporal, *latents.shape[2:])
            given[:, :, 0] = 1
            latents = torch.cat([given, latents], dim=1)
        if self._clip is None:
            return {"latents": latents}
        processor, encoder = self._clip
        inputs = processor(images=picture, return_tensors="pt").to(self._device)
        return {"latents": latents, "clip": encoder(**inputs, output_hidden_states=True).hidden_states[-2]}

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        return self.decode_part(batch, latents, 0, 1)

    def decode_part(self, batch: Batch, latents: Tensors, part: int, parts: int) -> Iterator[torch.Tensor]:
        vae, spec = self._vae, batch.spec
        z = (latents["video"].float() * self._std + self._mean).to(self._dtype)
        left, right = strip(z.shape[-1], part, parts)
        if vae.use_tiling:
            stride = spec.width // z.shape[-1]
            try:
                yield vae.decode(z).sample[..., left * stride : right * stride]
            finally:
                vae.clear_cache()
            return
        z = vae.post_quant_conv(z)
        pixels = len(z) * spec.width * spec.height * vae.config.scale_factor_temporal
        count = max(1, PIXELS_PER_CALL // pixels)
        # A local feature cache, not the module's own, so that a cancelled decode leaves nothing behind.
        cache = [None] * sum(isinstance(module, torch.nn.Conv3d) for module in vae.decoder.modules())
        for index, chunk in enumerate(z.tensor_split(list(range(1, z.shape[2], count)), dim=2)):
            with only_columns(vae.decoder, left, right) if parts > 1 else nullcontext():
                frames = vae.decoder(chunk, feat_cache=cache, feat_idx=[0], first_chunk=index == 0)
            yield unpatchify(frames.contiguous(), vae.config.patch_size or 1)
