"""The service's scheduling policy on 64 simulated GPUs, against first come, first served.

    python -m benchmarks.simulation [--requests 40000] [--chart docs/simulation.svg]

Each GPU is one denoiser replica of Wan2.1-T2V-14B. A request's wait is its time in the system less its steps.
"""

import argparse
import heapq
import itertools
import json
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.simulation_chart import chart
from deployments.scheduling.policy import Policy, Run
from deployments.scheduling.ticket import Ticket, latent_volume

GPUS, LOAD, TENANTS = 64, 0.8, 8
FLOPS = 400e12  # assumed: 40% of an H100's dense bf16 peak
SWITCH_S = 0.2  # assumed: pausing one run and restoring another
MOVE_S = 0.02  # assumed: cancelling a waiting run and sending it again
MEAN_BURST = 20
LAYERS, WIDTH, FFN_WIDTH, PIXELS_PER_TOKEN = 40, 5120, 13824, 256


@dataclass(frozen=True)
class Kind:
    name: str
    share: float  # of the requests
    volume: int
    steps: int
    branches: int

    @property
    def step_s(self) -> float:
        tokens = self.volume / PIXELS_PER_TOKEN
        linear, attention = 2 * tokens * WIDTH * (6 * WIDTH + 2 * FFN_WIDTH), 4 * tokens**2 * WIDTH
        return self.branches * LAYERS * (linear + attention) / FLOPS


KINDS = [
    Kind("4-step image", 0.5, latent_volume(1280, 720, 1), 4, 1),
    Kind("50-step image", 0.2, latent_volume(1280, 720, 1), 50, 2),
    Kind("480p clip", 0.2, latent_volume(832, 480, 81), 50, 2),
    Kind("720p clip", 0.1, latent_volume(1280, 720, 81), 50, 2),
]
Request = tuple[Ticket, Kind]


def arrivals(count: int, mean_burst: float, chance: random.Random) -> list[Request]:
    """A Poisson stream of bursts. Each is one tenant's, and of one kind, as when a table is sent."""
    mean_s = sum(kind.share * kind.steps * kind.step_s for kind in KINDS)
    now = 0.0
    requests: list[Request] = []
    while len(requests) < count:
        now += chance.expovariate(1)
        [kind] = chance.choices(KINDS, [kind.share for kind in KINDS])
        tenant = str(chance.randrange(TENANTS))
        requests.append((Ticket(tenant, arrived=now), kind))
        while chance.random() > 1 / mean_burst:
            requests.append((Ticket(tenant, arrived=now), kind))
    scale = len(requests) * mean_s / (GPUS * LOAD) / now
    scale *= statistics.fmean(kind.steps * kind.step_s for _, kind in requests) / mean_s  # exactly LOAD
    return [(Ticket(ticket.tenant, arrived=ticket.arrived * scale), kind) for ticket, kind in requests]


def first_come_first_served(requests: Sequence[Request]) -> list[float]:
    """At its best: one queue for all GPUs, and no cost of dispatch."""
    free_at, waits = [0.0] * GPUS, []
    for ticket, kind in requests:
        start = max(ticket.arrived, heapq.heappop(free_at))
        heapq.heappush(free_at, start + kind.steps * kind.step_s)
        waits.append(start - ticket.arrived)
    return waits


class Cluster:
    """A `Policy` on each GPU. Serve's routing and the ingress's rebalancing are modelled around them."""

    def __init__(self, chance: random.Random) -> None:
        self._chance, self._now, self._moving = chance, 0.0, False
        self._policies: list[Policy[Run]] = [Policy() for _ in range(GPUS)]
        self._running: list[Run | None] = [None] * GPUS
        self._kinds: dict[Run, Kind] = {}
        self._waiting: dict[Run, int] = {}  # the GPU of each run that has not begun, oldest first
        self._waits: dict[Run, float] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def waits(self, requests: Sequence[Request]) -> list[float]:
        for ticket, kind in requests:
            self._kinds[run := Run(ticket, kind.steps, kind.volume * kind.branches)] = kind
            self._at(ticket.arrived, partial(self._route, run))
        while self._events:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
            if self._waiting and not self._moving and None in self._running:
                self._moving = True
                self._at(self._now + MOVE_S, self._move)
        return [self._waits[run] for run in self._kinds]

    def _at(self, moment: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), happen))

    def _route(self, run: Run) -> None:
        """To the shorter queue of two that are chosen at random, as Serve does."""
        gpu = min(self._chance.sample(range(GPUS), 2), key=lambda gpu: len(self._policies[gpu].runs))
        self._policies[gpu].add(run)
        self._waiting[run] = gpu
        if self._running[gpu] is None:
            self._next_step(gpu)

    def _move(self) -> None:
        self._moving = False
        if self._waiting:
            run = next(iter(self._waiting))
            self._policies[self._waiting[run]].remove(run)
            self._route(run)

    def _next_step(self, gpu: int) -> None:
        policy, before = self._policies[gpu], self._running[gpu]
        run = self._running[gpu] = policy.pick() if policy.runs else None
        if run:
            self._waiting.pop(run, None)
            switches = run is not before and (run.steps_done or before in policy.runs)
            seconds = self._kinds[run].step_s + (SWITCH_S if switches else 0)
            self._at(self._now + seconds, partial(self._end_step, gpu, run, seconds))

    def _end_step(self, gpu: int, run: Run, seconds: float) -> None:
        run.steps_done, run.step_s = run.steps_done + 1, seconds
        self._policies[gpu].charge(run, seconds)
        if run.steps_done == run.steps:
            self._policies[gpu].remove(run)
            self._waits[run] = max(0, self._now - run.ticket.arrived - run.steps * self._kinds[run].step_s)
        self._next_step(gpu)


def summary(requests: Sequence[Request], waits: Sequence[float]) -> dict[str, dict[str, float]]:
    groups = {
        kind.name: [w for (_, k), w in zip(requests, waits, strict=True) if k is kind] for kind in KINDS
    }
    return {
        name: {
            "mean": round(statistics.fmean(each), 1),
            "p95": round(statistics.quantiles(each, n=20)[-1], 1),
        }
        for name, each in (groups | {"all": list(waits)}).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    result = {}
    for name, burst in {"One at a time": 1, f"In bursts of {MEAN_BURST} on average": MEAN_BURST}.items():
        chance = random.Random(options.seed)
        requests = arrivals(options.requests, burst, chance)
        result[name] = {
            "first come, first served": summary(requests, first_come_first_served(requests)),
            "reelserve": summary(requests, Cluster(chance).waits(requests)),
        }
    print(json.dumps({"step_s": {kind.name: round(kind.step_s, 2) for kind in KINDS}, "wait_s": result}))
    if options.chart:
        options.chart.write_text(chart(result))


if __name__ == "__main__":
    main()
