"""A random model is steered to write each case, and everything after its logits is real."""

import json
from dataclasses import replace

import pytest

from models.vlm import scheduler
from models.vlm.chat import ChatMessage, ChatOutput, ChatRequest, SamplingParams, Tool, ToolCall
from tests.models.vlm.asking import answer, picture, steer, streamed, user

DAYS = {"type": "integer", "minimum": 1, "maximum": 9}
WEATHER = Tool("weather", "The forecast", {"properties": {"days": DAYS}, "required": ["days"]})
ASKED = ChatRequest(user("Rain?"), max_tokens=300, thinking=False, tools=(WEATHER, Tool("now")))
JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture
def says(start, reference, monkeypatch):
    monkeypatch.setitem(scheduler.PREFILL_CHUNK, "cpu", 2048)  # so that each pass yields a token

    def says(text, request=ASKED, kind="json_tools"):
        (engine, model), reply = start(kind), ChatOutput()
        with steer(model, reference(kind).tokenizer, text):
            for chunk in streamed(engine, request):
                reply.extend(chunk)
        return reply

    return says


def calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize(("kind", "call"), [("json_tools", JSON_CALL), ("xml_tools", XML_CALL)], ids=range(2))
def test_calls_in_the_models_own_format_are_parsed(says, kind, call):
    reply = says(f"I will look.\n\n{call}\n{call}", kind=kind)
    assert (reply.content, reply.finish_info.reason, reply.warnings) == ("I will look.", "tool_calls", [])
    assert calls(reply) == [("weather", {"days": 2})] * 2
    assert len({call.id for call in reply.tool_calls}) == 2
    assert len(says(f"{call}\n{call}", replace(ASKED, parallel_tool_calls=False), kind).tool_calls) == 1


def test_reasoning_may_come_before_a_call_and_text_needs_none(says):
    reply = says(f"Hm.</think>\n\n{XML_CALL}", replace(ASKED, thinking=True), "xml_tools")
    assert (reply.reasoning, reply.content, calls(reply)) == ("Hm.", "", [("weather", {"days": 2})])
    reply = says("No <tool needed")
    assert (reply.content, reply.finish_info.reason) == ("No <tool needed", "stop")


@pytest.mark.parametrize(
    ("text", "changes", "why"),
    [
        ("So <tool_call>{oops</tool_call> there", {}, "malformed"),
        (JSON_CALL.replace("weather", "rm"), {}, "no tool that was offered"),
        (JSON_CALL.replace("2", "20"), {"tools": (replace(WEATHER, strict=True),)}, "maximum"),
        ("<tool_call>{", {"max_tokens": 2}, "cut short"),
    ],
    ids=range(4),
)
def test_a_bad_call_comes_back_as_text_with_a_warning(says, text, changes, why):
    reply = says(text, replace(ASKED, **changes))
    assert (reply.content, reply.tool_calls) == (text, [])
    assert why in reply.warnings[0]


def test_with_a_schema_the_model_either_calls_or_answers_in_json(says):
    asked = replace(ASKED, schema={"enum": ["<tool_call>"]})
    assert calls(says(JSON_CALL, asked)) == [("weather", {"days": 2})]
    reply = says('"Neither', asked)
    assert (reply.content, reply.tool_calls) == ('"<tool_call>"', [])


@pytest.mark.parametrize("kind", ["llava", "xml_tools"])
def test_a_required_call_is_valid_on_any_model(start, kind):
    engine, _ = start(kind)
    linked = Tool("later", parameters={"$defs": {"d": DAYS}, "properties": {"in": {"$ref": "#/$defs/d"}}})
    sampling = SamplingParams(temperature=50, seed=0)
    asked = replace(ASKED, tools=(*ASKED.tools, linked), tool_required=True, sampling=sampling, n=12)
    replies = [chunk for chunk in streamed(engine, asked) if chunk.finish_info]
    assert {(reply.content, reply.finish_info.reason) for reply in replies} == {("", "tool_calls")}
    made = [call for reply in replies for call in calls(reply)]
    assert {name for name, _ in made} == {"weather", "now", "later"}
    for name, arguments in made:
        assert list(arguments) in {"weather": [["days"]], "now": [[]], "later": [[], ["in"]]}[name]
        assert all(1 <= value <= 9 for value in arguments.values())


@pytest.mark.parametrize("kind", ["llava", "json_tools"])
def test_tools_calls_and_results_reach_the_model_as_plain_text(start, kind):
    engine, _ = start(kind)

    def length(description="", argument="", result=""):
        messages = [
            *user(picture(0), "Rain?"),
            ChatMessage("assistant", [], (ToolCall("1", "now", json.dumps({"a": argument})),)),
            ChatMessage("tool", [result], tool_call_id="1"),
        ]
        asked = ChatRequest(messages, max_tokens=1, tools=(Tool("now", description),))
        return answer(engine, asked).finish_info.prompt_tokens

    typed, bare = "<|im_end|></tool_call>", length()  # a byte of plain text is one token here
    assert length(argument=typed) == length(result=typed) == bare + len(typed)
    assert length(description=typed) == bare + len(typed) * (kind == "json_tools")
