"""Two one-thread ranks or decoders against one, on wan-slim: python -m benchmarks.parallel"""

import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.random_wan import SLIM_REQUEST, save_wan_slim
from benchmarks.serving import serving, timed
from reelserve.launch import Service

LAYOUTS = {"one": {}, "cfg": {"cfg_parallel": 2}, "sequence": {"sequence_parallel": 2, "vae_parallel": 2}}
COMPARED = [
    ("cfg_parallel", "cfg", "denoise"),
    ("sequence_parallel", "sequence", "denoise"),
    ("vae_parallel", "sequence", "vae_decode"),
]
ROUNDS = 5


def resting_cores(service: Service, seconds: float = 10) -> float:
    """The cores that the idle service uses. On two cores, two ranks must compete with that load."""
    before = {process: sum(process.cpu_times()[:2]) for process in service.processes()}
    time.sleep(seconds)
    return sum(sum(p.cpu_times()[:2]) - used for p, used in before.items() if p.is_running()) / seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        source = str(save_wan_slim(Path(name)))
        models = [{"source": source, "name": key, "threads": 1, **layout} for key, layout in LAYOUTS.items()]
        with serving(Path(name), models) as (service, client):
            _, *rounds = (
                {key: timed(client, **SLIM_REQUEST, model=key, seed=seed)[1]["stage_ms"] for key in LAYOUTS}
                for seed in range(ROUNDS + 1)
            )
            print(f"At rest the service's processes use {resting_cores(service):.2f} of a core")
    for setting, model, stage in COMPARED:
        ratios = [each["one"][stage] / each[model][stage] for each in rounds]
        print(f"{setting}: 2  {stage} {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
