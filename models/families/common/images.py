"""What the image families' stages share."""

from typing import Any

import torch

from models.families.protocol import Batch
from models.tensors import Tensors

# A decoder's activations dwarf its weights, and one large picture already fills a GPU.
PIXELS_PER_CALL = 2**20


def stack_embeddings(batch: Batch, dtype: torch.dtype) -> dict[str, Tensors]:
    """Each guidance branch's embeddings, batch first. All items' must have one length."""
    branches = {"cond": batch.prompts, "uncond": batch.negatives}
    return {
        branch: {name: torch.stack([item[name] for item in items]).to(dtype) for name in items[0]}
        for branch, items in branches.items()
        if items
    }


def decode_images(vae: Any, latents: torch.Tensor, batch: Batch) -> torch.Tensor:
    """From [batch, channels, rows, columns] in the VAE's own scale to clips of one frame."""
    count = max(1, PIXELS_PER_CALL // (batch.spec.width * batch.spec.height))
    images = [
        vae.decode(
            latents[i : i + count], return_dict=False, generator=batch.noise.generators[i : i + count]
        )[0]
        for i in range(0, len(latents), count)
    ]
    return torch.cat(images).unsqueeze(2)
