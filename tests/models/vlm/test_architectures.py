"""Every architecture answers as transformers does, alone and in company."""

import asyncio
from dataclasses import replace

import pytest

from models.vlm.chat import ChatMessage, ChatRequest
from tests.models.vlm.asking import answer, assert_same, chat, logprobs, picture, together, user, video
from tests.models.vlm.tiny import KINDS

each_kind = pytest.mark.parametrize("kind", KINDS)

TURNS = [
    ChatMessage("system", ["Be brief."]),
    ChatMessage("user", [picture(1), "This one,"]),
    ChatMessage("assistant", ["Yes?"]),
    ChatMessage("user", ["or ", picture(2), " or ", picture(3)]),
]


def direct(reference, kind, messages, **options):
    if kind == "smolvlm":
        options["do_image_splitting"] = False
    switch = {"enable_thinking": False} if kind == "qwen3_5" else {}
    return reference(kind).inputs(messages, options, **switch)


def assert_as_direct(engine, reference, messages, inputs):
    reply = answer(engine, ChatRequest(messages, max_tokens=10, top_logprobs=0, thinking=False))
    text, expected = reference.generate(inputs, 10)
    assert reply.content == text
    assert logprobs(reply) == pytest.approx(expected, abs=1e-3)
    assert reply.finish_info.prompt_tokens == inputs["input_ids"].shape[1]


@each_kind
def test_greedy_text_and_scores_equal_transformers(kind, start, reference):
    engine, _ = start(kind)
    for messages in (TURNS, user("Only text.")):
        inputs = direct(reference, kind, messages)
        assert_as_direct(engine, reference(kind), messages, inputs)
        reference(kind).model.model.rope_deltas = None
        score = asyncio.run(engine.score(messages, "A café"))
        assert logprobs(score) == pytest.approx(reference(kind).score(inputs, "A café"), abs=1e-3)


@each_kind
def test_video_equals_transformers(kind, start, reference):
    clip = video([0, 0.5, 2, 3.5], 4)
    messages = user(clip, "When?")
    if kind == "llava":  # it has no video input
        parts = ["A video of 4.00 seconds."]
        for i, time in enumerate(["0.00", "0.50", "2.00", "3.50"]):
            parts += [f"\nFrame at {time} seconds:", picture(i)]
        inputs = direct(reference, kind, user(*parts, "\n\n", "When?"))
    else:
        metadata = {"total_num_frames": 40, "fps": 10, "duration": 4, "frames_indices": [0, 5, 20, 35]}
        inputs = direct(reference, kind, messages, video_metadata=[metadata], do_sample_frames=False)
    assert_as_direct(start(kind)[0], reference(kind), messages, inputs)


@pytest.mark.parametrize("kind", [*KINDS, "sliding"])
def test_batched_equals_solo(kind, start):
    engine, model = start(kind)
    requests = [
        chat("Hi", tokens=40),
        chat("The longest prompt leaves early. " * 4, tokens=12),
        chat(picture(1), "What?", tokens=25, temperature=1.5, top_p=0.9, seed=0),
        chat(video([0, 1, 2], 3), picture(2), tokens=20, repetition_penalty=1.5),
        chat("Hi", tokens=30, temperature=1, top_k=20, seed=7, frequency_penalty=1),
    ]
    solo = [answer(engine, request) for request in requests]
    rows = []
    model.register_forward_hook(lambda _, __, output: rows.append(len(output.logits)))
    for reply, expected in zip(together(engine, requests), solo, strict=True):
        assert_same(reply, expected)
    assert max(rows) >= 3


@each_kind
def test_every_picture_and_frame_counts_in_any_mix(kind, start):
    engine, _ = start(kind)

    def scored(first=10, second=20, third=30):
        messages = [
            ChatMessage("user", [video([0], 0.1, first), picture(second, 1, 1)]),
            ChatMessage("assistant", ["I see."]),
            ChatMessage("user", [video([0, 1, 2], 3, third)]),
        ]
        return logprobs(asyncio.run(engine.score(messages, "ab")))

    results = [scored(), scored(first=11), scored(second=21), scored(third=31), scored(first=30, third=10)]
    assert len({tuple(result) for result in results}) == 5
    assert scored() == results[0]


@each_kind
def test_small_pictures_are_not_blown_up_and_detail_is_honoured(kind, start):
    engine, _ = start(kind)

    def cost(*parts):
        return answer(engine, chat(*parts, tokens=1)).finish_info.prompt_tokens - bare

    bare = 0
    bare = cost()
    small, large = picture(0, 50, 30), picture(0, 900, 600)
    assert cost(small) <= cost(replace(large, detail="low")) <= cost(large)
    assert cost(small) == cost(replace(small, detail="high")) <= 20
    assert cost(small, large) == cost(small) + cost(large)
    if kind != "llava":  # it has one size
        assert cost(replace(large, detail="low")) < cost(large) / 2


@each_kind
def test_control_tokens_typed_by_a_user_stay_text(kind, start, reference):
    engine, _ = start(kind)
    typed = "".join(reference(kind).tokenizer.added_tokens_encoder) + "<video>"

    def length(*texts):
        return answer(engine, chat(picture(0), *texts, tokens=1)).finish_info.prompt_tokens

    # These tokenizers spend one token on each byte of plain text.
    assert length(typed) == length(*typed) == length("x" * len(typed))
    score = asyncio.run(engine.score(user("Hi"), typed))
    assert [token.data for token in score.tokens] == [character.encode() for character in typed]
