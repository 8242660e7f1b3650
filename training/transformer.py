"""Trains the transformer by flow matching on cached latents."""

from dataclasses import dataclass

import numpy as np
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch import Tensor
from transformers import UMT5EncoderModel

from training import text
from training.attention import TrainingAttention
from training.clips import STARTS, Scene, grid_aligned_scenes, random_scene
from training.optimise import optimise
from training.vae import CHANNELS, encode

BATCH_SIZE = 16
LEARNING_RATE = 8e-3
FREE_CLIPS = 1200
TEXT_ROWS = 14  # the longest caption, its end token and one row of padding
CAPTIONS_PER_CLIP = 6
# The cycle of batch kinds, each as (latent frames, whether the first frame is given). Most batches are whole
# text-to-video clips.
TEXT_TO_VIDEO, IMAGE_TO_VIDEO = (5, False), (5, True)
BATCH_CYCLE = [
    kind
    for short in [(1, False), (3, False), (2, False), (3, True), (1, False), (3, False), (4, False)]
    for kind in (TEXT_TO_VIDEO, IMAGE_TO_VIDEO, TEXT_TO_VIDEO, short)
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
        # With a gain of 1, attention is too diffuse to select a neighbouring token, or one word among 500
        # rows of padding.
        for norm in (block.attn1.norm_q, block.attn1.norm_k, block.attn2.norm_q, block.attn2.norm_k):
            torch.nn.init.constant_(norm.weight, 1.5)
    torch.nn.init.zeros_(model.proj_out.weight)
    return model


def caption(scene: Scene, rng: np.random.Generator) -> str:
    """A black background usually goes unnamed. Some captions get unknown words, so the model ignores them."""
    words = (
        scene.prompt if scene.background == "black" and rng.random() < 0.7 else scene.full_prompt
    ).split()
    for _ in range(rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])):
        words.insert(rng.integers(len(words) + 1), "<unk>")
    return " ".join(words)


@dataclass(frozen=True)
class TrainingSet:
    latents: Tensor  # normalised; the grid-aligned clips come first
    captions: Tensor  # [clip, variant, row, width]
    empty_caption: Tensor
    grid_aligned: int


def prepare(
    vae: AutoencoderKLWan, encoder: UMT5EncoderModel, limit: int, rng: np.random.Generator
) -> TrainingSet:
    """Encodes the training set, with at most `limit` clips of each kind."""
    # Use one starting distance, so that the model only has to choose which path a shape takes.
    grid_aligned = [scene for scene in grid_aligned_scenes() if scene.along == STARTS[0]]
    grid_aligned = [grid_aligned[index] for index in rng.permutation(len(grid_aligned))[:limit]]
    scenes = grid_aligned + [random_scene(rng) for _ in range(min(limit, FREE_CLIPS))]
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]
    variants = [[caption(scene, rng) for scene in scenes] for _ in range(CAPTIONS_PER_CLIP)]
    with torch.autocast("cpu", torch.bfloat16):
        latents = encode(vae, scenes).float()
    return TrainingSet(
        latents=(latents - mean) / std,
        captions=torch.stack([text.embed(encoder, prompts, TEXT_ROWS) for prompts in variants], 1),
        empty_caption=text.embed(encoder, [""], TEXT_ROWS),
        grid_aligned=len(grid_aligned),
    )


def flow_loss(model: WanTransformer3DModel, examples: TrainingSet, frames: int, first_given: bool) -> Tensor:
    chosen = torch.randint(len(examples.latents) if first_given else examples.grid_aligned, (BATCH_SIZE,))
    clean = examples.latents[chosen, :, :frames]  # the VAE is causal, so a prefix is a shorter clip
    captions = examples.captions[chosen, torch.randint(CAPTIONS_PER_CLIP, (BATCH_SIZE,))]
    captions[torch.rand(BATCH_SIZE) < 0.12] = examples.empty_caption

    # Logit-normal noise levels, plus extra ones near 1, where the shape's look and path are decided.
    levels = torch.sigmoid(0.6 + 1.2 * torch.randn(BATCH_SIZE))
    levels = torch.where(torch.rand(BATCH_SIZE) < 0.15, 1 - 0.12 * torch.rand(BATCH_SIZE), levels)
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


def train(examples: TrainingSet, steps: int) -> WanTransformer3DModel:
    model = build()
    model.set_attn_processor(TrainingAttention())

    def loss_at(step: int) -> Tensor:
        return flow_loss(model, examples, *BATCH_CYCLE[step % len(BATCH_CYCLE)])

    optimise(model, loss_at, steps, LEARNING_RATE)
    return model
