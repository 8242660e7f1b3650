"""The oneDNN kernels give what PyTorch's own do."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from models.loading.options import Lora
from models.optimize import cpu_kernels
from models.optimize.attention import ONEDNN, run_attention
from tests.gpu.cases import CASES
from tests.models.parity import load, relative_error
from tests.tiny.lora import save_lora


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize(("keys", "scale"), [(5, None), (400, None), (400, 0.5)])
def test_attention_keeps_large_logits_exact(monkeypatch, dtype, limit, keys, scale):
    monkeypatch.setattr(cpu_kernels, "_LOGITS_AT_ONCE", 100 * keys)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (3 * torch.randn(2, n, 3, 16, generator=generator).to(dtype) for n in (333, keys, keys))
    want = scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k, v)), scale=scale)
    assert relative_error(run_attention(ONEDNN, q, k, v, scale=scale), want.transpose(1, 2)) < limit


def test_attention_with_a_mask_or_causal_order_goes_to_torch():
    q, k, v = torch.randn(3, 1, 400, 2, 8, generator=torch.Generator().manual_seed(0))
    for arguments in ({"is_causal": True}, {"mask": torch.arange(400).expand(1, 1, 1, -1) < 9}):
        assert torch.equal(*(run_attention(name, q, k, v, **arguments) for name in (ONEDNN, "native")))


@pytest.mark.skipif(not cpu_kernels.has_bf16_vectors(), reason="this processor has no AVX-512 bf16")
@pytest.mark.parametrize("name", ["wan", "flux", "sdxl"])
def test_prepacked_bf16_weights_take_loras_and_add_no_error(saved, tmp_path, monkeypatch, name):
    case = CASES[name]
    folder, denoiser = saved(case.save, case.form), "unet" if name == "sdxl" else "transformer"
    loras = {"style": Lora(str(save_lora(folder, tmp_path, 0, **{denoiser: ["to_q", "to_v"]})))}
    specs = [replace(case.spec, lora={"style": 1.0}).item(k) for k in range(4)]
    exact = load(folder, loras=loras).generate(specs).steps[-1]
    plain = load(folder, loras=loras, dtype="bf16", attention="native").generate(specs)
    monkeypatch.setattr(cpu_kernels, "_SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(cpu_kernels, "_FEWEST_LOGITS", 1)
    pipeline = load(folder, loras=loras, dtype="bf16")
    output = pipeline.generate(specs)
    assert any(weight.is_mkldnn for weight in pipeline.denoiser.loader.modules[denoiser].parameters())
    assert output.trace.effective["attention"] == ONEDNN
    assert relative_error(output.steps[-1], exact) < 1.5 * relative_error(plain.steps[-1], exact)
