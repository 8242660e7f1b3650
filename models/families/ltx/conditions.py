"""LTX-Video's latents under keyframes, an overlap or a video, as LTXConditionPipeline arranges them."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.utils.torch_utils import randn_tensor

from models.families.ltx.latents import VideoLatents, latent_shape, sample_input, to_tokens
from models.families.ltx.tasks import conditions_of
from models.families.protocol import Batch
from models.sampling.noise import Noise

_EPSILON = 1e-6


class ConditionedLatents(VideoLatents):
    """What is given for frame 0 takes the place of the clip's first tokens. Other keyframes go before them.

    A token of strength s waits at the noise level 1 - s, and is denoised once the schedule has got there.
    """

    def __init__(
        self,
        batch: Batch,
        vae: Mapping[str, Any],
        device: torch.device,
        noise: Noise,
        source: torch.Tensor | None,
        level: torch.Tensor | None,
    ) -> None:
        """With a noise `level`, the clip starts from `source` or else from the request's video."""
        shape, conditions = latent_shape(batch.spec, vae), conditions_of(batch.spec)
        if source is None and batch.spec.task == "v2v":
            source = sample_input(batch, 0, noise)
        clip = noise.draw(vae["latent_channels"], *shape).to(device)
        if source is not None and level is not None:
            clip = level * clip + (1 - level) * source
        self.keyframes: list[int] = []  # the frame of each picture that goes before the clip
        pictures: list[torch.Tensor] = []
        strengths: list[float] = []  # of each picture
        opening: list[float] = []  # the strength of each of the clip's first latent frames
        for index, condition in enumerate(conditions):
            if condition.role == "video":
                continue
            given = sample_input(batch, index, noise)
            if condition.frame == 0:
                opening = [condition.strength] * given.shape[2]
                clip[:, :, : len(opening)].lerp_(given, condition.strength)
            else:
                pictures.append(noise.draw(*given.shape[1:]).to(device).lerp(given, condition.strength))
                strengths.append(condition.strength)
                self.keyframes.append(condition.frame)
        area = shape[1] * shape[2]
        super().__init__(shape, to_tokens(torch.cat([*pictures, clip], dim=2)), len(pictures) * area)
        self._given = self.latents[:, : len(strengths + opening) * area].clone()
        mask = torch.tensor(strengths + opening + [0.0] * (shape[0] - len(opening)), device=device)
        self._mask = mask.repeat_interleave(area) if strengths or opening else None

    def token_timesteps(self, timestep: torch.Tensor) -> torch.Tensor | None:
        return None if self._mask is None else torch.minimum(timestep, (1 - self._mask) * 1000)

    def disturb(self, timestep: torch.Tensor, scale: float, noise: Noise) -> None:
        """Fresh noise on the tokens of full strength keeps the clip from freezing."""
        if self._mask is None or not scale:
            return
        count = self._given.shape[1]
        fresh = randn_tensor(self.latents.shape, noise.generators, self.latents.device)[:, :count]
        noisy = self._given + scale * fresh * (timestep / 1000) ** 2
        held = torch.where(self._mask[:count, None] > 1 - _EPSILON, noisy, self.latents[:, :count])
        self.latents = torch.cat([held, self.latents[:, count:]], dim=1)

    def step(self, scheduler: Any, flow: torch.Tensor, timestep: torch.Tensor, noise: Noise) -> None:
        times = self.token_timesteps(timestep)
        moved = scheduler.step(
            -flow,  # with per-token times, the scheduler's step has the opposite sign
            timestep,
            self.latents,
            generator=noise.generators,
            per_token_timesteps=(timestep[None] if times is None else times).expand(len(flow), -1),
        ).prev_sample
        if self._mask is not None:
            moved = torch.where(timestep / 1000 - _EPSILON < 1 - self._mask[:, None], moved, self.latents)
        self.latents = moved

    def save_state(self) -> dict[str, Any]:
        # A second stage draws these in the middle of the run, so starting again does not bring them back.
        return super().save_state() | ({} if self._mask is None else {"given": self._given})

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        if self._mask is not None:
            self._given = state["given"]
