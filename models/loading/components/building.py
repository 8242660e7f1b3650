"""Builds a model, and fills it with the tensors that `matching` chose, one at a time."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.nn.functional import pad

from models import private_api
from models.loading.components.matching import Match, Source
from models.loading.components.text_names import norm_offset
from models.optimize.packed import PackedWeight, unpack


def build(outline: Any, match: Match, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    """`outline` is the model on the meta device. The result has the dtypes that `from_pretrained` gives."""
    # Unlike the outline, this has the buffers that no file holds, such as rotary tables.
    with init_empty_weights(include_buffers=False):
        model = private_api.construct(outline, dtype)
    expected, float32 = outline.state_dict(keep_vars=True), private_api.float32_modules(model, dtype)
    loaded: dict[int, torch.Tensor] = {}  # by the outline's tensor, so that tied weights stay tied
    for key, source in match.sources.items():
        blank = expected[key]
        if id(blank) in loaded:
            continue
        own = _loaded_dtype(key, blank, dtype, float32)
        read = _packed if key in match.packed else _plain
        weight = read(source, tuple(blank.shape), own).to(device)
        is_parameter = isinstance(blank, torch.nn.Parameter)
        loaded[id(blank)] = torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight
    for key, blank in expected.items():
        if id(blank) in loaded:
            path, _, name = key.rpartition(".")
            setattr(model.get_submodule(path), name, loaded[id(blank)])
    for path in match.absent:
        model.set_submodule(path, torch.nn.Identity())
    return model


def build_blank(
    outline: Any, match: Match, dtype: torch.dtype
) -> tuple[torch.nn.Module, dict[str, Callable[[], torch.Tensor]]]:
    """Like `build` with the weights left on the meta device, and a function that reads each of them.

    Plain floats come memory-mapped and in their stored dtype, so that the caller can read a part of one.
    """
    with init_empty_weights(include_buffers=False):
        model = private_api.construct(outline, dtype)
    expected, float32 = outline.state_dict(keep_vars=True), private_api.float32_modules(model, dtype)
    blanks: dict[int, torch.Tensor] = {}  # these two by the outline's tensor, as in `build`
    reads: dict[int, Callable[[], torch.Tensor]] = {}
    for key, source in match.sources.items():
        like = expected[key]
        own = _loaded_dtype(key, like, dtype, float32)
        blank = torch.empty_like(like, dtype=own)
        blanks[id(like)] = torch.nn.Parameter(blank, False) if isinstance(like, torch.nn.Parameter) else blank
        read = _packed if key in match.packed else _plain if source.stored.quantised else _as_stored
        reads[id(like)] = partial(read, source, tuple(like.shape), own)
    for key, like in expected.items():
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, blanks[id(like)])
    return model, {key: reads[id(like)] for key, like in expected.items()}


def _loaded_dtype(key: str, blank: torch.Tensor, dtype: torch.dtype, float32: Iterable[str]) -> torch.dtype:
    kept = any(re.search(rf"(^|\.){name}(\.|$)", key) for name in float32)
    return (torch.float32 if kept else dtype) if blank.is_floating_point() else blank.dtype


def _scale(source: Source) -> torch.Tensor | None:
    """One for each row, so that it can be split as a fused weight is."""
    stored = source.stored
    if stored.scale is None:
        return None
    rows = stored.scale.read().float().flatten().expand(stored.shape[0])
    return rows.reshape(-1, *[1] * (len(stored.shape) - 1)).contiguous()


def _plain(source: Source, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    stored = source.stored
    offset = norm_offset(source.key, stored.architecture)
    values = unpack(stored.read(), _scale(source), stored.gguf_type, torch.float32 if offset else dtype)
    values = (values + offset).to(dtype) if offset else values
    return _arranged(values, source, shape)


def _as_stored(source: Source, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if source.stored.scale or norm_offset(source.key, source.stored.architecture):
        return _plain(source, shape, dtype)
    return _arranged(source.stored.read(), source, shape)


def _arranged(values: torch.Tensor, source: Source, shape: tuple[int, ...]) -> torch.Tensor:
    values = values.reshape(source.stored.shape)
    values = values if source.rows is None else values[source.rows]
    return (
        _with_all_rows(values.T if source.transposed else values, source, shape).reshape(shape).contiguous()
    )


def _packed(source: Source, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    stored, scale = source.stored, _scale(source)
    codes = stored.read()
    codes, scale = codes.reshape(len(codes), -1), None if scale is None else scale.reshape(-1, 1)
    if source.rows is not None:
        if len(codes) != stored.shape[0]:  # its blocks run on from one row into the next, so cannot be split
            return _plain(source, shape, dtype)
        codes, scale = codes[source.rows], None if scale is None else scale[source.rows]
    return PackedWeight(_with_all_rows(codes, source, shape), scale, stored.gguf_type, shape, dtype)


def _with_all_rows(values: torch.Tensor, source: Source, shape: tuple[int, ...]) -> torch.Tensor:
    """Restores, as zeros, the unused rows that llama.cpp drops from an embedding."""
    lacking = shape[0] - source.shape[0] if source.key == "token_embd.weight" else 0
    return pad(values, (0, 0, 0, lacking)) if lacking else values
