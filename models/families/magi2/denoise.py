"""MAGI-2's denoiser stage. Video and audio share the timesteps; each has its own solver and CFG scale."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler

from models.families.magi2 import sinks
from models.families.magi2.config import SPATIAL_COMPRESSION, Magi2Config
from models.families.magi2.sequence import BranchInputs
from models.families.magi2.transformer import Magi2Transformer
from models.families.magi2.weights import load_transformer
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.loading.loader import Loader
from models.sampling.guidance import apply_cfg, cfg_branches
from models.sampling.schedulers import load_scheduler_state, scheduler_state
from models.tensors import Tensors


class Magi2Denoiser(DenoiseStage):
    def __init__(self, loader: Loader, config: Magi2Config) -> None:
        sinks.check_backend(loader.options.attention, config.arch.head_dim, loader.device, loader.dtype)
        self.transformer = loader.adopt("transformer", load_transformer(loader, config.arch))
        loader.mapped.add("transformer")
        self._config, self._device = config, loader.device

    def start(self, batch: Batch) -> Sampler:
        config, spec = self._config, batch.spec
        grid = config.video_latents, spec.height // SPATIAL_COMPRESSION, spec.width // SPATIAL_COMPRESSION
        video = batch.noise.draw(config.arch.video_in_channels, *grid).to(self._device)
        audio = batch.noise.draw(config.audio_latents, config.arch.audio_in_channels).to(self._device)
        return Magi2Sampler(self.transformer, batch, {"video": video, "audio": audio})


class Magi2Sampler(Sampler):
    def __init__(self, transformer: Magi2Transformer, batch: Batch, noise: Tensors) -> None:
        spec = batch.spec
        self.steps, self.latents = spec.steps, noise["video"]
        self._transformer, self._batch, self._latents = transformer, batch, noise
        self._scales = {"video": spec.guidance_scale, "audio": spec.audio_guidance_scale}
        self._solvers = {name: make_solver(spec.steps, spec.flow_shift or 1.0) for name in noise}
        self._timesteps: list[int] = self._solvers["video"].timesteps.tolist()

    def branches(self, step: int) -> Sequence[str]:
        return cfg_branches(self._batch)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        """Runs an item's CFG branches in one pass, so that offloaded layers are loaded once for both."""
        by_item = [
            self._transformer([self._sample(step, item, branch) for branch in branches])
            for item in range(len(self.latents))
        ]
        return [
            {name: torch.stack([item[name] for item in items]) for name in self._latents}
            for items in zip(*by_item, strict=True)
        ]

    def guided(self, predictions: Mapping[str, Tensors]) -> Tensors:
        return {
            name: apply_cfg({branch: both[name] for branch, both in predictions.items()}, scale)
            for name, scale in self._scales.items()
        }

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        self._latents = {
            name: self._solvers[name].step(velocity, self._timesteps[step], self._latents[name]).prev_sample
            for name, velocity in self.guided(predictions).items()
        }
        self.latents = self._latents["video"]

    def result(self) -> Tensors:
        return self._latents

    def save_state(self) -> dict[str, Any]:
        return {
            "latents": self._latents,
            "solvers": {name: scheduler_state(solver) for name, solver in self._solvers.items()},
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._latents = state["latents"]
        self.latents = self._latents["video"]
        for name, solver in self._solvers.items():
            load_scheduler_state(solver, state["solvers"][name])

    def _sample(self, step: int, item: int, branch: str) -> BranchInputs:
        batch, prompt = self._batch, self._batch.prompts[item]
        return BranchInputs(
            self._latents["video"][item],
            self._latents["audio"][item],
            (batch.negatives[item] if branch == "uncond" else prompt)["text"],
            self._timesteps[step],
            batch.pictures[item]["image"][0] if batch.pictures else None,
            prompt.get("figure"),  # both branches use the positive prompt's figure token
        )


def make_solver(steps: int, shift: float) -> Any:
    solver = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )
    # Pass the sigmas explicitly: from a step count alone, diffusers would compute different ones.
    solver.set_timesteps(sigmas=np.linspace(float(np.float32(0.999)), 0, steps + 1)[:-1])
    # Long schedules repeat their first timestep, so the solver cannot find its index by value.
    solver.set_begin_index(0)
    return solver
