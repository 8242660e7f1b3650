"""The cost model's FLOPs and bytes against the real engines' on the stand-in, at released widths and sizes.

The models are cut to a few blocks, for the rule and for the run alike. `pytest -s` prints both counts.
"""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from models.cost.count import count_step
from models.cost.traffic import exchanges, gathered_bytes
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.families import find_family
from models.families.magi2 import moe
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.memory.layouts import denoiser_memory
from models.parallel.layout import ParallelLayout
from tests.gpu import hollow_models
from tests.released import released

WAN, MAGI2 = "Wan2.1-T2V-14B-Diffusers", "sand-ai/MAGI-2-preview"
FEWER_BLOCKS = {"num_layers": 2, "num_single_layers": 2}


@pytest.fixture(autouse=True)
def hollow_weights(standin, monkeypatch):
    hollow_models.install(monkeypatch, standin)


@pytest.fixture
def cut(tmp_path, monkeypatch, standin):
    """Gives a released model's family, and the same with fewer blocks."""

    def counted_grouped_mm(rows, weights, offs):  # torch has no FLOP formula for it
        standin.flops += 2 * rows.numel() * weights.shape[2]
        return torch.nn.functional.grouped_mm(rows, weights, offs=offs)

    def families(name):
        if name == MAGI2:
            whole = find_family(Checkpoint.open(name))
            hollow_models.install_magi2(monkeypatch)
            monkeypatch.setattr(moe, "grouped_mm", counted_grouped_mm)
            arch = replace(whole.config.arch, num_layers=3, mm_layers=(0, 1), moe_layers=(2,))
            return whole, replace(whole, config=replace(whole.config, arch=arch))
        folders = [released(name, tmp_path / side) for side in ("whole", "cut")]
        for file in folders[1].glob("t*/config.json"):  # the transformer and the text encoders
            config = json.loads(file.read_text())
            file.write_text(json.dumps(config | {k: v for k, v in FEWER_BLOCKS.items() if k in config}))
        return [find_family(Checkpoint.open(str(folder))) for folder in folders]

    return families


def options_of(family):
    return LoadOptions("cuda", family.card.dtype, threads=1)


def spec_of(family):
    prompt = hollow_models.LONG_PROMPT
    spec = family.card.default_spec(prompt, steps=3, audio=bool(family.card.sample_rate))
    return replace(spec, negative_prompt=prompt) if family.card.guided(spec) else spec


def counted(family):
    return count_step(family, options_of(family), spec_of(family))


def after_first_step(family, mesh):
    """The first step fills caches, so the second is the usual one."""
    spec, options, pictures = spec_of(family), options_of(family), None
    text = TextEngine(family, options).encode([spec])
    if spec.task == "i2v":
        pictures = hollow_models.encode_picture(VaeEngine(family, options), spec)
    engine = DenoiseEngine(family, options, mesh)
    engine.start([spec], text, pictures)
    engine.step()
    return engine


def step_flops(standin, engine):
    """Runs a step, and returns its FLOPs inside the blocks and outside them. A UNet counts as one block."""
    inside = Counter()
    (model,) = (module for name, module in engine.loader.modules.items() if name in ("transformer", "unet"))
    blocks = [part for part in model.modules() if type(part).__name__.endswith(("Block", "TransformerLayer"))]
    for block in [model] if "unet" in engine.loader.modules else blocks:
        block.register_forward_pre_hook(lambda *_: inside.subtract(flops=standin.flops))
        block.register_forward_hook(lambda *_: inside.update(flops=standin.flops))
    before = standin.flops
    engine.step()
    engine.abandon()
    return inside["flops"], standin.flops - before - inside["flops"]


class Sent(TorchDispatchMode):
    """Adds up what the first rank sends in the collectives that it issues."""

    def __init__(self):
        super().__init__()
        self.bytes = self.calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.calls += 1
            self.bytes += self._bytes(func.overloadpacket.__name__, args)
        return func(*args, **kwargs or {})

    @staticmethod
    def _bytes(name, args):
        ranks = next(dist.ProcessGroup.unbox(a).size() for a in args if isinstance(a, torch.ScriptObject))
        if name == "alltoall_base_":
            _, sent, _, _, sizes, *_ = args
            return sent.nbytes * (1 - (sizes[0] / sum(sizes) if sizes else 1 / ranks))
        if name == "_allgather_base_":
            return args[1].nbytes * (ranks - 1)
        size = sum(tensor.nbytes for tensor in args[0])
        if name == "broadcast_":
            return size if args[2] == 0 else 0  # the root's rank
        assert name == "allreduce_"
        return 2 * size * (ranks - 1) / ranks


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("Wan2.1-I2V-14B-480P-Diffusers", {}),
        (WAN, {"cfg": 2, "sequence": 4}),
        (WAN, {"sequence": 2, "ring": 3, "tensor": 2, "shard_weights": True}),
        ("LTX-Video", {"ring": 2}),
        ("LTX-2.3", {"cfg": 2, "sequence": 2}),
        ("LTX-2", {"sequence": 2, "ring": 2}),
        ("CogVideoX1.5-5B", {"sequence": 3}),
        ("FLUX.1-dev", {"tensor": 4}),
        ("FLUX.2-klein-4B", {"ring": 2, "tensor": 2}),
        ("stable-diffusion-v1-4", {"cfg": 2}),
        ("stable-diffusion-3.5-large", {}),
        (MAGI2, {"sequence": 8}),
        (MAGI2, {"cfg": 2, "sequence": 2, "ring": 2, "tensor": 2}),
    ],
    ids=str,
)
def test_the_flops_and_bytes_of_a_step_on_the_first_rank(standin, cut, first_rank, name, degrees):
    (whole, family), layout = cut(name), ParallelLayout(**degrees)
    engine, step = after_first_step(family, first_rank(layout)), counted(family)
    with Sent() as sent:
        inside, outside = step_flops(standin, engine)
    predicted, (weights,) = (
        exchanges(step, layout),
        denoiser_memory(family, options_of(family), layout).modules,
    )
    size = sum(each.bytes for each in predicted) + gathered_bytes(step, layout, weights.gathered)
    flops = step.rank_flops(layout)
    print(f"{name} {degrees}: {flops:.4g} FLOPs for {inside:.4g}, {size:.4g} bytes for {sent.bytes:.4g}")
    assert flops == pytest.approx(inside, rel=0.01)
    assert outside < 0.01 * counted(whole).rank_flops(layout)
    assert size == pytest.approx(sent.bytes, rel=0.01)
    assert sum(each.calls for each in predicted) == pytest.approx(sent.calls, rel=0.2)
