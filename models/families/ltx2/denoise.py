"""LTX-2's sampling: video and sound together, under up to four guidance branches.

Beside "cond" and "uncond", "perturbed" skips self-attention in some blocks, and "isolated" keeps video and
sound from attending to each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_ltx2_audio import LATENT_DOWNSAMPLE_FACTOR
from diffusers.pipelines.ltx.pipeline_ltx import rescale_noise_cfg
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES, STAGE_2_DISTILLED_SIGMA_VALUES

from models.errors import SetupError
from models.families.common.warm_up import run_blank
from models.families.ltx.attention import VideoSequenceParallel
from models.families.ltx.config import on_distilled_schedule
from models.families.ltx.latents import blank_first_frame, shifted_schedule
from models.families.ltx.two_stage import Refinement, TwoStageSampler, first_stage_of
from models.families.ltx.upsampler import Upsampler
from models.families.ltx2 import STAGE_2_LORA, STG_BLOCKS
from models.families.ltx2.conditions import BlendedLatents, Ltx2Latents, PlainLatents
from models.families.ltx2.keyframes import uses_condition_pipeline
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.optimize.attention import Attention
from models.sampling.guidance import cfg_branches, embeddings_for, forward_groups
from models.sampling.noise import Noise
from models.sampling.schedulers import load_scheduler_state, scheduler_state, scheduler_step
from models.spec import Spec
from models.tensors import Tensors

# The second stage runs on its sigmas as they are, whatever shifts the first stage's.
SECOND_STAGE: dict[str, Any] = {
    "sigmas": tuple(STAGE_2_DISTILLED_SIGMA_VALUES),
    "steps": len(STAGE_2_DISTILLED_SIGMA_VALUES),
    "timesteps": None,
    "flow_shift": None,
}
UNSHIFTED = {"use_dynamic_shifting": False, "shift": 1.0, "shift_terminal": None}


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

    def clean(self, latents: torch.Tensor, sigma: torch.Tensor, flows: Tensors) -> torch.Tensor:
        """The guided prediction of the clean latents (x0). Guidance applies to those, as `rescale` needs."""
        clean = {branch: latents - flow.float() * sigma for branch, flow in flows.items()}
        guided = cond = clean["cond"]
        for branch, weight in self.weights.items():
            if branch in clean:
                guided = guided + weight * (cond - clean[branch])
        return rescale_noise_cfg(guided, cond, self.rescale) if self.rescale else guided


UNGUIDED = Guidance({"uncond": 0.0, "perturbed": 0.0, "isolated": 0.0}, 0.0)


class Ltx2Denoiser(DenoiseStage):
    def __init__(self, loader: Loader, options: Mapping[str, Any], upsampler: Checkpoint | None) -> None:
        self._second_loras = _second_stage_loras(loader, options)
        self.transformer = loader.model("transformer")
        self.parallel = VideoSequenceParallel(self.transformer, Attention(loader))
        for block in self.transformer.transformer_blocks:
            block.register_forward_pre_hook(_with_plain_stg_flag, with_kwargs=True)
        self._upsampler = Upsampler(loader, upsampler, options) if upsampler else None
        self.vae, self.audio_vae, self.scheduler = map(
            loader.checkpoint.config, ("vae", "audio_vae", "scheduler")
        )
        self.options, self.device, self.dtype = options, loader.device, loader.dtype

    def start(self, batch: Batch) -> Sampler:
        if not (batch.spec.two_stage and self._upsampler):
            return self._first_stage(batch)
        second = replace(batch, specs=[replace(spec, **SECOND_STAGE) for spec in batch.specs], negatives=[])
        refinement = Refinement(
            second.spec.steps, self._upsampler, partial(self._second_stage, second), self._second_loras
        )
        return TwoStageSampler(batch, self._first_stage(first_stage_of(batch)), refinement)

    def warm_up(self, spec: Spec) -> None:
        config = self.transformer.config
        widths = {"video": config.cross_attention_dim, "audio": config.audio_cross_attention_dim}
        if config.use_prompt_embeddings:  # then the transformer projects them itself
            widths = dict.fromkeys(widths, config.caption_channels)
        length, spec = self.options["max_sequence_length"], replace(spec, two_stage=None)
        text = {name: torch.zeros(length, width, device=self.device) for name, width in widths.items()}
        run_blank(self, spec, text)
        spec, picture = blank_first_frame(spec, self.vae, self.device)
        run_blank(self, spec, text, picture)

    def _first_stage(self, batch: Batch) -> "Ltx2Sampler":
        spec, noise = batch.spec, batch.noise
        channels, tokens, bins = _sound_shape(spec, self.audio_vae)
        video: Ltx2Latents
        # The sound is drawn with `audio` off too, because the video depends on it.
        if uses_condition_pipeline(spec):
            level = spec.sigmas[0] if spec.sigmas else 1.0
            video = BlendedLatents(batch, self.vae, self.device, noise, None, level)
            sound = noise.draw(tokens, channels * bins)
        else:
            video = PlainLatents(batch, self.vae, self.device)
            sound = noise.draw(channels, tokens, bins).transpose(1, 2).flatten(2)
        guidance = [Guidance.of(spec, self.options, prefix) for prefix in ("", "audio_")]
        return Ltx2Sampler(self, batch, video, sound.to(self.device), self.scheduler, guidance)

    def _second_stage(self, batch: Batch, source: Tensors, noise: Noise) -> "Ltx2Sampler":
        level, sound = STAGE_2_DISTILLED_SIGMA_VALUES[0], source["audio"]
        video = BlendedLatents(batch, self.vae, self.device, noise, source["video"], level)
        sound = level * noise.draw(*sound.shape[1:]).to(self.device) + (1 - level) * sound
        return Ltx2Sampler(self, batch, video, sound, self.scheduler | UNSHIFTED, [UNGUIDED, UNGUIDED])


class Ltx2Sampler(Sampler):
    def __init__(
        self,
        model: Ltx2Denoiser,
        batch: Batch,
        video: Ltx2Latents,
        sound: torch.Tensor,
        scheduler: Mapping[str, Any],
        guidance: Sequence[Guidance],
    ) -> None:
        """`sound` is [batch, time, channels x mel bins]. `guidance` is the video's and then the sound's."""
        self._model, self._batch, self._guidance = model, batch, guidance
        self._video, self._sound, self.latents = video, sound, video.latents
        sigmas = DISTILLED_SIGMA_VALUES if on_distilled_schedule(model.options, batch.spec) else None
        self._scheduler, self._sound_scheduler = (
            shifted_schedule(scheduler, batch.spec, self.latents.shape[1], model.device, sigmas)
            for _ in range(2)
        )
        self.steps = len(self._scheduler.timesteps)
        positions = model.transformer.rope.prepare_video_coords(
            1, *video.shape, model.device, fps=batch.spec.fps
        )
        self._positions = video.with_keyframes(positions, batch.spec.fps)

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
        clean = video.clean(self.latents, sigma, {b: p["video"] for b, p in predictions.items()})
        flow = (self.latents - self._video.constrain(clean)) / sigma
        self._video.step(self._scheduler, flow, timestep, self._batch.noise)
        self.latents = self._video.latents
        clean = sound.clean(self._sound, sigma, {b: p["audio"] for b, p in predictions.items()})
        flow = (self._sound - clean) / sigma
        self._sound = scheduler_step(self._sound_scheduler, flow, timestep, self._sound, self._batch.noise)

    def result(self) -> Tensors:
        return {"video": self._video.video(), "audio": self._sound}

    def preview_frames(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._video.preview_frames()

    def save_state(self) -> dict[str, Any]:
        return {
            **self._video.save_state(),
            "scheduler": scheduler_state(self._scheduler),
            "sound": self._sound,
            "sound_scheduler": scheduler_state(self._sound_scheduler),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._video.load_state(state)
        self.latents, self._sound = self._video.latents, state["sound"]
        load_scheduler_state(self._scheduler, state["scheduler"])
        load_scheduler_state(self._sound_scheduler, state["sound_scheduler"])

    def _forward(self, step: int, branches: tuple[str, ...]) -> list[Tensors]:
        model, state, copies = self._model, self._video, len(branches)
        split = model.parallel.begin(state.latents.shape[1])
        rows, timestep = len(state.latents) * copies, self._scheduler.timesteps[step]
        texts = embeddings_for(self._batch, branches)
        video, audio = model.transformer(
            torch.cat([split.take(state.latents).to(model.dtype)] * copies),
            torch.cat([self._sound.to(model.dtype)] * copies),
            torch.stack([text["video"] for text in texts]).to(model.dtype),
            torch.stack([text["audio"] for text in texts]).to(model.dtype),
            timestep=state.timesteps(timestep, rows, split),
            audio_timestep=timestep.expand(rows),
            sigma=timestep.expand(rows),
            video_coords=split.take(self._positions, dim=2).expand(rows, -1, -1, -1),
            audio_num_frames=self._sound.shape[1],
            isolate_modalities="isolated" in branches,
            spatio_temporal_guidance_blocks=model.options[STG_BLOCKS] if "perturbed" in branches else None,
            use_cross_timestep=model.options["use_cross_timestep"],
            return_dict=False,
        )
        pairs = zip(split.gather(video).chunk(copies), audio.chunk(copies), strict=True)
        return [{"video": video, "audio": audio} for video, audio in pairs]


def _with_plain_stg_flag(_block: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """diffusers passes it as a CPU tensor, and branching on a tensor would break a compiled graph."""
    return args, kwargs | {"all_perturbed": bool(kwargs.get("all_perturbed")), "perturbation_mask": None}


def _sound_shape(spec: Spec, vae: Mapping[str, Any]) -> tuple[int, int, int]:
    """Its latents' channels, time and mel bins."""
    per_second = vae["sample_rate"] / vae["mel_hop_length"] / LATENT_DOWNSAMPLE_FACTOR
    tokens = max(1, round(spec.num_frames / spec.fps * per_second))
    return vae["latent_channels"], tokens, vae["mel_bins"] // LATENT_DOWNSAMPLE_FACTOR


def _second_stage_loras(loader: Loader, options: Mapping[str, Any]) -> dict[str, float]:
    if not (name := options.get(STAGE_2_LORA)):
        return {}
    valid = [each for each, lora in loader.options.loras.items() if not lora.merge]
    if name not in valid:
        raise SetupError(
            f"options: {STAGE_2_LORA} must name one of loras that is not merged, not {name!r}; "
            f"valid: {', '.join(valid) or 'none'}"
        )
    return {name: 1.0}
