"""Which attention kernel runs on which card."""

import math
from dataclasses import replace

import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName

from models.errors import SetupError
from models.loading.options import LoadOptions
from models.optimize import attention_choice
from models.optimize.attention_choice import choose_backend
from models.optimize.sdpa_override import SdpaOverride
from models.parallel.mesh import Axis, Mesh
from tests.gpu.cases import CASES
from tests.models.families.video_parity import family_of
from tests.models.parity import load, relative_error
from tests.released import released

CARDS = {
    "T4": (7, 5),
    "A100": (8, 0),
    "RTX 4090": (8, 9),
    "H100": (9, 0),
    "B200": (10, 0),
    "RTX 5090": (12, 0),
}
HALF = LoadOptions(device="cuda", dtype="fp16")


@pytest.fixture(scope="module")
def ltx(tmp_path_factory):
    return CASES["ltx"].save("0.9.0", tmp_path_factory.mktemp("ltx"))


@pytest.fixture
def cudnn(gpu):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("cuDNN attention needs Ampere")
    return {"device": "cuda", "dtype": "bf16", "attention": "_native_cudnn"}


@pytest.fixture
def kernels(standin, monkeypatch):
    """Seconds by installed backend. FlashAttention's packages have no CPU kernels to stand in."""
    seconds = {"native": 1.0}
    monkeypatch.setattr(
        attention_choice, "_fault", lambda name, *_, **__: None if name in seconds else "absent"
    )
    monkeypatch.setattr(attention_choice, "_seconds", lambda name, *_: seconds[name])
    return seconds


ALL = {
    "_native_cudnn": 0.9,
    "flash": 0.8,
    "flash_hub": 0.7,
    "_flash_3": 0.6,
    "_flash_3_hub": 0.5,
    "sage": 0.1,
}


@pytest.mark.parametrize(
    ("installed", "options", "want"),
    [
        ({}, {}, "native native native native native native"),
        (ALL, {}, "native flash flash _flash_3 flash flash"),
        (ALL, {"hub_kernels": True}, "refused flash_hub flash_hub _flash_3_hub flash_hub flash_hub"),
        (ALL, {"deterministic": True}, "native native native native native native"),
        ({"flash": 0.97, "_flash_3": 1.5}, {}, "native native native native native native"),
        ({"_native_cudnn": 0.5}, {}, "native _native_cudnn _native_cudnn native native _native_cudnn"),
    ],
)
def test_auto_takes_the_clearly_fastest_exact_kernel(standin, ltx, kernels, installed, options, want):
    kernels |= installed
    family, chosen = family_of(ltx), []
    for standin.capability in CARDS.values():
        try:
            chosen.append(choose_backend(replace(HALF, **options), family, Mesh()))
        except SetupError:
            chosen.append("refused")
    assert chosen == want.split()


def test_under_a_ring_auto_leaves_out_kernels_without_the_log_sum_exp(standin, ltx, kernels):
    kernels |= {"flash": 0.5, "_native_cudnn": 0.8}  # FlashAttention is not here, so it gives none
    standin.capability = CARDS["A100"]
    ring = Mesh(sequence=Axis(2, inner=(Axis(2), Axis())))
    assert (
        attention_choice._auto(HALF, family_of(ltx), ring, torch.device("cuda"), torch.float16)
        == "_native_cudnn"
    )


@pytest.mark.parametrize(
    ("name", "ranks", "want"),
    [("Wan2.1-T2V-1.3B-Diffusers", 1, (32760, 12, 128)), ("FLUX.1-dev", 2, (4096 + 512, 12, 128))],
)
def test_kernels_are_timed_at_the_default_requests_shape(tmp_path, name, ranks, want):
    family, mesh = family_of(released(name, tmp_path)), Mesh(sequence=Axis(ranks))
    assert attention_choice.attention_shape(family, HALF, mesh) == want


def test_a_kernel_that_refuses_the_shape_is_never_the_fastest(standin):
    device = torch.device("cuda")
    assert attention_choice._seconds("_native_cudnn", (64, 2, 64), device, torch.float16) < math.inf
    standin.capability = CARDS["T4"]
    assert attention_choice._seconds("_native_cudnn", (64, 2, 64), device, torch.float16) == math.inf


def test_sage_is_marked_lossy():
    lossy = {backend.value for backend in AttentionBackendName if attention_choice.is_lossy(backend.value)}
    assert {"sage", "sage_hub", "_sage_qk_int8_pv_fp8_cuda"} <= lossy
    assert not lossy & {
        "native",
        *(name for gpu in range(13) for name in attention_choice._candidates(gpu, True)),
    }


def test_a_kernel_that_the_card_lacks_stops_start_up(standin, ltx):
    standin.capability = CARDS["T4"]
    with pytest.raises(SetupError, match="'_native_cudnn' does not run on this cuda"):
        choose_backend(replace(HALF, attention="_native_cudnn"), family_of(ltx), Mesh())


@pytest.mark.parametrize("kernel", ["auto", "_native_cudnn"])
def test_an_empty_prompt_is_one_key_and_runs(ltx, cudnn, kernel):
    """With both prompts empty no mask is needed, as on a `cfg_parallel` rank with no negative prompt."""
    spec = replace(CASES["ltx"].spec, task="t2v", prompt="", negative_prompt="")
    output = load(ltx, **cudnn | {"attention": kernel}).generate([spec])
    assert kernel in ("auto", output.trace.effective["attention"])
    assert relative_error(output.steps[-1], load(ltx).generate([spec]).steps[-1]) < 0.05


def test_rerouted_attention_takes_one_key(ltx, cudnn):
    class Stock(torch.nn.Module):
        forward = staticmethod(lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv))

    model = Stock()
    route = SdpaOverride(model, load(ltx, **cudnn).denoiser.loader)
    q, k, v = (torch.randn(1, 2, tokens, 64, dtype=torch.bfloat16, device="cuda") for tokens in (8, 1, 1))
    assert torch.equal(model(q, k, v), v.expand_as(q))
    assert route.used
