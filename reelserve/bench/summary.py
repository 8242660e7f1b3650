"""The figures of a run. An invalid run has none."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reelserve.bench.checks import Record
from reelserve.bench.folder import Run

NOT_QUALITY = "Timing proves nothing about quality: look at the outputs."
OUTSIDE = "outside stages"
FEWEST_ROUNDS = 5  # with fewer, even the least and the greatest time span under 90% confidence


def median_with_interval(values: Sequence[float]) -> dict[str, float | None]:
    """The 95% percentile bootstrap, seeded so that a run always gives the same figures."""
    low = high = None
    if len(values) > 1:
        medians = np.median(np.random.default_rng(0).choice(values, (2000, len(values))), axis=1)
        low, high = map(float, np.percentile(medians, (2.5, 97.5)))
    return {"median": float(np.median(values)), "low": low, "high": high}


def round_means(run: Run, fixture: str) -> list[float]:
    """A fixture's latency in each round. Its copies ran together, so they count as one measurement."""
    rounds: dict[int, list[float]] = {}
    for record in run.timed:
        if record["fixture"] == fixture:
            rounds.setdefault(record["round"], []).append(record["seconds"])
    return [float(np.mean(seconds)) for seconds in rounds.values()]


def caveats(run: Run) -> list[str]:
    """Why a valid run is unfit for claims."""
    reasons = {
        "the seed is fixed, so a cache of outputs would go unseen": run.workload.seed_policy == "fixed",
        "the server sends no `effective`, so its steps and settings are unverified": run.server is None,
        "the times include making step dumps": run.workload.step_dumps,
        f"it has fewer than {FEWEST_ROUNDS} rounds": len(run.rounds) < FEWEST_ROUNDS,
    }
    return [reason for reason, applies in reasons.items() if applies]


def summarise(run: Run) -> dict[str, Any]:
    workload, faults = run.workload, run.faults
    summary: dict[str, Any] = {
        "valid": not faults,
        "faults": faults,
        "lossy": any(fixture.lossy for fixture in workload.fixtures),
        "fit_for_claims": not faults and not caveats(run),
        "caveats": [] if faults else caveats(run),
        "workload_sha256": workload.sha256,
        "seed_policy": workload.seed_policy,
        "seed": workload.seed,
        "rounds": len(run.rounds),
        "concurrency": workload.concurrency,
        "server": run.server,
        "warnings": list(dict.fromkeys(f"{r['fixture']}: {w}" for r in run.timed for w in r["warnings"])),
        "notice": NOT_QUALITY,
    }
    if faults:
        return summary
    per_round = workload.copies * len(workload.fixtures)
    each = median_with_interval([round_["seconds"] / per_round for round_ in run.rounds])
    latencies = [record["seconds"] for record in run.timed]
    by_fixture: dict[str, list[Record]] = {}
    for record in run.timed:
        by_fixture.setdefault(record["fixture"], []).append(record)
    return summary | {
        "requests": len(latencies),
        "seconds_per_output": each,
        "outputs_per_hour": 3600 / (each["median"] or 1),
        "latency_s": {f"p{q}": float(np.percentile(latencies, q)) for q in (50, 95, 99)}
        | {"max": max(latencies)},
        "stage_ms": _stages(run.timed),
        "fixtures": {
            name: {"seconds": median_with_interval(round_means(run, name)), "stage_ms": _stages(records)}
            for name, records in by_fixture.items()
        },
    }


def _stages(records: Sequence[Record]) -> dict[str, float]:
    """Mean stage times, which add up. The server reports them; only the remainder is measured here."""
    names = dict.fromkeys(name for record in records for name in record["stage_ms"])
    means = {name: float(np.mean([record["stage_ms"].get(name, 0) for record in records])) for name in names}
    total = 1000 * float(np.mean([record["seconds"] for record in records]))
    return means | {OUTSIDE: total - sum(means.values())} if means else {}
