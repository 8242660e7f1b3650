"""Three stages made of Modular Diffusers' `text_encoder`, `denoise` and `decode` blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import diffusers
import torch
from diffusers.guiders import ClassifierFreeGuidance

from models.families.generic import Generic
from models.families.generic.cuts import CutWatch
from models.families.generic.stepping import Loops, Stepper, after_each_step, pin_device
from models.families.protocol import Batch, Encoding, Prompt, Sampler, VaeStage
from models.loading import Loader
from models.scheduler_names import own_config
from models.schedulers import make_scheduler
from models.tensors import Tensors


def _stage(loader: Loader, family: Generic, block: str, own: tuple[str, ...]) -> Any:
    """A pipeline of one block, with the checkpoint's components whose names start like `own`."""
    blocks = getattr(diffusers, str(family.blocks))().sub_blocks[block]
    pipeline = blocks.init_pipeline()
    pipeline.set_progress_bar_config(disable=True)
    for name in loader.checkpoint.components():
        if name.startswith(own):
            setattr(pipeline, name, loader.component(name))
        elif name in ("transformer", "vae"):  # without these the blocks assume the released sizes
            setattr(pipeline, name, loader.outline(name))
    pin_device(pipeline, loader.device)
    return pipeline


class BlockText:
    def __init__(self, loader: Loader, family: Generic) -> None:
        self._block = _stage(loader, family, "text_encoder", ("text_encoder", "tokenizer"))
        self._block.guider = ClassifierFreeGuidance(enabled=False)  # a negative prompt is encoded like any
        self._length = family.call.defaults["max_sequence_length"]
        self._cuts = CutWatch(self._block.components.values(), self._length)

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]:
        encodings = []
        for prompt in prompts:
            self._cuts.clear()
            state = self._block(prompt=prompt.text, max_sequence_length=self._length).values
            tensors = {k: v for k, v in state.items() if torch.is_tensor(v) and not k.startswith("negative_")}
            encodings.append(Encoding(tensors, self._cuts.cut(prompt.text)))
        return encodings


class BlockDenoiser:
    def __init__(self, loader: Loader, family: Generic) -> None:
        self._block = _stage(loader, family, "denoise", ("transformer",))
        self._loops = Loops(loader, [self._block.transformer])
        self._scheduler = own_config(loader.checkpoint)
        self._scale = family.card.guided_by[0]

    def start(self, batch: Batch) -> Sampler:
        spec, block = batch.spec, self._block
        # As in the stock pipelines, true_cfg_scale acts only with a negative prompt.
        guided = bool(batch.negatives) and (
            self._scale == "guidance_scale" or spec.negative_prompt is not None
        )
        block.guider = ClassifierFreeGuidance(getattr(spec, self._scale) if guided else 1.0)
        block.scheduler = scheduler = make_scheduler(self._scheduler, spec)
        negatives = {f"negative_{name}": t for name, t in batch.negatives[0].items()} if guided else {}

        def work(stepper: Stepper) -> Tensors:
            after_each_step(scheduler, stepper)
            latents = block(
                **batch.prompts[0],
                **negatives,
                width=spec.width,
                height=spec.height,
                num_inference_steps=spec.steps,
                generator=batch.noise.generators[0],
                output="latents",
            )
            return {"image": latents}

        return self._loops.start(batch, work, lambda: len(scheduler.timesteps))


class BlockVae(VaeStage):
    def __init__(self, loader: Loader, family: Generic) -> None:
        self._block = _stage(loader, family, "decode", ("vae",))

    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        images = self._block(latents=latents["image"], output_type="pt", output="images")
        yield images.float().unsqueeze(2) * 2 - 1
