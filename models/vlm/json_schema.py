"""Checks users' JSON schemas, turns them into llguidance grammars, and validates answers against them.

The ingress checks schemas too, so this module must not import torch.
"""

import functools
import json
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
from llguidance import LLMatcher

Schema = dict[str, Any]

MAX_SCHEMA_BYTES = 2**16
MAX_SCHEMA_DEPTH = 64  # of objects and lists in the schema's own JSON
MAX_LENGTH_BOUND = 10**6
MAX_BRANCHES = 10_000  # that apply to one value; `$ref`s can double them at each level

_ONE_SCHEMA = {"items", "additionalProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_LENGTH_BOUNDS = {f"{end}{unit}" for end in ("min", "max") for unit in ("Length", "Items", "Properties")}
_NUMBER_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ASSERTIONS = {"type", "enum", "const", "required", "pattern", "format", "$ref"}
# These assert nothing, so the grammar is made without them.
_ANNOTATIONS = {"title", "description", "default", "example", "examples", "deprecated", "discriminator"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "nullable", "$comment", "$schema", "$id"}
_APPLIED = _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _LENGTH_BOUNDS | _NUMBER_BOUNDS | _ASSERTIONS
# With free whitespace, a small model can fill its whole answer with blank lines.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = f"({_YEAR}-((0[^2]|1.)-..|02-([01].|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
# llguidance's formats allow a 29 February in any year, a leap second in any minute, and parts of any length.
_NARROWER_FORMATS = {
    "date": f"^{_DAY}$",
    "date-time": f"^{_DAY}.{{7}}[0-5]",
    "time": "^.{6}[0-5]",
    "email": r"^[^@]{1,64}@[^.]{1,63}(\.[^.]{1,63})*$",
}


def check_depth(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        values = (v for node in level for v in (node.values() if isinstance(node, dict) else node))
        level = [inner for inner in values if isinstance(inner, dict | list)]
    if level:
        raise ValueError(f"it is nested over the limit of {MAX_SCHEMA_DEPTH} levels of objects and lists")


def check_size(schema: Schema) -> None:
    check_depth(schema)
    try:
        size = len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise ValueError("the schema has NaN, an infinity or broken Unicode, so it is not JSON") from None
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size:,} bytes; the limit is {MAX_SCHEMA_BYTES:,}")


def check_schema(schema: Schema) -> None:
    """Raises ValueError, naming the keyword, unless decoding can enforce all of `schema`."""
    check_size(schema)
    for path, node in _subschemas(schema):
        for keyword, value in node.items():
            if problem := _problem(keyword, value):
                raise ValueError(f"the keyword {keyword[:60]} at {path[:200]} {problem}")
    try:
        _validator(schema)
    except jsonschema_rs.ValidationError as error:
        where = "/".join(map(str, ["#", *error.instance_path])) if error.instance_path else "a $ref"
        raise ValueError(f"the schema is not valid at {where[:200]}: {error.message[:300]}") from None
    _check_branches(schema)
    # Closing its objects could hide that the branches of a `oneOf` overlap, so the open form must pass too.
    for rule in (json_rule(schema, close_objects=False), json_rule(schema)):
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
        if failed:
            raise ValueError(f"the schema cannot be enforced: {_reason(messages[0])}")


def json_rule(schema: Schema, close_objects: bool = True) -> str:
    """The body of a Lark rule that matches only JSON which `schema` accepts."""
    schema = _assertions(schema)
    nodes = [node for _, node in _subschemas(schema)]
    # Left open, an object lets a model add keys for ever. Closing is safe unless schemas are intersected.
    if close_objects and not any(map(_intersects, nodes)):
        for node in nodes:
            listed = "properties" in node and set(node.get("required", ())) <= node["properties"].keys()
            if listed and "minProperties" not in node:
                node.setdefault("additionalProperties", False)
    for node in nodes:
        if pattern := _NARROWER_FORMATS.get(node.get("format", "")):
            node.setdefault("allOf", []).append({"pattern": pattern})
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def has_descriptions(schema: Schema) -> bool:
    return any(node.get("description") for _, node in _subschemas(schema))


def violation(schema: Schema, text: str) -> str | None:
    """Why `text` is not JSON that `schema` accepts, or None if it is."""

    def finite(number: str) -> float:
        return max(-sys.float_info.max, min(float(number), sys.float_info.max))

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        _validator(schema).validate(json.loads(text, parse_float=finite, parse_constant=refuse))
    except (ValueError, RecursionError) as error:
        return str(error).partition("\n")[0][:300]
    return None


def _problem(keyword: str, value: Any) -> str | None:
    if keyword in _ANNOTATIONS or keyword.startswith("x-") or (keyword == "uniqueItems" and value is False):
        return None
    if keyword not in _APPLIED:
        return "is not supported; remove it"
    if keyword == "$ref" and not str(value).startswith("#"):
        return "may only point inside the schema, as in #/$defs/Name"
    if keyword in _LENGTH_BOUNDS and isinstance(value, int | float) and value > MAX_LENGTH_BOUND:
        return f"must be at most {MAX_LENGTH_BOUND:,}"
    return None


def _check_branches(schema: Schema) -> None:
    """Refuses `$ref`s that loop or multiply without going into the value, which no validator finishes."""
    nodes = dict(_subschemas(schema))

    @functools.cache
    def count(path: str) -> int:
        node = nodes.get(path, {})
        inner = [
            f"{path}/{key}/{i}" for key in ("allOf", "anyOf", "oneOf") for i in range(len(node.get(key, ())))
        ]
        if "$ref" in node:
            inner.append(unquote(node["$ref"]))
            if inner[-1] not in nodes:
                raise ValueError(f"the keyword $ref at {path[:200]} must point to an object that is a schema")
        return 1 + sum(map(count, inner))

    try:
        most = max(map(count, nodes))
    except RecursionError:
        raise ValueError("a $ref leads back to itself, or through too many others") from None
    if most > MAX_BRANCHES:
        raise ValueError(f"its $ref, allOf, anyOf and oneOf give one value over {MAX_BRANCHES:,} branches")


def _reason(message: str) -> str:
    """llguidance's message on one line, without its quotation of the grammar."""
    if "coerce_one_of" in message:
        return "the branches of oneOf overlap; use anyOf"
    lines = [line for line in message.splitlines() if " | " not in line]
    return " ".join(" ".join(lines).split("): ", 1)[-1].split())[:300].rstrip(" ^")


def _subschemas(node: Any, path: str = "#") -> Iterator[tuple[str, Schema]]:
    if not isinstance(node, dict):
        return
    yield path, node
    for keyword, value in node.items():
        if keyword in _ONE_SCHEMA:
            yield from _subschemas(value, f"{path}/{keyword}")
        elif keyword in _SCHEMA_LISTS | _SCHEMA_MAPS and isinstance(value, list | dict):
            for name, child in value.items() if isinstance(value, dict) else enumerate(value):
                step = str(name).replace("~", "~0").replace("/", "~1")  # as in a JSON pointer
                yield from _subschemas(child, f"{path}/{keyword}/{step}")


def _assertions(schema: Schema) -> Schema:
    schema = json.loads(json.dumps(schema))
    for _, node in _subschemas(schema):
        for keyword in node.keys() - _APPLIED:
            del node[keyword]
    return schema


def _intersects(node: Schema) -> bool:
    combined = node.keys() & {"anyOf", "oneOf", "$ref"}
    own = node.keys() & {
        "properties",
        "patternProperties",
        "required",
        "minProperties",
        "items",
        "prefixItems",
    }
    return "allOf" in node or len(combined) + bool(own) > 1


def _validator(schema: Schema) -> Any:
    """It fetches no `$ref`, and matches patterns in linear time."""
    return jsonschema_rs.Draft202012Validator(
        _assertions(schema), offline=True, validate_formats=True, pattern_options=jsonschema_rs.RegexOptions()
    )
