"""Decides which tensor of a file fills each weight of a model, from names and shapes alone.

Translations run on row numbers in place of weights. So no weight is read or unpacked, a fused tensor's
scales follow its rows, and whatever a converter drops is noticed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from models.errors import SetupError
from models.loading.components import names, parts, text_names
from models.loading.components.leftovers import may_be_unused, optional_modules
from models.loading.components.stored import FLOATS, FP8, Stored
from models.loading.weight_sizes import TensorInfo

_ROW_BITS = 32  # a row number is its tensor's number, then these bits for the row
_GEMMA_SPARE_TOKENS = 64  # llama.cpp drops these rows of the embedding, which no text maps to


@dataclass(frozen=True)
class Source:
    """Where one weight comes from."""

    key: str
    stored: Stored
    rows: torch.Tensor | None  # None takes all, in order
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape if self.rows is None else (len(self.rows), *self.stored.shape[1:])
        return shape[::-1] if self.transposed else shape


@dataclass
class Match:
    sources: dict[str, Source]  # by the model's key
    packed: set[str] = field(default_factory=set)  # the keys that stay quantised
    absent: list[str] = field(default_factory=list)  # optional submodules that the file leaves out

    @property
    def formats(self) -> list[str]:
        """The file's quantised number formats, or else its float ones."""
        stored = [source.stored for source in self.sources.values()]
        return sorted({"scaled " * bool(s.scale) + s.kind for s in stored if s.quantised or not self.packed})


def match_tensors(model: Any, tensors: dict[str, Stored], component: str, pipeline: str) -> Match:
    """`model` may be on the meta device. Raises `SetupError` unless the file and the model fit exactly."""
    expected = model.state_dict(keep_vars=True)
    sources, unused, failure = _best_reading(model, expected, tensors, component)
    optional = optional_modules(model, pipeline)
    filled = {id(expected[key]) for key in sources}  # a tied weight is one object under several keys
    missing = [key for key, weight in expected.items() if id(weight) not in filled]
    absent = [path for path in optional if all(k in missing for k in expected if k.startswith(f"{path}."))]
    missing = [key for key in missing if not key.startswith(tuple(f"{path}." for path in absent))]
    misshapen = [
        f"{source.key} is {list(source.shape)}, not {list(expected[key].shape)}"
        for key, source in sources.items()
        if not _fits(source, expected[key].shape)
    ]
    faults = [
        listed("it lacks", missing),
        listed("it has the wrong shape in", misshapen),
        listed("the model has no use for", [key for key in unused if not may_be_unused(model, key)]),
    ]
    if any(faults):
        _check_formats(sources, expected)  # a 4-bit format explains wrong shapes better than a list of them
        message = "; ".join(filter(None, faults))
        if 2 * (len(missing) + len(misshapen)) >= len(expected) or len(misshapen) > 1:
            kind = "a LoRA, which belongs under `loras`" if _is_lora(tensors) else "for another model"
            message = f"it is {kind}, not for this {type(model).__name__}: {message}{failure}"
        raise SetupError(message)
    _check_formats(sources, expected)
    layers = _weights_of(model, torch.nn.Linear, torch.nn.Embedding)
    packed = {key for key, s in sources.items() if s.stored.quantised and key in layers and not s.transposed}
    _check_scales([sources[key] for key in sorted(packed & _weights_of(model, torch.nn.Linear))], sources)
    return Match(sources, packed, absent)


def loaded_tensors(model: Any, match: Match) -> dict[str, TensorInfo]:
    """The shape and size of each weight once loaded, with a tied one counted once."""
    expected = model.state_dict(keep_vars=True)
    sizes: dict[int, tuple[str, TensorInfo]] = {}
    for key, source in match.sources.items():
        weight, stored = expected[key], source.stored
        size = weight.nbytes
        if key in match.packed and stored.gguf_type is None:
            size = weight.numel() + (4 * len(weight) if stored.scale else 0)
        elif key in match.packed:
            size = stored.block_bytes * weight.numel() // math.prod(stored.shape)
        cast = weight.is_floating_point() and key not in match.packed
        sizes.setdefault(id(weight), (key, TensorInfo(tuple(weight.shape), size, cast, key in match.packed)))
    return dict(sizes.values())


