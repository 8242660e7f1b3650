"""Input videos, and the checks that every task of Wan and CogVideoX must pass."""

import numpy as np
from PIL import Image

from tests.models.families.video_parity import TWO_RANKS
from tests.models.parity import TOLERANCE, assert_matches, load, relative_error, shared
from tests.models.pausing import essence, inputs_for, interrupted, undisturbed


def video(frames, width=48, height=16, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), dtype=np.uint8)
    return [Image.fromarray(frame) for frame in pixels]


def assert_matches_on_ranks(want, ranks, folder, spec, inputs, **options):
    outputs = [shared(folder, **options).generate([spec], inputs)]
    for layout in TWO_RANKS:
        outputs += ranks.generate(layout, folder, [spec], inputs, **options)
    for output in outputs:
        assert_matches(output, *want)


def assert_resumes(folder, spec, inputs, scratch):
    pipeline = shared(folder)
    encoded = inputs_for(pipeline, [spec], inputs)
    want = essence(undisturbed(pipeline.denoiser, encoded))
    assert essence(interrupted(pipeline.denoiser, encoded, scratch / "state")) == want


def assert_bf16_is_close(folder, spec, inputs, **options):
    """To the float32 run on the CPU. bf16 keeps 8 bits, and guidance multiplies its error."""
    exact = shared(folder).generate([spec], inputs)
    output = load(folder, device="cuda", dtype="bf16", **options).generate([spec], inputs)
    assert TOLERANCE < relative_error(output.steps[-1], exact.steps[-1]) < 0.05
    assert output.frames.shape == exact.frames.shape
