"""What the tests of the image families' tasks with pictures share."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw

from models.inputs import Inputs, Media
from tests.models.families.image_parity import stock
from tests.models.parity import TOLERANCE, load, relative_error, shared
from tests.models.pausing import essence, inputs_for, interrupted, undisturbed


def photo(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def redrawing(task, seed=0, size=(50, 38)):
    """The mask has soft edges once it is resized, and no symmetry."""
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).polygon([(3 + 9 * seed, 2), (44, 11), (17, 33)], fill=255)
    return Inputs(Media("image", [photo(size, seed)]), *[Media("mask", [mask])] * (task == "inpaint"))


def references(*sizes, seed=0):
    return Inputs(*(Media("reference_images", [photo(size, seed + i)]) for i, size in enumerate(sizes)))


def stock_redrawing(pipeline, spec, inputs, **arguments):
    """The Img2Img pipelines of SD take their size from the picture, so it is resized for all."""
    picture = inputs.picture("image")
    if spec.task == "i2i":
        picture = picture.resize((spec.width, spec.height), Image.Resampling.LANCZOS)
    else:
        arguments["mask_image"] = inputs.picture("mask")
    return stock(pipeline, spec, image=picture, strength=spec.strength, **arguments)


def assert_batch_equals_solo_runs(pipeline, first, inputs):
    specs = [first, replace(first.item(1), prompt="a green square moving up")]
    assert len({each.described_in(spec).batch_key() for each, spec in zip(inputs, specs, strict=True)}) == 1
    together = pipeline.generate(specs, inputs)
    for index, spec in enumerate(specs):
        solo = pipeline.generate([spec], [inputs[index]])
        assert relative_error(together.steps[-1][index], solo.steps[-1][0]) < TOLERANCE
        assert together.report.noise_sha256[index] == solo.report.noise_sha256[0]


def assert_interruptions_change_nothing(pipeline, spec, inputs, path):
    encoded = inputs_for(pipeline, [spec], [inputs])
    want = essence(undisturbed(pipeline.denoiser, encoded))
    assert essence(interrupted(pipeline.denoiser, encoded, path / "state")) == want


def assert_half_precision_is_near(folder, spec, inputs, dtype, limit, **options):
    """Returns the pipeline, which is on the GPU with its weights offloaded."""
    pipeline = load(folder, device="cuda", dtype=dtype, offload="sequential", **options)
    half, full = (each.generate([spec], [inputs]) for each in (pipeline, shared(folder, **options)))
    assert half.steps[-1].dtype == torch.float32
    assert 0 < relative_error(half.steps[-1], full.steps[-1]) < limit
    return pipeline
