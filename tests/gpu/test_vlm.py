"""The VLM on the device."""

import asyncio
import contextlib
import functools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from models.errors import OutOfMemory, SetupError
from models.vlm import scheduler
from models.vlm.engine import VlmEngine
from models.vlm.loading import load
from tests.models.vlm import tiny
from tests.models.vlm.asking import answer, assert_same, chat, logprobs, picture, together, user, video
from tests.models.vlm.reference import Reference

TARGET = "A red circle is moving to the left of a blue square, on a white background."


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda kind: tiny.save(kind, tmp_path_factory.mktemp(kind)))


@contextlib.contextmanager
def serving(folder, dtype, **options):
    model, processor = load(folder, dtype=dtype, gpu=True)
    assert model.device.type == "cuda"
    assert not model.use_kernels, "start-up must not need the hub's kernels"
    with contextlib.closing(VlmEngine(model, processor, **options)) as engine:
        yield engine, model
        assert engine.alive


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_bf16_is_as_accurate_as_transformers_and_batches(checkpoint, gpu, kind):
    stock, messages = Reference(checkpoint(kind)), user(picture(1), "What moves?")
    switch = {"enable_thinking": False} if kind == "qwen3_5" else {}
    inputs = stock.inputs(messages, {"do_image_splitting": False} if kind == "smolvlm" else {}, **switch)
    exact = np.array(stock.score(inputs, TARGET))

    stock.model = type(stock.model).from_pretrained(checkpoint(kind), dtype=torch.bfloat16).cuda()
    baseline = np.linalg.norm(stock.score(inputs.to("cuda", torch.bfloat16), TARGET) - exact)
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "logit_bias": {5: 1.0}}
    requests = [
        chat(picture(1), "Hi", tokens=4),
        chat(video([0, 1], 2), tokens=6, temperature=1, top_k=9, top_p=0.9, min_p=0.01, seed=1),
        chat("Only text", tokens=5, **penalties),
    ]
    with serving(checkpoint(kind), "bf16") as (engine, _):
        error = np.linalg.norm(logprobs(asyncio.run(engine.score(messages, TARGET))) - exact)
        replies = together(engine, requests)
        assert 0 < asyncio.run(engine.judge(messages)) < 1
    assert 0 < error <= 1.5 * baseline
    assert [(len(reply.tokens), reply.finish_info.dtype) for reply in replies] == [
        (n, "bfloat16") for n in (4, 6, 5)
    ]


def test_out_of_memory_leaves_nothing_behind(checkpoint, gpu, monkeypatch):
    monkeypatch.setattr(scheduler, "RETRY_AFTER_S", (0.01,))
    request = chat(picture(1), "Hi", tokens=4, temperature=1, seed=1)

    def fill_the_device(*_):
        torch.empty(2**48, dtype=torch.uint8, device="cuda")

    with serving(checkpoint("qwen3_5"), "fp32") as (engine, model):
        first = answer(engine, request)
    resting = gpu.allocated()
    del engine, model
    with serving(checkpoint("qwen3_5"), "fp32") as (engine, model):
        with model.lm_head.register_forward_hook(fill_the_device), pytest.raises(OutOfMemory):
            answer(engine, request)
        assert_same(answer(engine, request), first)
    assert gpu.allocated() <= resting


def test_before_ampere_auto_is_fp16_and_bf16_is_refused(checkpoint, standin):
    folder = checkpoint("llava")
    assert load(folder, gpu=True)[0].dtype == torch.float32  # the checkpoint's own
    standin.capability = (7, 5)
    assert load(folder, gpu=True)[0].dtype == torch.float16
    assert load(folder, dtype="fp32", gpu=True)[0].dtype == torch.float32
    with pytest.raises(SetupError, match=r"bf16 needs .* has 7\.5; valid: auto, fp16"):
        load(folder, dtype="bf16", gpu=True)


def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_the_cpu(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SetupError, match="GPU"):
        load(checkpoint("llava"), gpu=True)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl", "qwen3_5"])
def test_a_step_waits_for_the_device_once_however_many_rows_it_has(checkpoint, standin, kind):
    def waits(tokens):
        requests = [
            chat("Hi", tokens=tokens),
            chat("Longer", tokens=tokens, temperature=1, top_p=0.9, top_k=9, seed=1, frequency_penalty=1),
            chat("Longer still", tokens=tokens, repetition_penalty=1.1, logit_bias={5: 1.0}),
            replace(chat("JSON", tokens=tokens), ignore_eos=False, schema={"const": "a" * 20}),
        ]
        standin.reset()
        assert [len(reply.tokens) for reply in together(engine, requests)] == [tokens] * 4
        return Counter({at: count for at, count in standin.syncs.items() if "scheduler.py" not in at})

    with serving(checkpoint(kind), "bf16") as (engine, _):
        assert list((waits(6) - waits(3)).values()) == [3]


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_the_prefix_cache_holds_no_device_memory_and_padded_rows_equal_solo(checkpoint, gpu, kind):
    requests = [chat("Look at this picture:", picture(1), "Hi" * size, tokens=3) for size in (1, 9)]
    with serving(checkpoint(kind), "fp32", prefix_cache_bytes=2**24) as (engine, _):
        solo = [answer(engine, request) for request in requests]
        for _ in range(2):
            replies = together(engine, [replace(request, tenant="ann") for request in requests])
        for reply, expected in zip(replies, solo, strict=True):
            assert reply.finish_info.cached_tokens > 20
            assert_same(reply, expected)
    holding = gpu.allocated()
    engine.prefix_cache.__init__(0)
    assert gpu.allocated() == holding
