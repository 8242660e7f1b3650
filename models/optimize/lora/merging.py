"""`merge: true`: adds LoRAs to a component's weights as it loads, before they are quantised."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from models.errors import BadLora, SetupError
from models.loading.checkpoint import Checkpoint
from models.loading.lora.sources import fetch
from models.loading.options import Lora
from models.optimize.lora.loading import LoadedLora, components_of, load
from models.optimize.lora.patches import Patch
from models.optimize.lora.reading import read_keys
from models.optimize.lora.targets import Target


@contextlib.contextmanager
def naming(name: str, lora: Lora) -> Iterator[None]:
    """Turns a fault in a configured LoRA into a start-up error that says which one it is."""
    try:
        yield
    except (BadLora, SetupError) as error:
        raise SetupError(f"loras.{name}: cannot use {lora.source}: {error}") from error


class Merger:
    def __init__(self, loras: Mapping[str, Lora], checkpoint: Checkpoint, device: torch.device) -> None:
        self._loras = {name: lora for name, lora in loras.items() if lora.merge}
        self._checkpoint, self._device = checkpoint, device
        self._fetch = functools.cache(fetch)  # so that every component gets the same file from the hub
        self.merged: dict[str, LoadedLora] = {}  # without their patches, which have been freed

    def loras_for(self, component: str) -> list[str]:
        """The names of those that change this component."""
        if not component.startswith(("transformer", "unet", "text_", "connectors")):
            return []
        names = []
        for name, lora in self._loras.items():
            with naming(name, lora):
                file = self._fetch(name, lora)
                parts = {key.part for key in read_keys(file).values()}
                stand_in = {component: torch.nn.Module()}
                if any(component in components_of(part, file, self._checkpoint, stand_in) for part in parts):
                    names.append(name)
        return names

    def patches_for(self, component: str, module: torch.nn.Module) -> dict[Target, list[tuple[Patch, float]]]:
        """What the caller must now merge into `module`, which may be on the meta device."""
        by_target: dict[Target, list[tuple[Patch, float]]] = defaultdict(list)
        for name in self.loras_for(component):
            lora = self._loras[name]
            with naming(name, lora):
                loaded = load(self._fetch(name, lora), self._checkpoint, {component: module}, None)
                if any(target.is_quantised for target, _ in loaded.patches):
                    raise BadLora(
                        f"the {component}'s file is quantised; remove merge, and name it in defaults.lora"
                    )
            for target, patch in loaded.patches:
                by_target[target].append((patch, lora.strength))
            loaded.patches.clear()
            self.merged[name] = loaded
        return dict(by_target)

    def merge_into(self, component: str, module: torch.nn.Module) -> None:
        for target, patches in self.patches_for(component, module).items():
            like = target.layer.weight if target.tensor is None else target.tensor
            merged = patched(target, patches, self._device, like.dtype).to(like.device)
            if target.tensor is None:
                setattr(target.layer, target.parameter, torch.nn.Parameter(merged, requires_grad=False))
            else:
                target.tensor.data = merged


def patched(
    target: Target, patches: list[tuple[Patch, float]], device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    """A new tensor: the parameter plus each patch at its strength, summed in float32 and rounded once."""
    own = target.tensor
    return patched_copy(torch.zeros(target.shape, dtype=dtype) if own is None else own, patches, device)


def patched_copy(
    weight: torch.Tensor, patches: list[tuple[Patch, float]], device: torch.device
) -> torch.Tensor:
    total = base = weight.detach().to(device).float()
    for patch, strength in patches:
        delta = patch.moved(lambda tensor: tensor.to(device)).delta(lambda: base)
        total = total.add(delta.reshape(base.shape), alpha=strength)
    return total.to(weight.dtype)
