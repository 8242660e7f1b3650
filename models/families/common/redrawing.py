"""The tasks "i2i" and "inpaint" on an image family's card, and their check. It does not import torch."""

from dataclasses import replace

from models.errors import Refused
from models.spec import Spec
from models.spec.tasks import TASKS, TaskInputs


def with_strengths(**strengths: float) -> dict[str, TaskInputs]:
    """For a card's `task_inputs`: these tasks, each with its default strength."""
    return {task: replace(TASKS[task], strength=strength) for task, strength in strengths.items()}


def require_a_step(spec: Spec, skipped: int, rule: str) -> None:
    """A lower strength skips more of the first steps. `rule` says which strengths leave one."""
    if skipped >= spec.steps:
        raise Refused(
            f"strength {spec.strength:g} leaves none of the {spec.steps} steps to run; {rule}", "strength"
        )
