import numpy as np

from deployments.denoiser.run import DenoiseRun, RunOptions, within_paused_limit
from models.spec import Spec
from models.wire import Array, EncodedText, SavedRun, Trace


def run_of(steps, paused_bytes=0):
    state = {"latents": Array(np.zeros(paused_bytes, np.uint8), "uint8", (paused_bytes,))}
    saved = SavedRun(1, state, {}) if paused_bytes else None
    return DenoiseRun(
        [Spec("a", 16, 16, 1, 1, steps)], EncodedText([], [], [], Trace()), None, RunOptions(), saved
    )


def test_past_half_the_limit_only_a_shorter_run_starts_and_past_all_of_it_none():
    paused, long, short = run_of(50, 1000), run_of(50), run_of(4)
    runs = [paused, long, short]
    assert within_paused_limit(runs, 2001) == runs
    assert within_paused_limit(runs, 2000) == [paused, short]
    assert within_paused_limit(runs, 1000) == [paused]
