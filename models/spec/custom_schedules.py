"""Validates a request's own `timesteps` or `sigmas`: which schedulers take them, and with which values."""

from collections.abc import Mapping, Sequence
from typing import Any

from models.errors import Refused
from models.spec import SCHEDULE_FIELDS, Spec
from models.spec.card import Card
from models.spec.scheduler_names import FLOW_EULER, FLOW_LCM, SHORT_NAMES, default_shift

EULER = "EulerDiscreteScheduler"
MIN_FLOW_SIGMA = 1e-6  # samplers divide by sigma, in float32
# With any of these, a scheduler spaces the steps itself: it rejects a given schedule or overwrites it.
_SPACING_OVERRIDES = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas")


def schedule_settings(config: Mapping[str, Any], schedulers: Sequence[str]) -> set[str]:
    """Which of the two fields any of `schedulers` applies, when built from the checkpoint's `config`."""
    return {name for scheduler in schedulers for name in _accepted(config, scheduler)}


def count_steps(card: Card, scheduler: str | None, name: str, values: Sequence[float]) -> int:
    """The number of steps in a descending schedule. Raises `Refused` if the scheduler cannot apply it."""
    config = card.scheduler_config
    if not config:  # a plug-in family that offers the field checks it in `review`
        return len(values)
    scheduler = scheduler or config["_class_name"]
    if name not in _accepted(config, scheduler):
        able = [SHORT_NAMES.get(s, s) for s in card.schedulers if name in _accepted(config, s)]
        instead = " or ".join((*_accepted(config, scheduler), "steps"))
        raise Refused(
            f"{scheduler} cannot apply {name}; set scheduler to {' or '.join(able)}, or send {instead}", name
        )
    train_steps = config.get("num_train_timesteps", 1000)
    if _is_flow(config):
        top = 1 if name == "sigmas" else train_steps
        _check_range(name, values, MIN_FLOW_SIGMA * top, top, "; the scheduler adds the final 0 itself")
    elif name == "sigmas":
        if len(values) < 2:
            raise Refused(f"sigmas for {scheduler} end with the final noise level, usually 0", name)
        return len(values) - 1
    else:
        _check_range(name, values, 0, train_steps - 1)
        if scheduler != EULER and any(value % 1 for value in values):
            raise Refused(f"timesteps must be whole numbers with {scheduler}", name)
    return len(values)


def schedule_warnings(card: Card, spec: Spec) -> list[str]:
    config = card.scheduler_config
    if not (spec.timesteps and config and (spec.scheduler or config["_class_name"]) == FLOW_EULER):
        return []
    if (spec.flow_shift or default_shift(config)) == 1 and not config.get("shift_terminal"):
        return []
    fix = "send flow_shift 1, or sigmas" if "flow_shift" in card.settings else "send sigmas"
    return [f"the model sees timesteps as given, but the scheduler shifts their noise levels; {fix} instead"]


def _accepted(config: Mapping[str, Any], scheduler: str) -> tuple[str, ...]:
    """Which of the two fields the scheduler's `set_timesteps` applies, given its `config`."""
    if any(config.get(key) for key in _SPACING_OVERRIDES):
        return ()
    if scheduler in (FLOW_EULER, FLOW_LCM):
        return SCHEDULE_FIELDS
    if _is_flow(config):
        return ("sigmas",) if scheduler == "UniPCMultistepScheduler" else ()
    if scheduler == EULER:
        continuous = config.get("timestep_type") == "continuous"
        interpolates = config.get("interpolation_type", "linear") == "linear"
        return SCHEDULE_FIELDS if interpolates and not continuous else ("sigmas",)
    discrete = ("DPMSolverMultistepScheduler", "LCMScheduler", "TCDScheduler", "DDPMScheduler")
    return ("timesteps",) if scheduler in discrete else ()


def _is_flow(config: Mapping[str, Any]) -> bool:
    return config["_class_name"].startswith("FlowMatch") or bool(config.get("use_flow_sigmas"))


def _check_range(name: str, values: Sequence[float], low: float, high: float, hint: str = "") -> None:
    if values[0] > high:
        raise Refused(f"{name} must be from {low:g} to {high:g} for this model, not {values[0]:g}", name)
    if values[-1] < low:
        raise Refused(
            f"{name} must be from {low:g} to {high:g} for this model, not {values[-1]:g}{hint}", name
        )
