"""Other requests may use the VAE between two chunks of a decode."""

from dataclasses import replace

import pytest

from models.engines.vae import VaeEngine
from models.families.protocol import can_pause_decode
from models.wire import Frames
from tests.gpu.cases import CASES
from tests.models.parity import picture, shared
from tests.models.pausing import inputs_for, undisturbed


def content(piece):
    return (piece.pixels if isinstance(piece, Frames) else piece.samples).tobytes(), piece.trace.effective


def request_of(name, saved, **changes):
    case = CASES[name]
    pipeline = shared(saved(case.save, case.form), **{"family": case.options} if case.options else {})
    specs = [replace(case.spec, **{"steps": 1} | changes)]
    return pipeline.vae, specs, undisturbed(pipeline.denoiser, inputs_for(pipeline, specs, case.pictures))[0]


def assert_exact(vae, long, short):
    want, want_short = ([content(piece) for piece in vae.decode(*request)] for request in (long, short))
    got = []
    for piece in vae.decode(*long):
        got.append(content(piece))
        assert [content(each) for each in vae.decode(*short)] == want_short
        if "i2v" in vae.card.tasks:
            vae.encode(short[0], [picture()])
        cancelled = vae.decode(*short)
        next(cancelled)
        cancelled.close()
    assert got == want
    return got


@pytest.mark.parametrize(
    "name", ["wan-i2v", "ltx", "ltx2", "cogvideox", "magi2", "flux", "sd", "generic-sd3"]
)
def test_a_decode_and_an_encode_between_chunks_change_nothing(name, saved):
    vae, *long = request_of(name, saved)
    assert can_pause_decode(vae.family)
    pieces = assert_exact(vae, long, request_of(name, saved, noise_seed=8)[1:])
    assert len(pieces) > 1 or name not in ("wan-i2v", "ltx2", "magi2")


@pytest.mark.cuda
def test_with_offload_and_tiling_which_the_other_request_switches_off(gpu, saved):
    vae, *long = request_of("ltx2", saved)
    options = replace(vae.loader.options, device="cuda", offload="model", vae_tiling=True)
    pieces = assert_exact(VaeEngine(vae.family, options), long, request_of("ltx2", saved, width=32)[1:])
    assert pieces[-1][1]["vae_tiling"]


@pytest.mark.cuda
def test_a_decode_reports_its_own_peak_memory(gpu, saved):
    vae, *small = request_of("wan", saved, num_frames=9)
    large = request_of("wan", saved, width=128, height=128)[1:]
    vae = VaeEngine(vae.family, replace(vae.loader.options, device="cuda", offload="model"))

    def peaks(pieces):
        return [piece.trace.peak_memory_mb["vae_decoder"] for piece in pieces]

    paused = vae.decode(*small)
    first, between, rest = peaks([next(paused)]), peaks(vae.decode(*large)), peaks(paused)
    assert first[0] <= rest[-1] < between[-1]
