"""Finds the latent upsampler that `options` names, and checks requests for two stages, without torch."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from pydantic import Field

from models.errors import Refused, SetupError
from models.families.common.options import Option, number
from models.loading.checkpoint import Checkpoint
from models.loading.components.location import SUFFIXES
from models.loading.components.survey import about
from models.spec import Spec
from models.spec.card import Card

UPSAMPLER = "latent_upsampler"  # the option, and the folder that released repositories keep it in
CONFIG = "config.json"


def upsampler_options(given: Mapping[str, Any], adain: float = 0.0, tone: float = 0.0) -> dict[str, Option]:
    valid = "true for the checkpoint's own, false, or a folder, hub id or hub URL"
    table: dict[str, Option] = {UPSAMPLER: (bool | str, Field(False, description=valid))}
    if given.get(UPSAMPLER):
        table |= {"adain_factor": number(adain, high=1), "tone_map_compression_ratio": number(tone, high=1)}
    return table


def find_upsampler(checkpoint: Checkpoint, options: Mapping[str, Any], class_name: str) -> Checkpoint | None:
    """The folder that has its config and weights. None unless `options` asks for one."""
    if not (source := options.get(UPSAMPLER)):
        return None
    with about(f"options: {UPSAMPLER}"):
        if str(source).lower().endswith(SUFFIXES):
            raise SetupError(f"{source} is one file; give a folder that has the weights and their {CONFIG}")
        home = checkpoint.layout if source is True else Checkpoint.open(source)
        folder = replace(home, subfolder=posixpath.join(home.subfolder, UPSAMPLER))
        if folder.file(CONFIG) is None:
            if source is True or home.file(CONFIG) is None:
                raise SetupError(
                    f"{home.location} has no {UPSAMPLER}/{CONFIG}; "
                    f"give the folder, hub id or hub URL of an {class_name} in the diffusers layout"
                )
            folder = home
        _check_config(folder, class_name, checkpoint.config("vae")["latent_channels"])
    return folder


def _check_config(folder: Checkpoint, class_name: str, channels: int) -> None:
    config = folder.json(CONFIG)
    if config.get("_class_name") != class_name:
        raise SetupError(f"{folder.location} must be an {class_name}, not {config.get('_class_name')}")
    if (own := config.get("in_channels", 128)) != channels:
        raise SetupError(f"{folder.location} takes {own} channels, but this model's latents have {channels}")
    doubles = config.get("spatial_upsample", True) and config.get("rational_spatial_scale", 2) == 2
    if not doubles or config.get("temporal_upsample"):
        raise SetupError(f"{folder.location} must double the width and height, and keep the frames")


def offering_two_stages(card: Card) -> Card:
    """It is off unless asked for, because it allows only every other width and height."""
    return replace(
        card, settings=card.settings | {"two_stage"}, defaults={**card.defaults, "two_stage": False}
    )


def reported(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` for a response, which must not show the server's paths."""
    source = options.get(UPSAMPLER)
    return {**options, **({UPSAMPLER: PurePath(source).name} if isinstance(source, str) else {})}


def check_two_stages(card: Card, spec: Spec) -> None:
    if not spec.two_stage:
        return
    if "two_stage" not in card.settings:
        raise Refused(f"two_stage needs options.{UPSAMPLER} in this model's config; omit it", "two_stage")
    for name in ("width", "height"):
        size, step = getattr(spec, name), getattr(card.grid, name).step
        if size % (2 * step):
            nearest = " or ".join(str(each) for each in (size - step, size + step) if each)
            raise Refused(
                f"two_stage starts at half the size, so {name} must be a multiple of {2 * step}, "
                f"not {size}; nearest valid: {nearest}",
                name,
            )


def at_half_size(spec: Spec) -> Spec:
    return replace(spec, width=spec.width // 2, height=spec.height // 2)
