"""Wan's sampling: which expert runs, what it is given, and how guidance combines."""

from collections.abc import Mapping, Sequence

import torch

from models.attention import Attention
from models.checkpoint import INDEX
from models.families.protocol import Batch, Sampler
from models.families.wan.transformer import Context, WanTransformer
from models.loading import Loader
from models.schedulers import make_scheduler, take_step
from models.tensors import Tensors

# Above this one branch fills a GPU, and batching two would only double the memory.
MAX_TOKENS_TO_BATCH_BRANCHES = 8192


class WanDenoiser:
    def __init__(self, loader: Loader) -> None:
        index = loader.checkpoint.json(INDEX)
        self.boundary_ratio: float | None = index.get("boundary_ratio")
        self.picture_is_first_frame: bool = index.get("expand_timesteps", False)
        names = ["transformer"] if self.boundary_ratio is None else ["transformer", "transformer_2"]
        self.experts = [WanTransformer(loader.model(name), Attention(loader)) for name in names]
        self.patch = loader.checkpoint.config("transformer")["patch_size"]
        self.vae = loader.checkpoint.config("vae")
        self.scheduler = loader.checkpoint.config("scheduler")
        self.device, self.dtype = loader.device, loader.dtype

    def start(self, batch: Batch) -> Sampler:
        return WanSampler(self, batch)


class WanSampler:
    def __init__(self, model: WanDenoiser, batch: Batch) -> None:
        self._model, self._batch = model, batch
        spec = batch.spec
        space, time = model.vae.get("scale_factor_spatial") or 8, model.vae.get("scale_factor_temporal") or 4
        shape = (spec.num_frames - 1) // time + 1, spec.height // space, spec.width // space
        self.latents = batch.noise.draw(model.vae["z_dim"], *shape).to(model.device)
        self._frame_tokens = shape[1] // model.patch[1] * (shape[2] // model.patch[2])
        self._picture = {
            name: torch.cat([picture[name] for picture in batch.pictures])
            for name in (batch.pictures[0] if batch.pictures else ())
        }
        self._scheduler = make_scheduler(model.scheduler, spec)
        self._scheduler.set_timesteps(spec.steps, device=model.device)
        self._scheduler.set_begin_index(0)
        timesteps = self._scheduler.timesteps
        self.steps = len(timesteps)
        boundary = (model.boundary_ratio or 0) * self._scheduler.config.num_train_timesteps
        self._experts: list[int] = (timesteps < boundary).int().tolist()
        first = spec.guidance_scale or 0.0
        self._scales = first, first if spec.guidance_scale_2 is None else spec.guidance_scale_2
        self._contexts: dict[tuple[str, ...], Context] = {}

    def branches(self, step: int) -> Sequence[str]:
        guided = self._batch.negatives and self._scales[self._experts[step]] != 1
        return ("cond", "uncond") if guided else ("cond",)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        if step and self._experts[step] != self._experts[step - 1]:
            self._contexts.clear()
        tokens = len(self.latents) * self.latents.shape[2] * self._frame_tokens
        groups = [branches] if tokens <= MAX_TOKENS_TO_BATCH_BRANCHES else [[b] for b in branches]
        return [{"flow": flow} for group in groups for flow in self._forward(step, tuple(group))]

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        flow = predictions["cond"]["flow"]
        if "uncond" in predictions:
            plain = predictions["uncond"]["flow"]
            flow = plain + self._scales[self._experts[step]] * (flow - plain)
        timestep = self._scheduler.timesteps[step]
        self.latents = take_step(self._scheduler, flow, timestep, self.latents, self._batch.noise)

    def result(self) -> Tensors:
        return {"video": self._with_first_frame()}

    def _with_first_frame(self) -> torch.Tensor:
        if not (self._picture and self._model.picture_is_first_frame):
            return self.latents
        return torch.cat([self._picture["latents"].to(self.latents), self.latents[:, :, 1:]], dim=2)

    def _forward(self, step: int, branches: tuple[str, ...]) -> Sequence[torch.Tensor]:
        x = self._with_first_frame()
        timestep = self._scheduler.timesteps[step].expand(len(x) * len(branches))
        if self._picture and self._model.picture_is_first_frame:
            # The picture's tokens are clean. Without one, a single time serves all tokens.
            timestep = timestep[:, None].repeat(1, x.shape[2] * self._frame_tokens)
            timestep[:, : self._frame_tokens] = 0
        elif self._picture:
            x = torch.cat([x, self._picture["latents"]], dim=1)
        x = torch.cat([x.to(self._model.dtype)] * len(branches))
        expert = self._model.experts[self._experts[step]]
        return expert(x, timestep, self._context(branches)).chunk(len(branches))

    def _context(self, branches: tuple[str, ...]) -> Context:
        if branches not in self._contexts:
            sources = {"cond": self._batch.prompts, "uncond": self._batch.negatives}
            texts = [item["text"] for branch in branches for item in sources[branch]]
            clip = torch.cat([self._picture["clip"]] * len(branches)) if "clip" in self._picture else None
            self._contexts[branches] = Context.of(texts, clip, self._model.dtype)
        return self._contexts[branches]
