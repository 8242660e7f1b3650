"""Builds what VACE's control blocks read from a control video, a mask and reference pictures.

Its channels are the latents of the part that is kept, those of the part that is repainted, and the mask.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from PIL.Image import Image
from torch.nn.functional import interpolate, pad, pixel_unshuffle

from models.families.wan.checks import check_mask_frames
from models.families.wan.encoder import WanEncoder
from models.families.wan.given_frames import given_frames
from models.inputs import Inputs
from models.spec import Spec

Mask = Callable[[int], torch.Tensor]  # a frame's [1, height, width], with 1 where it is repainted


def encode_control(encoder: WanEncoder, spec: Spec, inputs: Inputs) -> torch.Tensor:
    """[1, channels, frames, height, width]. Each reference picture adds a latent frame at the front."""
    video: Sequence[Image | None] = inputs.frames("control_video") or given_frames(spec, inputs)
    mask = _mask(encoder, spec, inputs, video)

    def part(repainted: bool) -> torch.Tensor:
        return encoder.encode(
            encoder.pixels(spec, frame) * ((mask(index) > 0.5) == repainted)
            for index, frame in enumerate(video)
        )

    kept = part(False)
    repainted = part(True) if any(frame is not None for frame in video) else kept  # both are grey
    control = torch.cat([kept, repainted, _folded(mask, len(video), kept.shape[2], encoder.space)], dim=1)
    references = [
        encoder.encode([_on_white(encoder, spec, picture)]) for picture in inputs.frames("reference_images")
    ]
    # A reference is all kept, so its other channels are 0. The stock pipeline puts the last one first.
    spare = control.shape[1] - kept.shape[1]
    return torch.cat([*(pad(each, (0, 0, 0, 0, 0, 0, 0, spare)) for each in references[::-1]), control], 2)


def _mask(encoder: WanEncoder, spec: Spec, inputs: Inputs, video: Sequence[Image | None]) -> Mask:
    """Without a mask, a control video is repainted everywhere, and any other given frame is kept."""
    if pictures := inputs.frames("mask"):
        check_mask_frames(spec, len(pictures))
        read = lru_cache(1)(lambda index: (encoder.pixels(spec, pictures[index]) + 1) / 2)
        return lambda index: read(index % len(pictures))
    white = torch.ones(1, spec.height, spec.width, device=encoder.device)
    return lambda index: white if spec.task == "control" or video[index] is None else 1 - white


def _folded(mask: Mask, frames: int, latent_frames: int, space: int) -> torch.Tensor:
    """The mask at the latents' size: a channel for each pixel of a cell, from one frame in four."""
    chosen = interpolate(torch.arange(float(frames))[None, None], latent_frames, mode="nearest-exact")
    cells = [pixel_unshuffle(mask(int(index)), space) for index in chosen.flatten().tolist()]
    return torch.stack(cells, dim=1).unsqueeze(0)


def _on_white(encoder: WanEncoder, spec: Spec, picture: Image) -> torch.Tensor:
    """The picture in its own proportions, as large as fits, in the middle of a white frame."""
    width, height = (max(1, side // encoder.space) * encoder.space for side in picture.size)
    pixels = encoder.resized(picture, width, height)  # the stock pipeline too resizes twice
    scale = min(spec.height / height, spec.width / width)
    width, height = max(1, int(width * scale)), max(1, int(height * scale))
    pixels = interpolate(pixels[None], (height, width), mode="bilinear")[0]
    left, top = (spec.width - width) // 2, (spec.height - height) // 2
    margins = left, spec.width - width - left, top, spec.height - height - top
    return pad(pixels, margins, value=1.0).to(encoder.device)
