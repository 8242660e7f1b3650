"""Turns pydantic's validation errors into plain sentences, for config files and requests alike."""

import difflib
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

_MAX_FAULTS = 5


def explain(error: ValidationError, model: type[BaseModel], noun: str) -> str:
    """`noun` is "key" for a config and "field" for a request."""
    sentences = []
    for fault in error.errors()[:_MAX_FAULTS]:
        path = ".".join(str(part)[:60] for part in fault["loc"])
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            sentences.append(unknown_name(noun, path, _names_beside(model, fault["loc"])))
        elif fault["type"] == "missing":
            sentences.append(f"{path} is required")
        elif not path or fault["type"] == "value_error":
            sentences.append(f"{path}: {reason}".removeprefix(": "))
        else:
            sentences.append(f"{path}: {reason[0].lower()}{reason[1:]}, not {_short(fault['input'])}")
    return ". ".join(sentences)


def unknown_name(noun: str, path: str, valid: Sequence[str]) -> str:
    close = difflib.get_close_matches(path.rpartition(".")[2], valid, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return f"unknown {noun} {path}{hint}; valid: {', '.join(valid)}"


def _short(value: Any) -> str:
    text = ascii(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _names_beside(model: type[BaseModel], path: Sequence[int | str]) -> list[str]:
    for part in path[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), model)
    return list(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
