"""Runs a denoiser on blank inputs, in every form that a request of one size can give its forward pass."""

from itertools import groupby

from models.families.protocol import Batch, DenoiseStage, Sampler, optional_hook
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors


def run_blank(stage: DenoiseStage, spec: Spec, text: Tensors, picture: Tensors | None = None) -> None:
    """With guidance and without; and for an image, alone and in a batch. `picture` is the encoded inputs."""
    for count in (1, 2) if spec.num_frames == 1 else (1,):
        texts, pictures = [text] * count, [picture] * count if picture else []
        sampler = stage.start(Batch([spec] * count, Noise([0] * count), texts, texts, pictures))
        phase = optional_hook(sampler, Sampler.phase)
        for _, steps in groupby(range(sampler.steps), phase):  # each of Wan's experts
            branches = sampler.branches(step := next(steps))
            sampler.predict(step, branches)
            if len(branches) > 1:
                sampler.predict(step, branches[:1])
