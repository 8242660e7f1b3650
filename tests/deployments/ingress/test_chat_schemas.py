import json

import pytest
from pydantic import ValidationError

from deployments.ingress.body import refusal
from deployments.ingress.schemas.chat import ChatFields
from models.vlm.chat import SamplingParams

PICTURE = {"type": "image_url", "image_url": "data:,"}


def parse(content="Hi", **fields):
    return ChatFields.model_validate_json(
        json.dumps({"messages": [{"role": "user", "content": content}]} | fields)
    )


def test_zero_is_a_value_and_null_is_omitted():
    chat = parse(seed=0, temperature=0, top_k=-1, stop=None, tools=None, user="a", logit_bias={"7": 1}).chat(
        []
    )
    assert chat.sampling == SamplingParams(temperature=0, top_k=0, seed=0, logit_bias={7: 1})
    assert (chat.stop, chat.max_tokens, chat.top_logprobs, chat.thinking) == ((), None, None, None)


def test_other_spellings():
    chat = parse(max_completion_tokens=3, stop="end", reasoning_effort="none", logprobs=True).chat([])
    assert (chat.max_tokens, chat.stop, chat.thinking, chat.top_logprobs) == (3, ("end",), False, 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"n": 17}, "^n must be at most 16"),
        ({"stop": ""}, "stop"),
        ({"tools": [{}], "tool_choice": "required"}, "tools.0.function is required"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop would break a JSON answer"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stream_options": {}}, "needs stream"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "disagree"),
        ({"messages": []}, "messages"),
        ({"content": None}, "content is required"),
        ({"content": [{"type": "input_audio"}]}, "video_url"),
        ({"content": [PICTURE | {"text": "a"}]}, "and no other"),
        ({"content": [PICTURE] * 33}, "the limit is 32"),
        ({"content": "a" * 1_000_001}, "the limit is 1000000"),
    ],
    ids=range(17),
)
def test_what_would_not_be_applied_is_refused(fields, message):
    with pytest.raises(ValidationError) as caught:
        parse(**fields)
    with pytest.raises(ValueError, match=message):
        raise refusal(caught.value, ChatFields)
