"""FLUX.1's denoiser and sampler. FLUX.2 klein subclasses the denoiser and shares the sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch.nn.functional import pixel_unshuffle

from models.families.common.configs import vae_stride
from models.families.common.images import stack_embeddings, stack_pictures
from models.families.common.warm_up import run_blank
from models.families.flux import skipped_steps
from models.families.flux.tensor_plan import TENSOR_PLAN
from models.families.protocol import Batch, DenoiseStage, Sampler
from models.loading.loader import Loader
from models.optimize.sdpa_override import SdpaOverride
from models.parallel import ulysses
from models.sampling.guidance import apply_cfg
from models.sampling.noise import Noise
from models.sampling.schedulers import (
    custom_schedule,
    load_scheduler_state,
    make_scheduler,
    scheduler_state,
    scheduler_step,
)
from models.spec import Spec
from models.spec.scheduler_names import read_scheduler_config
from models.tensors import Tensors


class FluxDenoiser(DenoiseStage):
    cfg_field = "true_cfg_scale"

    def __init__(self, loader: Loader, text_length: int = 512) -> None:
        self._text_length = text_length
        self.transformer = loader.model("transformer", tensor_plan=TENSOR_PLAN)
        self.channels: int = self.transformer.config.in_channels
        self.cell = 2 * vae_stride(loader.checkpoint.config("vae"))
        self.scheduler = read_scheduler_config(loader.checkpoint)
        self.device, self.dtype = loader.device, loader.dtype
        self._axis = loader.mesh.sequence
        self._attention = SdpaOverride(self.transformer, loader)

    def start(self, batch: Batch) -> Sampler:
        return FluxSampler(self, batch)

    def warm_up(self, spec: Spec) -> None:
        """The tasks differ only in the number of tokens, and in what comes before the blocks."""
        config = self.transformer.config
        text = {"text": torch.zeros(self._text_length, config.joint_attention_dim, device=self.device)}
        if width := config.get("pooled_projection_dim"):
            text["pooled"] = torch.zeros(width, device=self.device)
        own, grid = config.out_channels or self.channels, (spec.height // self.cell, spec.width // self.cell)
        channels = {"source": own, "noise": own, "channels": self.channels - own}
        picture = {name: torch.zeros(1, n, *grid, device=self.device) for name, n in channels.items()}
        run_blank(self, replace(spec, task="t2v", strength=None), text, picture)

    def draw_noise(self, noise: Noise, rows: int, columns: int) -> torch.Tensor:
        """The starting noise, packed into tokens: [batch, channels, rows, columns]."""
        return pixel_unshuffle(noise.draw(self.channels // 4, 2 * rows, 2 * columns), 2)

    def shift(self, tokens: int, steps: int) -> float:
        """The scheduler's `mu`, which makes larger pictures spend more of their steps at high noise."""
        stock = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}
        return calculate_shift(tokens, *(self.scheduler.get(key, value) for key, value in stock.items()))

    def positions(self, rows: int, columns: int, text_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The rotary coordinates of the picture's tokens and the text's."""
        return coordinates(1, rows, columns), torch.zeros(text_tokens, 3)

    def reference_positions(self, index: int, rows: int, columns: int) -> torch.Tensor:
        """A picture to edit is told from the result, and from the others, by its first coordinate."""
        return coordinates(1, rows, columns) + torch.tensor([index + 1, 0, 0])

    def conditions(self, text: Tensors, spec: Spec) -> dict[str, Any]:
        pooled, guidance = text["pooled"], None
        if self.transformer.config.guidance_embeds:
            guidance = torch.full([len(pooled)], spec.guidance_scale or 0.0, device=self.device)
        return {"pooled_projections": pooled, "guidance": guidance}

    def forward(
        self, picture: torch.Tensor, text: torch.Tensor, positions: Sequence[torch.Tensor], **conditions: Any
    ) -> torch.Tensor:
        """Each rank takes a shard of the image tokens and of the text tokens, with their positions."""
        axis = self._axis
        image_sizes, text_sizes = (
            ulysses.shard_sizes(axis, picture.shape[1]),
            ulysses.shard_sizes(axis, text.shape[1]),
        )
        self._attention.split.sizes = [a + b for a, b in zip(image_sizes, text_sizes, strict=True)]
        flow = self.transformer(
            hidden_states=ulysses.split(axis, picture.to(self.dtype)),
            encoder_hidden_states=ulysses.split(axis, text),
            img_ids=ulysses.split(axis, positions[0], 0),
            txt_ids=ulysses.split(axis, positions[1], 0),
            return_dict=False,
            **conditions,
        )[0]
        return ulysses.gather(axis, flow, image_sizes)


def coordinates(*sizes: int) -> torch.Tensor:
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.float32) for size in sizes))


def to_tokens(packed: torch.Tensor) -> torch.Tensor:
    """From [batch, channels, rows, columns] to [batch, tokens, channels]."""
    return packed.flatten(2).mT.contiguous()


class FluxSampler(Sampler):
    def __init__(self, model: FluxDenoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        spec = batch.spec
        self._grid = spec.height // model.cell, spec.width // model.cell
        self._texts = stack_embeddings(batch, model.dtype)
        text_tokens = self._texts["cond"]["text"].shape[1]
        pictures = stack_pictures(batch)
        references = (
            [pictures.pop(f"reference_{i}") for i in range(len(pictures))] if spec.task == "edit" else []
        )
        self._references = [to_tokens(reference).to(model.dtype) for reference in references]
        self._pictures = {name: to_tokens(tensor) for name, tensor in pictures.items()}
        own, text = model.positions(*self._grid, text_tokens)
        others = [
            model.reference_positions(i, *reference.shape[2:]) for i, reference in enumerate(references)
        ]
        self._positions = [ids.to(model.device) for ids in (torch.cat([own, *others]), text)]
        self._scheduler = make_scheduler(model.scheduler, spec)
        schedule = custom_schedule(spec)
        if not (schedule or self._scheduler.config.get("use_flow_sigmas")):  # those choose their own sigmas
            schedule["sigmas"] = np.linspace(1.0, 1 / spec.steps, spec.steps)
        if self._scheduler.config.get("use_dynamic_shifting"):
            schedule["mu"] = model.shift(len(own), spec.steps)
        self._scheduler.set_timesteps(spec.steps, device=model.device, **schedule)
        self._first = skipped_steps(spec) * self._scheduler.order
        self._scheduler.set_begin_index(self._first)
        self._timesteps = self._scheduler.timesteps[self._first :]
        self.steps = len(self._timesteps)
        if "source" in self._pictures:
            self.latents = self._source_at(0)
        else:
            self.latents = to_tokens(model.draw_noise(batch.noise, *self._grid)).to(model.device)

    def branches(self, step: int) -> Sequence[str]:
        return tuple(self._texts)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        # Rounded before the division, as the stock pipelines do. The transformer rounds it again anyway.
        time = self._timesteps[step].to(self._model.dtype).expand(len(self.latents)) / 1000
        tokens, flows = self._model_input(), []
        for text in (self._texts[branch] for branch in branches):
            conditions = self._model.conditions(text, self._batch.spec)
            flow = self._model.forward(tokens, text["text"], self._positions, timestep=time, **conditions)
            flows.append({"flow": flow[:, : self.latents.shape[1]].contiguous()})
        return flows

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        scale = getattr(self._batch.spec, self._model.cfg_field)
        flow = apply_cfg({name: branch["flow"].float() for name, branch in predictions.items()}, scale)
        timestep = self._timesteps[step]
        self.latents = scheduler_step(self._scheduler, flow, timestep, self.latents, self._batch.noise)
        if (mask := self._pictures.get("mask")) is not None:  # the model does not know what to keep
            self.latents = torch.where(mask.bool(), self.latents, self._source_at(step + 1))

    def result(self) -> Tensors:
        return {"image": self.latents.mT.unflatten(2, self._grid)}

    def save_state(self) -> dict[str, Any]:
        return {"latents": self.latents, "scheduler": scheduler_state(self._scheduler)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.latents = state["latents"]
        load_scheduler_state(self._scheduler, state["scheduler"])

    def _model_input(self) -> torch.Tensor:
        """The latents, with Fill's further channels, or followed by the tokens of the pictures to edit."""
        tokens = self.latents.to(self._model.dtype)
        if "channels" in self._pictures:
            return torch.cat([tokens, self._pictures["channels"].to(tokens)], dim=2)
        return torch.cat([tokens, *self._references], dim=1) if self._references else tokens

    def _source_at(self, step: int) -> torch.Tensor:
        """The picture with the noise that this step expects."""
        source = self._pictures["source"]
        if step == self.steps:
            return source
        sigma = self._scheduler.sigmas[self._first + step]
        return sigma * self._pictures["noise"] + (1 - sigma) * source
