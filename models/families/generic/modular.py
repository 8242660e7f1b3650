"""Three stages made of Modular Diffusers' `text_encoder`, `vae_encoder`, `denoise` and `decode` blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import diffusers
import torch
from diffusers.guiders import ClassifierFreeGuidance
from diffusers.image_processor import VaeImageProcessor

from models.errors import SetupError
from models.families.generic import Generic
from models.families.generic.stepping import (
    PipelineRunner,
    PipelineSampler,
    after_each_step,
    impose_schedule,
    pin_device,
)
from models.families.generic.truncation import TruncationWatcher
from models.families.protocol import Batch, DenoiseStage, Encoding, Prompt, Sampler, VaeStage
from models.inputs import Inputs
from models.loading.loader import Loader
from models.sampling.noise import Noise
from models.sampling.schedulers import make_scheduler
from models.spec import Spec
from models.spec.scheduler_names import read_scheduler_config
from models.tensors import Tensors


def _stage(loader: Loader, family: Generic, block: str, own: tuple[str, ...]) -> Any:
    """A pipeline of one block, with the checkpoint's components whose names start like `own`."""
    blocks = getattr(diffusers, str(family.blocks))().sub_blocks[block]
    pipeline = blocks.init_pipeline()
    pipeline.set_progress_bar_config(disable=True)
    for name in loader.checkpoint.components():
        if name == "vae" and name in own:
            # Two blocks share it.
            pipeline.vae = loader.modules.get(name) or loader.model(name, loader.vae_dtype())
        elif name.startswith(own):
            setattr(pipeline, name, loader.component(name))
        elif name in ("transformer", "vae"):  # without these the blocks assume the released sizes
            setattr(pipeline, name, loader.outline(name))
    pin_device(pipeline, loader)
    return pipeline


class BlockText:
    def __init__(self, loader: Loader, family: Generic) -> None:
        if loader.options.cache_negative and family.card.text_sees_inputs:
            raise SetupError(
                f"cache_negative cannot apply, because {family.pipeline} encodes the negative prompt with "
                "each request's pictures; remove it"
            )
        self._block = _stage(loader, family, "text_encoder", ("text_encoder", "tokenizer", "processor"))
        self._block.guider = ClassifierFreeGuidance(
            1.0
        )  # guidance off: we encode negative prompts separately
        self._length = family.text_limit
        self._cuts = TruncationWatcher(self._block.components.values(), self._length)

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        encodings = []
        for prompt in prompts:
            self._cuts.clear()
            arguments: dict[str, Any] = {"max_sequence_length": self._length} if self._length else {}
            if prompt.inputs:
                arguments["image"] = prompt.inputs.frames("reference_images")
            state = self._block(prompt=prompt.text, **arguments).values
            values = {name: value for name, value in state.items() if not name.startswith("negative_")}
            if isinstance(values["prompt_embeds"], list):
                values["prompt_embeds"] = torch.stack(values["prompt_embeds"])
            tensors = {name: value for name, value in values.items() if torch.is_tensor(value)}
            encodings.append(Encoding(tensors, self._cuts.cut(prompt.text)))
        return encodings


class BlockDenoiser(DenoiseStage):
    def __init__(self, loader: Loader, family: Generic) -> None:
        self._block = _stage(loader, family, "denoise", ("transformer",))
        self._runner = PipelineRunner(loader, [self._block.transformer])
        self._scheduler, self._card = read_scheduler_config(loader.checkpoint), family.card
        self._dtype = loader.dtype
        self._one_reference = family.card.inputs_of("edit").max_references == 1
        self._takes_lists = family.pipeline == "ZImagePipeline"
        # Z-Image's blocks read the grid from this, and otherwise assume the released one.
        self._block.image_processor = VaeImageProcessor(vae_scale_factor=family.card.grid.width.step)
        if family.pipeline == "ZImagePipeline":
            self._block.transformer.register_forward_pre_hook(self._float32_timestep, with_kwargs=True)

    def _float32_timestep(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Z-Image's blocks round the timestep to the model's dtype, which its stock pipeline does not."""
        scheduler = self._block.scheduler
        timestep = scheduler.timesteps[scheduler.step_index or 0].float()
        return args, kwargs | {"t": ((1000 - timestep) / 1000).expand(len(kwargs["t"]))}

    def start(self, batch: Batch) -> Sampler:
        spec, block = batch.spec, self._block
        block.scheduler = scheduler = make_scheduler(self._scheduler, spec)
        impose_schedule(scheduler, spec)
        inputs: dict[str, Any] = dict(batch.prompts[0])
        if self._guide(batch):
            inputs |= {f"negative_{name}": tensor for name, tensor in batch.negatives[0].items()}
        # The blocks take their dtype from the embeddings, and the text encoder's may differ from ours.
        inputs = {name: t.to(self._dtype) if t.is_floating_point() else t for name, t in inputs.items()}
        if self._takes_lists:
            inputs = {name: list(tensor) for name, tensor in inputs.items()}
        if batch.pictures:
            references = [latents.to(self._dtype) for latents in batch.pictures[0].values()]
            inputs["image_latents"] = references[0] if self._one_reference else references
        if not self._card.guided_by:  # a guidance-distilled model takes the scale as an input
            inputs["guidance_scale"] = spec.guidance_scale

        def work(sampler: PipelineSampler) -> Tensors:
            after_each_step(scheduler, sampler)
            latents = block(
                **inputs,
                width=spec.width,
                height=spec.height,
                num_inference_steps=spec.steps,
                generator=batch.noise.generators[0],
                output="latents",
            )
            return {"image": latents}

        return self._runner.start(batch, work, lambda: len(scheduler.timesteps))

    def _guide(self, batch: Batch) -> bool:
        """Sets the blocks' guider, and says whether it needs the negative prompt."""
        spec, card = batch.spec, self._card
        # As in the stock pipelines, true_cfg_scale acts only with a negative prompt.
        if not batch.negatives or ("true_cfg_scale" in card.guided_by and spec.negative_prompt is None):
            self._block.guider = ClassifierFreeGuidance(1.0)
            return False
        scale = getattr(spec, card.guided_by[0])
        self._block.guider = ClassifierFreeGuidance(scale, use_original_formulation=card.guided_above == 0)
        return True


class BlockVae(VaeStage):
    def __init__(self, loader: Loader, family: Generic) -> None:
        self._block = _stage(loader, family, "decode", ("vae",))
        self._family, self._dtype = family, loader.vae_dtype()
        if "edit" in family.card.tasks:
            self._encoder = _stage(loader, family, "vae_encoder", ("vae",))
            # It rounds a picture's sides, and otherwise assumes the released VAE's stride.
            processor, step = self._encoder.image_processor, family.card.grid.width.step
            self._encoder.image_processor = type(processor).from_config(
                processor.config, vae_scale_factor=step
            )

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        self._family.check_inputs(spec, inputs)
        latents = self._encoder(image=inputs.frames("reference_images"), output="image_latents")
        each = latents if isinstance(latents, list) else [latents]
        return {f"reference_{place}": tensor for place, tensor in enumerate(each)}

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        images = self._block(latents=latents["image"].to(self._dtype), output_type="pt", output="images")
        yield images.float().unsqueeze(2) * 2 - 1
