"""Wan's denoiser and sampler. Wan 2.2 A14B has two experts: one for high noise, then one for low noise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from models.families.common.video_to_video import skipped_steps
from models.families.common.warm_up import run_blank
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.families.wan.forms import form_of
from models.families.wan.presets import DMD_TIMESTEPS
from models.families.wan.tensor_plan import TENSOR_PLAN
from models.families.wan.transformer import Context, Control, WanTransformer
from models.loading.checkpoint import INDEX
from models.loading.loader import Loader
from models.optimize.attention import Attention
from models.sampling.guidance import apply_cfg, embeddings_for, forward_groups
from models.sampling.schedulers import (
    custom_schedule,
    load_scheduler_state,
    make_scheduler,
    scheduler_state,
    scheduler_step,
)
from models.spec import Spec
from models.spec.scheduler_names import FLOW_LCM
from models.tensors import Tensors

CLIP_TOKENS = 257


class WanDenoiser(DenoiseStage):
    def __init__(self, loader: Loader, distilled: bool = False) -> None:
        self.distilled = distilled
        index = loader.checkpoint.json(INDEX)
        self.boundary_ratio: float | None = index.get("boundary_ratio")
        self.form = form_of(loader.checkpoint)
        names = ["transformer"] if self.boundary_ratio is None else ["transformer", "transformer_2"]
        experts = (loader.model(name, tensor_plan=TENSOR_PLAN) for name in names)
        self.experts = [WanTransformer(expert, Attention(loader)) for expert in experts]
        self.config = loader.checkpoint.config("transformer")
        self.vae = loader.checkpoint.config("vae")
        self.scheduler = loader.checkpoint.config("scheduler")
        self.device, self.dtype = loader.device, loader.dtype

    def start(self, batch: Batch) -> Sampler:
        return WanSampler(self, batch)

    def warm_up(self, spec: Spec) -> None:
        text = {"text": torch.zeros(8, self.config["text_dim"], device=self.device)}
        picture, shape = {}, self.latent_shape(spec)
        if self.form == "vace":  # whatever the task, so that the control blocks are compiled too
            picture["control"] = torch.zeros(1, self.config["vace_in_channels"], *shape, device=self.device)
        elif self.form in ("i2v", "flf2v"):
            channels = self.config["in_channels"] - self.vae["z_dim"]
            picture["latents"] = torch.zeros(1, channels, *shape, device=self.device)
        if width := self.config.get("image_dim"):
            size = (2, self.config["pos_embed_seq_len"] // 2) if self.form == "flf2v" else (1, CLIP_TOKENS)
            picture["clip"] = torch.zeros(*size, width, device=self.device)
        run_blank(self, spec, text, picture)
        if self.form == "ti2v":  # with a picture, each token has a timestep of its own
            first = torch.zeros(1, self.vae["z_dim"], 1, *shape[1:], device=self.device)
            run_blank(self, spec, text, {"latents": first})

    def make_schedule(self, spec: Spec) -> Any:
        """A scheduler with the request's timesteps set."""
        config, schedule = self.scheduler, custom_schedule(spec)
        if self.distilled and spec.scheduler == FLOW_LCM:
            config = {"_class_name": FLOW_LCM}  # DMD's timesteps are final, so the file's shift is left out
            places = np.linspace(0, len(DMD_TIMESTEPS) - 1, spec.steps)
            schedule = schedule or {"timesteps": np.interp(places, range(len(DMD_TIMESTEPS)), DMD_TIMESTEPS)}
        scheduler = make_scheduler(config, spec)
        scheduler.set_timesteps(**schedule or {"num_inference_steps": spec.steps}, device=self.device)
        return scheduler

    def latent_shape(self, spec: Spec) -> tuple[int, int, int]:
        space, time = self.vae.get("scale_factor_spatial") or 8, self.vae.get("scale_factor_temporal") or 4
        return (spec.num_frames - 1) // time + 1, spec.height // space, spec.width // space


