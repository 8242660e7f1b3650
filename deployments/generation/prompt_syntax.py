"""Warns of the prompt markup of AUTOMATIC1111, ComfyUI and compel, which a text encoder reads as words."""

import re
from collections.abc import Mapping
from typing import Any

_WEIGHT = re.compile(
    r"""
      \( [^():]*[^\d\s():] \s* : \s* -?\d?\.\d+ \s* \)   # (red:1.4)
    | \( [^():]*[^\d\s():] : -?\d \)                     # (red:2), but not (16:9) or (at 9:30)
    | \( [^\d():]+\d+ : \d\.\d \)                        # (area 51:1.2)
    | \(\( [^()]+ \)\)                                   # ((red))
    | \( [^()]+ \) (?: \d\.\d+ | \++ )                   # (red)1.4 and (red)++
    """,
    re.VERBOSE,
)
_LORA_TAG = re.compile(r"<(?:lora|lyco):[^<>]+>", re.IGNORECASE)


def markup_warnings(sent: Mapping[str, Any]) -> list[str]:
    warnings = []
    for field in ("prompt", "negative_prompt"):
        text = sent.get(field) or ""
        if found := _WEIGHT.search(text):
            warnings.append(
                f"{field} has {found[0][:60]!r}, but prompt weights are not supported, so it is read as text"
            )
        if found := _LORA_TAG.search(text):
            warnings.append(
                f"{field} has {found[0][:60]!r}, which is read as text and applies no LoRA; "
                "send the field lora, as {name: scale}"
            )
    return warnings
