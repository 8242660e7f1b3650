"""CogVideoX's VAE stage: it encodes the input picture or video and decodes the clip."""

from collections.abc import Iterator, Sequence

import torch
from diffusers.video_processor import VideoProcessor
from PIL.Image import Image

from models.families.cogvideox import strides
from models.families.protocol import Batch, VaeStage
from models.inputs import Inputs
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


class CogVideoXVae(VaeStage):
    def __init__(self, loader: Loader) -> None:
        self._device, self._dtype = loader.device, loader.vae_dtype()
        self._vae = loader.model("vae", self._dtype)

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        if spec.task != "v2v":
            return super().encode_inputs(spec, inputs, noise)
        return {"source": self._vae.config.scaling_factor * self._sample(spec, inputs.frames("video"), noise)}

    def encode_picture(self, spec: Spec, picture: Image, noise: Noise) -> Tensors:
        config = self._vae.config
        scale = 1 / config.scaling_factor if config.invert_scale_latents else config.scaling_factor
        return {"latents": scale * self._sample(spec, [picture], noise)}

    def _sample(self, spec: Spec, frames: Sequence[Image], noise: Noise) -> torch.Tensor:
        resizer = VideoProcessor(vae_scale_factor=strides(self._vae.config)[1])
        video = torch.empty(
            1, 3, len(frames), spec.height, spec.width, dtype=self._dtype, device=self._device
        )
        for index, frame in enumerate(frames):  # one by one, so that the host never holds the clip as floats
            video[:, :, index] = resizer.preprocess(frame, spec.height, spec.width).to(video)
        posterior = self._vae.encode(video).latent_dist
        return posterior.mean + posterior.std * noise.draw(*posterior.mean.shape[1:]).to(self._device)

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        inputs = (latents["video"] / self._vae.config.scaling_factor).to(self._dtype)
        # Given an even number of latent frames, the decoder repeats the first frame. Drop the repeats.
        yield self._vae.decode(inputs).sample[:, :, -batch.spec.num_frames :]
