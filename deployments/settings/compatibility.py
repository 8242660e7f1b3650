"""Which of a model's settings suit its family and each other."""

from deployments.settings.model import ModelSettings
from models.errors import SetupError
from models.spec.card import Card

OFFLOADED = ("model", "sequential")


def compile_obstacle(settings: ModelSettings, card: Card) -> str | None:
    if not card.compiles:
        return f"the {card.family} family"
    used = {"offload": settings.offload in OFFLOADED, "quant": settings.quant, "loras": settings.loras}
    return next((key for key, value in used.items() if value), None)


def check_settings(settings: ModelSettings, card: Card) -> None:
    if settings.cache_negative and not card.guided_by:
        raise SetupError(f"cache_negative: {settings.source} takes no negative prompt; valid: false")
    if settings.compile and (obstacle := compile_obstacle(settings, card)):
        raise SetupError(f"compile cannot be combined with {obstacle}; valid: auto, false")
    for key in ("quant", "loras") if card.fixed_weights else ():
        if getattr(settings, key):
            raise SetupError(f"{key} does not apply to the {card.family} family; remove it")
    if settings.vae_parallel > 1 and card.decode_axis is None:
        raise SetupError(f"vae_parallel: the {card.family} family cannot share a decode; valid: 1")


def check_offload(settings: ModelSettings, *, on_gpu: bool) -> None:
    if settings.offload in OFFLOADED and not on_gpu:
        raise SetupError(
            f"offload: {settings.offload} moves weights off a GPU, but this denoiser has none; "
            "valid: auto, none"
        )
