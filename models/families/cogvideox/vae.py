"""CogVideoX's VAE stage: it encodes the input picture and decodes the clip."""

from collections.abc import Iterator

import torch
from diffusers.video_processor import VideoProcessor
from PIL.Image import Image

from models.families.cogvideox import strides
from models.families.protocol import Batch, VaeStage
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


class CogVideoXVae(VaeStage):
    def __init__(self, loader: Loader) -> None:
        self._device, self._dtype = loader.device, loader.vae_dtype()
        self._vae = loader.model("vae", self._dtype)

    def encode_picture(self, spec: Spec, picture: Image, noise: Noise) -> Tensors:
        config = self._vae.config
        resizer = VideoProcessor(vae_scale_factor=strides(config)[1])
        frame = resizer.preprocess(picture, spec.height, spec.width).unsqueeze(2)
        posterior = self._vae.encode(frame.to(self._device, self._dtype)).latent_dist
        sample = posterior.mean + posterior.std * noise.draw(*posterior.mean.shape[1:]).to(self._device)
        scale = 1 / config.scaling_factor if config.invert_scale_latents else config.scaling_factor
        return {"latents": scale * sample}

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        inputs = (latents["video"] / self._vae.config.scaling_factor).to(self._dtype)
        # Given an even number of latent frames, the decoder repeats the first frame. Drop the repeats.
        yield self._vae.decode(inputs).sample[:, :, -batch.spec.num_frames :]
