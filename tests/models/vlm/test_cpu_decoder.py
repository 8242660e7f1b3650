"""The compiled decode step computes what transformers does."""

import asyncio
import os
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig

from models.errors import SetupError
from models.vlm import cpu_decoder
from models.vlm.engine import VlmEngine
from models.vlm.loading import load
from tests.models.vlm.asking import answer, assert_same, chat, logprobs, picture, together, user

needs_compiler = pytest.mark.skipif(
    not shutil.which(os.environ.get("CXX", "c++").split()[0]), reason="no C++ compiler"
)


@needs_compiler
def test_rows_that_join_leave_and_outgrow_their_buffer_equal_torch(start, monkeypatch, request):
    monkeypatch.setattr(cpu_decoder, "_SPARE_SLOTS", 5)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    plain, _ = start("smolvlm")
    engine, model = start("smolvlm", compiled=True, prefix_cache_bytes=2**24, threads=3)
    requests = [chat("Hi " * 4 * i, tokens=3 + 3 * i, temperature=1, seed=i) for i in range(6)]
    requests.append(chat(picture(1), "What?", tokens=20))
    requests.append(replace(chat("JSON", tokens=20), ignore_eos=False, schema={"type": "boolean"}))
    widths = []
    model.register_forward_pre_hook(
        lambda _, __, kw: widths.append(kw["input_ids"].shape[1]), with_kwargs=True
    )
    for reply, each in zip(
        together(engine, [replace(r, tenant="a") for r in requests]), requests, strict=True
    ):
        assert_same(reply, answer(plain, each))
    assert widths and 1 not in widths
    ours, theirs = (logprobs(asyncio.run(each.score(user("Hi"), "A reply"))) for each in (engine, plain))
    assert ours == pytest.approx(theirs, abs=1e-4)


@needs_compiler
def test_bf16_is_as_accurate_as_torch(start):
    def scores(**options):
        engine, _ = start("llava", **options)
        return np.array(logprobs(asyncio.run(engine.score(user("Hi"), "A red circle moves to the left."))))

    exact = scores()
    ours, theirs = (np.linalg.norm(scores(dtype="bf16", compiled=each) - exact) for each in (True, False))
    assert 0 < ours <= 1.5 * theirs and ours != theirs


@needs_compiler
def test_the_kernels_buffers_do_not_follow_the_default_dtype(start, request):
    engine, _ = start("llava", compiled=True)
    expected = answer(engine, chat("Hi"))
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.bfloat16)  # as while another model loads in this process
    assert_same(answer(engine, chat("Hi")), expected)


@pytest.mark.parametrize("change", ["adapter", "sliding window", "partial rotary"])
def test_a_llama_that_the_kernel_would_get_wrong_is_left_to_torch(checkpoint, change):
    model, _ = load(checkpoint("llava"))
    if change == "adapter":
        model.add_adapter(LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    elif change == "sliding window":
        model.config.text_config.sliding_window = 8
    else:
        model.get_decoder().rotary_emb.inv_freq = torch.ones(4)
    assert cpu_decoder.open_decoder(model, None) is None
    with pytest.raises(SetupError, match=change):
        cpu_decoder.open_decoder(model, True)


def test_true_is_refused_and_auto_falls_back_where_it_cannot_run(start, checkpoint, monkeypatch):
    monkeypatch.setattr(cpu_decoder, "_build", cpu_decoder._build.__wrapped__)
    monkeypatch.setenv("CXX", "no-such-compiler")
    for kind, said in {"qwen3_vl": "Llama decoder", "llava": "no-such-compiler"}.items():
        with pytest.raises(SetupError, match=said):
            VlmEngine(*load(checkpoint(kind)), compiled=True)
        assert len(answer(start(kind, compiled=None)[0], chat("Hi")).tokens) == 8
