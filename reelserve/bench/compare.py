"""Two runs side by side: how much faster the second is, and how far its outputs are from the first's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from reelserve.bench.checks import Record
from reelserve.bench.folder import Run
from reelserve.bench.pixels import psnr
from reelserve.bench.summary import NOT_QUALITY, caveats, median_with_interval, round_means
from reelserve.files import BadInput
from reelserve.media_fields import MEDIA_FIELDS

# Fixtures may differ in how they are made, which is reported, but not in what they ask for.
_SAME_OUTPUT = (
    "prompt",
    "width",
    "height",
    "num_frames",
    "fps",
    "task",
    *MEDIA_FIELDS,
    "output_width",
    "output_height",
)


def compare(a: Run, b: Run, tolerance: float) -> dict[str, Any]:
    """Rounds are paired in order. `tolerance` is for step dumps, relative to the largest latent."""
    differences = _differences(a, b)
    theirs = {_place(record): record for record in b.timed}
    pairs: dict[str, list[tuple[Record, Record]]] = {fixture.id: [] for fixture in a.workload.fixtures}
    for record in a.timed:
        if (other := theirs.get(_place(record))) and other["seed"] == record["seed"]:
            pairs[record["fixture"]].append((record, other))
    return {
        "speed_up": _ratio([r["seconds"] for r in a.rounds], [r["seconds"] for r in b.rounds]),
        "rounds": min(len(a.rounds), len(b.rounds)),
        "lossy": any(fixture.lossy for run in (a, b) for fixture in run.workload.fixtures),
        "differences": differences,
        "caveats": [f"{name}: {caveat}" for name, run in (("A", a), ("B", b)) for caveat in caveats(run)],
        "fixtures": {
            name: {
                "speed_up": _ratio(round_means(a, name), round_means(b, name)),
                **_fidelity(a, b, paired),
                **_divergence(a, b, paired, tolerance),
            }
            for name, paired in pairs.items()
        },
        "notice": NOT_QUALITY,
    }


def _place(record: Record) -> tuple[str, int, int]:
    return record["fixture"], record["round"], record["copy"]


def _ratio(first: Sequence[float], second: Sequence[float]) -> dict[str, float | None]:
    return median_with_interval([x / y for x, y in zip(first, second, strict=False)])


def _differences(a: Run, b: Run) -> list[str]:
    ours, theirs = ({fixture.id: fixture for fixture in run.workload.fixtures} for run in (a, b))
    if lone := sorted(ours.keys() ^ theirs.keys()):
        raise BadInput(f"the runs cannot be paired: only one has the fixture {lone[0]}")
    if a.workload.concurrency != b.workload.concurrency:
        raise BadInput("the runs cannot be paired: their concurrency differs")
    found = []
    for name in ours:
        first, second = ours[name].fields, theirs[name].fields
        if changed := [key for key in _SAME_OUTPUT if first.get(key) != second.get(key)]:
            raise BadInput(f"the runs cannot be paired: the fixture {name} differs in {changed[0]}")
        found += _changes(name, first, second)
    found += _changes("server", a.server or {}, b.server or {})
    found += _changes(
        "run", *({"allowed cache": run.workload.allowed_cache, "note": run.note} for run in (a, b))
    )
    return found + [each for part in a.client for each in _changes("client", a.client[part], b.client[part])]


def _changes(where: str, first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    changed = [key for key in first | second if first.get(key) != second.get(key)]
    return [f"{where}: {key} is {first.get(key)} in A and {second.get(key)} in B" for key in changed]


def _fidelity(a: Run, b: Run, pairs: Sequence[tuple[Record, Record]]) -> dict[str, Any]:
    def lacking(why: str) -> dict[str, Any]:
        return {"identical": None, "psnr_db": None, "no_psnr": why}

    if not pairs:
        return lacking("the seeds differ; give both runs the same --seed")
    values = []
    for first, second in pairs:
        if first["decoded"]["pixels_sha256"] == second["decoded"]["pixels_sha256"]:
            continue
        if "output" not in first or "output" not in second:
            return lacking("the pixels differ, and the outputs were not kept") | {"identical": False}
        files = (a.folder / first["output"]).read_bytes(), (b.folder / second["output"]).read_bytes()
        if (value := psnr(*files, first["decoded"]["format"] == "mp4")) is None:
            return lacking("the outputs differ in shape") | {"identical": False}
        values.append(value)
    spread = {"median": float(np.median(values)), "least": min(values)} if values else None
    return {"identical": not values, "psnr_db": spread, "no_psnr": None}


def _divergence(a: Run, b: Run, pairs: Sequence[tuple[Record, Record]], tolerance: float) -> dict[str, Any]:
    dumped = [
        (first["steps"], second["steps"]) for first, second in pairs if "steps" in first and "steps" in second
    ]
    try:
        steps = [_first_step(load_file(a.folder / x), load_file(b.folder / y), tolerance) for x, y in dumped]
    except (SafetensorError, TypeError) as error:
        raise BadInput(f"a step dump cannot be read: {error}") from None
    first = min((step for step in steps if step is not None), default=None)
    return {"step_dumps": len(dumped), "first_diverging_step": first}


def _first_step(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], tolerance: float) -> int | None:
    for step in range(max(len(ours), len(theirs))):
        x, y = ours.get(f"step_{step:03d}"), theirs.get(f"step_{step:03d}")
        if x is None or y is None or x.shape != y.shape:
            return step
        gap = float(np.abs(x.astype(np.float64) - y).max())
        if math.isnan(gap) or gap > tolerance * float(np.abs(x).max()):
            return step
    return None
