"""LTX-Video's denoiser, with one sampler for 0.9.0 and one for 0.9.5 and later."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers.pipelines.ltx.pipeline_ltx import rescale_noise_cfg
from diffusers.pipelines.ltx.pipeline_ltx_condition import linear_quadratic_schedule
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from models.families.common.warm_up import run_blank
from models.families.ltx.attention import VideoSequenceParallel
from models.families.ltx.conditions import ConditionedLatents
from models.families.ltx.config import on_distilled_schedule, strides, without_size_shift
from models.families.ltx.latents import (
    FirstFrameLatents,
    VideoLatents,
    blank_first_frame,
    latent_shape,
    shifted_schedule,
)
from models.families.ltx.tasks import steps_at_strength
from models.families.ltx.two_stage import Refinement, TwoStageSampler, first_stage_of
from models.families.ltx.upsampler import Upsampler
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.optimize.attention import Attention
from models.sampling.guidance import apply_cfg, cfg_branches, embeddings_for, forward_groups
from models.sampling.host_syncs import without_host_syncs
from models.sampling.noise import Noise
from models.sampling.schedulers import custom_schedule, load_scheduler_state, make_scheduler, scheduler_state
from models.spec import Spec
from models.tensors import Tensors

DISTILLED_TIMESTEPS = (1000, 993, 987, 981, 975, 909, 725, 0.03)
# The model cards' second stages. The distilled one also lists a step at 0, which would change nothing.
SECOND_STAGE: dict[str, Any] = {"steps": 10, "strength": 0.4, "timesteps": None, "sigmas": None}
DISTILLED_SECOND_STAGE = SECOND_STAGE | {"steps": 4, "strength": 0.75, "timesteps": (1000, 909, 725, 421)}


class LtxDenoiser(DenoiseStage):
    def __init__(
        self, loader: Loader, options: Mapping[str, Any], conditioned: bool, upsampler: Checkpoint | None
    ) -> None:
        self.transformer = loader.model("transformer")
        self.parallel = VideoSequenceParallel(self.transformer, Attention(loader))
        self._upsampler = Upsampler(loader, upsampler, options) if upsampler else None
        self.vae = loader.checkpoint.config("vae")
        self.scheduler = loader.checkpoint.config("scheduler")
        self.options, self.conditioned = options, conditioned
        self.device, self.dtype = loader.device, loader.dtype
        self.may_compile = loader.options.compile is not False

    def warm_up(self, spec: Spec) -> None:
        rows = torch.zeros(8, self.transformer.config.caption_channels, device=self.device)
        text = {"text": rows, "mask": torch.ones(len(rows), dtype=torch.bool, device=self.device)}
        spec = replace(spec, two_stage=None)
        run_blank(self, spec, text)
        spec, picture = blank_first_frame(spec, self.vae, self.device)
        run_blank(self, spec, text, picture)

    def start(self, batch: Batch) -> Sampler:
        if not self.conditioned:
            return LtxSampler(self, batch)
        if not (batch.spec.two_stage and self._upsampler):
            return ConditionSampler(self, batch)
        recipe = DISTILLED_SECOND_STAGE if self.options["distilled"] else SECOND_STAGE
        second = replace(batch, specs=[replace(spec, **recipe) for spec in batch.specs])
        refinement = Refinement(
            steps_at_strength(second.spec), self._upsampler, partial(ConditionSampler, self, second)
        )
        return TwoStageSampler(batch, ConditionSampler(self, first_stage_of(batch)), refinement)


class LtxSampler(Sampler):
    """Follows LTXPipeline and LTXImageToVideoPipeline."""

    def __init__(self, model: LtxDenoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        self._scheduler = self._schedule(on_distilled_schedule(model.options, batch.spec))
        self._skipped = batch.spec.steps - steps_at_strength(batch.spec)
        self._timesteps = self._scheduler.timesteps[self._skipped :]
        self._video = self._starting_latents()
        self.steps, self.latents = len(self._timesteps), self._video.latents
        _, height, width = self._video.shape
        rows, columns = (self._count(size) * strides(model.vae)[1] for size in (height, width))
        axes = torch.meshgrid(self._seconds(), rows, columns, indexing="ij")
        self._positions = torch.stack(axes).flatten(1)[None]
        self._texts: dict[tuple[str, ...], tuple[torch.Tensor, torch.Tensor | None]] = {}

    def branches(self, step: int) -> Sequence[str]:
        return cfg_branches(self._batch)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        groups = forward_groups(branches, self.latents.shape[:2].numel())
        return [{"flow": flow} for group in groups for flow in self._forward(step, group)]

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        flows = {branch: tensors["flow"].float() for branch, tensors in predictions.items()}
        flow = apply_cfg(flows, self._batch.spec.guidance_scale)
        if "uncond" in flows and (rescale := self._model.options["guidance_rescale"]):
            flow = rescale_noise_cfg(flow, flows["cond"], rescale)
        self._video.step(self._scheduler, flow, self._timesteps[step], self._batch.noise)
        self.latents = self._video.latents

    def result(self) -> Tensors:
        return {"video": self._video.video()}

    def preview_frames(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._video.preview_frames()

    def save_state(self) -> dict[str, Any]:
        return self._video.save_state() | {"scheduler": scheduler_state(self._scheduler)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._video.load_state(state)
        self.latents = self._video.latents
        load_scheduler_state(self._scheduler, state["scheduler"])

    def _schedule(self, distilled: bool) -> Any:
        model, sigmas = self._model, [t / 1000 for t in DISTILLED_TIMESTEPS] if distilled else None
        tokens = math.prod(latent_shape(self._batch.spec, model.vae))
        return shifted_schedule(model.scheduler, self._batch.spec, tokens, model.device, sigmas)

    def _starting_latents(self) -> VideoLatents:
        return FirstFrameLatents(self._batch, self._model.vae, self._model.device)

    def _seconds(self) -> torch.Tensor:
        """The time of each latent frame."""
        # Rotary angles reach 15,000 radians, so rounding matters: keep diffusers' order of operations.
        return self._count(self._video.shape[0]) * (strides(self._model.vae)[0] / self._batch.spec.fps)

    def _count(self, size: int) -> torch.Tensor:
        return torch.arange(size, dtype=torch.float32, device=self._model.device)

    def _forward(self, step: int, branches: tuple[str, ...]) -> Sequence[torch.Tensor]:
        model, state = self._model, self._video
        split = model.parallel.begin(state.latents.shape[1])
        x = torch.cat([split.take(state.latents).to(model.dtype)] * len(branches))
        text, mask = self._text(branches)
        times = state.timesteps(self._timesteps[step], len(x), split)
        positions = split.take(self._positions, dim=2)
        flow = model.transformer(x, text, times, mask, video_coords=positions, return_dict=False)[0]
        return split.gather(flow).chunk(len(branches))

    def _text(self, branches: tuple[str, ...]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The embeddings without their padding, which is masked anyway. Equal lengths need no mask."""
        if branches not in self._texts:
            items = embeddings_for(self._batch, branches)
            kept = [item["mask"] if item["mask"].any() else ~item["mask"] for item in items]
            text, mask = (
                pad_sequence([item[name][keep] for item, keep in zip(items, kept, strict=True)], True)
                for name in ("text", "mask")
            )
            if self._model.may_compile and mask.all():  # no mask, or a single key, would need other graphs
                text, mask = pad(text, (0, 0, 0, 1)), pad(mask, (0, 1))
            self._texts[branches] = text.to(self._model.dtype), None if mask.all() else mask
        return self._texts[branches]


