import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from models.errors import Refused
from models.vlm.chat import ChatRequest, SamplingParams
from tests.models.vlm.asking import answer, chat, picture, user


def test_the_request_types_need_no_torch():
    script = "import sys, models.vlm.chat; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 2.0, "top_p": 0.6},
        {"temperature": 2.0, "top_k": 3},
        {"temperature": 2.0, "min_p": 0.3},
        {"temperature": 0.3, "repetition_penalty": 3.0},
    ],
    ids=str,
)
def test_seeded_sampling_equals_transformers(start, reference, options):
    reply = answer(start("llava")[0], ChatRequest(user("Hi"), SamplingParams(seed=0, **options), 30))
    direct = reference("llava")
    torch.manual_seed(0)
    text, _ = direct.generate(direct.inputs(user("Hi")), 30, do_sample=True, **{"top_k": 0} | options)
    assert reply.content == text


def test_omitted_settings_come_from_the_checkpoint_and_the_seed_is_reported(start):
    engine, model = start("llava")
    assert answer(engine, chat("Hi")).finish_info.sampling.temperature == 0
    assert answer(engine, chat("Hi", top_p=0.9)).finish_info.sampling.temperature == 1
    model.generation_config.update(do_sample=True, temperature=3.0, top_k=100)
    first, second = answer(engine, chat("Hi")), answer(engine, chat("Hi"))
    assert (first.finish_info.sampling.temperature, first.finish_info.sampling.top_k) == (3, 100)
    assert first.tokens != second.tokens
    assert answer(engine, chat("Hi", seed=first.finish_info.sampling.seed)).tokens == first.tokens


def test_bias_and_penalties(start, reference):
    engine, _ = start("llava")
    a, b = reference("llava").tokenizer.convert_tokens_to_ids(["a", "b"])
    bias = {a: 100, b: 60}
    assert answer(engine, chat("Hi", tokens=3, logit_bias=bias)).content == "aaa"
    assert answer(engine, chat("Hi", tokens=3, logit_bias=bias, presence_penalty=70)).content == "aba"
    assert answer(engine, chat("Hi", tokens=2, logit_bias=bias, frequency_penalty=70)).content == "ab"
    with pytest.raises(Refused, match="0 to 279"):
        answer(engine, chat("Hi", logit_bias={280: 1}))


def test_an_end_token_or_a_stop_string_ends_the_answer(start, reference):
    engine, _ = start("llava")
    tokenizer = reference("llava").tokenizer
    reply = answer(engine, replace(chat("Hi", logit_bias={tokenizer.eos_token_id: 100}), ignore_eos=False))
    assert (reply.content, reply.finish_info.reason, reply.finish_info.completion_tokens) == ("", "stop", 1)
    request = chat("Hi", tokens=3, logit_bias={tokenizer.convert_tokens_to_ids("a"): 100})
    reply = answer(engine, replace(request, stop=("aaa",)))
    assert (reply.content, reply.finish_info.reason) == ("", "stop")
    reply = answer(engine, replace(request, stop=("aaaa",)))
    assert (reply.content, reply.finish_info.reason) == ("aaa", "length")


def test_the_context_is_a_limit_with_both_counts(start):
    engine, _ = start("llava", max_context=64)
    bare = answer(engine, chat("", tokens=1)).finish_info.prompt_tokens
    with pytest.raises(Refused, match=rf"has {bare + 100} tokens .* holds 64"):
        answer(engine, chat("x" * 100))
    with pytest.raises(Refused, match=f"leaves {64 - bare} for max_tokens, not 60"):
        answer(engine, chat("", tokens=60))
    with pytest.raises(Refused, match="for target, not 60"):
        asyncio.run(engine.score(user(""), "x" * 60))
    finish_info = answer(engine, chat("", tokens=None)).finish_info
    assert (finish_info.reason, finish_info.completion_tokens) == ("length", 64 - bare)


def test_the_thinking_switch(start, reference):
    engine, _ = start("qwen3_5")
    a, close = reference("qwen3_5").tokenizer.convert_tokens_to_ids(["a", "</think>"])
    request = chat("Hi", tokens=3, logit_bias={a: 100, close: 60}, presence_penalty=70)  # a, </think>, a
    for thinking in (True, None):
        reply = answer(engine, replace(request, thinking=thinking))
        assert (reply.reasoning, reply.content, len(reply.tokens)) == ("a", "a", 1)
    reply = answer(engine, replace(request, max_tokens=1))
    assert (reply.reasoning, reply.content) == ("", "a")
    with pytest.raises(Refused, match="no thinking mode"):
        answer(start("llava")[0], replace(request, thinking=True))


def test_a_long_target_is_scored_in_pieces_as_in_one(start, reference):
    direct, target = reference("llava"), "Some words. " * 50
    score = asyncio.run(start("llava")[0].score(user("Hi"), target))
    expected = direct.score(direct.inputs(user("Hi")), target)
    assert [token.logprob for token in score.tokens] == pytest.approx(expected, abs=1e-3)


def test_a_verdict_weighs_yes_against_no(start):
    engine, _ = start("llava")
    messages = user(picture(0), "Is it?")
    odds = torch.tensor(
        [asyncio.run(engine.score(messages, first)).tokens[0].logprob for first in "YyNn"]
    ).exp()
    assert asyncio.run(engine.judge(messages)) == pytest.approx(float(odds[:2].sum() / odds.sum()), abs=1e-5)


@pytest.mark.parametrize(
    ("part", "message"), [(picture(0, 500, 2), "too thin"), ("\ud800", "surrogate")], ids=range(2)
)
def test_what_no_processor_takes_is_refused(start, part, message):
    with pytest.raises(Refused, match=message):
        answer(start("llava")[0], chat(part))
