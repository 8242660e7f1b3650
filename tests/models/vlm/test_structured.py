"""Random weights write noise, so only the grammar can make these answers valid."""

import json
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from models.vlm.chat import ChatRequest, SamplingParams
from models.vlm.json_schema import check_schema, json_rule, violation
from tests.models.vlm.asking import answer, assert_same, chat, picture, steer, together, user

WORD = {"type": "string", "maxLength": 4}
SCHEMAS = [
    {"type": "object", "properties": {'é"': WORD, "n": {"type": "integer", "minimum": -3, "maximum": 40}}},
    {"type": "array", "items": {"enum": ["<|im_end|>", "</think>", None, 1.5]}, "minItems": 2, "maxItems": 3},
    {"$defs": {"w": WORD}, "anyOf": [{"$ref": "#/$defs/w"}, {"type": "boolean"}]},
    {"type": "string", "pattern": r"^[A-F]{2}-\d$"},
    {
        "allOf": [{"type": "object", "properties": {k: WORD}, "required": [k]} for k in "ab"],
        "maxProperties": 2,
    },
]


def request(schema, seed=0, **fields):
    sampling = SamplingParams(temperature=1.5, top_k=5, seed=seed)
    fields = {"thinking": False, "top_logprobs": 0} | fields
    return ChatRequest(user(picture(seed), "Describe."), sampling, 200, schema=schema, **fields)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_5"])
def test_each_row_follows_its_own_schema_as_it_would_alone(start, kind):
    engine, _ = start(kind)
    requests = [request(schema, seed) for seed, schema in enumerate(SCHEMAS)] + [chat("Free text")]
    replies = together(engine, requests)
    for reply, schema in zip(replies, SCHEMAS, strict=False):
        check_schema(schema)
        assert reply.finish_info.reason == "stop"
        jsonschema.validate(json.loads(reply.content), schema)
    for reply, each in zip(replies, requests, strict=True):
        assert_same(reply, answer(engine, each))


def test_a_bias_cannot_end_the_answer_early_and_a_cut_one_says_length(start, reference):
    engine, _ = start("llava")
    sampling = SamplingParams(logit_bias={reference("llava").tokenizer.eos_token_id: 100})
    asked = replace(request({"const": {"a": [1]}}), sampling=sampling)
    assert answer(engine, asked).content == '{"a": [1]}'
    cut = answer(engine, replace(asked, max_tokens=3))
    assert (cut.content, cut.finish_info.reason) == ('{"a', "length")


def test_reasoning_is_free_but_cannot_end_the_answer(start, reference):
    (engine, model), tokenizer = start("qwen3_5"), reference("qwen3_5").tokenizer
    with steer(model, tokenizer, "Hm.<|im_end|></think>\n\nNot JSON"):
        reply = answer(engine, request({"type": "boolean"}, thinking=True))
    assert reply.reasoning.startswith("Hm.")
    assert (reply.content in ("true", "false"), reply.finish_info.reason) == (True, "stop")


def test_the_model_is_shown_a_schema_only_for_its_descriptions(start):
    engine, _ = start("llava")
    plain, bare, described = (
        answer(engine, replace(request(schema), max_tokens=1)).finish_info.prompt_tokens
        for schema in (None, WORD, WORD | {"description": "x" * 100})
    )
    assert plain == bare < described - 100


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"properties": {"not": {"uniqueItems": True}}}, "uniqueItems at #/properties/not is not supported"),
        ({"anyOf": [{"not": {}}]}, "not at #/anyOf/0"),
        ({"maxLenght": 3}, "maxLenght"),
        ({"$ref": "file:///schema.json"}, r"\$ref .* inside the schema"),
        ({"$ref": "#/$defs/missing"}, r"\$ref.*missing"),
        ({"type": "string", "format": "colour"}, "format: colour"),
        ({"type": "string", "pattern": "(?=a)"}, "#/pattern"),
        ({"type": "text"}, "#/type"),
        ({"oneOf": [{"type": "string"}, WORD]}, "oneOf overlap; use anyOf"),
        (
            {"type": "object", "oneOf": [{"properties": {"a": {}}, "required": ["a"]}, {"properties": {}}]},
            "oneOf",
        ),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"minItems": 10**7}, "minItems .* at most 1,000,000"),
        ({"enum": ["x" * 70_000]}, "the limit is 65,536"),
        ({"anyOf": [{"$ref": "#"}]}, "leads back to itself"),
        (
            {
                "$defs": {
                    str(i): {"allOf": [{"$ref": f"#/$defs/{i - 1}"}] * 2} if i else {} for i in range(40)
                }
            },
            "10,000",
        ),
        (nested(64), "64 levels"),
        ({"prefixItems": [WORD], "additionalItems": False}, "additionalItems at # is not supported"),
    ],
    ids=range(17),
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(schema, said):
    with pytest.raises(ValueError, match=said) as caught:
        check_schema(schema)
    assert "%json" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29", "2023-02-28", "1990-12-31"], ["2023-02-29", "1900-02-29"]),
        ("time", ["23:59:59.5+01:00"], ["12:00:60Z"]),
        ("date-time", ["2024-02-29T10:00:59Z"], ["2024-02-29T10:00:60Z", "2023-02-29T10:00:00Z"]),
        ("email", ["ann.b@mail.example.org"], ["a" * 65 + "@example.org", "ann"]),
    ],
    ids=range(4),
)
def test_the_grammar_and_the_last_check_agree_on_a_format(name, good, bad):
    schema = {"type": "string", "format": name, "pattern": "."}
    check_schema(schema)
    for value in good + bad:
        text = json.dumps(value)
        matcher = LLMatcher(LLTokenizer("byte"), f"start: {json_rule(schema)}", log_level=0)
        written = matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
        assert written == (violation(schema, text) is None) == (value in good), value


def test_the_last_check_is_strict_about_json():
    assert violation({"type": "number"}, "1e999") is None
    assert all(violation({"type": "number"}, text) for text in ("NaN", "1 2", '"1"', ""))
