import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from models.demo import FOLDER
from models.errors import GenerationError
from models.parallel.mesh import Mesh
from models.sampling.step_cache import PRESETS, StepCache
from models.spec import Spec
from models.tensors import read_if_finite, unpack
from tests.gpu.cases import CASES, I2V, Case
from tests.models.parity import TOLERANCE, relative_error, shared
from tests.models.pausing import essence, finish, inputs_for, interrupted, saved_after, undisturbed
from tests.tiny.ltx import save_ltx

SPEC = Spec("a red circle moving left", 64, 64, 5, 8, 30, guidance_scale=3.0, step_dump=True)
FAST = replace(SPEC, acceleration="fast")
ACCELERATING = ("wan-ti2v", "ltx2", "cogvideox", "magi2", "flux", "flux2-klein", "sdxl")


def line(step):
    return [50 + step, 50 - step]


def turning(radians_a_step):
    return lambda step: [math.cos(radians_a_step * step), math.sin(radians_a_step * step)]


def run(preset, *curves, phase=lambda step: 0, steps=30, mesh=Mesh()):  # noqa: B008
    """Each curve is an item's true prediction by step. Returns the cache, its outputs and the steps run."""
    step_cache, outputs, computed = StepCache(PRESETS[preset], steps, len(curves)), [], []
    for step in range(steps):

        def compute(branches, step=step):
            computed.append(step)
            true = torch.tensor([curve(step) for curve in curves], dtype=torch.float32)
            return {name: {"x": true} for name in branches}

        outputs.append(step_cache.predict(step, "ab", phase(step), compute)["b"]["x"])
        errors = step_cache.errors(mesh)
        step_cache.plan(read_if_finite("the curve", outputs[-1], errors))
    return step_cache, torch.stack(outputs, dim=1), computed


def test_exact_skips_nothing():
    step_cache, _, computed = run("exact", line)
    assert (step_cache.skipped(), computed) == ({}, list(range(30)))


@pytest.mark.parametrize("preset", ["fast", "fastest"])
@pytest.mark.parametrize("steps", [1, 4, 5, 30, 100])
def test_a_line_is_reproduced_and_the_report_is_what_was_skipped(preset, steps):
    step_cache, outputs, computed = run(preset, line, steps=steps)
    torch.testing.assert_close(outputs[0], torch.tensor([line(step) for step in range(steps)]).float())
    skipped = [step for step in range(steps) if step not in computed]
    assert step_cache.skipped().get("skipped_steps", []) == skipped
    assert bool(skipped) == (steps > 4) and not {0, 1, steps - 2, steps - 1} & set(skipped)
    assert max(np.diff(computed), default=1) <= PRESETS[preset].max_gap


def test_the_faster_a_prediction_changes_the_more_steps_are_computed():
    fast, fastest = ([len(run(p, turning(r))[2]) for r in (0.01, 0.15, 1.5)] for p in ("fast", "fastest"))
    assert fast[0] < fast[1] < fast[2] == fastest[2] == 30
    assert fastest[1] < fast[1]


def test_a_sudden_change_stops_the_skipping_until_it_has_passed():
    computed = run("fast", lambda step: [0, (-1) ** step] if 20 <= step < 30 else [1, 0], steps=60)[2]
    assert len([step for step in computed if step < 20]) < 8
    assert set(range(26, 30)) <= set(computed)
    assert len([step for step in computed if 35 <= step < 55]) < 6


def test_a_computed_step_makes_up_for_the_error_of_those_skipped():
    curve = turning(0.05)
    _, outputs, computed = run("fast", curve, steps=200)
    errors = (outputs[0] - torch.tensor([curve(step) for step in range(200)]))[: computed[8] + 1]
    of_skipped = errors[[step for step in range(len(errors)) if step not in computed]]
    assert errors.sum(0).norm() < of_skipped.sum(0).norm() / 3


def test_nothing_is_estimated_across_a_change_of_expert():
    assert {12, 13} <= set(run("fastest", line, phase=lambda step: int(step >= 12))[2])


def test_nan_in_a_measured_step_is_still_an_error():
    with pytest.raises(GenerationError, match="the curve produced NaN"):
        run("fast", lambda step: [1, math.nan if step == 4 else 1])


def test_each_item_of_a_batch_skips_and_gets_what_it_would_alone():
    curves = line, turning(0.1), turning(0.15)
    together, outputs, computed = run("fast", *curves)
    alone = [run("fast", curve) for curve in curves]
    for item, (step_cache, output, _) in enumerate(alone):
        assert together.skipped(item) == step_cache.skipped() and outputs[item].equal(output[0])
    assert together.skipped(0) != together.skipped(2)
    assert computed == alone[2][2], "the smoother items use the passes of the roughest"


