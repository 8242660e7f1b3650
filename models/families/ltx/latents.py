"""The video latents and the sigma schedule, which the samplers of LTX-Video and LTX-2 share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.ltx.pipeline_ltx import calculate_shift

from models.families.ltx.config import strides
from models.families.protocol import Batch
from models.parallel.tokens import TokenSplit
from models.sampling.schedulers import custom_schedule, make_scheduler, scheduler_step
from models.spec import Spec


class VideoLatents:
    """`latents` are [batch, tokens, channels]. With an input picture, its tokens come first."""

    def __init__(
        self, batch: Batch, vae: Mapping[str, Any], device: torch.device, *, noise_first: bool = False
    ) -> None:
        spec, (time, space) = batch.spec, strides(vae)
        self._batch, self._device = batch, device
        self.shape = (spec.num_frames - 1) // time + 1, spec.height // space, spec.width // space
        self.picture_tokens = self.shape[1] * self.shape[2] if batch.pictures else 0
        self.picture = None if noise_first else self._sample_picture()
        self.latents = _to_tokens(batch.noise.draw(vae["latent_channels"], *self.shape).to(device))
        if noise_first:
            self.picture = self._sample_picture()
        if self.picture is not None:
            self.latents[:, : self.picture_tokens] = self.picture

    def timesteps(self, timestep: torch.Tensor, rows: int, split: TokenSplit) -> torch.Tensor:
        """The timestep of each of this rank's tokens, 0 for the picture's. With no picture, one per item."""
        if not self.picture_tokens:
            return timestep.expand(rows)
        times = timestep.repeat(rows, self.latents.shape[1])
        times[:, : self.picture_tokens] = 0
        return split.take(times)

    def step(self, scheduler: Any, flow: torch.Tensor, timestep: torch.Tensor) -> None:
        picture_tokens = self.picture_tokens
        self.update(
            scheduler_step(
                scheduler,
                flow[:, picture_tokens:],
                timestep,
                self.latents[:, picture_tokens:],
                self._batch.noise,
            )
        )

    def update(self, denoised: torch.Tensor) -> None:
        """Replaces every token but the picture's."""
        self.latents = torch.cat([self.latents[:, : self.picture_tokens], denoised], dim=1)

    def video(self) -> torch.Tensor:
        return self.latents.transpose(1, 2).unflatten(2, self.shape)

    def _sample_picture(self) -> torch.Tensor | None:
        """The VAE stage sends the posterior, because the pipelines differ in when they draw from it."""
        pictures = self._batch.pictures
        if not pictures:
            return None
        sample = torch.cat([picture["mean"] for picture in pictures])
        if "std" in pictures[0]:
            std = torch.cat([picture["std"] for picture in pictures])
            sample = sample + std * self._batch.noise.draw(*sample.shape[1:]).to(self._device)
        return _to_tokens(sample)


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


def _to_tokens(video: torch.Tensor) -> torch.Tensor:
    return video.flatten(2).transpose(1, 2).contiguous()
