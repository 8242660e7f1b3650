"""Offload at the released size of Wan 14B."""

from dataclasses import replace

import pytest
import torch

from models.engines.denoise import DenoiseEngine
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.loading.options import LoadOptions
from models.memory.plan import usable_bytes
from models.memory.stage import GIB, Budget
from models.optimize.offload import pinning
from models.spec import Spec
from models.tensors import pack_all
from models.wire import EncodedText, Trace
from tests.released import released


@pytest.mark.parametrize(("quant", "resident", "gib"), [(None, 14, 34.0), ("int8", 29, 7.2)])
def test_bytes_a_step_for_wan_14b_at_720p_on_a_24_gb_card(
    standin, tmp_path, monkeypatch, quant, resident, gib
):
    """The figures in docs/performance.md. The weights have their released shapes and no values."""

    def hollow(loader, component, **_):
        model = loader.outline(component)
        for name, parameter in model.named_parameters():
            if not set(name.split(".")) & set(model._keep_in_fp32_modules):
                parameter.data = parameter.data.to(loader.dtype)
        return loader.adopt(component, model)

    monkeypatch.setattr(Loader, "model", hollow)
    standin.hollow_above = 2**16
    wan = find_family(Checkpoint.open(str(released("Wan2.1-T2V-14B-Diffusers", tmp_path))))
    options = LoadOptions(
        device="cuda", threads=1, dtype="bf16", offload="sequential", attention="native", quant=quant
    )
    budget = Budget(usable_bytes(24 * GIB, processes=3), wan.memory("denoiser", options))
    engine = DenoiseEngine(wan, replace(options, budget=budget))
    rows = [pack_all({"text": torch.zeros(512, 4096, dtype=torch.bfloat16)})]  # the plan is for the longest
    spec = Spec("a red circle", 1280, 720, 81, 16, 50, guidance_scale=5.0)
    engine.start([spec], EncodedText(rows, rows, [], Trace()), None)
    engine.step()
    first = standin.h2d
    engine.step()
    print(f"first step {first / GIB:.1f} GiB, peak {standin.peak / GIB:.1f} GiB")
    assert (engine.offloader.resident_blocks, round((standin.h2d - first) / GIB, 1)) == (resident, gib)
    assert 0.95 * budget.bytes < standin.peak <= budget.bytes
    engine.abandon()


def test_slabs_waste_little_at_released_sizes():
    width, hidden = 5120, 13824  # Wan 14B's, whose tensors torch would round up by half
    sizes = ([2 * width * width] * 8 + [2 * width * hidden] * 2 + [2 * width] * 16) * 40
    slabs = list(pinning.pack(sizes))
    assert all(slab.bit_count() == 1 for slab, _ in slabs)
    assert sorted(index for _, offsets in slabs for index in offsets) == list(range(len(sizes)))
    assert sum(slab for slab, _ in slabs) < 1.05 * sum(sizes)
