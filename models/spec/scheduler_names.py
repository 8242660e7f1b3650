"""The schedulers that a request can name, and what a checkpoint's scheduler config says."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from models.errors import Refused, SetupError
from models.loading.checkpoint import Checkpoint

logger = logging.getLogger(__name__)
FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
# It predicts the clean latents and adds fresh noise to them at each step, which is how DMD models sample.
FLOW_LCM = "FlowMatchLCMScheduler"
FLOW_SCHEDULERS = (FLOW_EULER, "UniPCMultistepScheduler", "DPMSolverMultistepScheduler")
SHORT_NAMES = {
    FLOW_EULER: "euler",
    FLOW_LCM: "dmd",
    "EulerDiscreteScheduler": "euler",
    "EulerAncestralDiscreteScheduler": "euler_a",
    "UniPCMultistepScheduler": "unipc",
    "DPMSolverMultistepScheduler": "dpm",
    "CogVideoXDPMScheduler": "dpm",
    "DDIMScheduler": "ddim",
    "CogVideoXDDIMScheduler": "ddim",
    "LCMScheduler": "lcm",
}
_NEEDS_PACKAGE = {"LMSDiscreteScheduler": "scipy", "DPMSolverSDEScheduler": "torchsde"}


def read_scheduler_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """If model_index.json and the scheduler's config name different classes, the index wins."""
    entry = checkpoint.components().get("scheduler")
    return checkpoint.config("scheduler") | ({"_class_name": entry[1]} if entry else {})


def scheduler_choices(config: Mapping[str, Any], others: tuple[str, ...]) -> tuple[str, ...]:
    """For a card: the checkpoint's own scheduler, then the others."""
    if config.get("use_beta_sigmas") and find_spec("scipy") is None:
        raise SetupError(
            "the checkpoint's scheduler has use_beta_sigmas, which needs scipy; pip install scipy"
        )
    if config.get("use_dynamic_shifting") and config.get("time_shift_type") == "linear":
        others = tuple(
            name for name in others if name != "DPMSolverMultistepScheduler"
        )  # it lacks that shift
    return tuple(dict.fromkeys((config["_class_name"], *others)))


def installed_scheduler(name: str) -> str:
    """`name`, or Euler if it needs a package that is not installed. They take the same config."""
    package = _NEEDS_PACKAGE.get(name)
    if package is None or find_spec(package):
        return name
    logger.warning("the checkpoint's %s needs `pip install %s`, so Euler runs in its place", name, package)
    return "EulerDiscreteScheduler"


def scheduler_class_name(name: str, valid: tuple[str, ...]) -> str:
    for candidate in valid:
        if name in (candidate, SHORT_NAMES.get(candidate)):
            return candidate
    names = [f"{SHORT_NAMES[v]} ({v})" if v in SHORT_NAMES else v for v in valid]
    raise Refused(
        f"scheduler {name!r} does not suit this model; valid: {', '.join(names) or 'none, omit it'}",
        "scheduler",
    )


def shift_key(scheduler: str) -> str:
    return "shift" if scheduler.startswith("FlowMatch") else "flow_shift"


def default_shift(config: Mapping[str, Any]) -> float | None:
    """The checkpoint's own flow shift. None if it has none, or derives one from the clip's size."""
    key = shift_key(config["_class_name"])
    if config.get("use_dynamic_shifting") or (key == "flow_shift" and not config.get("use_flow_sigmas")):
        return None
    return config.get(key, 1.0)
