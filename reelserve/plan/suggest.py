"""`reelserve plan --suggest`: ranks the layouts that fit, by the times that models/cost predicts.

Planning a layout takes far longer than timing it. So layouts are planned in the order of the best that they
could do, until none of the rest could get into the list.
"""

from collections.abc import Callable, Sequence

from deployments.planning.hardware import Node
from deployments.planning.memory import default_spec
from deployments.planning.served_models import ServedModel
from models.cost.count import count_step
from models.cost.timing import Speeds
from models.cost.work import CannotCount, Step
from models.errors import SetupError
from models.parallel.layout import ParallelLayout
from models.spec import Spec
from reelserve.config import Config
from reelserve.plan.candidates import candidates
from reelserve.plan.suggestions import Suggestion, Suggestions
from reelserve.plan.trials import Trials, open_without_layouts

# From a wait and a number of replicas to a score. Lower is better.
Goal = Callable[[float, int], float]
NOT_MEASURED = (
    "These times come from a model, not a measurement. They are the denoiser's, without text encoding, "
    "decoding or queueing"
)


def suggest(
    config: Config, hardware: Sequence[Node], speeds: Speeds, top: int, name: str | None = None
) -> Suggestions:
    """`name` chooses among several models. Raises `SetupError` if nothing fits, or cannot be counted."""
    if not any(node.gpus for node in hardware):
        raise SetupError("--suggest needs GPUs; describe them with --gpus and --gpu-memory")
    if any(node.gpus and node.gpu_gib is None for node in hardware):
        raise SetupError("--suggest goes by the GPUs' memory; give --gpu-memory")
    models = open_without_layouts(config, hardware)
    model = _chosen(models, name)
    if getattr(model.settings.gpus, "denoiser", None) == 0:
        raise SetupError(f"--suggest is for a denoiser on GPUs, but {model.name} has gpus.denoiser: 0")
    spec = default_spec(model)
    try:
        step = count_step(model.family, model.load_options(True, hardware), spec)
    except CannotCount as error:
        raise CannotCount(f"--suggest cannot count the work of {model.name}: {error}") from None

    trials = Trials(config, models, model, hardware, step, speeds)
    layouts = [layout for layout in candidates(model, trials.gpus) if layout.cfg <= len(step.branches)]
    quickest = _best(trials, layouts, top, lambda wait, _: wait)
    if not quickest:
        raise SetupError(f"no layout of {model.name} fits these GPUs. {trials.why_not()}")
    busiest = _best(trials, layouts, top, lambda wait, replicas: wait / replicas)
    request = {key: getattr(spec, key) for key in ("width", "height", "num_frames", "steps")}
    notes = _notes(step, spec, [*quickest, *busiest], hardware)
    return Suggestions(model.name, request, step.flops, speeds, quickest, busiest, notes)


def _chosen(models: Sequence[ServedModel], name: str | None) -> ServedModel:
    if name is None and len(models) == 1:
        return models[0]
    if found := next((model for model in models if model.name == name), None):
        return found
    problem = (
        "the config has several models, so give --model" if name is None else f"there is no model {name!r}"
    )
    raise SetupError(f"{problem}; valid: {', '.join(model.name for model in models)}")


def _best(trials: Trials, layouts: Sequence[ParallelLayout], top: int, goal: Goal) -> list[Suggestion]:
    def order(each: Suggestion) -> tuple[float, int, bool, int, int, int]:
        """Among equals, the one that needs least."""
        offloaded = sum(mode != "none" for mode in each.offload.values())
        score = goal(each.wait_seconds, each.replicas)
        return score, offloaded, each.keys["shard_weights"], -each.replicas, each.ranks, len(each.keys)

    bounds = {layout: goal(*trials.at_best(layout)) for layout in layouts}
    found: list[Suggestion] = []
    for layout in sorted(layouts, key=bounds.__getitem__):
        if len(found) == top and bounds[layout] > order(found[-1])[0]:
            break
        if fitting := trials.fitting(layout):
            found = sorted([*found, min(fitting, key=order)], key=order)[:top]
    return found


def _notes(step: Step, spec: Spec, listed: Sequence[Suggestion], hardware: Sequence[Node]) -> list[str]:
    host = max((each.host_gib for each in listed if set(each.offload.values()) != {"none"}), default=0)
    notes = {
        NOT_MEASURED: True,
        "There is no rule for this architecture, so its FLOPs are a rough count from its weights": step.rough,
        f"Every step is counted, though acceleration: {spec.acceleration} skips some": (
            spec.acceleration != "exact"
        ),
        f"Those that offload need up to {host:.0f} GiB of host memory; --host-memory sets a limit": (
            host >= 1 and not any(node.host_gib for node in hardware)
        ),
    }
    return [note for note, applies in notes.items() if applies]
