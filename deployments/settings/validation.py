"""Turns pydantic's validation errors into plain sentences, for config files and requests alike."""

import difflib
import json
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

Fault = Mapping[str, Any]  # one of `ValidationError.errors()`

_MAX_FAULTS = 5
# What a value must be, by pydantic's error type, or else by that type's first word.
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "string": "text",
    "bool": "true or false",
    "list": "a list",
    "tuple": "a list",
    "dict": "an object",
    "model": "an object",
    "none": "null",
    "finite_number": "a finite number",
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
    "literal_error": "{expected}",
    "enum": "{expected}",
    "string_unicode": "text without broken characters",
    "string_pattern_mismatch": "text that matches {pattern}",
}
# pydantic adds to a fault's path the branch of a union that it tried, and "[key]" for a mapping's key.
_BRANCH = re.compile(r"int|float|str|bool|constrained-\w+|[a-z-]*\[.*\]")


def explain(error: ValidationError, model: type[BaseModel], noun: str) -> str:
    """`noun` is "key" for a config and "field" for a request.

    A model may have `UNSUPPORTED`, which maps names that other programs use to advice.
    """
    by_path: dict[str, list[Fault]] = {}
    for fault in error.errors(include_url=False):
        if (path := _path(fault)) not in by_path and len(by_path) == _MAX_FAULTS:
            break
        by_path.setdefault(path, []).append(fault)
    sentences = []
    for path, faults in by_path.items():
        location = faults[0]["loc"]
        if faults[0]["type"] != "extra_forbidden":
            sentences.append(sentence(path, faults))
        elif advice := getattr(_owner(model, location), "UNSUPPORTED", {}).get(location[-1]):
            sentences.append(f"{path} is not supported; {advice}")
        else:
            sentences.append(unknown_name(noun, path, list(_owner(model, location).model_fields)))
    return ". ".join(sentences)


def sentence(path: str, faults: Sequence[Fault]) -> str:
    """What is wrong with one value. It has several faults if it suits no branch of a union."""
    fault, subject = faults[0], path or "it"
    limits = fault.get("ctx", {})
    match fault["type"]:
        case "missing":
            return f"{subject} is required"
        case "value_error" | "assertion_error":
            return f"{path}: {limits['error']}".removeprefix(": ")
        case "json_invalid":
            return f"{subject} is not valid JSON: {limits['error']}"
        case "too_short" | "string_too_short" if limits["min_length"] == 1:
            return f"{subject} must not be empty"
        case "too_short" | "string_too_short" | "too_long" | "string_too_long":
            unit = "characters" if fault["type"].startswith("string") else "entries"
            if "min_length" in limits:
                return f"{subject} must have at least {limits['min_length']:,} {unit}"
            return f"{subject} must have at most {limits['max_length']:,} {unit}"
    if expected := " or ".join(dict.fromkeys(filter(None, map(_expected, faults)))):
        return f"{subject} must be {expected}, not {_short(fault['input'])}"
    return f"{subject} cannot be {_short(fault['input'])}"


def otherwise(advice: str) -> WrapValidator:
    """For `Annotated`: a value that fails the field's checks is refused with `advice`, not with its type."""

    def validate(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except ValidationError:
            shown = "this value" if isinstance(value, list | dict) else _short(value)
            raise ValueError(f"{shown} is not supported; {advice}") from None

    return WrapValidator(validate)


def unknown_name(noun: str, path: str, valid: Sequence[str]) -> str:
    name = path.rpartition(".")[2]
    close = difflib.get_close_matches(name, [v for v in valid if _is_misspelt(name, v)], n=1, cutoff=0)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return f"unknown {noun} {path}{hint}; valid: {', '.join(valid)}"


def _is_misspelt(name: str, valid: str) -> bool:
    """Compares word by word, because `min_tokens` is not a slip for `max_tokens`, nor `mask` for `task`."""
    words, valid_words = re.split("[-_ ]", name.lower()), valid.split("_")
    if "".join(words) == "".join(valid_words):
        return True
    return len(words) == len(valid_words) and all(
        word[:1] == other[:1] and difflib.SequenceMatcher(None, word, other).ratio() > 0.7
        for word, other in zip(words, valid_words, strict=True)
    )


def _path(fault: Fault) -> str:
    parts = [str(part)[:60] for part in fault["loc"]]
    unknown = parts[-1:] if fault["type"] == "extra_forbidden" else []  # the user's own word, whatever it is
    known = parts[: len(parts) - len(unknown)]
    return ".".join([part for part in known if not _BRANCH.fullmatch(part)] + unknown)


def _expected(fault: Fault) -> str:
    template = _EXPECTED.get(fault["type"]) or _EXPECTED.get(fault["type"].partition("_")[0], "")
    limits = fault.get("ctx", {})
    return template.format_map({k: f"{v:g}" if isinstance(v, float) else v for k, v in limits.items()})


def _short(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    text = ascii(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _owner(model: type[BaseModel], path: Sequence[int | str]) -> type[BaseModel]:
    """The model in which the last name of `path` was looked for."""
    for part in path[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return model


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
