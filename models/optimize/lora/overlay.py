"""Applies LoRAs for a request without writing to the model's weights, so removing them leaves no trace.

A linear or convolutional layer gets a hook that adds to its output, which works however its weight is
quantised or offloaded. Any other parameter, such as a norm's or a bias, is hidden behind a patched copy.

A compiled block would notice neither, or compile again. So there each layer has a slot, which the graph
always calls and a request fills, and the patched copy takes the parameter's place.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from models import private_api
from models.optimize.eager_calls import EagerCall
from models.optimize.lora.merging import patched
from models.optimize.lora.patches import Patch
from models.optimize.lora.targets import Target

_CONVOLUTIONS = {
    torch.nn.Conv1d: functional.conv1d,
    torch.nn.Conv2d: functional.conv2d,
    torch.nn.Conv3d: functional.conv3d,
}


class Overlay:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._hidden: list[Target] = []
        self._uploaded: dict[int, torch.Tensor] = {}  # by the id of the host tensor, which a hook keeps alive
        self._compiled: set[torch.nn.Module] = set()
        self._slots: dict[torch.nn.Module, list[tuple[Patch, float]]] = {}  # those that are filled
        self._replaced: dict[Target, torch.Tensor | None] = {}

    def add_slots(self, blocks: Iterable[torch.nn.Module]) -> None:
        """Call it before the blocks are compiled."""
        self._compiled = {layer for block in blocks for layer in block.modules()}
        for layer in self._compiled:
            if _can_add_to_output(Target(layer, "weight")):
                vars(layer).update(
                    lora_slot=EagerCall(partial(self._add_from_slot, layer)),
                    # Not a bound method, which would tie the graph to this one layer.
                    base_forward=vars(layer).get("forward") or partial(type(layer).forward, layer),
                    forward=partial(_forward_with_slot, layer),
                )

    def apply(self, patches: Iterable[tuple[Target, Patch, float]]) -> None:
        """Each patch comes with its strength. They replace those that were applied before."""
        self.remove()
        by_target: dict[Target, list[tuple[Patch, float]]] = defaultdict(list)
        for target, patch, strength in patches:
            by_target[target].append((patch, strength))
        for target, own in by_target.items():
            if target.layer in self._compiled:
                self._apply_compiled(target, own)
            elif _can_add_to_output(target):
                # First, because a family's own hook may gather the output from several ranks.
                self._hooks.append(target.layer.register_forward_hook(partial(self._add, own), prepend=True))
            else:
                # Python finds an instance attribute before torch looks among the parameters.
                vars(target.layer)[target.parameter] = patched(target, own, self._device, self._dtype)
                self._hidden.append(target)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._hidden:
            target = self._hidden.pop()
            del vars(target.layer)[target.parameter]
        while self._replaced:
            target, original = self._replaced.popitem()
            private_api.replace_tensor(target.layer, target.parameter, original)
        self._slots.clear()
        self.free_uploads()

    def free_uploads(self) -> None:
        """They return to the device when next used."""
        self._uploaded.clear()

    def _apply_compiled(self, target: Target, patches: list[tuple[Patch, float]]) -> None:
        if _can_add_to_output(target):
            self._slots[target.layer] = patches
            return
        copy = torch.nn.Parameter(patched(target, patches, self._device, self._dtype), requires_grad=False)
        self._replaced[target] = target.tensor
        private_api.replace_tensor(target.layer, target.parameter, copy)

    def _add_from_slot(self, layer: torch.nn.Module, x: torch.Tensor, output: torch.Tensor) -> None:
        self._add(self._slots.get(layer, []), layer, (x,), output)

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._uploaded:
            self._uploaded[id(tensor)] = tensor.to(self._device)
        return self._uploaded[id(tensor)]

    def _add(
        self,
        patches: list[tuple[Patch, float]],
        layer: Any,
        inputs: tuple[torch.Tensor, ...],
        output: torch.Tensor,
    ) -> torch.Tensor:
        x = inputs[0]
        for patch, strength in patches:
            if patch.is_plain:
                factors, scale = [self._upload(m) for m in patch.products[0]], patch.scale * strength
            else:
                factors, scale = [patch.moved(self._upload).delta(partial(_weight, layer))], strength
            output.add_(_through(layer, x, [factor.to(x.dtype) for factor in factors]), alpha=scale)
        return output


def _forward_with_slot(layer: Any, x: torch.Tensor) -> torch.Tensor:
    output = layer.base_forward(x)
    layer.lora_slot.update(x, output)
    return output


def _can_add_to_output(target: Target) -> bool:
    layer = target.layer
    plain_convolution = type(layer) in _CONVOLUTIONS and layer.groups == 1 and layer.padding_mode == "zeros"
    return target.parameter == "weight" and (isinstance(layer, torch.nn.Linear) or plain_convolution)


def _through(layer: Any, x: torch.Tensor, factors: list[torch.Tensor]) -> torch.Tensor:
    """What `layer` would make of `x`, with no bias, if its weight were the product of `factors`."""
    if isinstance(layer, torch.nn.Linear):
        for factor in reversed(factors):
            x = functional.linear(x, factor)
        return x
    *ups, down = factors
    convolve, kernel = _CONVOLUTIONS[type(layer)], layer.kernel_size
    x = convolve(x, down.reshape(len(down), -1, *kernel), None, layer.stride, layer.padding, layer.dilation)
    for up in ups:
        x = convolve(x, up.reshape(*up.shape, *[1] * len(kernel)))
    return x


def _weight(layer: Any) -> torch.Tensor:
    return layer.weight.dequantize() if Target(layer, "weight").is_quantised else layer.weight.to_dense()
