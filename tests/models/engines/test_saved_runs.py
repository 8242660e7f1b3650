"""A run that is saved and restored gives the bytes of an undisturbed one."""

import time
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from models.engines.denoise import DenoiseEngine
from models.engines.run import MAX_SPANS
from models.loading.options import Lora
from models.parallel.layout import ParallelLayout
from models.sampling.noise import Noise
from models.sampling.schedulers import load_scheduler_state, scheduler_state, scheduler_step
from models.sampling.state_tree import decode_state, encode_state
from models.tensors import unpack
from tests.gpu.cases import CASES, CLIP, GUIDED, I2V, Case
from tests.models.parity import TOLERANCE, load, relative_error, shared
from tests.models.pausing import essence, finish, inputs_for, interrupted, saved_after, undisturbed
from tests.models.ranks import denoiser_on
from tests.tiny.cogvideox import save_cogvideox
from tests.tiny.lora import save_lora
from tests.tiny.ltx import save_ltx
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

PAUSABLE = {name: case for name, case in CASES.items() if not name.startswith("generic")} | {
    "fastwan": Case(save_wan, "2.1-t2v", CLIP, options={"distilled": True}),
    "ltx-noisy-picture": Case(save_ltx, "0.9.5", I2V, options={"image_cond_noise_scale": 0.15}),
    "cogvideox-2b": Case(save_cogvideox, "2b", CLIP),
    "sd-lcm": Case(save_sd, "sd-lcm", GUIDED),
}
# These share a sampler with another case, which tries every scheduler.
OWN_SCHEDULER_ONLY = ("wan", "wan-i2v", "wan-two-experts", "wan-ti2v", "flux2-klein", "sd-lcm", "cogvideox")
WAN = CASES["wan"]
CPU = torch.device("cpu")


def pipeline_of(saved, case):
    return shared(saved(case.save, case.form), **{"family": case.options} if case.options else {})


def assert_close(got, want, tolerance=TOLERANCE):
    assert (got[1].noise_sha256, got[1].notes) == (want[1].noise_sha256, want[1].notes)
    for name, array in want[0].arrays.items():
        assert relative_error(unpack(got[0].arrays[name]), unpack(array)) < tolerance


@pytest.mark.parametrize("name", PAUSABLE)
def test_every_family_and_scheduler_goes_on_from_every_step(name, saved, tmp_path):
    case = PAUSABLE[name]
    pipeline = pipeline_of(saved, case)
    engine, spec = pipeline.denoiser, replace(case.spec, steps=max(3, case.spec.steps))
    _, *encoded = inputs_for(pipeline, [spec], case.pictures)
    for scheduler in engine.card.schedulers[: 1 if name in OWN_SCHEDULER_ONLY else None] or [None]:
        inputs = [replace(spec, scheduler=scheduler)], *encoded
        got = interrupted(engine, inputs, tmp_path / "state")
        assert essence(got) == essence(undisturbed(engine, inputs)), scheduler


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("PNDMScheduler", {}),
        ("HeunDiscreteScheduler", {}),
        ("DEISMultistepScheduler", {"solver_order": 3}),
        ("DPMSolverSinglestepScheduler", {}),
        ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
        ("SASolverScheduler", {}),
        ("TCDScheduler", {}),
        ("DDPMScheduler", {}),
    ],
)
def test_other_schedulers_that_a_checkpoint_may_name(name, config):
    def run(restoring):
        def fresh():
            scheduler = getattr(diffusers, name)(**config)
            scheduler.set_timesteps(6)
            return scheduler

        noise, scheduler = Noise([1]), fresh()
        latents = noise.draw(2, 4, 4)
        for timestep in scheduler.timesteps:
            if restoring:
                state, scheduler = decode_state(*encode_state(scheduler_state(scheduler), CPU), CPU), fresh()
                load_scheduler_state(scheduler, state)
            latents = scheduler_step(scheduler, latents.sin(), timestep, latents, noise)
        return latents

    assert torch.equal(run(restoring=True), run(restoring=False))


def test_an_accelerated_batch_across_two_experts(saved, tmp_path, tolerant_presets):
    case = CASES["wan-two-experts"]
    pipeline, spec = pipeline_of(saved, case), replace(case.spec, steps=20, acceleration="fastest")
    inputs = inputs_for(pipeline, [spec, replace(spec.item(1), prompt="a blue square")])
    got = interrupted(pipeline.denoiser, inputs, tmp_path / "state")
    assert essence(got) == essence(undisturbed(pipeline.denoiser, inputs))
    assert got[1].trace.effective["skipped_steps"]
    assert len([span for span in got[1].trace.spans if span.stage != "text_encode"]) == MAX_SPANS


def test_saving_leaves_the_run_going_and_later_steps_leave_the_copy_alone(saved):
    pipeline = pipeline_of(saved, WAN)
    engine, inputs = pipeline.denoiser, inputs_for(pipeline, [replace(WAN.spec, steps=4)])
    want, total = essence(undisturbed(engine, inputs)), engine.start(*inputs)
    engine.step()
    state = engine.save()
    assert state.nbytes > 0
    assert essence(finish(engine, total)) == want
    for _ in range(2):  # nor does going on from it
        assert essence(finish(engine, engine.start(*inputs, state))) == want