class ConditionSampler(LtxSampler):
    """Follows LTXConditionPipeline."""

    _video: ConditionedLatents
    _disturbed_step: int | None = None

    def __init__(
        self, model: LtxDenoiser, batch: Batch, source: Tensors | None = None, noise: Noise | None = None
    ) -> None:
        """A second stage is given the first one's upsampled result, and the `noise` to start with."""
        self._source, self._first_noise = source["video"] if source else None, noise or batch.noise
        super().__init__(model, batch)
        self._source = None  # it is as large as the latents

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        self._disturb(step)
        return super().predict(step, branches)

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        self._disturb(step)  # a skipped step draws its noise too, or later draws would depend on the skipping
        super().advance(step, predictions)

    def _disturb(self, step: int) -> None:
        if self._disturbed_step != step:
            self._disturbed_step, scale = step, self._model.options["image_cond_noise_scale"]
            with without_host_syncs(self._model.device):
                self._video.disturb(self._timesteps[step], scale, self._batch.noise)

    def _schedule(self, distilled: bool) -> Any:
        spec = self._batch.spec
        times = DISTILLED_TIMESTEPS if distilled else (linear_quadratic_schedule(spec.steps) * 1000).tolist()
        timesteps = torch.tensor(times, dtype=torch.float32).numpy()
        scheduler = make_scheduler(without_size_shift(self._model.scheduler), spec)
        usual = {"timesteps": timesteps, "sigmas": timesteps / scheduler.config.num_train_timesteps}
        scheduler.set_timesteps(**custom_schedule(spec) or usual, device=self._model.device)
        scheduler.set_begin_index(0)
        return scheduler

    def _starting_latents(self) -> VideoLatents:
        model, skipped = self._model, self._skipped
        level = self._scheduler.sigmas[skipped] if skipped else None
        return ConditionedLatents(
            self._batch, model.vae, model.device, self._first_noise, self._source, level
        )

    def _seconds(self) -> torch.Tensor:
        """When each keyframe and latent frame starts. Only the first latent frame holds a single frame."""
        stride = strides(self._model.vae)[0]
        starts = (self._count(self._video.shape[0]) * stride + 1 - stride).clamp(min=0)
        return torch.cat([starts.new_tensor(self._video.keyframes), starts]) * (1 / self._batch.spec.fps)
