"""Runs the three stages one after another in this process, without Ray, for scripts and tests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image

from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.families.protocol import Family
from models.inputs import Inputs
from models.loading.options import LoadOptions
from models.parallel.mesh import Mesh
from models.spec import Spec
from models.tensors import unpack
from models.wire import Denoised, Frames, Sound, Trace


@dataclass(frozen=True)
class Output:
    frames: np.ndarray  # uint8 [batch, frames, height, width, 3]
    sound: np.ndarray | None
    steps: list[torch.Tensor]  # with `step_dump`
    report: Denoised
    trace: Trace


class LocalPipeline:
    """Takes `Spec`s, which are not validated. `reelserve.Pipeline` takes and checks a request's fields."""

    def __init__(self, family: Family, options: LoadOptions, mesh: Mesh | None = None) -> None:
        self.text = TextEngine(family, options)
        self.denoiser = DenoiseEngine(family, options, mesh or Mesh())
        self.vae = VaeEngine(family, options)

    def generate(self, specs: Sequence[Spec], pictures: Sequence[Inputs | Image] = ()) -> Output:
        """`pictures` has each spec's inputs, or its first frame alone."""
        inputs = [Inputs.of(each) for each in pictures]
        if inputs:
            specs = [each.described_in(spec) for each, spec in zip(inputs, specs, strict=True)]
        text = self.text.encode(specs, inputs)
        total = self.denoiser.start(specs, text, self.vae.encode(specs, inputs) if inputs else None)
        steps = [self.denoiser.step() for _ in range(total)]
        latents, report = self.denoiser.finish()
        parts = list(self.vae.decode(specs, latents))
        trace = report.trace
        for part in parts:
            trace |= part.trace
            for item, warnings in part.warnings.items() if isinstance(part, Frames) else ():
                report.notes[item].warnings.extend(warnings)
        return Output(
            np.concatenate([part.pixels for part in parts if isinstance(part, Frames)], axis=1),
            next((part.samples for part in parts if isinstance(part, Sound)), None),
            [unpack(step.latents) for step in steps if step.latents],
            report,
            trace,
        )