def _with_a_curve_of_its_own(mesh):
    return run("fast", turning(0.5 * (mesh.cfg.rank + mesh.sequence.rank)), mesh=mesh)[2]


def test_ranks_that_measure_differently_all_follow_rank_0(ranks):
    assert ranks.run((2, 2), _with_a_curve_of_its_own) == [run("fast", turning(0))[2]] * 4


def test_all_ranks_skip_alike_and_no_state_outlives_a_request(ranks):
    exact, first, _, again = map(shared(FOLDER).generate, ([SPEC], [FAST], [FAST.item(1)], [FAST]))
    assert np.array_equal(first.frames, again.frames)
    assert (exact.report.notes[0].cache, first.report.notes[0].cache) == ([], ["denoise_steps"])
    assert TOLERANCE < relative_error(first.steps[-1], exact.steps[-1]) < 0.1
    for output in ranks.generate((2, 2), FOLDER, [FAST]) + ranks.generate((1, 1, 3), FOLDER, [FAST]):
        assert output.report.notes == first.report.notes
        assert relative_error(output.steps[-1], first.steps[-1]) < TOLERANCE


def assert_batch_is_its_items(engine, batch, items, path):
    """The batch is also paused at every step. Returns each item's skipped steps."""
    latents, report = interrupted(engine, batch, path)
    for item, inputs in enumerate(items):
        alone, own = undisturbed(engine, inputs)
        assert report.notes[item] == own.notes[0]
        for name, array in alone.arrays.items():
            assert relative_error(unpack(latents.arrays[name])[item], unpack(array)[0]) < TOLERANCE
    return [notes.effective["skipped_steps"] for notes in report.notes]


def test_a_paused_batch_whose_items_skip_different_steps(tmp_path, monkeypatch):
    # The demo's clips are much alike, so it takes a tight tolerance for them to differ often.
    monkeypatch.setitem(PRESETS, "fast", replace(PRESETS["fast"], early_tolerance=0.1, late_tolerance=0.15))
    pipeline = shared(FOLDER)
    specs = [replace(FAST, steps=20).item(index) for index in range(3)]
    batch, items = inputs_for(pipeline, specs), [inputs_for(pipeline, [spec]) for spec in specs]
    skipped = assert_batch_is_its_items(pipeline.denoiser, batch, items, tmp_path / "state")
    assert len(set(map(tuple, skipped))) > 1


@pytest.mark.parametrize("name", ACCELERATING)
def test_every_family_skips_steps_in_a_paused_batch(name, saved, tmp_path, tolerant_presets):
    case = CASES[name]
    pipeline = shared(saved(case.save, case.form), **{"family": case.options} if case.options else {})
    specs = [replace(case.spec, steps=7, acceleration="fastest").item(index) for index in range(2)]
    batch = inputs_for(pipeline, specs, case.pictures * 2)
    items = [inputs_for(pipeline, [spec], case.pictures) for spec in specs]
    assert all(assert_batch_is_its_items(pipeline.denoiser, batch, items, tmp_path / "state"))


def test_a_skipped_step_draws_the_noise_that_a_computed_one_would(saved, tolerant_presets):
    case = Case(save_ltx, "0.9.5", I2V, options={"image_cond_noise_scale": 0.15})
    pipeline, spec = shared(saved(case.save, case.form), family=case.options), replace(case.spec, steps=10)
    exact, fast = (
        pipeline.generate([replace(spec, acceleration=name)], case.pictures) for name in ("exact", "fastest")
    )
    assert fast.trace.effective["skipped_steps"] and fast.report.noise_sha256 == exact.report.noise_sha256


@pytest.mark.parametrize(("preset", "goes_on_from"), [("exact", 2), ("fast", 0)])
def test_a_state_that_was_saved_under_the_fixed_schedules(preset, goes_on_from):
    pipeline = shared(FOLDER)
    engine, inputs = pipeline.denoiser, inputs_for(pipeline, [replace(SPEC, steps=6, acceleration=preset)])
    state = saved_after(engine, inputs, 2)
    entry = next(pair for pair in state.values["state"]["dict"] if pair[0] == "step_cache")
    entry[1] = {"tuple": [{"list": []}, {"list": []}, {"list": []}, None]}
    total = engine.start(*inputs, state)
    assert engine.steps_done == goes_on_from
    result = finish(engine, total)
    assert any("started over" in warning for warning in result[1].notes[0].warnings) == (not goes_on_from)
    assert essence(result)[0] == essence(undisturbed(engine, inputs))[0]
