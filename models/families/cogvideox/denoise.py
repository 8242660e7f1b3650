"""CogVideoX's denoiser and sampler. Its latents are [batch, frames, channels, height, width]."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers import CogVideoXDPMScheduler
from torch.nn.functional import pad

from models.families.cogvideox import strides
from models.families.cogvideox.transformer import CogVideoXTransformer
from models.families.common.video_to_video import skipped_steps
from models.families.common.warm_up import run_blank
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.loading.loader import Loader
from models.optimize.attention import Attention
from models.sampling.guidance import apply_cfg, cfg_branches, embeddings_for, forward_groups
from models.sampling.schedulers import load_scheduler_state, make_scheduler, scheduler_state, scheduler_step
from models.spec import Spec
from models.tensors import Tensors


class CogVideoXDenoiser(DenoiseStage):
    def __init__(self, loader: Loader, dynamic_cfg: bool) -> None:
        self.transformer = CogVideoXTransformer(loader.model("transformer"), Attention(loader))
        self.vae = loader.checkpoint.config("vae")
        self.scheduler = loader.checkpoint.config("scheduler")
        self.dynamic_cfg, self.device, self.dtype = dynamic_cfg, loader.device, loader.dtype

    def start(self, batch: Batch) -> Sampler:
        return CogVideoXSampler(self, batch)

    def warm_up(self, spec: Spec) -> None:
        config, space = self.transformer.config, strides(self.vae)[1]
        text = {"text": torch.zeros(config.max_text_seq_length, config.text_embed_dim, device=self.device)}
        shape = 1, self.vae["latent_channels"], 1, spec.height // space, spec.width // space
        picture = {"latents": torch.zeros(shape, device=self.device)} if spec.task == "i2v" else None
        run_blank(self, spec, text, picture)


class CogVideoXSampler(Sampler):
    def __init__(self, model: CogVideoXDenoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        spec, (time, space) = batch.spec, strides(model.vae)
        self._scheduler = make_scheduler(model.scheduler, spec)
        self._scheduler.set_timesteps(spec.steps)  # on the host, where the scheduler uses them as indices
        self._timesteps = self._scheduler.timesteps[skipped_steps(spec) if spec.task == "v2v" else 0 :]
        self._device_timesteps = self._timesteps.to(model.device)
        self.steps = len(self._timesteps)
        frames = (spec.num_frames - 1) // time + 1
        self._extra = -frames % (
            model.transformer.config.patch_size_t or 1
        )  # 1.5 needs whole temporal patches
        frames += self._extra
        noise = batch.noise.draw(
            frames, model.vae["latent_channels"], spec.height // space, spec.width // space
        )
        latents, self._picture = noise.to(model.device), None
        if spec.task == "v2v":
            source = torch.cat([video["source"] for video in batch.pictures]).transpose(1, 2)
            source = torch.cat([*[source[:, :1]] * self._extra, source], dim=1)  # `result` drops the copies
            latents = self._scheduler.add_noise(source, latents, self._timesteps[:1])
        elif batch.pictures:
            first = torch.cat([picture["latents"] for picture in batch.pictures]).transpose(1, 2)
            self._picture = pad(first, (0, 0, 0, 0, 0, 0, 0, frames - 1))
        self.latents = latents * self._scheduler.init_noise_sigma
        self._rotary = model.transformer.rotary(self.latents)
        self._previous_x0: torch.Tensor | None = None

    def branches(self, step: int) -> Sequence[str]:
        return cfg_branches(self._batch)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        tokens = len(self.latents) * math.prod(self._model.transformer.token_grid(self.latents))
        return [{"v": v} for group in forward_groups(branches, tokens) for v in self._forward(step, group)]

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        scheduler, noise = self._scheduler, self._batch.noise
        timestep = self._timesteps[step]
        v = apply_cfg({branch: p["v"].float() for branch, p in predictions.items()}, self._scale(timestep))
        if isinstance(scheduler, CogVideoXDPMScheduler):  # a multistep solver that keeps no state itself
            before = self._timesteps[step - 1] if step else None
            self.latents, self._previous_x0 = scheduler.step(
                v, self._previous_x0, timestep, before, self.latents, generator=noise.generators
            )
        else:
            self.latents = scheduler_step(scheduler, v, timestep, self.latents, noise)

    def result(self) -> Tensors:
        return {"video": self.latents[:, self._extra :].transpose(1, 2)}

    def save_state(self) -> dict[str, Any]:
        return {
            "latents": self.latents,
            "scheduler": scheduler_state(self._scheduler),
            "previous_x0": self._previous_x0,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.latents, self._previous_x0 = state["latents"], state["previous_x0"]
        load_scheduler_state(self._scheduler, state["scheduler"])

    def _scale(self, timestep: torch.Tensor) -> float | None:
        scale, steps = self._batch.spec.guidance_scale, self.steps
        if not (self._model.dynamic_cfg and scale):
            return scale
        # The reference puts the timestep, 0 to 999, where one would expect the step's index.
        return 1 + scale * (1 - math.cos(math.pi * ((steps - timestep.item()) / steps) ** 5.0)) / 2

    def _forward(self, step: int, branches: tuple[str, ...]) -> Sequence[torch.Tensor]:
        model, timestep = self._model, self._device_timesteps[step]
        x = self._scheduler.scale_model_input(self.latents, timestep)
        if self._picture is not None:
            x = torch.cat([x, self._picture], dim=2)
        x = torch.cat([x.to(model.dtype)] * len(branches))
        text = torch.stack([item["text"] for item in embeddings_for(self._batch, branches)]).to(model.dtype)
        return model.transformer(x, text, timestep.expand(len(x)), self._rotary).chunk(len(branches))
