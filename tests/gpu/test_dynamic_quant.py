"""`fp8-dynamic` and `int8-dynamic`: their matmuls run in 8 bits, on any number of rows."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torchao.quantization.quantize_.workflows.int8 import int8_tensor

from models.demo import FOLDER
from models.errors import SetupError
from tests.gpu.cases import CASES
from tests.models.parity import load, relative_error

ON_DEVICE = {"device": "cuda", "dtype": "bf16"}
SPEC = CASES["wan"].spec


MATMULS = {
    "int8-dynamic": (int8_tensor, "int_scaled_matmul", torch.int8),
    "fp8-dynamic": (torch, "_scaled_mm", torch.float8_e4m3fn),
}


@pytest.mark.parametrize("quant", MATMULS)
def test_matmuls_run_in_8_bits_and_stay_close(gpu, quant):
    owner, name, dtype = MATMULS[quant]
    if quant == "fp8-dynamic" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs compute capability 8.9")
    pipeline = load(FOLDER, **ON_DEVICE, quant=quant)
    spec = replace(SPEC, prompt="red", negative_prompt="")
    output = pipeline.generate([spec])
    assert output.trace.effective["quant"] == quant
    assert 0 < relative_error(output.steps[-1], load(FOLDER, **ON_DEVICE).generate([spec]).steps[-1]) < 0.1

    layer = pipeline.denoiser.loader.modules["transformer"].blocks[0].attn1.to_q
    with torch.no_grad(), mock.patch.object(owner, name, wraps=getattr(owner, name)) as matmul:
        one_row_of_zeros = layer(torch.zeros(1, layer.in_features, device="cuda", dtype=torch.bfloat16))
    assert torch.equal(one_row_of_zeros[0], layer.bias)
    operand = matmul.call_args.args[0]
    assert operand.dtype == dtype
    assert dtype != torch.int8 or len(operand) > 16, "CUDA refuses fewer rows"


@pytest.mark.parametrize(
    ("capability", "options", "words"),
    [
        ((8, 6), ON_DEVICE, "Ada or Hopper"),
        ((9, 0), {}, "Ada or Hopper"),
        ((9, 0), {"device": "cuda"}, "bf16"),
    ],
)
def test_fp8_matmuls_need_a_recent_gpu_and_bf16(standin, capability, options, words):
    standin.capability = capability
    with pytest.raises(SetupError, match=words):
        load(FOLDER, **options, quant="fp8-dynamic")


def test_int8_matmuls_refuse_fp16():
    with pytest.raises(SetupError, match="not fp16"):
        load(FOLDER, dtype="fp16", quant="int8-dynamic")
