"""FLUX.1's VAE."""

from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from models.families.common.configs import vae_stride
from models.families.common.images import decode_images
from models.families.common.picture_encoder import PictureEncoder, to_pixels
from models.families.flux.references import Size
from models.families.protocol import Batch, VaeStage
from models.inputs import Inputs
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


class FluxVae(VaeStage):
    def __init__(self, loader: Loader, fills: bool, reference_size: Callable[[Size], Size]) -> None:
        self._dtype = loader.vae_dtype()
        self._vae = loader.model("vae", self._dtype)
        self._fills, self._reference_size = fills, reference_size
        config = self._vae.config
        self._encoder = PictureEncoder(
            self._vae, loader.device, self._dtype, config.shift_factor or 0.0, config.scaling_factor
        )

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        """Every tensor is packed into tokens: [1, channels, rows, columns]."""
        tensors = self._references(inputs) if spec.task == "edit" else self._redrawing(spec, inputs, noise)
        return {name: pixel_unshuffle(tensor, 2) for name, tensor in tensors.items()}

    def _references(self, inputs: Inputs) -> Tensors:
        return {
            f"reference_{index}": self._encoder.encode(
                to_pixels(picture, *self._reference_size(picture.size))
            )
            for index, picture in enumerate(inputs.frames("reference_images"))
        }

    def _redrawing(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        tensors = self._encoder.for_redrawing(spec, inputs, noise, sees_mask=self._fills)
        if self._fills:
            del tensors["mask"]
            mask = pixel_unshuffle(tensors.pop("full_mask"), vae_stride(self._vae.config))
            tensors["channels"] = torch.cat([tensors.pop("masked"), mask], dim=1)
        elif "mask" in tensors:
            tensors["mask"] = tensors["mask"].expand_as(tensors["source"])
        return tensors

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        config = self._vae.config
        z = pixel_shuffle(latents["image"], 2) / config.scaling_factor + (config.shift_factor or 0)
        yield decode_images(self._vae, z.to(self._dtype), batch)
