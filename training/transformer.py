"""Trains the transformer by flow matching on cached latents."""

from dataclasses import dataclass

import numpy as np
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch import Tensor
from transformers import UMT5EncoderModel

from training import text
from training.attention import TrainingAttention
from training.clips import STARTS, Scene, free_scene, lattice_scenes
from training.optimise import optimise
from training.vae import CHANNELS, encode

BATCH = 16
RATE = 8e-3
FREE_CLIPS = 1200
TEXT_ROWS = 14  # the longest caption, its end token and one row of padding
CAPTIONS_PER_CLIP = 6
# The batches in turn, as (latent frames, whether the first is given). Most are whole clips from a prompt.
WHOLE, CONTINUED = (5, False), (5, True)
CYCLE = [
    kind
    for short in [(1, False), (3, False), (2, False), (3, True), (1, False), (3, False), (4, False)]
    for kind in (WHOLE, CONTINUED, WHOLE, short)
]


def build() -> WanTransformer3DModel:
    model = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=text.WIDTH,
        freq_dim=64,
        ffn_dim=256,
        num_layers=4,
    )
    for block in model.blocks:
        # At gain 1 attention is too soft to pick out a neighbour, or a word among 500 rows of padding.
        for norm in (block.attn1.norm_q, block.attn1.norm_k, block.attn2.norm_q, block.attn2.norm_k):
            torch.nn.init.constant_(norm.weight, 1.5)
    torch.nn.init.zeros_(model.proj_out.weight)
    return model


def caption(scene: Scene, rng: np.random.Generator) -> str:
    """The background is black unless named. Some captions carry unknown words, which must do no harm."""
    words = (
        scene.prompt if scene.background == "black" and rng.random() < 0.7 else scene.full_prompt
    ).split()
    for _ in range(rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])):
        words.insert(rng.integers(len(words) + 1), "<unk>")
    return " ".join(words)


@dataclass(frozen=True)
class Examples:
    latents: Tensor  # normalised; the lattice clips come first
    captions: Tensor  # [clip, variant, row, width]
    empty_caption: Tensor
    lattice: int


def prepare(
    vae: AutoencoderKLWan, encoder: UMT5EncoderModel, limit: int, rng: np.random.Generator
) -> Examples:
    """Encodes the training set, with at most `limit` clips of each kind."""
    # With one starting distance, the frames need only agree on a lane.
    lattice = [scene for scene in lattice_scenes() if scene.along == STARTS[0]]
    lattice = [lattice[index] for index in rng.permutation(len(lattice))[:limit]]
    scenes = lattice + [free_scene(rng) for _ in range(min(limit, FREE_CLIPS))]
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]
    variants = [[caption(scene, rng) for scene in scenes] for _ in range(CAPTIONS_PER_CLIP)]
    with torch.autocast("cpu", torch.bfloat16):
        latents = encode(vae, scenes).float()
    return Examples(
        latents=(latents - mean) / std,
        captions=torch.stack([text.embed(encoder, prompts, TEXT_ROWS) for prompts in variants], 1),
        empty_caption=text.embed(encoder, [""], TEXT_ROWS),
        lattice=len(lattice),
    )


def flow_loss(model: WanTransformer3DModel, examples: Examples, frames: int, first_given: bool) -> Tensor:
    chosen = torch.randint(len(examples.latents) if first_given else examples.lattice, (BATCH,))
    clean = examples.latents[chosen, :, :frames]  # the VAE is causal, so a prefix is a shorter clip
    captions = examples.captions[chosen, torch.randint(CAPTIONS_PER_CLIP, (BATCH,))]
    captions[torch.rand(BATCH) < 0.12] = examples.empty_caption

    # Logit-normal noise levels, and more near 1, where the prompt and the path are decided.
    levels = torch.sigmoid(0.6 + 1.2 * torch.randn(BATCH))
    levels = torch.where(torch.rand(BATCH) < 0.15, 1 - 0.12 * torch.rand(BATCH), levels)
    velocity = torch.randn_like(clean) - clean
    noisy = clean + levels.view(-1, 1, 1, 1, 1) * velocity
    timesteps = 1000 * levels
    if first_given:
        noisy[:, :, 0] = clean[:, :, 0]
        per_token = timesteps.view(-1, 1, 1, 1) * torch.ones_like(clean[:, 0, :, ::2, ::2])
        per_token[:, 0] = 0
        timesteps = per_token.flatten(1)
    error = model(noisy, timesteps, captions).sample.float() - velocity
    return error[:, :, int(first_given) :].square().mean()


def train(examples: Examples, steps: int) -> WanTransformer3DModel:
    model = build()
    model.set_attn_processor(TrainingAttention())

    def loss_at(step: int) -> Tensor:
        return flow_loss(model, examples, *CYCLE[step % len(CYCLE)])

    optimise(model, loss_at, steps, RATE)
    return model
