"""Validates a family's `options` from the config file with pydantic. It does not import torch.

Which options exist, and their defaults, depend on the checkpoint, so each family builds a table of them.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError, create_model

from models.errors import SetupError
from models.families import check_options

Option = tuple[Any, Any]  # a type and a pydantic `Field`, whose description completes "it must be ..."


def boolean(default: bool) -> Option:
    return bool, Field(default, description="true or false")


def one_of(default: str, *values: str) -> Option:
    kind: Any = Literal[values]
    return kind, Field(default, description=" or ".join(values))


def integer(default: int, low: int = 0, high: int = 100) -> Option:
    return int, Field(default, ge=low, le=high, description=f"an integer from {low} to {high}")


def number(default: float | None, low: float = 0, high: float = 100) -> Option:
    return float, Field(default, ge=low, le=high, description=f"a number from {low} to {high}")


def integer_list(default: list[int], low: int = 0, high: int = 100) -> Option:
    items: Any = Annotated[int, Field(ge=low, le=high)]
    return list[items], Field(default, min_length=1, description=f"a list of integers from {low} to {high}")


def read_options(family: str, given: Mapping[str, Any], table: Mapping[str, Option]) -> dict[str, Any]:
    """The value of every option in `table`, in its order, with defaults filled in."""
    check_options(family, given, tuple(table))
    fields: dict[str, Any] = dict(table)
    model = create_model("Options", __config__=ConfigDict(strict=True), **fields)
    try:
        return dict(model.model_validate(dict(given)))
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        valid = model.model_fields[name].description
        raise SetupError(f"options: {name} must be {valid}, not {given[name]!r}") from None
