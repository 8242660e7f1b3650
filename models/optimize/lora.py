"""Loads every configured LoRA at start-up. None is fused, so each request can choose and scale its own."""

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
    """A stage's LoRAs. `select` activates those of one request."""

    def __init__(self, loader: Loader) -> None:
        self._modules = list(loader.modules.values())
        # peft uses adapter names as attribute names, so we cannot pass it the user's.
        self._names = {name: f"lora{index}" for index, name in enumerate(loader.options.loras)}
        self._selected: Mapping[str, float] | None = None
        if self._names and (pipeline := _lora_loader(loader)):
            with quantised_weights_hidden(self._modules):
                for name, lora in loader.options.loras.items():
                    _load(pipeline, name, self._names[name], lora)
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


def _lora_loader(loader: Loader) -> Any:
    """diffusers' LoRA loader mixin, which knows the file formats, holding this stage's modules.

    It gets the other stages' modules on the meta device. None if no module of this stage takes a LoRA.
    """
    name = loader.checkpoint.json(INDEX).get("_class_name") if loader.checkpoint.file(INDEX) else None
    bases = getattr(diffusers, str(name), object).__mro__
    mixin: Any = next((base for base in bases if base.__name__.endswith("LoraLoaderMixin")), None)
    if mixin is None:
        raise SetupError(f"loras: diffusers cannot load LoRAs for {loader.checkpoint.source}; remove them")
    wanted = {*private_api.lora_components(mixin), "transformer_2"} & set(loader.checkpoint.components())
    if not wanted & set(loader.modules):
        return None
    pipeline = mixin()
    pipeline.components = {part: loader.modules.get(part) or loader.outline(part) for part in wanted}
    pipeline.hf_device_map = None
    vars(pipeline).update(pipeline.components)
    return pipeline


def _load(pipeline: Any, name: str, adapter: str, lora: Lora) -> None:
    if lora.expert != "high" and "transformer_2" not in pipeline.components:
        raise SetupError(f"loras.{name}.expert: this model has one expert; remove the key")
    source, file = Path(lora.source), lora.weight_name
    where = (str(source.parent), source.name) if source.is_file() else (lora.source, file)
    experts = {"high": [False], "low": [True], "both": [False, True]}[lora.expert]
    before = _shapes(pipeline)
    try:
        for second in experts:
            extra = {"load_into_transformer_2": True} if second else {}
            pipeline.load_lora_weights(where[0], weight_name=where[1], adapter_name=adapter, **extra)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(f"loras.{name}: cannot load {lora.source}: {str(error)[:500]}") from error
    parts = pipeline.components.values()
    if not any(f".{adapter}." in key for part in parts for key, _ in part.named_parameters()):
        raise SetupError(f"loras.{name}: {lora.source} matches no layer of this model")
    if _shapes(pipeline) != before or any(map(private_api.lora_replaced_norms, parts)):
        raise SetupError(f"loras.{name}: {lora.source} alters the base model, so it cannot be switched off")


def _shapes(pipeline: Any) -> list[torch.Size]:
    parts = pipeline.components.values()
    return [p.shape for part in parts for key, p in part.named_parameters() if "lora_" not in key]
