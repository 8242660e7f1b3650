"""Inputs and checks that the tests of LTX-Video's and LTX-2's tasks share."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from models.inputs import Inputs, Media
from tests.models.families.video_parity import requests
from tests.models.parity import load, relative_error, shared
from tests.models.pausing import essence, inputs_for, interrupted, undisturbed


def media(role, size, count=1, frame=0, strength=1.0):
    pixels = np.random.default_rng(frame).integers(0, 256, (count, *size[::-1], 3), dtype=np.uint8)
    return Media(role, [Image.fromarray(each) for each in pixels], frame, strength)


def request(task, *given, **settings):
    """A batch of one: its specs and its inputs."""
    [spec], _ = requests(**settings)
    inputs = Inputs(*given)
    return [inputs.described_in(replace(spec, task=task))], [inputs] if given else []


class StockRun:
    """Calls stock pipelines one after another with one generator, and keeps the latents of every step."""

    def __init__(self, spec):
        self.steps, self.generator = [], torch.Generator().manual_seed(spec.noise_seed)
        names = "prompt", "negative_prompt", "width", "height", "num_frames", "guidance_scale"
        self._arguments = {name: getattr(spec, name) for name in names}
        self._arguments |= {"frame_rate": spec.fps, "num_inference_steps": spec.steps, "output_type": "np"}
        self.halved = {"width": spec.width // 2, "height": spec.height // 2, "output_type": "latent"}

    def __call__(self, pipeline, **arguments):
        pipeline.set_progress_bar_config(disable=True)
        return pipeline(
            **self._arguments | arguments, generator=self.generator, callback_on_step_end=self._keep
        )

    def _keep(self, _pipeline, _step, _timestep, tensors):
        self.steps.append(tensors["latents"].clone())
        return {}


def assert_resumes_exactly(folder, specs, inputs, path, **options):
    pipeline = shared(folder, **options)
    engine, encoded = pipeline.denoiser, inputs_for(pipeline, specs, inputs)
    assert essence(interrupted(engine, encoded, path)) == essence(undisturbed(engine, encoded))


def assert_bf16_is_close(folder, cases, offload, **options):
    pipeline = load(folder, device="cuda", dtype="bf16", offload=offload, **options)
    for case in cases:
        got, want = pipeline.generate(*case), shared(folder, **options).generate(*case)
        assert got.frames.shape == want.frames.shape
        assert relative_error(got.steps[-1], want.steps[-1]) < 0.1
