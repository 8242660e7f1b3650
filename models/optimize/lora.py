"""LoRAs: all loaded at start-up and never merged, so each request can choose and scale its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from models import private_api
from models.errors import SetupError
from models.loading.checkpoint import INDEX
from models.loading.loader import Loader
from models.loading.options import Lora
from models.optimize.quant import quantised_weights_hidden
from models.out_of_memory import is_out_of_memory


class LoraAdapters:
    def __init__(self, loader: Loader) -> None:
        self._modules = list(loader.modules.values())
        # peft's names become attribute names, which the user's need not suit.
        self._names = {name: f"lora{index}" for index, name in enumerate(loader.options.loras)}
        self._selected: Mapping[str, float] | None = None
        if self._names and (host := _host(loader)):
            with quantised_weights_hidden(self._modules):
                for name, lora in loader.options.loras.items():
                    _load(host, name, self._names[name], lora)
            self.select({})
        else:
            self._names = {}

    def select(self, scales: Mapping[str, float]) -> None:
        if not self._names or scales == self._selected:
            return
        from diffusers.utils.peft_utils import set_weights_and_activate_adapters

        for module in self._modules:
            set_weights_and_activate_adapters(module, [self._names[n] for n in scales], list(scales.values()))
            module.eval().requires_grad_(False)
        self._selected = dict(scales)


def _host(loader: Loader) -> Any:
    """The stock pipeline's LoRA loader, which knows the file formats, around this stage's modules.

    Other stages' modules are there without weights. None if this stage has none that takes a LoRA.
    """
    name = loader.checkpoint.json(INDEX).get("_class_name") if loader.checkpoint.file(INDEX) else None
    bases = getattr(diffusers, str(name), object).__mro__
    mixin: Any = next((base for base in bases if base.__name__.endswith("LoraLoaderMixin")), None)
    if mixin is None:
        raise SetupError(f"loras: diffusers cannot load LoRAs for {loader.checkpoint.source}; remove them")
    wanted = {*private_api.lora_components(mixin), "transformer_2"} & set(loader.checkpoint.components())
    if not wanted & set(loader.modules):
        return None
    host = mixin()
    host.components = {part: loader.modules.get(part) or loader.outline(part) for part in wanted}
    host.hf_device_map = None
    vars(host).update(host.components)
    return host


def _load(host: Any, name: str, adapter: str, lora: Lora) -> None:
    if lora.expert != "high" and "transformer_2" not in host.components:
        raise SetupError(f"loras.{name}.expert: this model has one expert; remove the key")
    source, file = Path(lora.source), lora.weight_name
    where = (str(source.parent), source.name) if source.is_file() else (lora.source, file)
    experts = {"high": [False], "low": [True], "both": [False, True]}[lora.expert]
    before = _shapes(host)
    try:
        for second in experts:
            extra = {"load_into_transformer_2": True} if second else {}
            host.load_lora_weights(where[0], weight_name=where[1], adapter_name=adapter, **extra)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(f"loras.{name}: cannot load {lora.source}: {str(error)[:500]}") from error
    parts = host.components.values()
    if not any(f".{adapter}." in key for part in parts for key, _ in part.named_parameters()):
        raise SetupError(f"loras.{name}: {lora.source} matches no layer of this model")
    if _shapes(host) != before or any(map(private_api.lora_replaced_norms, parts)):
        raise SetupError(f"loras.{name}: {lora.source} alters the base model, so it cannot be switched off")


def _shapes(host: Any) -> list[torch.Size]:
    parts = host.components.values()
    return [p.shape for part in parts for key, p in part.named_parameters() if "lora_" not in key]
