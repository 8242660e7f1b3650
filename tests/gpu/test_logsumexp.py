"""Each CUDA kernel's log-sum-exp, as ring attention merges it."""

import pytest
import torch

from models.optimize import logsumexp
from models.optimize.logsumexp import attention_with_logsumexp, logsumexp_fault
from models.parallel import ring

KERNELS = [
    *((name, torch.bfloat16) for name in ("native", "_native_flash", "_native_cudnn", "_native_efficient")),
    ("native", torch.float16),
    ("native", torch.float32),
    ("_native_efficient", torch.float32),
]


def whole_attention(q, k, v):
    logits = torch.einsum("bqhd,bkhd->bqhk", q.double(), k.double()) * q.shape[3] ** -0.5
    return torch.einsum("bqhk,bkhd->bqhd", logits.softmax(3), v.double()).float(), logits.logsumexp(3).float()


@pytest.mark.parametrize(("backend", "dtype"), KERNELS, ids=str)
@pytest.mark.parametrize(("batch", "queries", "size"), [(1, 301, 128), (2, 3, 64), (2, 1, 64)])
def test_merged_parts_equal_whole_attention(gpu, backend, dtype, batch, queries, size):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bf16 needs Ampere")
    assert logsumexp_fault(backend, size, torch.device("cuda"), dtype) is None
    # Tokens first, as they arrive from other ranks, so that the kernels see the same strides.
    arrived = torch.randn(433, 3, batch, 3, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    q, k, v = arrived.permute(1, 2, 0, 3, 4)
    want, want_logsumexp = whole_attention(q[:, :queries], k, v)
    q, k, v = arrived.to("cuda").permute(1, 2, 0, 3, 4)
    out, got_logsumexp = total = ring.nothing_merged(q[:, :queries])
    for keys, values in zip(*(x.split([257, 1, 130, 45], dim=1) for x in (k, v)), strict=True):
        ring.merge(total, attention_with_logsumexp(backend, q[:, :queries], keys, values))
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(out.cpu(), want, rtol=0, atol=tolerance)
    torch.testing.assert_close(got_logsumexp.cpu(), want_logsumexp, rtol=0, atol=tolerance)


@pytest.mark.parametrize("heads_first", [True, False])
def test_a_packages_layout_is_recognised_with_as_many_tokens_as_heads(monkeypatch, heads_first):
    """FlashAttention's packages have no CPU kernels. Version 2 returns the heads first."""

    def package(q, k, v, **_):
        out, sums = whole_attention(q, k, v)
        return out, sums.transpose(1, 2) if heads_first else sums

    monkeypatch.setattr(logsumexp, "dispatch_attention_fn", package)
    for tokens in (3, 5):
        qkv = torch.randn(3, 1, tokens, 3, 8)
        torch.testing.assert_close(attention_with_logsumexp("flash", *qkv), whole_attention(*qkv))
