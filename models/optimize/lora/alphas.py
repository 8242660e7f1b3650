"""Finds the scale of a LoRA's layer when no `alpha` tensor gives it. With no alpha anywhere, it is 1."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models.errors import BadLora
from models.loading.lora.keys import DENOISER, split_part

# The metadata entries in which diffusers, finetrainers and others keep PEFT's config.
_CONFIG_ENTRIES = ("lora_adapter_metadata", "lora_config", "adapter_config", "peft_config")
_ALPHA_ENTRIES = ("lora_alpha", "alpha", "network_alpha")
_RANK_ENTRIES = ("lora_rank", "rank", "r", "network_dim")
# With these, PEFT trains against changed weights, so the tensors are not a change to the released ones.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq")


@dataclass(frozen=True)
class _Rule:
    alpha: float
    patterns: tuple[tuple[re.Pattern[str], float], ...] = ()
    rank_stabilised: bool = False
    rank: float | None = None  # the rank to divide by, if not the layer's own

    def scale(self, layer: str, rank: int) -> float:
        alpha = next((alpha for pattern, alpha in self.patterns if pattern.fullmatch(layer)), self.alpha)
        divisor = self.rank or rank
        return alpha / (math.sqrt(divisor) if self.rank_stabilised else divisor)


class Alphas:
    def __init__(self, metadata: Mapping[str, str], peft_config: str | None, names: list[str]) -> None:
        """`names` are those of all the file's tensors."""
        entry = next((name for name in _CONFIG_ENTRIES if name in metadata), None)
        self._by_part: dict[str | None, _Rule] = {}
        if entry:
            self._by_part = _peft_rules(f"its metadata's {entry}", metadata[entry])
        if peft_config and not self._by_part:
            self._by_part = _peft_rules("its adapter_config.json", peft_config)
        if not self._by_part and (rule := _plain_rule(metadata, names)):
            self._by_part = {None: rule}

    def __bool__(self) -> bool:
        return bool(self._by_part)

    def scale(self, part: str, layer: str, rank: int) -> float:
        part = DENOISER if part in ("unet", "transformer_2") and part not in self._by_part else part
        rule = self._by_part.get(part) or self._by_part.get(None)
        return rule.scale(layer, rank) if rule else 1.0


def _peft_rules(where: str, text: str) -> dict[str | None, _Rule]:
    """By part; None stands for all. diffusers writes a config's keys as `transformer.lora_alpha`."""
    try:
        configs: dict[str | None, dict[str, Any]] = {}
        for key, value in json.loads(text).items():
            part, setting = split_part(key) if "." in key else (None, key)
            configs.setdefault(part, {})[setting] = value
        return {part: _peft_rule(where, c) for part, c in configs.items() if "lora_alpha" in c}
    except BadLora:
        raise
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
        raise BadLora(f"{where} is not a PEFT config: {str(error)[:200]}") from None


def _peft_rule(where: str, config: Mapping[str, Any]) -> _Rule:
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        raise BadLora(f"{where} says that it was trained with {start}; have PEFT convert it to a plain LoRA")
    # `rank_pattern` is not needed: each layer's tensors show its rank.
    patterns = tuple(
        (re.compile(rf"(.*\.)?({pattern})"), _number(alpha))
        for pattern, alpha in (config.get("alpha_pattern") or {}).items()
    )
    return _Rule(_number(config["lora_alpha"]), patterns, bool(config.get("use_rslora")))


def _plain_rule(metadata: Mapping[str, str], names: list[str]) -> _Rule | None:
    """From metadata entries that hold one number each."""
    if any(name.endswith("alpha") for name in names):
        return None  # the entries only repeat what the tensors say
    # Tools that convert kohya's files to lora_A and lora_B multiply alpha in, but keep kohya's metadata.
    kohya = ("ss_network_alpha",) if any(".lora_down." in name for name in names) else ()
    entry = next((name for name in (*_ALPHA_ENTRIES, *kohya) if metadata.get(name, "None") != "None"), None)
    if entry is None:
        return None
    # A layer narrower than the stated rank has a smaller one, and is still scaled like the others.
    rank = next((metadata[name] for name in _RANK_ENTRIES if metadata.get(name, "").isdecimal()), None)
    try:
        stabilised = metadata.get("use_rslora", "").lower() == "true"
        return _Rule(_number(metadata[entry]), (), stabilised, _number(rank) if rank else None)
    except ValueError:
        raise BadLora(f"its metadata's {entry} is {metadata[entry][:50]!r}, not a number") from None


def _number(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not a finite number")
    return number
