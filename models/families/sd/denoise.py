"""The denoiser and sampler of Stable Diffusion and SDXL, which use a UNet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch

from models.families.common.configs import vae_stride
from models.families.common.images import stack_embeddings, stack_pictures
from models.families.common.warm_up import run_blank
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.families.sd import is_refiner, skipped_steps, starts_from_noise
from models.loading.checkpoint import INDEX
from models.loading.loader import Loader
from models.optimize.sdpa_override import SdpaOverride
from models.sampling.guidance import apply_cfg
from models.sampling.schedulers import (
    custom_schedule,
    load_scheduler_state,
    make_scheduler,
    scheduler_state,
    scheduler_step,
)
from models.spec import Spec
from models.tensors import Tensors

AESTHETIC_SCORES = {"cond": 6.0, "uncond": 2.5}  # the stock pipelines' defaults, for the refiner


class SdDenoiser(DenoiseStage):
    def __init__(self, loader: Loader, xl: bool, scheduler: Mapping[str, Any]) -> None:
        self.unet = loader.model("unet")
        SdpaOverride(self.unet, loader)
        self.xl, self.scheduler = xl, scheduler
        self.refiner = is_refiner(loader.checkpoint)
        encoder = loader.checkpoint.config("text_encoder_2" if xl else "text_encoder")
        self._text_length: int = encoder.get("max_position_embeddings", 77)
        self.stride = vae_stride(loader.checkpoint.config("vae"))
        self.no_negative_is_zeros = xl and loader.checkpoint.json(INDEX).get(
            "force_zeros_for_empty_prompt", True
        )
        self.device, self.dtype = loader.device, loader.dtype

    def start(self, batch: Batch) -> Sampler:
        return SdSampler(self, batch)

    def warm_up(self, spec: Spec) -> None:
        """The tasks differ only in what comes before the blocks."""
        config, size = self.unet.config, (spec.height // self.stride, spec.width // self.stride)
        text = {"text": torch.zeros(self._text_length, config.cross_attention_dim, device=self.device)}
        if self.xl:  # the pooled text shares this input with the embeddings of five or six sizes
            sizes = (5 if self.refiner else 6) * config.addition_time_embed_dim
            text["pooled"] = torch.zeros(config.projection_class_embeddings_input_dim - sizes).to(self.device)
        channels = {"noise": config.out_channels, "channels": config.in_channels - config.out_channels}
        picture = {name: torch.zeros(1, n, *size, device=self.device) for name, n in channels.items()}
        run_blank(self, replace(spec, task="t2v", strength=None), text, picture)


class SdSampler(Sampler):
    def __init__(self, model: SdDenoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        spec = batch.spec
        # Stock inpainting, except SDXL's, turns PNDM's Runge-Kutta steps off.
        changes = {"skip_prk_steps": True} if spec.task == "inpaint" and not model.xl else {}
        self._scheduler = make_scheduler({**model.scheduler, **changes}, spec)
        schedule = custom_schedule(spec)
        # They stay on the host, because many schedulers use them as indices, which would wait for the GPU.
        self._scheduler.set_timesteps(**schedule or {"num_inference_steps": spec.steps})
        first = skipped_steps(spec) * self._scheduler.order
        self._timesteps = self._scheduler.timesteps[first:]
        self._device_timesteps = self._timesteps.to(model.device, torch.float32)  # whatever the scheduler
        self.steps = len(self._timesteps)
        self._pictures = stack_pictures(batch)
        # Otherwise the scheduler finds its first step by timestep, and custom sigmas can repeat a timestep.
        if (model.xl or schedule or self._pictures) and hasattr(self._scheduler, "set_begin_index"):
            self._scheduler.set_begin_index(first)
        self.latents = self._pure_noise() if starts_from_noise(spec) else self._source_at(0)
        self._texts = stack_embeddings(batch, model.dtype)
        if model.no_negative_is_zeros and "uncond" in self._texts:
            omitted = [item for item, s in enumerate(batch.specs) if s.negative_prompt is None]
            for tensor in self._texts["uncond"].values():
                tensor[omitted] = 0
        self._conditions: dict[tuple[str, ...], dict[str, Any]] = {}

    def branches(self, step: int) -> Sequence[str]:
        return tuple(self._texts)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        key, timestep = tuple(branches), self._timesteps[step]
        if key not in self._conditions:
            self._conditions[key] = self._condition(key)
        x = self.latents
        if hasattr(self._scheduler, "scale_model_input"):
            x = self._scheduler.scale_model_input(x, timestep)
        if "channels" in self._pictures:
            x = torch.cat([x, self._pictures["channels"]], dim=1)
        x = torch.cat([x.to(self._model.dtype)] * len(key))
        output = self._model.unet(
            x, self._device_timesteps[step], return_dict=False, **self._conditions[key]
        )[0]
        return [{"noise": noise} for noise in output.chunk(len(key))]

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        scale = self._batch.spec.guidance_scale
        noise = apply_cfg({name: branch["noise"].float() for name, branch in predictions.items()}, scale)
        timestep = self._timesteps[step]
        self.latents = scheduler_step(self._scheduler, noise, timestep, self.latents, self._batch.noise)
        if (mask := self._pictures.get("mask")) is not None:  # the model does not know what to keep
            self.latents = torch.where(mask.bool(), self.latents, self._source_at(step + 1))

    def result(self) -> Tensors:
        return {"image": self.latents}

    def save_state(self) -> dict[str, Any]:
        return {"latents": self.latents, "scheduler": scheduler_state(self._scheduler)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.latents = state["latents"]
        load_scheduler_state(self._scheduler, state["scheduler"])

    def _pure_noise(self) -> torch.Tensor:
        model, spec = self._model, self._batch.spec
        noise = self._pictures.get("noise")
        if noise is None:
            shape = model.unet.config.in_channels, spec.height // model.stride, spec.width // model.stride
            noise = self._batch.noise.draw(*shape).to(model.device)
        return noise * self._scheduler.init_noise_sigma

    def _source_at(self, step: int) -> torch.Tensor:
        """The picture with the noise that this step expects. Some schedulers go by their own position."""
        source = self._pictures["source"]
        if step == self.steps:
            return source
        return self._scheduler.add_noise(source, self._pictures["noise"], self._timesteps[step : step + 1])

    def _condition(self, branches: tuple[str, ...]) -> dict[str, Any]:
        spec = self._batch.spec
        text = {name: torch.cat([self._texts[b][name] for b in branches]) for name in self._texts["cond"]}
        rows = text["text"]
        conditions: dict[str, Any] = {"encoder_hidden_states": rows}
        if self._model.xl:  # the original size, the crop's corner and the target size
            size: list[float] = [spec.height, spec.width]
            ends = [[AESTHETIC_SCORES[branch]] if self._model.refiner else size for branch in branches]
            sizes = torch.tensor([[*size, 0, 0, *end] for end in ends], device=rows.device)
            conditions["added_cond_kwargs"] = {
                "text_embeds": text["pooled"],
                "time_ids": sizes.float().repeat_interleave(len(self.latents), dim=0),
            }
        if width := self._model.unet.config.time_cond_proj_dim:  # guidance was distilled into an input
            scale = torch.full([len(rows)], (spec.guidance_scale or 0.0) - 1)
            embedding = diffusers.StableDiffusionPipeline.get_guidance_scale_embedding(None, scale, width)
            conditions["timestep_cond"] = embedding.to(rows)
        return conditions
