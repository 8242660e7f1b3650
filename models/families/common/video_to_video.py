"""Video to video runs only the last steps of the schedule: the share that `strength` gives, rounded down."""

from models.errors import Refused
from models.families.common.redrawing import require_a_step
from models.spec import Spec


def skipped_steps(spec: Spec) -> int:
    if spec.strength is None:
        raise Refused(f"the task {spec.task} needs a strength, from 0 to 1", "strength")
    return spec.steps - min(int(spec.steps * spec.strength), spec.steps)


def check_strength(spec: Spec) -> None:
    require_a_step(spec, skipped_steps(spec), "strength times steps must be at least 1")
