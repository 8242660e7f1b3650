"""Where defaults are merged. A sent field beats the config's `defaults`, which beat the model's card."""

import copy
import secrets
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from deployments.generation.input_files import without_media
from deployments.settings.model import ModelSettings
from models.errors import Refused
from models.spec import SCHEDULE_FIELDS
from models.spec.card import Card
from models.spec.custom_schedules import count_steps
from models.spec.scheduler_names import scheduler_class_name

if TYPE_CHECKING:
    from deployments.planning.served_models import ServedModel

_SCHEDULE = frozenset({"steps", *SCHEDULE_FIELDS})  # three ways to give one schedule
_SIZE = ("resolution", "width", "height")


def with_configured_defaults(model: "ServedModel", sent: Mapping[str, Any]) -> dict[str, Any]:
    """The first merge: what was sent, over the config's `defaults`. The files are left out."""
    configured = _configured(model.settings)
    if "guidance_scale" in sent:  # as in the stock pipeline, the second expert then follows the first
        configured.pop("guidance_scale_2", None)
    if sent.get("output_format") not in (None, configured.get("output_format", "mp4")):
        configured.pop("crf", None)  # each format has a scale of its own
    if "seed" in sent:  # otherwise every seed would give the same clip
        configured.pop("noise_seed", None)
    if _SCHEDULE & sent.keys():  # any one of them replaces the whole configured schedule
        configured = {name: value for name, value in configured.items() if name not in _SCHEDULE}
    fields = configured | without_media(sent)
    return fields | _named_size(model, sent, configured)


def with_card_defaults(card: Card, fields: Mapping[str, Any], task: str) -> dict[str, Any]:
    """The second merge: `fields` over the values that the model's authors recommend. It draws the seed."""
    inputs = card.inputs_of(task)
    card = replace(card, defaults={**card.defaults, **inputs.defaults})
    recommended = {"audio": card.sample_rate is not None, "strength": inputs.strength, **card.defaults}
    if "guidance_scale" in fields:
        recommended.pop("guidance_scale_2", None)
    values = {**recommended, **fields, **_schedule(card, fields)}
    values.setdefault("seed", draw_seed())
    values.setdefault("noise_seed", values["seed"])
    if "scheduler" in values:
        values["scheduler"] = scheduler_class_name(values["scheduler"], card.schedulers)
    return values


def frames_for(
    model: "ServedModel", seconds: float, fps: float, num_frames: int | None
) -> tuple[int, list[str]]:
    """The valid length that is nearest to `seconds`, and warnings. `num_frames`, if sent, must agree."""
    valid, wanted = model.card.grid.num_frames, seconds * fps
    frames = valid.neighbours(wanted)[0]
    if len(valid.values) == 1 and frames > 1 and abs(wanted - frames) > valid.step:
        raise Refused(f"seconds must be {frames / fps:.3g}, the only length of {model.name}", "seconds")
    if wanted - frames > valid.step:
        most = f"seconds must be at most {frames / fps:.3g} at {fps:g} fps"
        raise Refused(f"{most}; /v1/videos/extensions makes a clip longer", "seconds")
    if num_frames not in (None, frames):
        raise Refused(f"num_frames is {num_frames} but seconds says {frames}; send one of them", "seconds")
    far = frames - wanted > valid.step
    return frames, [f"the shortest clip of {model.name} is {frames / fps:.3g} seconds"] if far else []


def draw_seed() -> int:
    return secrets.randbelow(2**31)


def listed_defaults(model: "ServedModel") -> dict[str, Any]:
    """The defaults as `/v1/models` shows them."""
    card, configured = model.card, _configured(model.settings)
    defaults = {**card.defaults, **configured, **_schedule(card, configured)}
    if defaults.get("scheduler"):
        defaults["scheduler"] = scheduler_class_name(defaults["scheduler"], card.schedulers)
    return {name: value for name, value in defaults.items() if value is not None}


def card_for_stages(card: Card, settings: ModelSettings) -> Card:
    """The stages see only the card, so it gets the negative prompt to cache and the size to warm up at."""
    needed = ("negative_prompt", "width", "height", "num_frames")
    configured = {name: value for name, value in _configured(settings).items() if name in needed}
    return replace(card, defaults={**card.defaults, **configured})


def without_defaults(model: "ServedModel") -> "ServedModel":
    """The model for a stored job, which keeps the values that it was accepted with, not today's defaults.

    A job omits the optional settings that had no value then, so the card must not fill those in either.
    """
    card, family = model.card, copy.copy(model.family)
    optional = {"negative_prompt", "scheduler"} | (
        {"flow_shift", "two_stage", *SCHEDULE_FIELDS} & card.settings
    )
    family.card = replace(card, defaults={k: v for k, v in card.defaults.items() if k not in optional})
    return replace(model, family=family, settings=model.settings.model_copy(update={"defaults": {}}))


def _configured(settings: ModelSettings) -> dict[str, Any]:
    return {name: value for name, value in settings.defaults.items() if value is not None}


def _named_size(
    model: "ServedModel", sent: Mapping[str, Any], configured: Mapping[str, Any]
) -> dict[str, Any]:
    """For a model that makes only a few named sizes: its `resolution`, `width` and `height`."""
    given = ({key: source[key] for key in _SIZE if key in source} for source in (sent, configured))
    asked, sizes = next(filter(None, given), {}), model.card.resolutions
    if not sizes:
        if "resolution" in asked:
            raise Refused(f"{model.name} has no named resolutions; send width and height", "resolution")
        return {}
    for name, (width, height) in sizes.items():
        size = {"resolution": name, "width": width, "height": height}
        if asked.items() <= size.items():
            return size
    valid = " or ".join(f"{name} ({width}x{height})" for name, (width, height) in sizes.items())
    wrong = " with ".join(f"{key} {value!r}" for key, value in asked.items())
    raise Refused(
        f"{model.name} makes {valid}, not {wrong}; output_width and output_height resize the result",
        next(iter(asked)),
    )


def _schedule(card: Card, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Consistent values for `steps`, `timesteps` and `sigmas`."""
    recommended = card.defaults
    scheduler = fields.get("scheduler", recommended.get("scheduler"))
    scheduler = scheduler and scheduler_class_name(scheduler, card.schedulers)
    given = [name for name in SCHEDULE_FIELDS if name in fields]
    if not given:
        steps = fields.get("steps", recommended["steps"])
        # A model's own timesteps or sigmas are valid only with its own step count and scheduler.
        keep = steps == recommended["steps"] and scheduler == recommended.get("scheduler")
        return {"steps": steps} | {name: recommended.get(name) if keep else None for name in SCHEDULE_FIELDS}
    if len(given) > 1:
        raise Refused("send timesteps or sigmas, not both", "sigmas")
    name = given[0]
    values = tuple(map(float, fields[name]))
    for value, following in pairwise(values):
        if following >= value:
            raise Refused(f"{name} must be in descending order, but {following:g} follows {value:g}", name)
    steps = count_steps(card, scheduler, name, values)
    if fields.get("steps", steps) != steps:
        raise Refused(f"steps is {fields['steps']} but {name} gives {steps}; omit steps", "steps")
    return dict.fromkeys(SCHEDULE_FIELDS) | {"steps": steps, name: values}
