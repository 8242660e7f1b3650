"""Tensor helpers for the image families: stacking a batch's embeddings and pictures, and VAE decoding."""

from typing import Any

import torch

from models.families.protocol import Batch
from models.tensors import Tensors

# Decoding more at once would take much more memory, and one large picture already keeps a GPU busy.
PIXELS_PER_CALL = 2**20


def stack_embeddings(batch: Batch, dtype: torch.dtype) -> dict[str, Tensors]:
    """Each guidance branch's embeddings, batch first. Every item must be padded to the same length."""
    branches = {"cond": batch.prompts, "uncond": batch.negatives}
    return {
        branch: {name: torch.stack([item[name] for item in items]).to(dtype) for name in items[0]}
        for branch, items in branches.items()
        if items
    }


def stack_pictures(batch: Batch) -> Tensors:
    """What the VAE stage made of every item's inputs, batch first. Empty if the task has none."""
    items = batch.pictures
    return {name: torch.cat([item[name] for item in items]) for name in items[0]} if items else {}


def decode_images(vae: Any, latents: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Decodes unnormalised latents, [batch, channels, height, width], to clips of one frame."""
    count = max(1, PIXELS_PER_CALL // (batch.spec.width * batch.spec.height))
    images = [
        vae.decode(
            latents[i : i + count], return_dict=False, generator=batch.noise.generators[i : i + count]
        )[0]
        for i in range(0, len(latents), count)
    ]
    return torch.cat(images).unsqueeze(2)
