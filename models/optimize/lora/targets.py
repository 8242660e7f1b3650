"""Finds the parameters of a model that a LoRA's layer name stands for, and fits its patch to them."""

import re
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from models.errors import BadLora
from models.optimize.lora.layouts import SWAPPED, rules_for
from models.optimize.lora.patches import Patch, matrix_shape
from models.parallel.tensor import Share, share_of

LAYERS_WITH_BIAS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
# Layers that only some variants of a model have. A LoRA made for one variant is commonly used on another.
_VARIANT_LAYERS = re.compile(
    r"condition_embedder_image_embedder_.*|blocks_\d+_attn2_(add_[kv]_proj|norm_added_k)|text_projection"
)
# Picture-conditioned variants give these layers more input channels, after those of the noise.
_INPUT_LAYERS = ("patch_embedding", "x_embedder")


@dataclass(frozen=True)
class Target:
    layer: Any
    parameter: str

    @property
    def tensor(self) -> Any:
        """None for a bias that the layer lacks."""
        return getattr(self.layer, self.parameter)

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.layer, torch.nn.Linear):  # a quantised weight may have the shape of its bytes
            sides = self.layer.out_features, self.layer.in_features
            return sides if self.parameter == "weight" else sides[:1]
        return (len(self.layer.weight),) if self.tensor is None else tuple(self.tensor.shape)

    @property
    def share(self) -> Share | None:
        """The part of the parameter that a tensor-parallel rank holds. `shape` is that part's."""
        return share_of(self.layer, self.parameter)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.share.whole_shape(self.shape) if self.share else self.shape

    @property
    def is_quantised(self) -> bool:
        tensor = self.tensor
        return tensor is not None and (type(tensor) is not torch.nn.Parameter or tensor.element_size() == 1)


class Targets:
    """The parameters of one model, by the names that LoRA files give them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._rules = [(re.compile(old), new) for old, new in rules_for(model)]
        self._by_name: dict[tuple[str, str], Target] = {}
        for path, layer in model.named_modules(remove_duplicate=False):
            own = [name for name, _ in layer.named_parameters(recurse=False)]
            for name in {*own, "weight", "bias"} if isinstance(layer, LAYERS_WITH_BIAS) else own:
                # A parameter with another name, such as a modulation table, counts as a layer's weight.
                key = (path, name) if name in ("weight", "bias") else (f"{path}.{name}".lstrip("."), "weight")
                self._by_name[_flat(key[0]), key[1]] = Target(layer, name)
        if tied := self._by_name.get(("encoder_embed_tokens", "weight")):
            self._by_name["shared", "weight"] = tied  # T5 has both names, and calls only this module

    def only_in_other_variants(self, layer: str) -> bool:
        name = self._translate(layer)
        block = re.match(r"blocks_\d+_attn2_", name)
        has_block = not block or (f"{block[0]}to_k", "weight") in self._by_name
        return bool(_VARIANT_LAYERS.fullmatch(name)) and has_block

    def fit(self, layer: str, parameter: str, patch: Patch) -> list[tuple[Target, Patch]]:
        """Each parameter with its part of `patch`. Empty if the model has no such layer."""
        fitted = self._fit_whole(layer, parameter, patch)
        return [(target, part.take_share(target.share) if target.share else part) for target, part in fitted]

    def _fit_whole(self, layer: str, parameter: str, patch: Patch) -> list[tuple[Target, Patch]]:
        name = _flat(layer) if (_flat(layer), parameter) in self._by_name else self._translate(layer)
        found = [self._by_name.get((each, parameter)) for each in _expand(name.removesuffix(SWAPPED))]
        targets = [target for target in found if target]
        if len(targets) < len(found):
            return []
        shapes = [matrix_shape(target.whole_shape) for target in targets]
        rows, columns = sum(shape[0] for shape in shapes), shapes[0][1]
        if name in _INPUT_LAYERS:
            patch = _widened(patch, columns)
        if patch.shape != (rows, columns):
            made = (
                "its tensors do not fit each other" if patch.shape is None else f"it is {_size(patch.shape)}"
            )
            raise BadLora(f"{made}, and the model's layer is {_size((rows, columns))}")
        if len(targets) == 1 and not name.endswith(SWAPPED):
            _check_magnitude(patch, targets, [(rows, 1), (1, (*targets[0].whole_shape, 1)[1])])
            return [(targets[0], patch)]
        _check_magnitude(patch, targets, [(rows, 1)])
        if name.endswith(SWAPPED):
            return [(targets[0], patch.take_rows((slice(rows // 2, rows), slice(0, rows // 2))))]
        spans = pairwise(accumulate((shape[0] for shape in shapes), initial=0))
        return [
            (target, patch.take_rows((slice(*span),))) for target, span in zip(targets, spans, strict=True)
        ]

    def _translate(self, layer: str) -> str:
        name = _flat(layer)
        for old, new in self._rules:
            name = old.sub(new, name)
        return name


def _flat(path: str) -> str:
    # Whether CLIP's layers are under `text_model` depends on its class and on transformers' version.
    return path.replace(".", "_").removeprefix("text_model_")


def _expand(name: str) -> list[str]:
    start, brace, choices = name.partition("{")
    return [start + choice for choice in choices.rstrip("}").split(",")] if brace else [name]


def _widened(patch: Patch, columns: int) -> Patch:
    *rest, last = patch.products[0]
    if not patch.is_plain or last.shape[1] >= columns:
        return patch
    return replace(patch, products=((*rest, torch.nn.functional.pad(last, (0, columns - last.shape[1]))),))


def _check_magnitude(patch: Patch, targets: list[Target], valid: list[tuple[int, int]]) -> None:
    if patch.magnitude is None:
        return
    if tuple(patch.magnitude.shape) not in valid:
        raise BadLora(f"its DoRA magnitude is {_size(patch.magnitude.shape)}, not {_size(valid[0])}")
    if any(t.is_quantised and not type(t.tensor).__module__.startswith("torchao") for t in targets):
        raise BadLora("DoRA cannot be applied to the weights of a quantised file")


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
