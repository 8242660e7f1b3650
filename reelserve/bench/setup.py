"""Turns the options into a run and its seeds, or refuses them before a request is sent."""

from collections.abc import Sequence
from pathlib import Path

from reelserve.bench.folder import Run, describe_client
from reelserve.bench.workload import Workload
from reelserve.files import BadInput

USUAL_ROUNDS = 5
MAX_ROUNDS = 1000
ALLOWABLE_CACHE = ("fixed_negative_embedding",)


def new_run(folder: Path, workload: Workload, note: str | None, keeps_outputs: bool) -> Run:
    if folder.exists() and any(folder.iterdir()):
        raise BadInput(f"{folder} is not empty; choose another --output, or add to a run with --extend")
    if refused := [name for name in workload.allowed_cache if name not in ALLOWABLE_CACHE]:
        raise BadInput(
            f"--allow-cache cannot allow {refused[0]}; valid: {', '.join(ALLOWABLE_CACHE)}. "
            "denoise_steps is allowed for a fixture that asks for acceleration"
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    return Run(folder, workload, describe_client(), note, keeps_outputs)


def check_extension(run: Run, workload: Workload, note: str | None, keeps_outputs: bool) -> None:
    if run.faults:
        raise BadInput(f"{run.folder} is invalid, so it cannot be extended: {run.faults[0]}")
    client = describe_client()
    before = {**run.workload.model_dump(), **run.client, "note": run.note, "kept outputs": run.keeps_outputs}
    now = {**workload.model_dump(), **client, "note": note or run.note, "kept outputs": keeps_outputs}
    if changed := [name.replace("_", " ") for name in before if before[name] != now[name]]:
        raise BadInput(f"{run.folder} is not identical to this run; these differ: {', '.join(changed)}")


def round_seeds(run: Run, rounds: int | None, listed: Sequence[int]) -> list[int]:
    """The seeds of the rounds to add."""
    done = len(run.rounds)
    if (run.workload.seed_policy == "list") != bool(listed):
        raise BadInput("--seeds and --seed-policy list go together")
    if listed and rounds not in (None, len(listed)):
        raise BadInput(f"--seeds has {len(listed)} seeds, one a round, but --rounds is {rounds}")
    if done + (count := len(listed) or rounds or USUAL_ROUNDS) > MAX_ROUNDS:
        raise BadInput(f"a run has at most {MAX_ROUNDS} rounds")
    if len({*listed, *(round_["seed"] for round_ in run.rounds)}) < done + len(listed) and listed:
        raise BadInput("--seeds repeats a seed of this run; for one seed throughout, use --seed-policy fixed")
    return list(listed) or [run.workload.round_seed(done + k) for k in range(count)]
