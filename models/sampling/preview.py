"""A rough preview of the result during denoising, made from the latents alone, for any family.

Latents are the scaled starting noise plus the picture so far. We subtract their projection on that noise, and
show the first three principal components of the rest. The shapes match the result, but the colours do not.
"""

from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F

from models.spec import Spec

MAX_SIDE = 96
_STRIDES = (8, 16, 32, 64)  # the usual sides of a token, in pixels
_FRAME_STRIDES = (4, 8)
# The first principal component is shown as brightness, and the next two as faint colour.
_COLOURS = torch.tensor([[1.0, 1.0, 1.0], [0.6, -0.3, -0.3], [0.0, 0.5, -0.5]])


@runtime_checkable
class PreviewSource(Protocol):
    """A sampler whose latents cannot be read by their shape: they change size, or hold more than the clip."""

    def preview_frames(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The first item's middle frame, [channels, height, width]: now, and before it was denoised."""


class Previewer:
    """For any other sampler."""

    def __init__(self, spec: Spec, latents: torch.Tensor) -> None:
        self._spec = spec
        noise = middle_frame(latents, spec)
        self._noise = None if noise is None else noise.to(torch.float32, copy=True)

    def picture(self, latents: torch.Tensor) -> torch.Tensor | None:
        """uint8 [height, width, 3] of the first item, or None if the latents' layout is unknown."""
        frame, noise = middle_frame(latents, self._spec), self._noise
        return None if frame is None or noise is None else draw(frame, noise)


def draw(frame: torch.Tensor, noise: torch.Tensor) -> torch.Tensor | None:
    """uint8 [height, width, 3] from one latent frame and the noise that it started as."""
    if frame.shape != noise.shape or len(frame) < 3:
        return None
    frame = frame.float()
    centred = noise - noise.mean((1, 2), keepdim=True)
    frame = frame - (frame * centred).sum() / centred.square().sum().clamp_min(1e-12) * noise
    if (scale := MAX_SIDE / max(frame.shape[1:])) < 1:
        height, width = (max(1, round(side * scale)) for side in frame.shape[1:])
        frame = F.adaptive_avg_pool2d(frame, (height, width))
    points = frame.flatten(1).T.cpu()
    points = points - points.mean(0)
    directions = torch.linalg.eigh((points.T @ points).double()).eigenvectors[:, -3:].flip(1).float()
    main = points @ directions
    main *= torch.where(main.pow(3).sum(0) < 0, -1, 1)  # fixes the signs, so previews do not flicker
    colours = main / main[:, 0].std(correction=0).clamp_min(1e-6) @ _COLOURS
    return (110 + 45 * colours).clamp(0, 255).to(torch.uint8).view(*frame.shape[1:], 3)


def middle_frame(latents: torch.Tensor, spec: Spec) -> torch.Tensor | None:
    """[channels, height, width]. Pipelines lay latents out in four ways, told apart by their shape."""
    item = latents[0]
    lengths = [(spec.num_frames - 1) // stride + 1 for stride in _FRAME_STRIDES]
    if item.ndim == 3:
        return item
    if item.ndim == 4:
        time_first = abs(item.shape[0] - lengths[0]) < abs(item.shape[1] - lengths[0])
        axis = 0 if time_first and item.shape[1] not in lengths else 1
        return item.select(axis, item.shape[axis] // 2)
    if item.ndim == 2:  # packed as [tokens, channels]
        for stride in _STRIDES:
            height, width = spec.height // stride, spec.width // stride
            for frames in lengths:
                if frames * height * width == len(item):
                    return item.unflatten(0, (frames, height, width))[frames // 2].permute(2, 0, 1)
    return None
