"""LTX-Video's denoiser, with one sampler for 0.9.0 and one for 0.9.5 and later."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers.pipelines.ltx.pipeline_ltx import rescale_noise_cfg
from diffusers.pipelines.ltx.pipeline_ltx_condition import linear_quadratic_schedule
from diffusers.utils.torch_utils import randn_tensor
from torch.nn.utils.rnn import pad_sequence

from models.families.ltx.attention import VideoSequenceParallel
from models.families.ltx.config import on_distilled_schedule, strides, without_size_shift
from models.families.ltx.latents import VideoLatents, shifted_schedule
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.loading.loader import Loader
from models.optimize.attention import Attention
from models.sampling.guidance import apply_cfg, cfg_branches, embeddings_for, forward_groups
from models.sampling.schedulers import custom_schedule, load_scheduler_state, make_scheduler, scheduler_state
from models.tensors import Tensors

DISTILLED_TIMESTEPS = (1000, 993, 987, 981, 975, 909, 725, 0.03)


class LtxDenoiser(DenoiseStage):
    def __init__(self, loader: Loader, options: Mapping[str, Any], conditioned: bool) -> None:
        self.transformer = loader.model("transformer")
        self.parallel = VideoSequenceParallel(self.transformer, Attention(loader))
        self.vae = loader.checkpoint.config("vae")
        self.scheduler = loader.checkpoint.config("scheduler")
        self.options, self.conditioned = options, conditioned
        self.device, self.dtype = loader.device, loader.dtype

    def start(self, batch: Batch) -> Sampler:
        return (ConditionSampler if self.conditioned else LtxSampler)(self, batch)


class LtxSampler(Sampler):
    """Follows LTXPipeline and LTXImageToVideoPipeline."""

    def __init__(self, model: LtxDenoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        self._video = VideoLatents(batch, model.vae, model.device, noise_first=model.conditioned)
        self._scheduler = self._schedule(on_distilled_schedule(model.options, batch.spec))
        self.steps = len(self._scheduler.timesteps)
        self.latents = self._video.latents
        axes = [torch.arange(size, dtype=torch.float32, device=model.device) for size in self._video.shape]
        frame, row, column = (axis.flatten() for axis in torch.meshgrid(axes, indexing="ij"))
        time, space = strides(model.vae)
        self._positions = torch.stack([self._seconds(frame, time), row * space, column * space])[None]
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
        self._step(flow, self._scheduler.timesteps[step])
        self.latents = self._video.latents

    def result(self) -> Tensors:
        return {"video": self._video.video()}

    def save_state(self) -> dict[str, Any]:
        return {"latents": self.latents, "scheduler": scheduler_state(self._scheduler)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.latents = self._video.latents = state["latents"]
        load_scheduler_state(self._scheduler, state["scheduler"])

    def _schedule(self, distilled: bool) -> Any:
        model, sigmas = self._model, [t / 1000 for t in DISTILLED_TIMESTEPS] if distilled else None
        tokens = self._video.latents.shape[1]
        return shifted_schedule(model.scheduler, self._batch.spec, tokens, model.device, sigmas)

    def _seconds(self, frame: torch.Tensor, stride: int) -> torch.Tensor:
        # Rotary angles reach 15,000 radians, so rounding matters: keep diffusers' order of operations.
        return frame * (stride / self._batch.spec.fps)

    def _step(self, flow: torch.Tensor, timestep: torch.Tensor) -> None:
        self._video.step(self._scheduler, flow, timestep)

    def _forward(self, step: int, branches: tuple[str, ...]) -> Sequence[torch.Tensor]:
        model, state = self._model, self._video
        split = model.parallel.begin(state.latents.shape[1])
        x = torch.cat([split.take(state.latents).to(model.dtype)] * len(branches))
        text, mask = self._text(branches)
        times = state.timesteps(self._scheduler.timesteps[step], len(x), split)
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
            self._texts[branches] = text.to(self._model.dtype), None if mask.all() else mask
        return self._texts[branches]


class ConditionSampler(LtxSampler):
    """Follows LTXConditionPipeline, with the picture as frame 0 at full strength."""

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        state, scale = self._video, self._model.options["image_cond_noise_scale"]
        if state.picture is not None and scale:  # fresh noise on the picture keeps the clip from freezing
            noise = randn_tensor(state.latents.shape, self._batch.noise.generators, self._model.device)
            level = (self._scheduler.timesteps[step] / 1000) ** 2
            picture = state.picture + scale * noise[:, : state.picture_tokens] * level
            state.latents = torch.cat([picture, state.latents[:, state.picture_tokens :]], dim=1)
        return super().predict(step, branches)

    def _schedule(self, distilled: bool) -> Any:
        spec = self._batch.spec
        times = DISTILLED_TIMESTEPS if distilled else (linear_quadratic_schedule(spec.steps) * 1000).tolist()
        timesteps = torch.tensor(times, dtype=torch.float32).numpy()
        scheduler = make_scheduler(without_size_shift(self._model.scheduler), spec)
        usual = {"timesteps": timesteps, "sigmas": timesteps / scheduler.config.num_train_timesteps}
        scheduler.set_timesteps(**custom_schedule(spec) or usual, device=self._model.device)
        scheduler.set_begin_index(0)
        return scheduler

    def _seconds(self, frame: torch.Tensor, stride: int) -> torch.Tensor:
        """When each latent frame starts: the first holds one frame, the others `stride`."""
        return (frame * stride + 1 - stride).clamp(min=0) * (1 / self._batch.spec.fps)

    def _step(self, flow: torch.Tensor, timestep: torch.Tensor) -> None:
        state = self._video
        moved = self._scheduler.step(
            -flow,  # with per-token times, the scheduler's step has the opposite sign
            timestep,
            state.latents,
            generator=self._batch.noise.generators,
            per_token_timesteps=timestep.expand(len(flow), 1),
        ).prev_sample
        state.update(moved[:, state.picture_tokens :])
