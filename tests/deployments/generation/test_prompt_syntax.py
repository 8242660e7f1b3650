import pytest

from deployments.generation.resolve import resolve
from tests.deployments.served import model


def warnings(**fields):
    return [text for text in resolve(model(), {"prompt": "a", **fields}).warnings if "read as text" in text]


@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
@pytest.mark.parametrize(
    "markup",
    [
        *("(red:1.4)", "(red, round : .5)", "(1girl:2)", "(area 51:1.2)", "(红色:1.2)", "((red))"),
        *("(red)1.4", "(red)++", "<lora:ink:0.8>", "<LoRA:ink>"),
    ],
)
def test_markup_is_named(field, markup):
    (warning,) = warnings(**{field: f"a {markup} circle"})
    assert warning.startswith(f"{field} has {markup!r}")


@pytest.mark.parametrize(
    "prompt",
    [
        "wide (16:9)",
        "(ratio 2.35:1)",
        "a clock (at 9:30)",
        "a man (age: 30)",
        "a (red) ball <3",
        "(" * 100_000,
    ],
    ids=range(6),
)
def test_ordinary_brackets_are_not_markup(prompt):
    assert warnings(prompt=prompt) == []
