"""Attention over sharded tokens, on real ranks, against attention to all tokens in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from models.families.magi2.sinks import SinkKernel
from models.optimize.attention import BackendKernel
from models.parallel.head_groups import MIN_TILES, head_groups
from models.parallel.layout import ParallelLayout
from models.parallel.tokens import TokenSplit

NATIVE = BackendKernel("native")
LAYOUTS = [ParallelLayout(ring=3), ParallelLayout(sequence=2), ParallelLayout(sequence=2, ring=2)]
on_layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=["ring", "ulysses", "both"])


def qkv(tokens, heads=10):
    return torch.randn(3, 2, tokens, heads, 8, generator=torch.Generator().manual_seed(0))


def causal(*tensors):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), is_causal=True).transpose(1, 2)


def _attend(mesh, tensors, kernel, sizes=None):
    split = TokenSplit(mesh.sequence, tensors.shape[2])
    split.sizes = sizes or split.sizes
    own = tensors.split(split.sizes, dim=2)[mesh.sequence.rank]
    return split.gather(split.attend(*own, kernel))


def _attend_in_groups(mesh, *arguments):
    with mock.patch.dict(MIN_TILES, cpu=1):
        return _attend(mesh, *arguments)


@on_layouts
@pytest.mark.parametrize(
    "kernel",
    [NATIVE, causal, SinkKernel(torch.linspace(-2, 5, 10), "native", [3, 19, 1])],
    ids=["backend", "plain function", "packed samples with sinks"],
)
def test_uneven_shards_give_attention_to_all_tokens(ranks, layout, kernel):
    tensors = qkv(23)
    for got in ranks.run(layout, _attend_in_groups, tensors, kernel):
        torch.testing.assert_close(got, kernel(*tensors), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("layout", "sizes"), [(LAYOUTS[0], [6, 0, 1]), (LAYOUTS[2], [0, 0, 7, 0])])
def test_a_rank_may_have_no_tokens(ranks, layout, sizes):
    for got in ranks.run(layout, _attend, qkv(7), NATIVE, sizes):
        torch.testing.assert_close(got, NATIVE(*qkv(7)), rtol=0, atol=1e-5)


def test_logits_far_apart_merge_without_overflow(ranks):
    tensors = qkv(23)
    tensors[:2] *= 30
    for got in ranks.run(LAYOUTS[0], _attend, tensors, NATIVE):
        torch.testing.assert_close(got, NATIVE(*tensors), rtol=0, atol=1e-3)


def _cross_attend(mesh, q, k, v, kernel):
    split = TokenSplit(mesh.sequence, k.shape[1])
    return split.cross_attend(q, split.take(k), split.take(v), kernel)


@on_layouts
@pytest.mark.parametrize("kernel", [NATIVE, causal], ids=["backend", "plain function"])
def test_every_rank_gets_the_same_cross_attention(ranks, layout, kernel):
    q, k, v = qkv(23)
    first, *others = ranks.run(layout, _cross_attend, q[:, :5], k, v, kernel)
    torch.testing.assert_close(first, kernel(q[:, :5], k, v), rtol=0, atol=1e-5)
    assert all(torch.equal(other, first) for other in others)


def _order_of_work(mesh):
    events, send = [], dist.all_to_all_single

    def sending(*args, **kwargs):
        events.append("send")
        work = send(*args, **kwargs)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    class Watched(BackendKernel):
        def __call__(self, *tensors):
            events.append("attend")
            return super().__call__(*tensors)

        def partial(self, *tensors):
            events.append("attend")
            return super().partial(*tensors)

    with mock.patch.object(dist, "all_to_all_single", sending), mock.patch.dict(MIN_TILES, cpu=1):
        TokenSplit(mesh.sequence, 6 * mesh.size).attend(*qkv(6, heads=4), Watched("native"))
    return " ".join(events)


def test_attention_runs_while_the_next_exchange_is_under_way(ranks):
    assert ranks.run(LAYOUTS[0], _order_of_work)[0] == "send attend wait send attend wait attend"
    assert ranks.run(LAYOUTS[1], _order_of_work)[0] == "send send wait attend send wait attend send wait wait"


def test_groups_of_heads_change_no_bit(ranks):
    whole, grouped = (ranks.run(LAYOUTS[1], each, qkv(23), NATIVE) for each in (_attend, _attend_in_groups))
    assert torch.equal(whole[0], grouped[0])


@pytest.mark.parametrize(
    ("heads", "queries", "groups"),
    [(12, 4608, 1), (5, 32760, 1), (10, 32760, 2), (5, 75600, 2), (20, 75600, 4), (3, 0, 1)],
)
def test_a_group_of_heads_fills_a_gpu(heads, queries, groups):
    assert head_groups(heads, 1, queries, "cuda") == groups
