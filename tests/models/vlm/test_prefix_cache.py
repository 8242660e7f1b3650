"""The prefix cache and chunked prefill change no answer."""

import asyncio
from dataclasses import replace

import pytest

from models.vlm import input_processor, scheduler
from models.vlm.chat import ChatMessage, ImagePart
from tests.models.vlm.asking import answer, assert_same, chat, noise, picture, together, video
from tests.models.vlm.tiny import KINDS

CACHE = {"prefix_cache_bytes": 2**24}
QUESTION = "What is there to see in all of these?"


def asked(*parts, tenant="ann", **sampling):
    return replace(chat(*parts, tokens=4, **sampling), tenant=tenant)


def cached(engine, request):
    return answer(engine, request).finish_info.cached_tokens


def count_encodings(model):
    """Returns a list that grows whenever the vision encoder runs."""
    runs = []
    model.get_encoder("image").register_forward_pre_hook(lambda *_: runs.append(True))
    return runs


@pytest.mark.parametrize("kind", [*KINDS, "sliding"])
def test_cached_and_chunked_turns_equal_a_prompt_read_whole(start, monkeypatch, kind):
    monkeypatch.setitem(scheduler.PREFILL_CHUNK, "cpu", 23)
    engine, _ = start(kind, **CACHE)
    first = asked("Look at these two: ", picture(1), video([0, 1], 2), QUESTION)
    reply = answer(engine, first)
    turns = [ChatMessage("assistant", [reply.content]), ChatMessage("user", [picture(2), "And now?"])]
    second = replace(first, messages=first.messages + turns)
    again = asked("Look at these two: ", picture(1), video([0, 1], 2), "Another question")
    replies = [reply, *together(engine, [second, again, first])]
    counts = [each.finish_info.cached_tokens for each in replies]
    assert counts[0] == 0 < counts[2] < min(counts[1], counts[3])
    assert counts[3] < reply.finish_info.prompt_tokens

    monkeypatch.setattr(input_processor, "SEPARABLE", ())
    for each, request in zip(replies, [first, second, again, first], strict=True):
        whole = answer(engine, request)
        assert whole.finish_info.cached_tokens == 0
        assert_same(each, whole)


def test_the_answer_is_cached_too_even_from_a_padded_row(start, reference):
    engine, _ = start("llava", **CACHE)
    letter = reference("llava").tokenizer.convert_tokens_to_ids("a")
    short = asked("Hi", logit_bias={letter: 100})
    reply, _ = together(engine, [short, replace(asked(QUESTION), max_tokens=20)])
    prompt = engine._input_processor.build(short.messages, False)
    match = engine.prefix_cache.match("ann", [*prompt.keys, *[letter] * 9])
    assert match.length == reply.finish_info.prompt_tokens + 3  # the last token was never fed
    score = asyncio.run(engine.score(short.messages, "aab", "ann"))
    expected = asyncio.run(engine.score(short.messages, "aab"))
    assert [t.logprob for t in score.tokens] == pytest.approx([t.logprob for t in expected.tokens], abs=1e-4)


def test_one_pixel_a_frames_time_or_another_tenant_is_a_miss(start):
    engine, model = start("qwen2_5_vl", **CACHE)
    runs, changed = count_encodings(model), noise(1)
    changed.putpixel((55, 55), (0, 0, 0))
    length = answer(engine, asked(picture(1), QUESTION)).finish_info.prompt_tokens
    assert (cached(engine, asked(picture(1), QUESTION)), len(runs)) == (length - 1, 1)
    assert (cached(engine, asked("Elsewhere:", picture(1))), len(runs)) == (6, 1)  # the features are reused
    assert (cached(engine, asked(ImagePart(changed), QUESTION)), len(runs)) == (7, 2)
    assert (cached(engine, asked(picture(1), QUESTION, tenant="bob")), len(runs)) == (0, 3)
    assert [cached(engine, asked(video([0, end], 9), QUESTION)) for end in (1, 8)] == [7, 7]


def test_the_least_recently_used_entries_go_first(start):
    engine, _ = start("llava", prefix_cache_bytes=70_000)  # two of these prompts
    old, kept, new = (asked(letter * 100) for letter in "abc")
    for request in (kept, old, kept, new, asked("d" * 1000)):
        answer(engine, request)
        assert 0 < engine.prefix_cache.bytes <= 70_000
    assert [cached(engine, request) > 100 for request in (kept, new, old)] == [True, True, False]


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_5"])
def test_choices_share_one_reading_and_each_equals_its_seed_alone(start, monkeypatch, kind):
    monkeypatch.setitem(scheduler.PREFILL_CHUNK, "cpu", 16)
    engine, model = start(kind, **CACHE)
    runs, request = count_encodings(model), asked(picture(1), QUESTION, temperature=2, seed=5)
    choices = asyncio.run(engine.choices(replace(request, n=3)))
    assert [choice.finish_info.cached_tokens > len(QUESTION) for choice in choices] == [False, True, True]
    assert len(runs) == 1
    for index, choice in enumerate(choices):
        assert_same(
            choice, answer(engine, asked(picture(1), QUESTION, tenant=None, temperature=2, seed=5 + index))
        )


def test_an_answer_goes_on_while_a_video_is_encoded_and_read(start, monkeypatch):
    monkeypatch.setitem(scheduler.PREFILL_CHUNK, "cpu", 32)
    monkeypatch.setattr(scheduler, "ENCODER_SLICE_S", 0)
    engine, model = start("smolvlm")
    requests = [chat("Hi", tokens=40), chat(video([0, 1, 2, 3], 4), QUESTION, tokens=1)]
    solo, passes = [answer(engine, request) for request in requests], []
    for layer in model.model.vision_model.encoder.layers:
        layer.register_forward_hook(lambda *_: passes.append("v"))
    model.register_forward_hook(
        lambda _, __, inputs, ___: passes.append("d" if inputs["input_ids"].shape[1] == 1 else "p"),
        with_kwargs=True,
    )
    for reply, expected in zip(together(engine, requests), solo, strict=True):
        assert_same(reply, expected)
    order = "".join(passes)
    assert "vdv" in order and order.count("pd") > 4 and "ppp" not in order
