"""What the reference data does not reach: padding heads, blocks of rows, precision and memory."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.magi2_moe import expert_by_expert, random_experts
from models.errors import SetupError
from models.families.magi2 import moe, sinks
from models.families.magi2.arch import TransformerConfig
from models.families.magi2.config import OVERRIDES
from models.families.magi2.sequence import BranchInputs
from models.families.magi2.transformer import Magi2Transformer
from models.parallel.mesh import Axis, Mesh
from tests.models.families.magi2 import on_ranks
from tests.models.families.magi2.on_ranks import error
from tests.tiny.magi2 import GOLDEN, save_shards

THREE_HEADS = {
    "num_layers": 2,
    "hidden_size": 96,
    "head_dim": 24,
    "num_query_groups": 4,
    "text_in_channels": 10,
    "mm_layers": [0],
    "moe_config": {
        "moe_layers": [1],
        "num_heads": 3,
        "num_experts": 5,
        "top_k": 2,
        "expert_intermediate_size": 22,
        "shared_expert_intermediate_size": 8,
        "modality_specific_expert_intermediate_size": 8,
    },
}


@pytest.fixture(scope="module")
def three_heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three_heads")
    torch.manual_seed(0)
    state = Magi2Transformer(TransformerConfig.read(THREE_HEADS), Axis(), torch.float32).state_dict()
    save_shards({name: torch.randn_like(tensor) / 5 for name, tensor in state.items()}, folder)
    (folder / OVERRIDES).write_text(json.dumps({"arch_config": THREE_HEADS}))
    return folder


def random_sample(grid, sounds, words):
    return BranchInputs(torch.randn(48, *grid), torch.randn(sounds, 64), torch.randn(words, 10), 700)


@pytest.mark.parametrize(("ulysses", "ring"), [(2, 1), (4, 1), (1, 4), (2, 2)])
def test_ranks_with_padding_heads_or_no_tokens_match_one_rank(ranks, three_heads, ulysses, ring):
    torch.manual_seed(1)
    packed = [random_sample((2, 2, 3), 9, 4), random_sample((2, 2, 3), 9, 0)]
    for samples in (packed, [random_sample((1, 1, 1), 1, 1)]):
        alone = [on_ranks.velocities(Mesh(), three_heads, [sample])[0][0] for sample in samples]
        results = ranks.run((1, ulysses, ring), on_ranks.velocities, three_heads, samples)
        for velocities, _ in results:
            for got, want in zip(velocities, alone, strict=True):
                assert max(error(got[name], want[name]) for name in want) < 1e-5
    held = [size for _, size in results]
    assert held[0] == TransformerConfig.read(THREE_HEADS).weight_bytes(ulysses * ring, 4)
    assert held[-1] < held[0]


def test_weight_bytes_at_full_size():
    for degree, gib in {1: 212.4, 2: 111.1, 3: 77.4, 4: 60.5, 6: 43.6, 8: 43.6, 24: 26.7}.items():
        assert round(TransformerConfig().weight_bytes(degree, 2) / 2**30, 1) == gib


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_grouped_experts_equal_a_loop_when_blocks_cut_through_experts(request, monkeypatch, device):
    if device == "cuda":
        request.getfixturevalue("gpu")
    arch = TransformerConfig(hidden_size=128, heads=1, moe_heads=4, experts=256, expert_size=24)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 0.03)
    experts = random_experts(arch, 4, dtype, device)
    x = torch.randn(50, 4, 32).to(device, dtype)  # few enough that many experts get no token
    monkeypatch.setitem(moe.BLOCK, device, 24 * 37)
    assert error(experts(x), expert_by_expert(experts, x)) < tolerance


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        tensors = [t for t in (out if isinstance(out, tuple) else [out]) if isinstance(t, torch.Tensor)]
        self.size = max([self.size, *(tensor.numel() for tensor in tensors)])
        return out


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "native"),
        *(
            pytest.param("cuda", name, marks=pytest.mark.cuda)
            for name in ("native", "_native_flash", "_native_cudnn", "_native_efficient")
        ),
    ],
)
def test_sinks_equal_an_extra_logit_without_the_score_matrix(request, device, backend):
    if device == "cuda":
        request.getfixturevalue("gpu")
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 0.03)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 601, 2, 64).to(device, dtype)
    logits = torch.tensor([7.0, -1.0], device=device)
    with LargestTensor() as largest:
        got = sinks.SinkKernel(logits, backend)(q, k, v)
    scores = torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) / 8
    shares = torch.cat([scores, logits[:, None].expand(1, 601, 2, 1)], dim=3).softmax(3)[..., :-1]
    assert error(got, torch.einsum("bqhk,bkhd->bqhd", shares, v.float())) < tolerance
    assert largest.size == q.numel()


def test_a_kernel_without_the_log_sum_exp_is_refused():
    with pytest.raises(SetupError, match=r"_native_math.*log-sum-exp"):
        sinks.check_backend("_native_math", 16, torch.device("cpu"), torch.float32)


@torch.no_grad()
def test_released_precision_stays_near_the_reference(tiny):
    data = load_file(GOLDEN / "forward_i2v.safetensors")
    (got,) = on_ranks.transformer(Mesh(), tiny, dtype="bf16")([on_ranks.sample_of(data)])
    want = data["video_velocity"][0]
    assert got["video"].dtype == torch.float32
    assert (
        1e-4 < (got["video"] - want).norm() / want.norm() < 0.1
    )  # the two projects' own bf16 is off by 0.06