def test_previews_and_warnings_go_on_and_the_pause_is_in_no_span(saved):
    pipeline = pipeline_of(saved, WAN)
    engine, inputs = pipeline.denoiser, inputs_for(pipeline, [WAN.spec])
    engine.start(*inputs)
    engine.step_and_preview()
    engine._run.batch.warn(0, "from the first step")
    state, paused = engine.save(), time.time()
    want = engine.step_and_preview().preview
    state.values.update(peak_memory_mb=1e9, added_by_the_service=1)
    resumed = time.time()
    engine.start(*inputs, state)
    assert want is not None and np.array_equal(engine.step_and_preview().preview, want)
    report = engine.finish()[1]
    assert report.notes[0].warnings == ["from the first step"]
    assert report.trace.peak_memory_mb["denoiser"] == 1e9
    before, after = (span for span in report.trace.spans if span.stage == "denoise")
    assert before.end <= paused and resumed <= after.start


@pytest.mark.cuda
def test_with_loras_in_bf16_with_offload_and_another_lora_in_between(gpu, saved, tmp_path):
    folder = saved(WAN.save, WAN.form)
    files = {name: save_lora(folder, tmp_path / name, n, transformer=["to_v"]) for n, name in enumerate("ab")}
    loras = {name: Lora(str(file)) for name, file in files.items()}
    pipeline = load(folder, device="cuda", dtype="bf16", offload="sequential", loras=loras)
    inputs, other = (inputs_for(pipeline, [replace(WAN.spec, steps=3, lora={n: 0.7})]) for n in "ab")
    engine, idle = pipeline.denoiser, gpu.allocated()
    got, want = interrupted(engine, inputs, tmp_path / "state", other), undisturbed(engine, inputs)
    assert essence(got) == essence(want)
    assert essence(want)[0] != essence(undisturbed(engine, other))[0]
    restored = finish(engine, engine.start(*inputs, saved_after(engine, inputs, 3)))
    moved = [report.trace.effective["offload_bytes_per_step"] for _, report in (restored, want)]
    assert moved[0] == moved[1] > 0
    state = saved_after(engine, inputs, 2)
    assert gpu.allocated() == idle, "a paused run takes no memory on the device"

    resident = DenoiseEngine(engine.family, replace(engine.loader.options, offload="none"))
    assert_close(finish(resident, resident.start(*inputs, state)), want)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["wan", "ltx2", "magi2", "sd"])
def test_a_run_moves_between_the_cpu_and_the_device(name, gpu, saved):
    case = CASES[name]
    pipeline = pipeline_of(saved, case)
    on_cpu, inputs = pipeline.denoiser, inputs_for(pipeline, [replace(case.spec, steps=3)], case.pictures)
    on_device = DenoiseEngine(on_cpu.family, replace(on_cpu.loader.options, device="cuda", attention="auto"))
    total = on_device.start(*inputs, saved_after(on_cpu, inputs, 1))
    on_device.step()
    on_cpu.start(*inputs, on_device.save())
    on_device.abandon()
    assert on_cpu.steps_done == 2
    assert_close(finish(on_cpu, total), undisturbed(on_cpu, inputs), 1e-2 if gpu.real else TOLERANCE)


def _save_on_rank_0(mesh, folder, inputs):
    engine = denoiser_on(mesh, folder)
    total = engine.start(*inputs)
    for _ in range(total - 2):
        engine.step()
    state = engine.save() if mesh.cfg.rank == mesh.sequence.rank == 0 else None
    return state, finish(engine, total)


def _go_on(mesh, folder, inputs, state):
    engine = denoiser_on(mesh, folder)
    total = engine.start(*inputs, state)
    assert engine.steps_done == state.step
    return finish(engine, total)


@pytest.mark.parametrize(("name", "changes"), [("wan", {"steps": 6, "acceleration": "fast"}), ("magi2", {})])
def test_rank_0s_state_does_for_every_rank_and_for_other_layouts(name, changes, ranks, saved):
    case = CASES[name]
    folder, spec = saved(case.save, case.form), replace(case.spec, **{"steps": 3} | changes)
    inputs = inputs_for(shared(folder), [spec], case.pictures)
    (state, want), *_ = ranks.run((2, 2), _save_on_rank_0, folder, inputs)
    for got in ranks.run((2, 2), _go_on, folder, inputs, state):
        assert essence(got) == essence(want)
    alone = shared(folder).denoiser
    assert_close(finish(alone, alone.start(*inputs, state)), want)
    for got in ranks.run((2, 2), _go_on, folder, inputs, saved_after(alone, inputs, 1)):
        assert_close(got, want)
    ring = ParallelLayout(ring=3)
    (from_ring, _), *_ = ranks.run(ring, _save_on_rank_0, folder, inputs)
    for got in ranks.run(ring, _go_on, folder, inputs, state):
        assert_close(got, want)
    assert_close(finish(alone, alone.start(*inputs, from_ring)), want)
