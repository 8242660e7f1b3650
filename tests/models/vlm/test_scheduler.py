"""Faults are raised from a hook on a real model, which also shows each forward pass."""

import asyncio
import threading

import pytest
import torch

from models import out_of_memory
from models.errors import GenerationError, OutOfMemory
from models.vlm import scheduler, token_sampler
from tests.models.vlm.asking import answer, assert_same, chat, picture, together, user

KIND = "qwen3_5"  # has both keys and values and a recurrent state to lose


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(scheduler, "RETRY_AFTER_S", (0.01, 0.02, 0.03))


def requests(count=6):
    return [chat(picture(i), "x" * i, tokens=30, temperature=1, seed=i) for i in range(count)]


def watch(model, fault=lambda rows, width: None):
    """The rows and width of every pass. `fault` runs after the first layer has updated its cache."""
    passes = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: passes.append(tuple(inputs["attention_mask"].shape)), with_kwargs=True
    )
    model.model.language_model.layers[0].register_forward_hook(lambda *_: fault(*passes[-1]))
    return passes


def assert_as_solo(start, replies):
    engine, _ = start(KIND)
    for reply, request in zip(replies, requests(len(replies)), strict=True):
        assert_same(reply, answer(engine, request))


def test_batches_are_bounded_by_count(start):
    engine, model = start(KIND, max_batch=2)
    passes = watch(model)
    assert_as_solo(start, together(engine, requests()))
    assert max(rows for rows, _ in passes) == 2


def test_batches_are_bounded_by_tokens_as_they_grow(start):
    engine, model = start(KIND, max_batch_tokens=150)
    passes = watch(model)
    assert_as_solo(start, together(engine, requests()))
    assert max(rows for rows, _ in passes) > 1
    assert max(rows * (width - 1) for rows, width in passes) <= 150


@pytest.mark.parametrize("max_batch", [1, 16])
def test_a_long_answer_holds_up_nobody_and_stops_when_dropped(start, max_batch):
    engine, model = start(KIND, max_batch=max_batch)
    passes = watch(model)

    async def scenario():
        long = engine.stream(chat("Hi", tokens=2000))
        await anext(long)
        await engine.complete(chat("Short", tokens=3))
        await engine.score(user("Hi"), "Hello")
        assert (await anext(long)).finish_info is None
        await long.aclose()
        await engine.complete(chat("Flush", tokens=3))
        passes.clear()
        await engine.complete(chat("Alone", tokens=5))

    asyncio.run(scenario())
    assert [rows for rows, _ in passes] == [1] * 5


def test_cancelling_stops_a_prompt_being_read(start):
    engine, model = start(KIND)
    inside, cancelled, finished = threading.Event(), threading.Event(), []

    def pause(*_):
        inside.set()
        cancelled.wait(30)

    watch(model, pause)
    model.register_forward_hook(lambda *_: finished.append(True))

    async def scenario():
        task = asyncio.create_task(engine.complete(chat("Hi")))
        await asyncio.to_thread(inside.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        await engine.complete(chat("Next", tokens=1))

    asyncio.run(scenario())
    assert len(finished) == 1


def test_out_of_memory_halves_the_batch_for_a_while(start, monkeypatch):
    monkeypatch.setattr(out_of_memory, "monotonic", lambda: 0)
    engine, model = start(KIND)

    def fault(rows, _):
        if rows > 3:
            raise torch.OutOfMemoryError

    passes = watch(model, fault)
    assert_as_solo(start, together(engine, requests()))
    assert engine.scheduler.max_batch in (2, 3)
    passes.clear()
    assert_as_solo(start, together(engine, requests()))
    assert max(rows for rows, _ in passes) <= 3
    monkeypatch.setattr(out_of_memory, "monotonic", lambda: out_of_memory.LONGEST_HOLD_S)
    assert (engine.scheduler.max_batch, engine.scheduler.max_tokens) == (16, 65536)


@pytest.mark.parametrize("failing", [{1, 2, 3}, {5, 9}], ids=["while-reading", "while-answering"])
def test_a_lone_request_outlasts_a_passing_shortage(start, failing):
    engine, model = start(KIND)

    def fault(*_):
        if len(passes) in failing:
            raise torch.OutOfMemoryError

    passes = watch(model, fault)
    assert_as_solo(start, together(engine, requests(1)))
    assert (engine.scheduler.max_batch, engine.scheduler.max_tokens) == (16, 65536)


def test_a_shortage_after_a_token_is_drawn_changes_no_token(start, monkeypatch):
    calls, score = [], token_sampler.log_probabilities

    def short_twice(*args):
        calls.append(args)
        if len(calls) in (1, 6):
            raise torch.OutOfMemoryError
        return score(*args)

    monkeypatch.setattr(token_sampler, "log_probabilities", short_twice)
    assert_as_solo(start, together(start(KIND)[0], requests(1)))


def test_a_lasting_shortage_is_tried_a_bounded_number_of_times(start):
    engine, model = start(KIND)

    def fault(*_):
        raise torch.OutOfMemoryError

    passes = watch(model, fault)
    with pytest.raises(OutOfMemory):
        answer(engine, chat("Hi"))
    assert len(passes) == 4


def test_a_request_waiting_to_be_tried_again_holds_up_nobody(start, monkeypatch):
    monkeypatch.setattr(scheduler, "RETRY_AFTER_S", (3600,))
    (engine, model), failed = start(KIND), threading.Event()

    def fault(*_):
        if not failed.is_set():
            failed.set()
            raise torch.OutOfMemoryError

    watch(model, fault)

    async def scenario():
        waiting = asyncio.create_task(engine.complete(chat("First")))
        await asyncio.to_thread(failed.wait, 30)
        assert (await asyncio.wait_for(engine.complete(chat("Second")), 60)).finish_info
        assert not waiting.done()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("error", "seen"), [(torch.OutOfMemoryError, OutOfMemory), (KeyError, GenerationError)]
)
@pytest.mark.parametrize("prompt", [190, 300], ids=["while-answering", "while-reading"])
def test_one_bad_request_fails_alone(start, error, seen, prompt):
    engine, model = start(KIND)

    def fault(_, width):
        if width > 225:
            raise error

    watch(model, fault)
    first, second, third = requests(3)
    replies = together(engine, [first, chat("x" * prompt, tokens=60), second, third])
    assert type(replies.pop(1)) is seen
    assert_as_solo(start, replies)


def test_nan_is_an_error(start):
    engine, model = start(KIND)
    model.get_input_embeddings().weight.data[:, 5] = torch.nan
    with pytest.raises(GenerationError, match="NaN"):
        answer(engine, chat("Hi"))
