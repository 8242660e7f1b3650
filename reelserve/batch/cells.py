"""Turns one cell into its field's value, from the ways in which spreadsheets write numbers and booleans."""

import json
import re
import unicodedata
from typing import Any

from reelserve.batch.columns import FIELDS
from reelserve.files import BadInput
from reelserve.media_fields import MEDIA_FIELDS

SPREADSHEET_DIGITS = 15  # a spreadsheet replaces a number's further digits with zeros

# A spreadsheet exports booleans in its own language.
_TRUE = ("true", "yes", "y", "1", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar")
_FALSE = ("false", "no", "n", "0", "falsch", "faux", "falso", "onwaar")
_FORMULA_ERROR = re.compile(r"#(N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!|NAME\?)")
_DECIMAL = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]{1,2})?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([.,' \u2019])[0-9]{3}(\1[0-9]{3})*")
_ROUNDED = "was rounded by a spreadsheet; format the column as text, and enter the whole number again"


def read_cell(name: str, cell: Any) -> Any:
    """Raises `BadInput`. Ranges are left to the service, as are JSONL values that have a type already."""
    schema = FIELDS[name]
    kind = schema.get("type")
    try:
        if isinstance(cell, str):
            if _FORMULA_ERROR.fullmatch(cell):
                raise BadInput("is a spreadsheet's error value; mend the formula, or format the cell as text")
            return cell if name in MEDIA_FIELDS else _from_text(name, schema, cell)
        if kind == "integer" and isinstance(cell, float):
            if abs(cell) >= 10**SPREADSHEET_DIGITS:
                raise BadInput(_ROUNDED)
            return _integer(repr(cell))
        if kind == "string":
            if isinstance(cell, bool | list | dict):
                raise BadInput("must be text")
            return str(cell)
        return _boolean(str(cell)) if kind == "boolean" else cell
    except BadInput as error:
        raise BadInput(f"{name} {str(cell)[:60]!r} {error}") from None


def read_size(text: str, what: str) -> dict[str, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX\u00d7*]\s*([0-9]{1,9})\s*", text)):
        raise BadInput(f"{what} must be WIDTHxHEIGHT, such as 832x480; not {text[:60]!r}")
    return {"width": int(match[1]), "height": int(match[2])}


def _from_text(name: str, schema: dict[str, Any], text: str) -> Any:
    match schema.get("type"):
        case "integer":
            return _integer(_plain_digits(text))
        case "number":
            return _number(_plain_digits(text))
        case "boolean":
            return _boolean(text)
        case "object" if name == "lora" and not text.startswith("{"):
            return _loras(text)
        case "object" | "array":
            return _json(text, "[1, 0.5]" if schema["type"] == "array" else '{"name": 0.8}')
    return text.lower() if text.lower() in schema.get("enum", ()) else text


def _plain_digits(text: str) -> str:
    """Plain digits and signs, without the marks in '123 and ="123" that stop a spreadsheet's rounding."""
    text = unicodedata.normalize("NFKC", text)
    return re.sub(r"""^'|^="|"$""", "", text).replace("\u2212", "-")


def _integer(text: str) -> int:
    if len(text) > 40:
        raise BadInput("must be a whole number of at most 19 digits")
    if grouped := _THOUSANDS.fullmatch(text):
        # 1,024 is whole only if the mark groups thousands, but 1,000 is whole either way.
        if grouped[1] in ".," and not grouped[2] and text.endswith("000"):
            raise BadInput(f"is ambiguous, since {grouped[1]!r} may mark thousands or decimals; omit it")
        return int(text.replace(grouped[1], ""))
    if whole := re.fullmatch(r"([+-]?[0-9]+)([.,]0*)?", text):
        return int(whole[1])
    if _DECIMAL.fullmatch(text) and "e" in text.lower():
        raise BadInput(_ROUNDED)
    raise BadInput("must be a whole number, or empty")


def _number(text: str) -> float:
    """No such field reaches 1,000, so a comma can only be a decimal comma."""
    if len(text) > 40 or not _DECIMAL.fullmatch(text):
        raise BadInput(
            "must be a number such as 7.5, or empty; if it became a date, format the column as text"
        )
    return float(text.replace(",", "."))


def _boolean(text: str) -> bool:
    if (word := text.casefold().removesuffix(".0")) not in _TRUE + _FALSE:
        raise BadInput("must be TRUE or FALSE")
    return word in _TRUE


def _loras(text: str) -> dict[str, float]:
    """Reads `ink`, `ink:0.8` or `ink:0,8; glow`."""
    scales = {}
    for item in filter(str.strip, re.split(r";|,(?![0-9])", text)):
        name, *scale = (part.strip() for part in re.split("[:=]", item, maxsplit=1))
        if name in scales or (scale and not _DECIMAL.fullmatch(scale[0])):
            raise BadInput("must name each LoRA once, as in ink:0.8; glow")
        scales[name] = _number(scale[0]) if scale else 1.0
    return scales


def _json(text: str, example: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadInput(f"must be JSON, such as {example}") from None
