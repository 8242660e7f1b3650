"""A request's LoRAs: which names it may use, and which bytes of `lora_dir` it gets."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from deployments.planning.served_models import ServedModel
from models.errors import Refused
from models.loading.lora.folder import list_loras, pin
from models.loading.lora.keys import some_of
from models.spec import Spec


def lora_names(model: ServedModel) -> list[str]:
    """Those that a request may choose now. A configured one hides a file of the same name."""
    configured = model.settings.loras
    in_folder = list_loras(model.lora_dir) if model.lora_dir else {}
    selectable = [name for name, lora in configured.items() if not lora.merge]
    return selectable + [name for name in in_folder if name not in configured]


def merged_loras(model: ServedModel) -> dict[str, float]:
    return {name: lora.strength for name, lora in model.settings.loras.items() if lora.merge}


def check_lora_names(model: ServedModel, names: Iterable[str]) -> None:
    valid = lora_names(model) if names else []
    for name in names:
        if name in merged_loras(model):
            raise Refused(f"lora {name!r} is merged into {model.name}, so it is always on; omit it", "lora")
        if name not in valid:
            listed = some_of(valid, 50) or "none"
            raise Refused(f"{model.name} has no lora {name!r}; configured: {listed}", "lora")


async def with_lora_files(model: ServedModel, spec: Spec) -> Spec:
    """`spec`, pinned to the bytes that its files of `lora_dir` have now."""
    names = [name for name in spec.lora if name not in model.settings.loras]
    if not (names and model.lora_dir):
        return spec
    return replace(spec, lora_files=await asyncio.to_thread(pin, model.lora_dir, names, model.dtype))
