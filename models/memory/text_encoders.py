"""The activations of text encoders, at the longest prompt that they take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models.memory.components import Component
from models.spec import Spec
from models.spec.card import Card

CLIP_TOKENS = 77


@dataclass(frozen=True)
class TextActivations:
    card: Card
    per_prompt: int
    shared: int = 0  # by all prompts, or taken by one prompt at a time

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        return self.shared + self.per_prompt * batch * (2 if self.card.guided(spec) else 1)


def text_config(component: Component) -> Mapping[str, Any]:
    return component.config.get("text_config") or component.config


def encoder_bytes(encoder: Component, tokens: int, itemsize: int) -> int:
    """For one prompt."""
    width, inner = encoder.widths()
    if "T5" in encoder.class_name:
        # Its GELU takes several steps, and its position bias has a number for each pair of tokens.
        pairs = encoder.config.get("num_heads", 8) * tokens**2
        return (tokens * 4 * (width + inner) + 2 * pairs) * itemsize
    tokens = CLIP_TOKENS if "CLIP" in encoder.class_name else tokens
    # Pipelines read inner layers, so every layer's output is kept. A gated MLP has three wide tensors.
    return tokens * ((encoder.depth() + 5) * width + 3 * inner) * itemsize


def ltx2_bytes(encoder: Component, tokens: int, itemsize: int) -> int:
    """Every layer's output, as a list and side by side, and the copies that normalising them takes."""
    return 8 * tokens * (encoder.depth() + 1) * encoder.widths()[0] * itemsize
