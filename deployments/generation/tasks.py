"""Chooses a request's task from its inputs, and refuses an input that the model would not use."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from deployments.generation.input_files import InputFile, as_fields, input_files
from deployments.planning.served_models import ServedModel
from models.errors import Refused
from models.spec.card import Card
from models.spec.tasks import Condition, Role, TaskInputs

EXTEND = "extend_seconds"  # the field that makes a request an extension of its `video`
SOURCE_AUDIO = "source_audio"  # false among an extension's fields if its source's sound is dropped


def offered_tasks(card: Card) -> dict[str, TaskInputs]:
    """What a request may send for each task. That differs from what the stages get in two tasks."""
    tasks = {task: card.inputs_of(task) for task in card.tasks}
    if "edit" in tasks:  # `image` is the first reference
        tasks["edit"] = replace(tasks["edit"], needs=(), takes=("image", *tasks["edit"].roles))
    if "extend" in tasks:
        tasks["extend"] = replace(tasks["extend"], needs=("video",))
    elif "i2v" in tasks and card.grid.num_frames.values[-1] > 1:
        tasks["extend"] = TaskInputs(("video",), overlap=1)
    return tasks


def choose_task(model: ServedModel, sent: Mapping[str, Any]) -> str:
    """The task that the stages run. An extension that continues a single frame is "i2v" to them."""
    tasks, given = offered_tasks(model.card), list(dict.fromkeys(f.role for f in input_files(sent)))
    if EXTEND in sent:
        return _extension_task(model, sent, given)
    if (asked := sent.get("task")) == "extend":
        raise Refused("an extension is a job of its own kind; send it to /v1/videos/extensions", "task")
    tasks.pop("extend", None)
    if asked in tasks:
        _check_given(asked, tasks[asked], given)
        return asked
    if asked is None and (task := next((name for name in tasks if tasks[name].fits(given)), None)):
        return task
    offered = "; ".join(f"{name} ({_described(inputs)})" for name, inputs in tasks.items())
    if asked:
        raise Refused(f"{model.name} does not do {asked}. Its tasks are: {offered}", "task")
    unused = [role for role in given if not any(role in inputs.roles for inputs in tasks.values())]
    if unused:
        fault = f"cannot use {unused[0]}; omit it"
    elif lacking := [role for t in tasks.values() if {*given} <= {*t.roles} for role in t.needs or t.takes]:
        unused = [role for role in lacking if role not in given]
        fault = f"needs {unused[0]}" + (f" beside {' and '.join(given)}" if given else "; send it")
    else:
        fault = f"cannot use {' and '.join(given)} together"
    raise Refused(f"{model.name} {fault}. Its tasks are: {offered}", (unused or given)[0])


def stage_role(task: str, role: Role) -> Role:
    return "reference_images" if (task, role) == ("edit", "image") else role


def conditions_of(
    model: ServedModel, task: str, sent: Mapping[str, Any], num_frames: int
) -> tuple[Condition, ...]:
    """The request's inputs before they are decoded, so without their sizes."""
    if EXTEND in sent:
        return (Condition("overlap" if task == "extend" else "image"),)
    conditions = tuple(
        Condition(
            stage_role(task, file.role),
            num_frames - 1 if file.role == "last_image" else file.frame,
            file.strength,
        )
        for file in input_files(sent)
    )
    most = model.card.inputs_of(task).max_references
    if (count := sum(each.role == "reference_images" for each in conditions)) > most:
        raise Refused(
            f"{model.name} takes at most {most} reference pictures, not {count}", "reference_images"
        )
    _check_frames(conditions, num_frames)
    return conditions


def placeholder_inputs(card: Card, task: str) -> dict[str, Any]:
    """The fewest media fields that ask for this task, for checks that decode nothing."""
    inputs = offered_tasks(card)[task]
    return as_fields(InputFile(role, "") for role in inputs.needs or inputs.takes[:1])


def _extension_task(model: ServedModel, sent: Mapping[str, Any], given: Collection[str]) -> str:
    card = model.card
    if "extend" not in offered_tasks(card):
        raise Refused(f"{model.name} cannot extend a video, because it takes no first frame", "model")
    _check_given("extend", TaskInputs(("video",)), given)
    valid = [task for task in ("extend", "i2v") if task in card.tasks]
    if (asked := sent.get("task", "extend")) not in ("extend", *valid):
        raise Refused(f"task {asked} does not extend a video; omit task", "task")
    return asked if asked in valid else valid[0]


def _check_given(task: str, inputs: TaskInputs, given: Collection[str]) -> None:
    if extra := [role for role in given if role not in inputs.roles]:
        raise Refused(f"task {task} takes no {extra[0]}; omit one of the two", "task")
    if not inputs.fits(given):
        raise Refused(f"task {task} needs {_described(inputs)}", "task")


def _described(inputs: TaskInputs) -> str:
    if not inputs.needs:
        return f"any of {', '.join(inputs.takes)}" if inputs.takes else "no input"
    needed = " and ".join(f"{'an' if role == 'image' else 'a'} {role}" for role in inputs.needs)
    return needed + (f", and if wanted {', '.join(inputs.takes)}" if inputs.takes else "")


def _check_frames(conditions: Collection[Condition], num_frames: int) -> None:
    taken: dict[int, str] = {}
    for condition in (each for each in conditions if each.role in ("image", "keyframes", "last_image")):
        role, frame = condition.role, condition.frame
        if frame >= num_frames:
            raise Refused(f"{role}: frame {frame} is past the clip's last, which is {num_frames - 1}", role)
        if frame in taken:
            raise Refused(f"{role}: frame {frame} already has a picture, from {taken[frame]}", role)
        taken[frame] = role
