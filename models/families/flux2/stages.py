"""FLUX.2 klein's text, denoiser and VAE stages. It uses FLUX.1's sampler."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from PIL.Image import Image, Resampling
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from models.families.common.images import decode_images
from models.families.common.picture_encoder import PictureEncoder, to_pixels
from models.families.common.text import tokenize
from models.families.flux.denoise import FluxDenoiser, coordinates
from models.families.flux.references import klein_size, whole_tokens
from models.families.protocol import Batch, Encoding, Prompt, VaeStage
from models.inputs import Inputs
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


class KleinText:
    def __init__(self, loader: Loader, length: int, layers: tuple[int, ...]) -> None:
        self._tokenizer, self._encoder = loader.processor("tokenizer"), loader.model("text_encoder")
        self._length, self._layers, self._device = length, layers, loader.device
        # Later layers are never read. One more stays, because the last layer's output comes back normalised.
        del self._encoder.base_model.layers[max(layers) + 1 :]

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        chats = [
            self._tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt.text}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
            for prompt in prompts
        ]
        tokens, cuts = tokenize(self._tokenizer, chats, self._length, self._device)
        states = self._encoder(
            input_ids=tokens.input_ids,
            attention_mask=tokens.attention_mask,
            output_hidden_states=True,
            use_cache=False,
            logits_to_keep=1,  # the logits are unused, and take 150,000 numbers a token
        ).hidden_states
        rows = torch.cat([states[layer] for layer in self._layers], dim=-1)
        return [Encoding({"text": text}, cut) for text, cut in zip(rows, cuts, strict=True)]


class KleinDenoiser(FluxDenoiser):
    cfg_field = "guidance_scale"

    def draw_noise(self, noise: Noise, rows: int, columns: int) -> torch.Tensor:
        return noise.draw(self.channels, rows, columns)

    def shift(self, tokens: int, steps: int) -> float:
        return compute_empirical_mu(tokens, steps)

    def positions(self, rows: int, columns: int, text_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        return coordinates(1, rows, columns, 1), coordinates(1, 1, 1, text_tokens)

    def reference_positions(self, index: int, rows: int, columns: int) -> torch.Tensor:
        return coordinates(1, rows, columns, 1) + torch.tensor([10 * (index + 1), 0, 0, 0])

    def conditions(self, text: Tensors, spec: Spec) -> dict[str, Any]:
        return {}


class KleinVae(VaeStage):
    def __init__(self, loader: Loader, cell: int) -> None:
        self._dtype = loader.vae_dtype()
        self._vae = loader.model("vae", self._dtype)
        self._encoder, self._cell = PictureEncoder(self._vae, loader.device, self._dtype), cell
        # The checkpoint stores the latents' mean and variance in a batch norm layer that is never called.
        norm, epsilon = self._vae.bn, self._vae.config.batch_norm_eps
        self._mean = norm.running_mean.to(loader.device, torch.float32).view(-1, 1, 1)
        self._std = (norm.running_var.to(loader.device, torch.float32) + epsilon).sqrt().view(-1, 1, 1)

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        pictures = inputs.frames("reference_images")
        return {f"reference_{index}": self._reference(picture) for index, picture in enumerate(pictures)}

    def _reference(self, picture: Image) -> torch.Tensor:
        picture = picture.resize(klein_size(picture.size), Resampling.LANCZOS)
        width, height = whole_tokens(picture.size, self._cell)
        left, top = (picture.width - width) // 2, (picture.height - height) // 2
        pixels = to_pixels(picture.crop((left, top, left + width, top + height)), width, height)
        return (pixel_unshuffle(self._encoder.encode(pixels), 2) - self._mean) / self._std

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        z = pixel_shuffle(latents["image"] * self._std + self._mean, 2)
        yield decode_images(self._vae, z.to(self._dtype), batch)
