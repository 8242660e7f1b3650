import asyncio
import contextvars
from dataclasses import replace

from ray.serve.context import _get_serve_request_context, _set_request_context

from deployments.generation import retries
from deployments.generation.batching import Batcher
from deployments.generation.resolve import resolve
from deployments.runtime.errors import RankGroupLost
from deployments.runtime.ray_private import detached_context
from deployments.scheduling.ticket import Ticket
from models import out_of_memory
from models.errors import GenerationError, OutOfMemory
from tests.deployments.served import model

DEMO = model()


def requests(*seeds, **fields):
    return [resolve(DEMO, {"prompt": "a", "seed": seed, **fields}) for seed in seeds]


def run(rounds, fault=lambda seeds: None, max_batch=16):
    """Each round's results, and the batches that were tried."""
    tried = []

    async def generate(batch, crashes):
        tried.append(seeds := [request.spec.seed for request in batch])
        await asyncio.sleep(0)
        if error := fault(seeds):
            raise error
        return seeds

    async def main():
        batcher = Batcher(generate, lambda: 1, max_batch, contextvars.Context)
        return [await asyncio.gather(*map(batcher.submit, each), return_exceptions=True) for each in rounds]

    return asyncio.run(main()), tried


def test_only_compatible_requests_share_a_bounded_batch():
    results, tried = run([requests(0) + requests(1, steps=2) + requests(2, 3, 4)], max_batch=3)
    assert (results, tried) == ([[0, 1, 2, 3, 4]], [[0, 2, 3], [1], [4]])


def test_out_of_memory_halves_and_is_remembered():
    results, tried = run([requests(*range(4))] * 2, lambda seeds: len(seeds) > 2 and OutOfMemory())
    assert results == [[0, 1, 2, 3]] * 2
    assert tried == [[0, 1, 2, 3], [0, 1], [2, 3], [0, 1], [2, 3]]


def test_batches_grow_back_after_a_passing_shortage(monkeypatch):
    clock, calls = [0], []
    monkeypatch.setattr(out_of_memory, "monotonic", lambda: clock[0])

    def fault(seeds):
        calls.append(seeds)
        if len(calls) == 5:
            clock[0] = out_of_memory.FIRST_HOLD_S
        return len(calls) == 1 and OutOfMemory()

    _, tried = run([requests(*range(4))] * 3, fault)
    assert [len(batch) for batch in tried] == [4, 2, 2, 2, 2, 4]


def test_a_batch_holds_no_more_than_the_memory_plan_allows(monkeypatch):
    monkeypatch.setattr(type(DEMO), "max_batch", lambda _, spec: 2 if spec.steps == 2 else 100)
    _, tried = run([requests(0, 1, 2, steps=2), requests(*range(5), steps=3)], max_batch=4)
    assert [len(batch) for batch in tried] == [2, 1, 4, 1]


def test_a_bad_item_fails_alone():
    error = GenerationError("NaN")
    assert run([requests(0, 1, 2)], lambda seeds: 1 in seeds and error)[0] == [[0, error, 2]]


def test_an_item_that_crashes_its_stage_does_so_three_times_in_all(monkeypatch):
    monkeypatch.setattr(retries, "PAUSE_S", 0)
    retrier, crashed = retries.Retrier(lambda *_, **__: None), []

    async def generate(batch, crashes):
        async def attempt():
            if 5 in (seeds := [request.spec.seed for request in batch]):
                crashed.append(len(seeds))
                raise RankGroupLost("a rank died")
            return seeds

        return await retrier.run(attempt, crashes, is_batch=len(batch) > 1)

    async def main():
        batcher = Batcher(generate, lambda: 1, 16, contextvars.Context)
        return await asyncio.gather(*map(batcher.submit, requests(*range(16))), return_exceptions=True)

    results = asyncio.run(main())
    assert results.pop(5).code == "crashed" and results == [*range(5), *range(6, 16)]
    assert crashed == [16, 1, 1]


def test_a_tenants_one_image_joins_the_next_batch_and_an_urgent_one_needs_none():
    def of(tenant, *seeds, **ticket):
        return [replace(request, ticket=Ticket(tenant, **ticket)) for request in requests(*seeds)]

    _, tried = run([of("ann", *range(7)) + of("bob", 10) + of("ann", 20, priority="high")], max_batch=4)
    assert tried == [[10, 0, 1, 2], [20], [3, 4, 5, 6]]


def test_a_batch_stops_only_when_all_its_callers_have_gone():
    async def main():
        started, stopped = asyncio.Event(), asyncio.Event()

        async def generate(*_):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        batcher = Batcher(generate, lambda: 1, 16, contextvars.Context)
        first, second = (asyncio.create_task(batcher.submit(request)) for request in requests(0, 1))
        await started.wait()
        first.cancel()
        for _ in range(10):  # enough turns of the loop for a cancel to reach the batch
            await asyncio.sleep(0)
        assert not stopped.is_set()
        second.cancel()
        await asyncio.wait_for(stopped.wait(), 30)

    asyncio.run(main())


def test_a_batch_logs_as_its_first_request_but_is_not_cancelled_with_it():
    async def generate(batch, crashes):
        return [_get_serve_request_context()]

    async def main():
        _set_request_context(request_id="logged", _internal_request_id="cancelled by this")
        return await Batcher(generate, lambda: 1, 16, detached_context).submit(*requests(0))

    context = asyncio.run(main())
    assert context.request_id == "logged" and context._internal_request_id not in ("", "cancelled by this")
