"""The video latents and the sigma schedule, which the samplers of LTX-Video and LTX-2 share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.ltx.pipeline_ltx import calculate_shift

from models.families.ltx.config import strides
from models.families.ltx.tasks import encoded_name
from models.families.protocol import Batch
from models.parallel.tokens import TokenSplit
from models.sampling.noise import Noise
from models.sampling.schedulers import custom_schedule, make_scheduler, scheduler_step
from models.spec import Spec
from models.spec.tasks import Condition
from models.tensors import Tensors


class VideoLatents:
    """`latents` are [batch, tokens, channels]. A subclass fills them, and holds inputs' tokens in place."""

    def __init__(self, shape: tuple[int, int, int], latents: torch.Tensor, first_token: int = 0) -> None:
        """`shape` is the clip's, in latents. Any tokens before or after the clip's are keyframes."""
        self.shape, self.latents = shape, latents
        self._clip = slice(first_token, first_token + math.prod(shape))
        self._first_middle_frame = self._middle_frame().clone()

    def timesteps(self, timestep: torch.Tensor, rows: int, split: TokenSplit) -> torch.Tensor:
        """The timestep of each of this rank's tokens or, if they are all the same, of each row."""
        times = self.token_timesteps(timestep)
        return timestep.expand(rows) if times is None else split.take(times.repeat(rows, 1))

    def token_timesteps(self, timestep: torch.Tensor) -> torch.Tensor | None:
        """[tokens], or None if there are no inputs to hold."""
        return None

    def step(self, scheduler: Any, flow: torch.Tensor, timestep: torch.Tensor, noise: Noise) -> None:
        self.latents = scheduler_step(scheduler, flow, timestep, self.latents, noise)

    def video(self) -> torch.Tensor:
        return self.latents[:, self._clip].transpose(1, 2).unflatten(2, self.shape)

    def preview_frames(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._middle_frame(), self._first_middle_frame

    def save_state(self) -> dict[str, Any]:
        return {"latents": self.latents, "first_middle_frame": self._first_middle_frame}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.latents, self._first_middle_frame = state["latents"], state["first_middle_frame"]

    def _middle_frame(self) -> torch.Tensor:
        return self.video()[0, :, self.shape[0] // 2]


class FirstFrameLatents(VideoLatents):
    """For the text-to-video and image-to-video pipelines. A picture is the first tokens, and stays clean."""

    def __init__(self, batch: Batch, vae: Mapping[str, Any], device: torch.device) -> None:
        shape = latent_shape(batch.spec, vae)
        picture = sample_input(batch, 0, batch.noise) if batch.pictures else None
        clip = batch.noise.draw(vae["latent_channels"], *shape).to(device)
        if picture is not None:
            clip[:, :, :1] = picture
        self._held = shape[1] * shape[2] if batch.pictures else 0
        super().__init__(shape, to_tokens(clip))

    def token_timesteps(self, timestep: torch.Tensor) -> torch.Tensor | None:
        if not self._held:
            return None
        times = timestep.repeat(self.latents.shape[1])
        times[: self._held] = 0
        return times

    def step(self, scheduler: Any, flow: torch.Tensor, timestep: torch.Tensor, noise: Noise) -> None:
        held = self._held
        moved = scheduler_step(scheduler, flow[:, held:], timestep, self.latents[:, held:], noise)
        self.latents = torch.cat([self.latents[:, :held], moved], dim=1)


def latent_shape(spec: Spec, vae: Mapping[str, Any]) -> tuple[int, int, int]:
    time, space = strides(vae)
    return (spec.num_frames - 1) // time + 1, spec.height // space, spec.width // space


def sample_input(batch: Batch, index: int, noise: Noise) -> torch.Tensor:
    """The VAE stage sends an input's posterior, because the pipelines differ in when they draw from it."""
    mean, std = (encoded_name(batch.spec, index, moment) for moment in ("mean", "std"))
    sample = torch.cat([item[mean] for item in batch.pictures])
    if std not in batch.pictures[0]:
        return sample
    deviation = torch.cat([item[std] for item in batch.pictures])
    return sample + deviation * noise.draw(*sample.shape[1:]).to(sample.device)


def blank_first_frame(spec: Spec, vae: Mapping[str, Any], device: torch.device) -> tuple[Spec, Tensors]:
    """An image-to-video request and its encoded picture. Every task with inputs runs the same graphs."""
    shape = 1, vae["latent_channels"], 1, *latent_shape(spec, vae)[1:]
    picture = {encoded_name(spec, 0, "mean"): torch.zeros(shape, device=device)}
    return replace(spec, task="i2v", conditions=(Condition("image"),)), picture


def shifted_schedule(
    config: Mapping[str, Any], spec: Spec, tokens: int, device: torch.device, sigmas: Sequence[float] | None
) -> Any:
    """A scheduler with dynamic shifting. It uses the request's schedule, else `sigmas`, else a linear one."""
    scheduler = make_scheduler(config, spec)
    line = (
        scheduler.config[key]
        for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
    )
    scheduler.set_timesteps(
        **custom_schedule(spec) or {"sigmas": sigmas or np.linspace(1, 1 / spec.steps, spec.steps)},
        mu=calculate_shift(tokens, *line) if scheduler.config.use_dynamic_shifting else None,
        device=device,
    )
    scheduler.set_begin_index(0)
    return scheduler


def to_tokens(video: torch.Tensor) -> torch.Tensor:
    return video.flatten(2).transpose(1, 2).contiguous()
