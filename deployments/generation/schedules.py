"""Settles a request's `steps`, `timesteps` and `sigmas`, which are three ways to give one schedule."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from models.card import Card
from models.custom_schedules import count_steps
from models.errors import Refused
from models.scheduler_names import class_name
from models.spec import SCHEDULE_FIELDS


def resolve_schedule(card: Card, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The `Spec` values of the three. `fields` were sent or configured, and win over the card's defaults."""
    usual = card.defaults
    scheduler = fields.get("scheduler", usual.get("scheduler"))
    scheduler = scheduler and class_name(scheduler, card.schedulers)
    given = [name for name in SCHEDULE_FIELDS if name in fields]
    if not given:
        steps = fields.get("steps", usual["steps"])
        # A model's own schedule belongs to its step count and its scheduler.
        keep = steps == usual["steps"] and scheduler == usual.get("scheduler")
        return {"steps": steps} | {name: usual.get(name) if keep else None for name in SCHEDULE_FIELDS}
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
