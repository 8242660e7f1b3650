"""LTX-2's sampling: video and sound together, under up to four guidance branches.

Beside "cond" and "uncond", "perturbed" skips self-attention in some blocks, and "isolated" keeps video and
sound from attending to each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_ltx2_audio import LATENT_DOWNSAMPLE_FACTOR
from diffusers.pipelines.ltx.pipeline_ltx import rescale_noise_cfg
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

from models.families.ltx.attention import VideoSequenceParallel
from models.families.ltx.config import on_distilled_schedule
from models.families.ltx.latents import VideoLatents, shifted_schedule
from models.families.ltx2 import STG_BLOCKS
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.loading.loader import Loader
from models.optimize.attention import Attention
from models.sampling.guidance import cfg_branches, embeddings_for, forward_groups
from models.sampling.schedulers import load_scheduler_state, scheduler_state, scheduler_step
from models.spec import Spec
from models.tensors import Tensors


@dataclass(frozen=True)
class Guidance:
    """The guidance settings of one modality, video or audio."""

    weights: Mapping[str, float]  # how far to move away from each branch's prediction
    rescale: float

    @classmethod
    def of(cls, spec: Spec, options: Mapping[str, Any], prefix: str) -> "Guidance":
        settings = {**vars(spec), **options}

        def value(name: str) -> float:  # as in the stock pipeline, an audio value of 0 means the video's
            return settings.get(prefix + name) or settings.get(name) or 0.0

        weights = {
            "uncond": value("guidance_scale") - 1,
            "perturbed": value("stg_scale") if options.get(STG_BLOCKS) else 0.0,
            "isolated": value("modality_scale") - 1,
        }
        return cls(weights, value("guidance_rescale"))

    def flow(self, latents: torch.Tensor, sigma: torch.Tensor, flows: Tensors) -> torch.Tensor:
        """The guided flow. Guidance applies to the predicted clean latents (x0), which `rescale` needs."""
        clean = {branch: latents - flow.float() * sigma for branch, flow in flows.items()}
        guided = cond = clean["cond"]
        for branch, weight in self.weights.items():
            if branch in clean:
                guided = guided + weight * (cond - clean[branch])
        if self.rescale:
            guided = rescale_noise_cfg(guided, cond, self.rescale)
        return (latents - guided) / sigma


class Ltx2Denoiser(DenoiseStage):
    def __init__(self, loader: Loader, options: Mapping[str, Any]) -> None:
        self.transformer = loader.model("transformer")
        self.parallel = VideoSequenceParallel(self.transformer, Attention(loader))
        self.vae, self.audio_vae, self.scheduler = map(
            loader.checkpoint.config, ("vae", "audio_vae", "scheduler")
        )
        self.options, self.device, self.dtype = options, loader.device, loader.dtype

    def start(self, batch: Batch) -> Sampler:
        return Ltx2Sampler(self, batch)


class Ltx2Sampler(Sampler):
    def __init__(self, model: Ltx2Denoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        spec = batch.spec
        self._video = VideoLatents(batch, model.vae, model.device)
        self.latents = self._video.latents
        self._sound = _draw_sound(batch, model.audio_vae).to(model.device)
        sigmas = DISTILLED_SIGMA_VALUES if on_distilled_schedule(model.options, spec) else None
        self._scheduler, self._sound_scheduler = (
            shifted_schedule(model.scheduler, spec, self.latents.shape[1], model.device, sigmas)
            for _ in range(2)
        )
        self.steps = len(self._scheduler.timesteps)
        self._guidance = [Guidance.of(spec, model.options, prefix) for prefix in ("", "audio_")]

    def branches(self, step: int) -> Sequence[str]:
        extra = [b for b in ("perturbed", "isolated") if any(g.weights[b] for g in self._guidance)]
        return (*cfg_branches(self._batch), *extra)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        # Only the branches that differ in text alone can share a forward pass.
        texts = [branch for branch in branches if branch in ("cond", "uncond")]
        groups = forward_groups(texts, self.latents.shape[:2].numel()) if texts else []
        groups += [(branch,) for branch in branches if branch not in texts]
        found = {b: p for group in groups for b, p in zip(group, self._forward(step, group), strict=True)}
        return [found[branch] for branch in branches]

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        sigma, timestep = self._scheduler.sigmas[step], self._scheduler.timesteps[step]
        video, sound = self._guidance
        flow = video.flow(self.latents, sigma, {b: p["video"] for b, p in predictions.items()})
        self._video.step(self._scheduler, flow, timestep)
        self.latents = self._video.latents
        flow = sound.flow(self._sound, sigma, {b: p["audio"] for b, p in predictions.items()})
        self._sound = scheduler_step(self._sound_scheduler, flow, timestep, self._sound, self._batch.noise)

    def result(self) -> Tensors:
        return {"video": self._video.video(), "audio": self._sound}

    def save_state(self) -> dict[str, Any]:
        return {
            "latents": self.latents,
            "scheduler": scheduler_state(self._scheduler),
            "sound": self._sound,
            "sound_scheduler": scheduler_state(self._sound_scheduler),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.latents = self._video.latents = state["latents"]
        self._sound = state["sound"]
        load_scheduler_state(self._scheduler, state["scheduler"])
        load_scheduler_state(self._sound_scheduler, state["sound_scheduler"])

    def _forward(self, step: int, branches: tuple[str, ...]) -> list[Tensors]:
        model, state, copies = self._model, self._video, len(branches)
        split = model.parallel.begin(state.latents.shape[1])
        rows, timestep = len(state.latents) * copies, self._scheduler.timesteps[step]
        texts = embeddings_for(self._batch, branches)
        positions = model.transformer.rope.prepare_video_coords(
            rows, *state.shape, model.device, fps=self._batch.spec.fps
        )
        video, audio = model.transformer(
            torch.cat([split.take(state.latents).to(model.dtype)] * copies),
            torch.cat([self._sound.to(model.dtype)] * copies),
            torch.stack([text["video"] for text in texts]).to(model.dtype),
            torch.stack([text["audio"] for text in texts]).to(model.dtype),
            timestep=state.timesteps(timestep, rows, split),
            audio_timestep=timestep.expand(rows),
            sigma=timestep.expand(rows),
            video_coords=split.take(positions, dim=2),
            audio_num_frames=self._sound.shape[1],
            isolate_modalities="isolated" in branches,
            spatio_temporal_guidance_blocks=model.options[STG_BLOCKS] if "perturbed" in branches else None,
            use_cross_timestep=model.options["use_cross_timestep"],
            return_dict=False,
        )
        pairs = zip(split.gather(video).chunk(copies), audio.chunk(copies), strict=True)
        return [{"video": video, "audio": audio} for video, audio in pairs]


def _draw_sound(batch: Batch, vae: Mapping[str, Any]) -> torch.Tensor:
    """[batch, time, channels x mel bins]. Drawn with `audio` off too, because the video depends on it."""
    per_second = vae["sample_rate"] / vae["mel_hop_length"] / LATENT_DOWNSAMPLE_FACTOR
    tokens = max(1, round(batch.spec.num_frames / batch.spec.fps * per_second))
    noise = batch.noise.draw(vae["latent_channels"], tokens, vae["mel_bins"] // LATENT_DOWNSAMPLE_FACTOR)
    return noise.transpose(1, 2).flatten(2)
