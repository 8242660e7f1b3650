"""Rebuilds typed, nested fields from a form, which has only flat names and text."""

import contextlib
import re
from collections.abc import Collection, Sequence
from typing import Any

from pydantic_core import from_json

from deployments.generation.input_files import LIST_FIELDS, MEDIA_FIELDS
from deployments.ingress.json_values import check_value_count
from models.errors import Refused
from models.spec import SCHEDULE_FIELDS

MAX_DEPTH = 16
MEDIA_NAMES = frozenset({*MEDIA_FIELDS, "input_reference", "images"})
_MEDIA_LISTS = (*LIST_FIELDS, "images", "image")  # an edit may have several of `image`
_MEDIA_NUMBERS = ("[frame]", "[strength]", "[index]")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")


def nest(pairs: Sequence[tuple[str, str]], text_fields: Collection[str]) -> dict[str, Any]:
    """Reads names as the OpenAI clients write them: `lora[ink]`, `sigmas[]` and `metadata[tags][]`.

    A list or object may also be JSON text, and a schedule or a list of media may be numbered: `sigmas[0]`,
    `keyframes[0][frame]`. Pictures that are sent under one name make a list.
    """
    pairs = _with_media_lists(pairs)
    _check_json_texts(pairs, text_fields)
    values: dict[str, Any] = {}
    schedules: dict[str, list[Any]] = {}
    for key, text in pairs:
        name, bracket, inner = key.partition("[")
        if bracket and name in SCHEDULE_FIELDS:
            items = schedules.setdefault(name, [])
            if inner not in ("]", f"{len(items)}]"):
                raise Refused(f"{key[:60]} is out of order; send {name}[] or {name}[{len(items)}]", name)
            items.append(_parsed(text))
            continue
        path = _path(name, bracket + inner)
        if not _is_free(values, path):
            raise Refused(f"{key[:60]} is sent twice; send it once", name[:60])
        _insert(values, path, text if _is_text(key, text, text_fields) else _parsed(text))
    if twice := sorted(schedules.keys() & values.keys()):
        raise Refused(f"{twice[0]} is sent twice; send it once", twice[0])
    for name in _MEDIA_LISTS:
        if isinstance(entries := values.get(name), dict) and list(entries) == [
            *map(str, range(len(entries)))
        ]:
            values[name] = list(entries.values())
    return values | schedules


def _with_media_lists(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    several = {"reference_images", "images"} | (
        {"image"} if sum(key == "image" for key, _ in pairs) > 1 else set()
    )
    return [
        (f"{key}[]" if key in several and text and not _is_json(text) else key, text) for key, text in pairs
    ]


def _is_json(text: str) -> bool:
    return re.match(r"\s*[\[{]", text) is not None


def _is_text(key: str, text: str, text_fields: Collection[str]) -> bool:
    name, bracket, _ = key.partition("[")
    if name in MEDIA_NAMES:
        return bool(text) and not (key.endswith(_MEDIA_NUMBERS) or _is_json(text))
    return name in text_fields or bool(bracket and name not in ("lora", *SCHEDULE_FIELDS))


def _check_json_texts(pairs: Sequence[tuple[str, str]], text_fields: Collection[str]) -> None:
    """Together they may have as many values as a JSON body."""
    texts = (text for key, text in pairs if not _is_text(key, text, text_fields))
    check_value_count(*(text.encode(errors="replace") for text in texts if _is_json(text)))


def _path(name: str, brackets: str) -> list[str | None]:
    """The keys that lead to a value. None stands for the end of a list."""
    if not brackets:
        return [name]
    if brackets.count("[") > MAX_DEPTH:
        raise Refused(f"{name[:60]} is nested over {MAX_DEPTH} deep", name[:60])
    if _BRACKETS.sub("", brackets):  # the key itself has a bracket
        return [name, brackets[1:].removesuffix("]")]
    if "[][]" in brackets:
        message = f"a form cannot show where the inner lists of {name[:60]} end; send it as JSON text"
        raise Refused(message, name[:60])
    first, *rest = _BRACKETS.findall(brackets)
    if not first and name in _MEDIA_LISTS:
        first = None
    return [name, first, *(key or None for key in rest)]


def _is_free(node: Any, path: Sequence[str | None]) -> bool:
    """Whether a value can go at `path` without replacing another."""
    if not path:
        return False
    if path[0] is None:
        return isinstance(node, list)
    return isinstance(node, dict) and (path[0] not in node or _is_free(node[path[0]], path[1:]))


def _insert(node: Any, path: Sequence[str | None], value: Any) -> None:
    key, *rest = path
    new = value if not rest else [] if rest[0] is None else {}
    if key is not None:
        child = node.setdefault(key, new)
    else:
        # Nothing marks where one object of a list ends, so the next begins when a key is repeated.
        if not (node and _is_free(node[-1], rest)):
            node.append(new)
        child = node[-1]
    if rest:
        _insert(child, rest, value)


def _parsed(text: str) -> Any:
    """Text that is not JSON stays text, for the field's own check to refuse."""
    words = {"": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    for read in (int, float, from_json):
        with contextlib.suppress(ValueError):
            return read(text)
    return text
