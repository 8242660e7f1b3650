"""What programs rely on, through the official client: JSON answers, tools, `n` and the prefix cache."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.http.chatting import REAL, ask, media, turn
from tests.http.server import serving
from tests.models.vlm import tiny


class Caption(BaseModel):
    colour: Literal["red", "green", "blue"]
    text: str = Field(max_length=12)
    count: int | None = Field(ge=0, le=9)


class Weather(BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "Rome"]


TOOL = openai.pydantic_function_tool(Weather)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("programs")
    vlm = {"source": tiny.save("json_tools", root / "tiny"), "threads": 1}
    args = {"models": [{"source": "demo"}], "vlm": vlm, "data_dir": str(root / "data")}
    with serving(args, ["ann", "bob"]) as service:
        yield service


@pytest.mark.slow
def test_the_real_model_fills_a_pydantic_model_calls_a_tool_and_reads_its_reply(demo):
    completions = demo.openai.chat.completions
    messages = [{"role": "user", "content": "Describe a blue sky."}]
    parsed = (
        completions.parse(model=REAL, messages=messages, response_format=Caption).choices[0].message.parsed
    )
    assert isinstance(parsed, Caption)

    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    choice = completions.parse(model=REAL, messages=messages, tools=[TOOL], tool_choice="required").choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Weather)
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is snowing."}]
    reply = completions.create(model=REAL, messages=messages, tools=[TOOL], max_tokens=16)
    assert "snow" in reply.choices[0].message.content
    assert "does not call tools" in reply.warnings[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": Caption},
        {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "Weather"}}},
    ],
    ids=["json", "tool"],
)
def test_several_choices_about_a_picture_stream_as_they_come_whole(service, fields):
    def said(choice):
        return choice.message.parsed or choice.message.tool_calls[0].function.parsed_arguments

    completions = service.openai.chat.completions
    messages = [turn(media("reference.png"), "What is this?")]
    fields = fields | {"model": "tiny", "messages": messages, "n": 3, "temperature": 2, "seed": 1}
    whole = completions.parse(**fields)
    with completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert list(map(said, streamed.choices)) == list(map(said, whole.choices))
    assert said(completions.parse(**fields | {"n": 1, "seed": 3}).choices[0]) == said(whole.choices[2])
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_json_object_gives_an_object(service):
    # The random model needs a push to close its strings. These ids are its tokens for " and }.
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {1: 20, 92: 30}, "max_tokens": 99}
    choice = ask(service, "Hi", model="tiny", **fields).choices[0]
    assert choice.finish_reason == "stop" and isinstance(json.loads(choice.message.content), dict)


def test_a_tenant_sees_only_its_own_cache(service):
    def cached(key):
        client = service.openai.with_options(api_key=key)
        reply = client.chat.completions.create(model="tiny", messages=[turn("A secret")], max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    cached("ann")
    assert cached("bob") == 0 and cached("ann") == cached("bob") > len("A secret")


def test_only_a_schema_that_is_enforced_must_be_supported(service):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "tag", "parameters": schema}}]
    assert ask(service, "Hi", model="tiny", tools=tools, max_tokens=1).warnings == []
    refused = {
        "tools": {"tools": tools, "tool_choice": "required"},
        "response_format": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    }
    for param, fields in refused.items():
        with pytest.raises(openai.BadRequestError, match="uniqueItems at #/properties/tags") as caught:
            ask(service, "Hi", model="tiny", stream=True, **fields)
        assert caught.value.param == param


def test_best_of_picks_among_images(service):
    fields = {"best_of": 2, "seed": 3, "steps": 1}
    made = service.openai.images.generate(prompt="a red circle", extra_body=fields)
    scores = {each["seed"]: each["score"] for each in made.effective["candidates"]}
    assert list(scores) == [3, 4] and made.data[0].seed == max(scores, key=scores.get)
