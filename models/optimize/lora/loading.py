"""Turns a LoRA file into patches for a stage's modules. Every tensor is used, or the file is refused."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from models.errors import BadLora
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.lora.keys import DENOISER, T5, some_of
from models.optimize.lora.alphas import Alphas
from models.optimize.lora.other_layouts import in_diffusers_names
from models.optimize.lora.patches import Patch, difference, take_weight_patch
from models.optimize.lora.reading import Contents, read
from models.optimize.lora.targets import Target, Targets
from models.spec.lora_file import LoraFile

Modules = Mapping[str, torch.nn.Module]


@dataclass
class LoadedLora:
    file: LoraFile
    sha256: str
    components: set[str]  # all that the file is for, in any stage
    patches: list[tuple[Target, Patch]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Change:
    """A patch, still under the file's name for its layer."""

    layer: str
    parameter: str
    patch: Patch
    names: list[str]  # of its tensors


def load(file: LoraFile, checkpoint: Checkpoint, modules: Modules, dtype: torch.dtype | None) -> LoadedLora:
    """The patches for `modules`. The file's tensors for other components are left to their stages."""
    components = functools.cache(lambda part: components_of(part, file, checkpoint, modules))
    contents = read(file, lambda key: any(name in modules for name in components(key.part)), dtype)
    if homeless := [name for name, key in contents.keys.items() if not components(key.part)]:
        raise BadLora(f"it has tensors for a component that this model lacks: {some_of(homeless)}")
    alphas = Alphas(contents.metadata, file.peft_config, list(contents.keys))
    parts = sorted({key.part for key in contents.keys.values()})
    lora = LoadedLora(file, contents.sha256, {name for part in parts for name in components(part)})
    skipped: set[str] = set()
    for part in parts:
        changes = list(_changes(contents, part, alphas))
        for name in (name for name in components(part) if name in modules):
            patches, left_out = _fit(changes, name, modules[name], checkpoint)
            lora.patches += patches
            skipped.update(left_out)
    if len(skipped) == len(contents.keys):
        raise BadLora(f"it matches no layer of this model: {some_of(skipped)}")
    if skipped:
        lora.warnings.append(
            f"lora {file.label!r} was made for another variant of this model, and its tensors for layers "
            f"that this one lacks have no effect: {some_of(skipped)}"
        )
    from_peft = any(name.startswith("base_model.model.") for name in contents.tensors)
    if from_peft and not alphas and not any(key.role == "alpha" for key in contents.keys.values()):
        lora.warnings.append(
            f"lora {file.label!r} is in PEFT's format but has no adapter_config.json, "
            "so its alpha is taken to equal its rank"
        )
    return lora


def components_of(part: str, file: LoraFile, checkpoint: Checkpoint, modules: Modules) -> list[str]:
    """The components that a part of the file goes to. Empty if the checkpoint has none of that kind."""
    present = {*modules, *(checkpoint.components() if checkpoint.file(INDEX) else ())}
    if part == DENOISER or (part == "unet" and part in present):
        if file.expert != "high" and "transformer_2" not in present:
            raise BadLora(f"it is given to the expert {file.expert!r}, but this model has one expert")
        first = "unet" if "unet" in present else "transformer"
        wanted = {"high": [first], "low": ["transformer_2"], "both": [first, "transformer_2"]}[file.expert]
    elif part == T5:
        wanted = sorted(name for name in present if name.startswith("text_encoder"))[-1:]
    else:
        wanted = [part]
    return [name for name in wanted if name in present]


def _changes(contents: Contents, part: str, alphas: Alphas) -> Iterator[_Change]:
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name in contents.tensors:
        key = contents.keys[name]
        if key.part == part and (other := layers[key.layer].setdefault(key.role, name)) != name:
            raise BadLora(f"{other} and {name} are the same tensor of one layer; save one adapter to a file")
    for layer, names in layers.items():
        tensors = {role: contents.tensors[name] for role, name in names.items()}
        try:
            patch = take_weight_patch(tensors, functools.partial(alphas.scale, part, layer))
        except RuntimeError as error:
            raise BadLora(f"these tensors do not fit each other: {some_of(names.values())}") from error
        if patch:
            yield _Change(layer, "weight", patch, [names[role] for role in names if role not in tensors])
        differences = {"diff": (layer, "weight", 1.0), "diff_b": (layer, "bias", 1.0)}
        differences["diff_m"] = f"{layer.removesuffix('.modulation')}.modulation", "weight", 1.0
        if patch:
            differences["up_bias"] = layer, "bias", patch.scale
        for role, (path, parameter, scale) in differences.items():
            if role in tensors:
                yield _Change(path, parameter, difference(tensors.pop(role), scale), [names[role]])
        if not patch and len(names) > len(tensors):
            tensors.pop("alpha", None)  # LyCORIS writes one beside a difference too, and never applies it
        if tensors:
            raise BadLora(f"it lacks the tensors that go with {some_of(names[role] for role in tensors)}")


def _fit(
    changes: list[_Change], component: str, model: torch.nn.Module, checkpoint: Checkpoint
) -> tuple[list[tuple[Target, Patch]], list[str]]:
    """The model's patches, and the names of the tensors that only another variant of it could use."""
    targets, patches = Targets(model), []
    skipped: list[str] = []
    unknown: list[str] = []
    for change in changes:
        try:
            fitted = targets.fit(change.layer, change.parameter, change.patch)
        except BadLora as error:
            raise BadLora(f"{some_of(change.names)} cannot go on the {component}: {error}") from None
        patches += fitted
        if not fitted:
            (skipped if targets.only_in_other_variants(change.layer) else unknown).extend(change.names)
    if not unknown:
        return patches, skipped
    low_rank = {change.layer: change.patch for change in changes if change.parameter == "weight"}
    if len(low_rank) == len(changes) and (renamed := in_diffusers_names(low_rank, component, checkpoint)):
        with contextlib.suppress(BadLora):  # the error below has the file's own names
            converted = [targets.fit(layer, "weight", patch) for layer, patch in renamed.items()]
            if all(converted):
                return [each for fitted in converted for each in fitted], []
    raise BadLora(f"it has tensors that match no layer of the {component}: {some_of(unknown)}")
