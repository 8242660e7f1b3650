"""What only the stand-in has: counters, hollow tensors, the check of stream order, and its removal."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests.gpu.standin import hollow, is_hollow, standin_gpu
from tests.gpu.standin.streams import StreamRace


def test_memory_is_counted_by_storage_until_its_last_view_goes(standin):
    x = torch.ones(256, device="cuda")
    view, doubled = x[:8].view(2, 4), x * 2
    del x, doubled
    assert (standin.live, standin.peak) == (1024, 2048)
    torch.cuda.empty_cache()
    del view
    assert (standin.live, standin.emptied_at) == (0, [1024])


def test_copies_are_counted_by_direction_stream_and_whether_they_block(standin):
    pageable, side = torch.ones(25), torch.cuda.Stream()
    pinned = pageable.pin_memory()
    pageable.to("cuda", non_blocking=True)
    pinned.to("cuda").cpu()
    with torch.cuda.stream(side):
        torch.empty(10, device="cuda").copy_(pinned[5:15], non_blocking=True)
    assert (standin.h2d, standin.blocking_h2d, standin.d2h, standin.pinned) == (240, 200, 100, 100)
    assert standin.h2d_by_stream == {0: 200, side.stream_id: 40}
    assert sorted(where.split(" gpu/test_standin.py")[0] for where in standin.syncs) == [
        "to device",
        "to host",
    ]
    del pinned
    assert standin.pinned == 0


def test_hollow_tensors_cost_what_real_ones_would(standin):
    standin.hollow_above = 1000
    weight = hollow(torch.empty(2**16, 2**16, dtype=torch.bfloat16, device="meta"))
    result = F.linear(torch.ones(4, 2**16, dtype=torch.bfloat16, device="cuda"), weight)
    assert result.is_cuda and is_hollow(result) and not is_hollow(torch.ones(1000, device="cuda"))
    assert standin.live == 2**33 + 2**19
    assert standin.flops == 2 * 4 * 2**32


def test_attention_never_holds_the_scores(standin):
    q = hollow(torch.empty(1, 8, 50_000, 64, dtype=torch.bfloat16, device="meta"))
    F.scaled_dot_product_attention(q, q, q)
    assert (standin.peak, standin.flops) == (2 * q.nbytes, 4 * 8 * 50_000**2 * 64)


def test_a_repeated_hollow_operator_gives_what_the_first_gave(standin):
    def layouts():
        x = hollow(torch.empty(4, 6, dtype=torch.int32, device="meta")).T
        results = [x * 2, x * 2.0, x.sum(0), x.sum(1), *x.max(0), x.add_(1)]
        assert results[-1] is x
        return [(each.shape, each.stride(), each.dtype) for each in results], standin.live

    first = layouts()
    assert layouts() == first
    assert [dtype for _, _, dtype in first[0][:2]] == [torch.int32, torch.float32]


def prefetch(side):
    with torch.cuda.stream(side):
        return torch.ones(4).pin_memory().to("cuda", non_blocking=True)


def test_a_prefetched_tensor_must_be_waited_for(standin):
    side = torch.cuda.Stream()
    first, first_done, second = prefetch(side), side.record_event(), prefetch(side)
    with pytest.raises(StreamRace, match="may still be writing"):
        first + 1
    torch.cuda.current_stream().wait_event(first_done)
    assert first.sum() == 4
    with pytest.raises(StreamRace, match="may still be writing"):
        second + 1


def test_a_buffer_must_not_be_refilled_while_it_is_read(standin):
    side, source, buffer = torch.cuda.Stream(), torch.ones(4).pin_memory(), torch.empty(2, 4, device="cuda")
    buffer[0] * 2
    with torch.cuda.stream(side):
        buffer[1].copy_(source, non_blocking=True)
        with pytest.raises(StreamRace, match="may still be reading"):
            buffer[0].copy_(source, non_blocking=True)
        side.wait_stream(torch.cuda.default_stream())
        assert buffer[0].copy_(source, non_blocking=True).sum() == 4


def test_a_tensor_freed_while_another_stream_reads_it_needs_record_stream(standin):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()

    def use_one_and_fetch_the_next(record):
        weight = prefetch(side)
        main.wait_stream(side)
        if record:
            weight.record_stream(main)
        weight * 2
        del weight
        prefetch(side)

    use_one_and_fetch_the_next(record=True)
    with pytest.raises(StreamRace, match="record_stream"):
        use_one_and_fetch_the_next(record=False)


def test_a_default_device_works_inside_it_and_afterwards():
    """transformers relies on this, and otherwise leaves buffers uninitialised without a word."""
    torch.utils._device._device_constructors.cache_clear()  # as in a new process
    with standin_gpu(), torch.device("meta"):
        assert torch.tensor([]).is_meta
    with torch.device("meta"):
        assert torch.tensor([]).is_meta


def test_it_leaves_no_trace_even_after_an_error():
    from diffusers.utils.torch_utils import get_device
    from transformers.utils import is_torch_cuda_available

    def observe():
        q = torch.ones(1, 1, 2, 8, requires_grad=True)
        F.scaled_dot_product_attention(q, q, q).sum().backward()
        return (
            q.grad.tolist(),
            (torch.cuda.is_available(), torch.accelerator.is_available(), torch.backends.cudnn.enabled),
            (get_device(), is_torch_cuda_available()),
            (
                torch.Generator,
                torch.tensor,
                torch.cuda.Stream,
                torch.cuda.synchronize,
                dict(vars(torch.Tensor)),
            ),
            threading.Thread._bootstrap_inner,
            torch._C._len_torch_dispatch_stack(),
            torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
            torch._C._dispatch_dump("aten::scaled_dot_product_attention"),
        )

    before = observe()
    with ThreadPoolExecutor(1) as survivor:
        with pytest.raises(KeyError), standin_gpu():
            assert get_device() == "cuda" and is_torch_cuda_available()
            assert survivor.submit(lambda: torch.ones(1, device="cuda").item()).result() == 1
            raise KeyError
        assert observe() == before
        assert survivor.submit(lambda: torch.ones(2).sum().item()).result() == 2


def test_a_tensor_that_outlives_its_test_does_not_fail_the_next():
    with standin_gpu():
        left = torch.empty(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            left.zero_()
    with standin_gpu():
        del left
        assert torch.ones(1, device="cuda").item() == 1
