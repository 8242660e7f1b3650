"""Wan's VAE, and the CLIP encoder that Wan 2.1 adds for input pictures."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from PIL.Image import Image

from models.families.protocol import Batch, VaeStage
from models.families.wan.encoder import WanEncoder
from models.families.wan.forms import form_of
from models.families.wan.given_frames import given_frames
from models.families.wan.strips import only_columns, strip
from models.families.wan.vace import encode_control
from models.families.wan.vae_speed import fuse_activations, speed_up
from models.inputs import Inputs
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
        fuse_activations(self._vae, loader)
        self._device = loader.device
        config = self._vae.config
        self._mean = torch.tensor(config.latents_mean, device=self._device).view(1, -1, 1, 1, 1)
        self._std = torch.tensor(config.latents_std, device=self._device).view(1, -1, 1, 1, 1)
        self._encoder = WanEncoder(self._vae, self._dtype, self._mean, self._std)
        self._form = form_of(loader.checkpoint)
        self._clip = None
        if loader.checkpoint.config("transformer").get("image_dim"):
            self._clip = loader.processor("image_processor"), loader.model("image_encoder", torch.float32)

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        if spec.task == "v2v":
            return {"source": self._encoder.encode_pictures(spec, inputs.frames("video"))}
        if self._form == "vace":
            return {"control": encode_control(self._encoder, spec, inputs)}
        frames = given_frames(spec, inputs)
        pictures = [frame for frame in frames if frame is not None]
        if self._form == "ti2v":
            return {"latents": self._encoder.encode_pictures(spec, pictures)}
        latents = self._with_marks(spec, frames)
        if self._clip is None:
            return {"latents": latents}
        processor, encoder = self._clip
        pixels = processor(images=pictures, return_tensors="pt").to(self._device)
        return {"latents": latents, "clip": encoder(**pixels, output_hidden_states=True).hidden_states[-2]}

    def _with_marks(self, spec: Spec, frames: Sequence[Image | None]) -> torch.Tensor:
        """The clip's latents, after a channel for each frame of a latent frame that says if it is given."""
        latents, time = self._encoder.encode_pictures(spec, frames), self._encoder.time
        given = [float(frame is not None) for frame in frames]
        marks = torch.tensor(given[:1] * time + given[1:], device=self._device).view(-1, time).T
        return torch.cat([marks[None, :, :, None, None].expand(-1, -1, *latents.shape[2:]), latents], dim=1)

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