def _best_reading(
    model: Any, expected: dict[str, Any], tensors: dict[str, Stored], component: str
) -> tuple[dict[str, Source], list[str], str]:
    """Of all parts and namings, the one that fills most weights; its unused keys; a converter's complaint."""
    best: tuple[dict[str, Source], list[str]] = {}, list(tensors)
    best_score, failure = (0, 0), ""
    architecture = next((tensor.architecture for tensor in tensors.values()), None)
    from_diffusers = hasattr(model, "from_config")
    for part, strays in parts.candidates(tensors, component):
        part = parts.with_scales(part)
        for translate in (
            names.translations(model) if from_diffusers else text_names.translations(model, architecture)
        ):
            try:
                sources = _trace(translate, model, part)
            except Exception as error:  # a converter may fail in any way on keys that it does not know
                failure = f". Converting its key names failed with {error!r}"
                continue
            sources = {key: source for key, source in sources.items() if key in expected}
            score = sum(_fits(source, expected[key].shape) for key, source in sources.items()), len(sources)
            if score > best_score:
                used = {source.key for source in sources.values()}
                best, best_score = (sources, [key for key in part if key not in used] + strays), score
    return *best, failure


def _trace(translate: names.Translation, model: Any, part: dict[str, Stored]) -> dict[str, Source]:
    keys, state = list(part), {}
    for number, (key, stored) in enumerate(part.items()):
        rows = torch.arange(stored.shape[0] if stored.shape else 1) + (number << _ROW_BITS)
        state[key] = rows.reshape(len(rows), *[1] * (len(stored.shape) - 1))
    sources = {}
    for key, traced in translate(model, state).items():
        rows = traced[traced != names.NO_ROW]
        if not len(rows):
            continue
        (number,) = (rows >> _ROW_BITS).unique().tolist()
        rows, stored = rows - (number << _ROW_BITS), part[keys[number]]
        whole = torch.equal(rows, torch.arange(stored.shape[0] if stored.shape else 1))
        transposed = traced.ndim == 2 and traced.shape[1] > 1
        sources[key] = Source(keys[number], stored, None if whole else rows, transposed)
    return sources


def _fits(source: Source, shape: tuple[int, ...]) -> bool:
    have, want = source.shape, tuple(shape)
    if len(want) == 5 and have == (want[0] * want[1], *want[2:]):  # GGUF tools allow four dimensions
        return True
    if source.key == "token_embd.weight" and source.stored.architecture == "gemma3":
        return have[1:] == want[1:] and want[0] - have[0] in (0, _GEMMA_SPARE_TOKENS)
    # GGUF drops dimensions of 1, and a 1x1 convolution may stand for a linear layer.
    return [size for size in have if size != 1] == [size for size in want if size != 1]


def _check_formats(sources: dict[str, Source], expected: dict[str, Any]) -> None:
    for key, source in sources.items():
        stored = source.stored
        if stored.gguf_type is None:
            known = stored.kind in (*FLOATS, *FP8) or not expected[key].is_floating_point()
        else:
            from diffusers.quantizers.gguf.utils import dequantize_functions

            known = stored.gguf_type in dequantize_functions
        if not known:
            raise SetupError(
                f"{source.key} is stored as {stored.kind}, which is not supported; "
                "valid: floats, fp8, and GGUF's Q2_K to Q8_0, IQ4_NL and IQ4_XS"
            )


def _check_scales(linear: list[Source], sources: dict[str, Source]) -> None:
    """Without its scale a weight is thousands of times too large, and nothing else would show it."""
    unscaled = [source.key for source in linear if source.stored.kind in FP8 and not source.stored.scale]
    if unscaled and any(source.stored.scale for source in sources.values()):
        raise SetupError(listed("it is scaled fp8, but lacks the scales of", dict.fromkeys(unscaled)))


def _weights_of(model: Any, *classes: type) -> set[str]:
    return {f"{path}.weight" for path, layer in model.named_modules() if isinstance(layer, classes)}


def _is_lora(keys: Iterable[str]) -> bool:
    return any(word in key for key in keys for word in (".lora_A.", ".lora_down.", ".lora.down."))


def listed(what: str, items: Iterable[str]) -> str:
    items = list(items)
    shown = ", ".join(items[:5]) + (", ..." if len(items) > 5 else "")
    return f"{what} {len(items)} tensor{'s' * (len(items) > 1)} ({shown})" if items else ""
