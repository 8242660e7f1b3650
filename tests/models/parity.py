"""Compares a family with its stock diffusers pipeline."""

import functools

import numpy as np
import torch
from PIL import Image

from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.local import LocalPipeline

TOLERANCE = 1e-4


def cached(function):
    """Like functools.cache, but it compares arguments by their repr, so they may be dicts."""
    results = {}

    @functools.wraps(function)
    def call(*args, **kwargs):
        key = repr((args, sorted(kwargs.items())))
        if key not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return call


def load(folder, mesh=None, family=None, **options):
    """`family` holds the family's own options."""
    opened = find_family(Checkpoint.open(str(folder)), options=family)
    return LocalPipeline(opened, LoadOptions(threads=1, **options), mesh)


# For tests that only generate on the CPU. One that changes a pipeline, or hooks into it, loads its own.
shared = cached(load)


@cached
def shared_stock(pipeline_class, folder, **components):
    return pipeline_class.from_pretrained(folder, **components)


def picture(width=50, height=38):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def relative_error(got, want):
    assert got.shape == want.shape
    return float((got.double() - want.double()).norm() / want.double().norm())


def run_stock(pipeline, spec, **arguments):
    """The latents after each step, and the pipeline's output as floats from 0 to 1."""
    steps = []

    def keep(_pipeline, _step, _timestep, tensors):
        steps.append(tensors["latents"].clone())
        return {}

    pipeline.set_progress_bar_config(disable=True)
    output = pipeline(
        prompt=spec.prompt,
        width=spec.width,
        height=spec.height,
        num_inference_steps=spec.steps,
        generator=torch.Generator().manual_seed(spec.noise_seed),
        callback_on_step_end=keep,
        output_type="np",
        **arguments,
    )
    return steps, output


def assert_matches(output, steps, frames):
    """`frames` are the stock pipeline's, [batch, frames, height, width, 3]."""
    assert len(output.steps) == len(steps)
    for got, want in zip(output.steps, steps, strict=True):
        assert relative_error(got, want) < TOLERANCE
    assert output.frames.shape == frames.shape
    assert frames.std() > 0.01, "a flat picture would match anything"
    assert np.abs(output.frames - frames * 255).max() < 0.6  # rounding to 8 bits gives 0.5
