from dataclasses import replace

import numpy as np
import pytest
import torch

from models.demo import FOLDER
from models.sampling.step_cache import PRESETS, StepCache
from models.spec import Spec
from tests.models.parity import TOLERANCE, load, relative_error

SPEC = Spec("a red circle moving left", 64, 64, 5, 8, 30, guidance_scale=3.0, step_dump=True)


def run(preset, phase=lambda step: 0, steps=30):
    """Predictions that are linear in the step, which skipping must then reproduce."""
    step_cache, computed = StepCache(PRESETS[preset], steps), {}
    for step in range(steps):
        true = {name: {"x": torch.tensor(2.0 * step + 100 * phase(step) + k)} for k, name in enumerate("ab")}

        def compute(branches, step=step, true=true):
            computed[step] = tuple(branches)
            return {name: true[name] for name in branches}

        torch.testing.assert_close(step_cache.predict(step, "ab", phase(step), compute), true)
    return step_cache, computed


def test_exact_skips_nothing():
    step_cache, computed = run("exact")
    assert (step_cache.skipped(), set(computed.values()), len(computed)) == ({}, {("a", "b")}, 30)


@pytest.mark.parametrize(("preset", "passes"), [("fast", 26), ("fastest", 19)])
def test_the_report_is_what_was_skipped(preset, passes):
    step_cache, computed = run(preset)
    assert sum(map(len, computed.values())) == passes
    assert step_cache.skipped_steps == [step for step in range(30) if step not in computed]
    assert step_cache.skipped_guidance == [step for step, branches in computed.items() if len(branches) == 1]


def test_nothing_is_estimated_across_a_change_of_expert():
    assert {12, 13} <= set(run("fastest", lambda step: int(step >= 12))[1])


def test_all_ranks_skip_alike_and_no_state_outlives_a_request(ranks):
    pipeline, fastest = load(FOLDER), replace(SPEC, acceleration="fastest")
    exact, first, _, again = map(pipeline.generate, ([SPEC], [fastest], [fastest.item(1)], [fastest]))
    assert np.array_equal(first.frames, again.frames)
    assert (exact.report.notes[0].cache, first.report.notes[0].cache) == ([], ["denoise_steps"])
    assert TOLERANCE < relative_error(first.steps[-1], exact.steps[-1]) < 0.1
    for output in ranks.generate((2, 2), FOLDER, [fastest]):
        assert relative_error(output.steps[-1], first.steps[-1]) < TOLERANCE
