"""Layer-wise offload for weights too large to copy: they stay mapped from their files.

The general `sequential` mode copies each layer back to the host after use, which for this model would
double the traffic and hold a second 212 GiB in host memory.
"""

from collections.abc import Iterable

import torch

from models.loading import Loader


def place(loader: Loader, name: str, module: torch.nn.Module, layers: Iterable[torch.nn.Module]) -> None:
    """Hands `module` to the loader, unless its `layers` are to be streamed."""
    if loader.options.offload != "sequential":
        loader.adopt(name, module)
        return
    module.eval().requires_grad_(False)
    streamed = {id(parameter) for layer in layers for parameter in _stream(layer, loader.device)}
    for tensor in (*module.parameters(), *module.buffers()):
        if id(tensor) not in streamed:
            tensor.data = tensor.data.to(loader.device)


def _stream(layer: torch.nn.Module, device: torch.device) -> list[torch.nn.Parameter]:
    parameters = list(layer.parameters())
    on_host = [parameter.data for parameter in parameters]

    def fetch(*_: object) -> None:
        for parameter, data in zip(parameters, on_host, strict=True):
            parameter.data = data.to(device, copy=True)

    def drop(*_: object) -> None:
        for parameter, data in zip(parameters, on_host, strict=True):
            parameter.data = data

    layer.register_forward_pre_hook(fetch)
    layer.register_forward_hook(drop, always_call=True)
    return parameters
