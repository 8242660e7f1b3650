"""FLUX.1's VAE."""

from collections.abc import Iterator

import torch
from torch.nn.functional import pixel_shuffle

from models.families.common.images import decode_images
from models.families.protocol import Batch, VaeStage
from models.loading.loader import Loader
from models.tensors import Tensors


class FluxVae(VaeStage):
    def __init__(self, loader: Loader) -> None:
        self._dtype = loader.vae_dtype()
        self._vae = loader.model("vae", self._dtype)

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        config = self._vae.config
        z = pixel_shuffle(latents["image"], 2) / config.scaling_factor + (config.shift_factor or 0)
        yield decode_images(self._vae, z.to(self._dtype), batch)
