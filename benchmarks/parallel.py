"""Two one-thread ranks against one, on wan-slim.

python -m benchmarks.parallel             the ranks alone, without Ray, at 1,280 tokens
python -m benchmarks.parallel --service   through the service, with its VAE decoders too
"""

import argparse
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median
from typing import Any

import torch.distributed as dist

from benchmarks.random_wan import SLIM_REQUEST, save_wan_slim
from benchmarks.serving import serving, timed
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import build_mesh, join
from reelserve.launch import Service

ROUNDS = 5
LAYOUTS = {
    "cfg_parallel: 2": ParallelLayout(cfg=2),
    "sequence_parallel: 2": ParallelLayout(sequence=2),
    "ring_parallel: 2": ParallelLayout(ring=2),
    "tensor_parallel: 2": ParallelLayout(tensor=2),
    "sequence_parallel: 2, shard_weights": ParallelLayout(sequence=2, shard_weights=True),
}
# 16 x 16 tokens in each of five latent frames. The first step is a warm-up.
CHANGES: dict[str, Any] = {"width": 256, "height": 256, "steps": ROUNDS + 1}
SERVED = {
    "one": {},
    "cfg": {"cfg_parallel": 2},
    "sequence": {"sequence_parallel": 2, "vae_parallel": 2},
    "ring": {"ring_parallel": 2},
}
COMPARED = [
    ("cfg_parallel", "cfg", "denoise"),
    ("sequence_parallel", "sequence", "denoise"),
    ("ring_parallel", "ring", "denoise"),
    ("vae_parallel", "sequence", "vae_decode"),
]


def report(label: str, ratios: Sequence[float]) -> None:
    print(f"{label}  {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def step_seconds(engine: DenoiseEngine | None) -> float:
    """Until both ranks have finished. One without an engine sleeps in the barrier."""
    dist.barrier()
    start = time.perf_counter()
    if engine:
        engine.step()
    dist.barrier()
    return time.perf_counter() - start


def run_rank(rank: int, source: str, address: tuple[str, int], listener: socket.socket | None) -> None:
    """The layouts take a step each in turn, so that a change in the machine's speed affects them all."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    join(rank, ParallelLayout(cfg=2), "cpu", address, listener)
    family, options = find_family(Checkpoint.open(source)), LoadOptions(threads=1)
    specs = [family.card.default_spec(**SLIM_REQUEST | CHANGES)]
    text = TextEngine(family, options).encode(specs)
    alone = DenoiseEngine(family, options) if rank == 0 else None
    engines = [alone, *(DenoiseEngine(family, options, build_mesh(each)) for each in LAYOUTS.values())]
    for engine in filter(None, engines):
        engine.start(specs, text, None)
    _, *rounds = ([step_seconds(engine) for engine in engines] for _ in range(ROUNDS + 1))
    if rank == 0:
        print(f"One rank takes {median(each[0] for each in rounds):.2f} s a step")
        for index, label in enumerate(LAYOUTS, start=1):
            report(label, [each[0] / each[index] for each in rounds])
    dist.destroy_process_group()


def without_ray(source: str) -> None:
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [(rank, source, listener.getsockname(), None if rank else listener) for rank in range(2)]
        ranks = [context.Process(target=run_rank, args=each, daemon=True) for each in arguments]
        for rank in ranks:
            rank.start()
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        wait(running)
        if any(rank.exitcode for rank in ranks):  # the other would wait for it in a collective
            raise SystemExit("a rank failed")


def resting_cores(service: Service, seconds: float = 10) -> float:
    """The cores that the idle service uses. On two cores, two ranks must compete with that load."""
    before = {process: sum(process.cpu_times()[:2]) for process in service.processes()}
    time.sleep(seconds)
    return sum(sum(p.cpu_times()[:2]) - used for p, used in before.items() if p.is_running()) / seconds


def through_the_service(source: str, folder: Path) -> None:
    models = [{"source": source, "name": key, "threads": 1, **layout} for key, layout in SERVED.items()]
    with serving(folder, models) as (service, client):
        _, *rounds = (
            {key: timed(client, **SLIM_REQUEST, model=key, seed=seed)[1]["stage_ms"] for key in SERVED}
            for seed in range(ROUNDS + 1)
        )
        print(f"At rest the service's processes use {resting_cores(service):.2f} of a core")
    for setting, model, stage in COMPARED:
        report(f"{setting}: 2  {stage}", [each["one"][stage] / each[model][stage] for each in rounds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--service", action="store_true")
    service = parser.parse_args().service
    with tempfile.TemporaryDirectory() as name:
        source = str(save_wan_slim(Path(name)))
        if service:
            through_the_service(source, Path(name))
        else:
            without_ray(source)


if __name__ == "__main__":
    main()
