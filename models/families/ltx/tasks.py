"""The inputs that LTX-Video and LTX-2 take beside a first frame, and their checks. No torch is imported."""

from models.errors import Refused
from models.families.common.video_to_video import check_strength, skipped_steps
from models.spec import Spec
from models.spec.card import Card
from models.spec.grid import Grid
from models.spec.tasks import Condition, TaskInputs


def extension_inputs(grid: Grid) -> TaskInputs:
    """The overlap is two latent frames, the fewest that show how things were moving."""
    return TaskInputs(("overlap",), overlap=grid.num_frames.step + 1)


def conditions_of(spec: Spec) -> tuple[Condition, ...]:
    return spec.conditions or ((Condition("image"),) if spec.task == "i2v" else ())


def encoded_name(spec: Spec, index: int, moment: str) -> str:
    """The name of an input's "mean" or "std". It has the size, since two stages need the input at two."""
    return f"{spec.width}x{spec.height}.{index}.{moment}"


def steps_at_strength(spec: Spec) -> int:
    """How many of the schedule's last steps are run."""
    return spec.steps - (0 if spec.strength is None else skipped_steps(spec))


def check_overlap(card: Card, spec: Spec) -> None:
    if spec.task == "extend" and spec.num_frames <= (overlap := card.inputs_of("extend").overlap):
        raise Refused(
            f"an extension begins with the source's last {overlap} frames, so {spec.num_frames} frames "
            f"add nothing; generate at least {overlap + card.grid.num_frames.step}",
            "num_frames",
        )


def strength_warnings(spec: Spec) -> list[str]:
    if spec.task != "v2v":
        return []
    check_strength(spec)
    return [] if skipped_steps(spec) else ["strength 1 starts from noise alone, so the video has no effect"]
