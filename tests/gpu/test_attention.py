"""Which attention kernel runs on which card."""

from dataclasses import replace

import pytest
import torch

from models.errors import SetupError
from models.loading.options import LoadOptions
from models.optimize import attention
from models.optimize.sdpa_override import SdpaOverride
from tests.gpu.cases import CASES
from tests.models.families.video_parity import family_of
from tests.models.parity import load, relative_error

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


@pytest.mark.parametrize(
    ("installed", "want"),
    [
        ((), ["native"] * 6),
        (("flash", "_flash_3"), ["native", "flash", "flash", "_flash_3", "native", "flash"]),
    ],
)
def test_auto_leaves_cudnn_to_torch(standin, ltx, monkeypatch, installed, want):
    def fault(name, *_, **__):  # FlashAttention's packages have no CPU kernels to stand in
        return None if name in installed or name.startswith("_native") else "not installed"

    monkeypatch.setattr(attention, "_fault", fault)
    card, chosen = family_of(ltx).card, []
    for standin.capability in CARDS.values():
        chosen.append(attention.choose_backend(HALF, card))
    assert chosen == want


def test_a_kernel_that_the_card_lacks_stops_start_up(standin, ltx):
    standin.capability = CARDS["T4"]
    with pytest.raises(SetupError, match="'_native_cudnn' does not run on this cuda"):
        attention.choose_backend(replace(HALF, attention="_native_cudnn"), family_of(ltx).card)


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
