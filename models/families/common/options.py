"""A family's `options`, checked against a table of types, defaults and ranges. Torch-free."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models.errors import SetupError
from models.families import check_options


@dataclass(frozen=True)
class Option:
    kind: type  # bool, int, float, or list for a list of integers
    default: Any
    low: float = 0
    high: float = 100

    def accepts(self, value: object) -> bool:
        if self.kind is bool:
            return isinstance(value, bool)
        if self.kind is list:
            return isinstance(value, list) and bool(value) and all(self._fits(v, (int,)) for v in value)
        return self._fits(value, (int, self.kind))

    def describe(self) -> str:
        if self.kind is bool:
            return "true or false"
        noun = {int: "an integer", float: "a number", list: "a list of integers"}[self.kind]
        return f"{noun} from {self.low} to {self.high}"

    def _fits(self, value: Any, kinds: tuple[type, ...]) -> bool:
        return type(value) in kinds and self.low <= value <= self.high


def read_options(family: str, given: Mapping[str, Any], table: Mapping[str, Option]) -> dict[str, Any]:
    """Every option in the table, with defaults filled in. List only those that the checkpoint can apply."""
    check_options(family, given, tuple(table))
    for name, value in given.items():
        if not table[name].accepts(value):
            raise SetupError(f"options: {name} must be {table[name].describe()}, not {value!r}")
    return {name: given.get(name, option.default) for name, option in table.items()}
