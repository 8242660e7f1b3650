"""LTX-2's latents under keyframes or an overlap, as LTX2ConditionPipeline arranges them."""

from collections.abc import Mapping
from typing import Any

import torch

from models.families.ltx.config import strides
from models.families.ltx.latents import FirstFrameLatents, VideoLatents, latent_shape, sample_input, to_tokens
from models.families.ltx.tasks import conditions_of
from models.families.ltx2.keyframes import placed_at
from models.families.protocol import Batch
from models.sampling.noise import Noise


class Ltx2Latents(VideoLatents):
    """What LTX-2's sampler asks of its latents. Without keyframes, there is nothing to do."""

    def constrain(self, clean: torch.Tensor) -> torch.Tensor:
        """The predicted clean latents, drawn towards the inputs."""
        return clean

    def with_keyframes(self, positions: torch.Tensor, fps: float) -> torch.Tensor:
        """Adds the keyframes' positions to the clip's, which are [batch, axis, tokens, start and end]."""
        return positions


class PlainLatents(FirstFrameLatents, Ltx2Latents):
    """For LTX2Pipeline and LTX2ImageToVideoPipeline."""


class BlendedLatents(Ltx2Latents):
    """What is given for frame 0 takes the place of the clip's first tokens. Other keyframes follow the clip.

    A token of strength s has 1 - s of the noise, and s of its prediction is replaced by what was given.
    """

    def __init__(
        self,
        batch: Batch,
        vae: Mapping[str, Any],
        device: torch.device,
        noise: Noise,
        source: torch.Tensor | None,
        level: float,
    ) -> None:
        """The clip starts from `source`, or from zeros, with noise at `level`."""
        shape = latent_shape(batch.spec, vae)
        size = len(batch.specs), vae["latent_channels"], *shape
        frames = [torch.zeros(size, device=device) if source is None else source.clone()]
        strengths = [0.0] * shape[0]  # of each latent frame
        self._keyframes: list[int] = []
        for index, condition in enumerate(conditions_of(batch.spec)):
            given = sample_input(batch, index, noise)
            if condition.frame == 0:
                count = given.shape[2]
                frames[0][:, :, :count], strengths[:count] = given, [condition.strength] * count
            else:
                frames.append(given)
                strengths.append(condition.strength)
                self._keyframes.append(placed_at(condition.frame, strides(vae)[0]))
        given = to_tokens(torch.cat(frames, dim=2))
        mask = torch.tensor(strengths, device=device).repeat_interleave(shape[1] * shape[2])[:, None]
        share = (1 - mask) * level
        super().__init__(shape, noise.draw(*given.shape[1:]).to(device) * share + given * (1 - share))
        self._mask, self._given = mask, given * mask if batch.pictures else None

    def token_timesteps(self, timestep: torch.Tensor) -> torch.Tensor | None:
        return None if self._given is None else timestep * (1 - self._mask[:, 0])

    def constrain(self, clean: torch.Tensor) -> torch.Tensor:
        return clean if self._given is None else clean * (1 - self._mask) + self._given

    def with_keyframes(self, positions: torch.Tensor, fps: float) -> torch.Tensor:
        parts = [positions]
        for frame in self._keyframes:
            parts.append(positions[:, :, : self.shape[1] * self.shape[2]].clone())
            parts[-1][:, 0] = positions.new_tensor([frame, frame + 1]) / fps  # it lasts one frame
        return torch.cat(parts, dim=2)