class WanSampler(Sampler):
    def __init__(self, model: WanDenoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        spec = batch.spec
        self._picture = {
            name: torch.cat([picture[name] for picture in batch.pictures])
            for name in (batch.pictures[0] if batch.pictures else ())
        }
        (self._frames, height, width), patch = model.latent_shape(spec), model.config["patch_size"]
        self._frame_tokens = height // patch[1] * (width // patch[2])
        frames, self._control = self._frames, None
        if (control := self._picture.pop("control", None)) is not None:
            frames = control.shape[2]  # VACE denoises a frame for each reference picture too
            self._control = Control(control.to(model.dtype), 1.0 if spec.strength is None else spec.strength)
        # TI2V's given frames replace the clip's first ones. The other forms read theirs as extra channels.
        self._first = self._picture.pop("latents", None) if model.form == "ti2v" else None
        self.latents = batch.noise.draw(model.vae["z_dim"], frames, height, width).to(model.device)
        self._scheduler = model.make_schedule(spec)
        source = self._picture.pop("source", None)
        skipped = 0 if source is None else skipped_steps(spec)
        self._scheduler.set_begin_index(skipped)
        self._timesteps = timesteps = self._scheduler.timesteps[skipped:]
        if source is not None:
            self.latents = _noised(self._scheduler, source, self.latents, timesteps[:1])
        self.steps = len(timesteps)
        boundary = (model.boundary_ratio or 0) * self._scheduler.config.num_train_timesteps
        self._experts: list[int] = (timesteps < boundary).int().tolist()
        first = spec.guidance_scale or 0.0
        self._scales = first, first if spec.guidance_scale_2 is None else spec.guidance_scale_2
        self._expert = 0
        self._contexts: dict[tuple[str, ...], Context] = {}

    def phase(self, step: int) -> int:
        return self._experts[step]

    def branches(self, step: int) -> Sequence[str]:
        guided = self._batch.negatives and self._scales[self._experts[step]] != 1
        return ("cond", "uncond") if guided else ("cond",)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        if self._expert != self._experts[step]:  # the cached keys and values are the other expert's
            self._expert, self._contexts = self._experts[step], {}
        tokens = len(self.latents) * self.latents.shape[2] * self._frame_tokens
        groups = forward_groups(branches, tokens)
        return [{"flow": flow} for group in groups for flow in self._forward(step, group)]

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        flow = apply_cfg(
            {b: tensors["flow"] for b, tensors in predictions.items()}, self._scales[self._experts[step]]
        )
        if self._batch.spec.scheduler == FLOW_LCM:  # its noise and latents take the flow's dtype
            flow = flow.float()
        timestep = self._timesteps[step]
        self.latents = scheduler_step(self._scheduler, flow, timestep, self.latents, self._batch.noise)

    def result(self) -> Tensors:
        return {"video": self._with_first_frames()[:, :, -self._frames :]}

    def save_state(self) -> dict[str, Any]:
        return {"latents": self.latents, "scheduler": scheduler_state(self._scheduler)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.latents = state["latents"]
        load_scheduler_state(self._scheduler, state["scheduler"])

    def _with_first_frames(self) -> torch.Tensor:
        if self._first is None:
            return self.latents
        return torch.cat([self._first.to(self.latents), self.latents[:, :, self._first.shape[2] :]], dim=2)

    def _forward(self, step: int, branches: tuple[str, ...]) -> Sequence[torch.Tensor]:
        x = self._with_first_frames()
        timestep = self._timesteps[step].expand(len(x))
        if self._first is not None:
            # Each token gets a timestep of its own, and the picture's is 0 because it has no noise.
            timestep = timestep[:, None].repeat(1, x.shape[2] * self._frame_tokens)
            timestep[:, : self._first.shape[2] * self._frame_tokens] = 0
        elif "latents" in self._picture:
            x = torch.cat([x, self._picture["latents"]], dim=1)
        expert = self._model.experts[self._experts[step]]
        flows = expert(x.to(self._model.dtype), timestep, self._context(branches), self._control)
        return flows.chunk(len(branches))

    def _context(self, branches: tuple[str, ...]) -> Context:
        if branches not in self._contexts:
            texts = [item["text"] for item in embeddings_for(self._batch, branches)]
            clip = torch.cat([self._picture["clip"]] * len(branches)) if "clip" in self._picture else None
            self._contexts[branches] = Context.of(texts, clip, self._model.dtype)
        return self._contexts[branches]


def _noised(
    scheduler: Any, source: torch.Tensor, noise: torch.Tensor, timestep: torch.Tensor
) -> torch.Tensor:
    if hasattr(scheduler, "add_noise"):
        return scheduler.add_noise(source, noise, timestep)
    return scheduler.scale_noise(source, timestep, noise)
