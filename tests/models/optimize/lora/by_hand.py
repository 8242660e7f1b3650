"""Compares a LoRA file, both merged and laid over a model, with the changes worked out by hand."""

import copy
import json

import torch
from safetensors.torch import save_file

from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.loading.lora.sources import fetch
from models.loading.options import LoadOptions, Lora
from models.optimize.lora.loading import load
from models.optimize.lora.merging import Merger
from models.optimize.lora.overlay import Overlay
from models.parallel.mesh import Mesh
from tests.models.parity import cached

STRENGTH = 0.7
CPU = torch.device("cpu")


@cached
def model_of(folder, component):
    """Shared, so it must not be changed."""
    return Loader(Checkpoint.open(str(folder)), LoadOptions(), Mesh()).model(component)


def written(folder, tensors, metadata=None, config=None):
    path = folder / "lora.safetensors"
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    if config:
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return path


def loaded(folder, component, path):
    modules = {component: model_of(folder, component)}
    return load(fetch("a", Lora(str(path))), Checkpoint.open(str(folder)), modules, torch.float32)


def assert_adds(folder, component, path, deltas):
    """The file adds `deltas` to these parameters, and nothing to any other."""
    model = model_of(folder, component)
    want, merged = copy.deepcopy(model), copy.deepcopy(model)
    for name, delta in deltas.items():
        want.get_parameter(name).data += STRENGTH * delta
    lora = Lora(str(path), merge=True, strength=STRENGTH)
    Merger({"a": lora}, Checkpoint.open(str(folder)), CPU).merge_into(component, merged)
    torch.testing.assert_close(merged.state_dict(), want.state_dict(), atol=1e-5, rtol=1e-5)

    before, overlay = copy.deepcopy(model.state_dict()), Overlay(CPU, torch.float32)
    overlay.apply((target, patch, STRENGTH) for target, patch in loaded(folder, component, path).patches)
    try:
        for name in deltas:
            torch.testing.assert_close(_effect(model, name), _effect(want, name), atol=1e-4, rtol=1e-4)
    finally:
        overlay.remove()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def _effect(model, name):
    """A layer's output, or the parameter as the layer's code would see it."""
    path, _, parameter = name.rpartition(".")
    layer, generator = model.get_submodule(path), torch.Generator().manual_seed(0)
    if isinstance(layer, torch.nn.Linear):
        return layer(torch.randn(3, layer.in_features, generator=generator))
    if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
        return layer(torch.randn(1, layer.in_channels, *[4] * len(layer.kernel_size), generator=generator))
    return getattr(layer, parameter).detach()
