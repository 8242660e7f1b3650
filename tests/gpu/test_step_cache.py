"""`acceleration` on the device, in bf16."""

from dataclasses import replace

from models.demo import FOLDER
from models.spec import Spec
from tests.models.parity import load
from tests.models.pausing import inputs_for


def test_every_step_of_a_batch_waits_for_the_device_once(standin):
    pipeline = load(FOLDER, device="cuda", dtype="bf16")
    spec = Spec("a red circle moving left", 64, 64, 1, 8, 14, guidance_scale=3.0, acceleration="fastest")
    engine, waits = pipeline.denoiser, []
    for _ in range(engine.start(*inputs_for(pipeline, [spec, replace(spec, noise_seed=1)]))):
        before = standin.syncs.total()
        engine.step()
        waits.append(standin.syncs.total() - before)
    assert all(notes.effective["skipped_steps"] for notes in engine.finish()[1].notes)
    assert waits == [1] * 14, standin.syncs
