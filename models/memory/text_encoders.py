"""Estimates a text encoder's activations, for the longest prompt that it accepts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models.memory.components import Component
from models.memory.inputs import references_of
from models.spec import Spec
from models.spec.card import Card

CLIP_TOKENS = 77


@dataclass(frozen=True)
class TextActivations:
    card: Card
    per_prompt: int
    # Bytes that do not grow with the batch: shared by all prompts, or used by one at a time.
    shared: int = 0
    per_picture: int = 0  # for an encoder that reads the pictures to edit, with one prompt at a time

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        shared = self.shared + self.per_picture * len(references_of(spec))
        return shared + self.per_prompt * batch * (2 if self.card.guided(spec) else 1)


def text_config(component: Component) -> Mapping[str, Any]:
    return component.config.get("text_config") or component.config


def encoder_bytes(encoder: Component, tokens: int, itemsize: int) -> int:
    """The activations for one prompt."""
    width, inner = encoder.widths()
    if "T5" in encoder.class_name:
        # T5's GELU makes several temporaries, and its position bias has a value per head and pair of tokens.
        pairs = encoder.config.get("num_heads", 8) * tokens**2
        return (tokens * 4 * (width + inner) + 2 * pairs) * itemsize
    tokens = CLIP_TOKENS if "CLIP" in encoder.class_name else tokens
    # Pipelines read intermediate layers, so all hidden states are kept. A gated MLP has three wide tensors.
    return tokens * ((encoder.depth() + 5) * width + 3 * inner) * itemsize


def picture_bytes(encoder: Component, tokens: int, itemsize: int) -> int:
    """What a picture of this many tokens adds: in the vision tower, or afterwards in the language model."""
    vision = encoder.config.get("vision_config") or {}
    patches = tokens * vision.get("spatial_merge_size", 2) ** 2
    tower = patches * (8 * vision.get("hidden_size", 0) + 3 * vision.get("intermediate_size", 0)) * itemsize
    logits = tokens * text_config(encoder).get("vocab_size", 0) * itemsize  # computed, though never read
    return max(tower, encoder_bytes(encoder, tokens, itemsize) + logits)


def ltx2_bytes(encoder: Component, tokens: int, itemsize: int) -> int:
    """All hidden states, both as a list and stacked, and the temporaries of normalising them."""
    return 8 * tokens * (encoder.depth() + 1) * encoder.widths()[0] * itemsize
