"""Sizes the LoRAs that a stage holds beside its weights. Merged ones take no memory of their own."""

from collections.abc import Collection, Mapping

from models.errors import BadLora, SetupError
from models.loading.lora.keys import TEXT_PARTS, split_part
from models.loading.lora.sources import likely_names, location
from models.loading.options import LoadOptions, Lora
from models.loading.weight_sizes import TensorInfo, file_tensors
from models.memory.stage import LoraMemory


def lora_memory(components: Collection[str], options: LoadOptions) -> LoraMemory:
    """For the stage that holds these components."""
    text = any(name.startswith(TEXT_PARTS) for name in components)
    denoiser = any(name.startswith(("transformer", "unet")) for name in components)
    if not (text or denoiser):
        return LoraMemory()

    def size(lora: Lora) -> int:
        return sum(
            tensor.bytes(options.dtype)
            for name, tensor in _tensors(lora).items()
            if (text if split_part(name)[0].startswith(TEXT_PARTS) else denoiser)
        )

    configured = tuple((name, size(lora)) for name, lora in options.loras.items() if not lora.merge)
    if (folder := options.lora_dir) is None:
        return LoraMemory(configured)
    return LoraMemory(configured, folder.max_bytes if denoiser else folder.max_text_bytes)


def check_merges(denoiser: str, options: LoadOptions) -> None:
    """Refuses, from their headers, the LoRAs that would be merged into this quantised denoiser."""
    experts = ("low" if denoiser == "transformer_2" else "high", "both")
    for name, lora in options.loras.items():
        keys = _tensors(lora) if lora.merge and lora.expert in experts else ()
        if any(not split_part(key)[0].startswith(TEXT_PARTS) for key in keys):
            raise SetupError(
                f"loras.{name}: the {denoiser}'s file is quantised; remove merge, and use defaults.lora"
            )


def _tensors(lora: Lora) -> Mapping[str, TensorInfo]:
    """Empty if its header cannot be read."""
    try:
        place, inside = location(lora)
        names = likely_names(place, inside)
    except (BadLora, SetupError):
        return {}
    return next(filter(None, (file_tensors(place, [name]) for name in names)), {})
