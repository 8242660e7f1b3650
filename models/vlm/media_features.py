"""Encodes each picture or video alone, so that its features can be cached and fed to the model in chunks."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from transformers.utils import ModelOutput

# The architectures that are tested to encode each item independently, and to attend to it causally.
SEPARABLE = {"internvl", "llava", "minicpmv4_6", "qwen2_5_vl", "qwen3_5", "qwen3_vl", "smolvlm"}


@dataclass(frozen=True, eq=False)
class MediaItem:
    """One picture or video of a prompt."""

    digest: bytes  # of all its pixels, and of every setting that affects its features
    modality: str  # "image" or "video", as the model sees it: some take a video's frames as images
    inputs: dict[str, Any]  # the processor's output for it alone
    places: np.ndarray  # the indices of its placeholder tokens in the prompt


@dataclass(frozen=True)
class MediaFeatures:
    # [levels, placeholders, width]. Level 0 is the input embeddings, and the others are Qwen3-VL's DeepStack.
    rows: torch.Tensor
    as_list: bool  # whether the model expects the features in a list

    def to(self, device: torch.device | str) -> Self:
        return replace(self, rows=self.rows.to(device))


@dataclass
class EncoderOutput(ModelOutput):
    pooler_output: Any = None
    deepstack_features: Any = None


def on_device(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    def move(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        is_pixels = "pixel_values" in name and value.is_floating_point()
        return value.to(model.device, model.dtype if is_pixels else value.dtype)

    return {name: move(name, value) for name, value in inputs.items()}


def encode(model: Any, item: MediaItem) -> MediaFeatures:
    encoder = getattr(model.base_model, f"get_{item.modality}_features")
    accepted = inspect.signature(encoder).parameters
    inputs = {name: value for name, value in item.inputs.items() if name in accepted}
    output = encoder(**on_device(model, inputs), return_dict=True)
    levels = [output.pooler_output, *(output.get("deepstack_features") or [])]
    rows = torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels])
    return MediaFeatures(rows, not isinstance(output.pooler_output, torch.Tensor))


def encoder_output(features: list[MediaFeatures]) -> EncoderOutput:
    """Joins the features of one modality into a value for the model's `mm_encoder_outputs`."""
    pooled, *deeper = torch.cat([each.rows for each in features], dim=1)
    return EncoderOutput(
        pooler_output=[pooled] if features[0].as_list else pooled[None],
        deepstack_features=[[level] for level in deeper],
    )
