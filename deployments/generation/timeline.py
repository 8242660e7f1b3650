"""What each request is doing and has done, for a job's `phase` and for `GET /v1/activity`."""

import contextlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from deployments.generation.progress import Phase

MAX_RECENT = 32  # finished requests kept for each tenant
MAX_SPANS = 256  # of one request; a clip that is paused again and again loses its oldest


@dataclass
class PhaseSpan:
    seed: int
    phase: Phase
    start: float
    end: float | None = None


@dataclass(eq=False)
class Timeline:
    """One clip or image. It has a run for each seed, so several with `best_of`."""

    tenant: str
    model: str
    kind: str  # "clip" or "image"
    job: str | None = None
    on_change: Callable[["Timeline"], None] = lambda _: None
    spans: deque[PhaseSpan] = field(default_factory=lambda: deque(maxlen=MAX_SPANS))
    current: dict[int, PhaseSpan] = field(default_factory=dict)  # by seed
    revised_prompt: str | None = None
    scores: dict[int, float] = field(default_factory=dict)  # by seed
    closed: bool = False

    def enter(self, seed: int, phase: Phase) -> None:
        if self.closed:  # a cancelled image's batch goes on for the others
            return
        before = self.current[seed].phase if seed in self.current else None
        if phase == "queue" and before in ("denoise", "paused"):
            phase = "paused"
        if phase != before:
            self._leave(seed)
            self.current[seed] = PhaseSpan(seed, phase, time.time())
            self.spans.append(self.current[seed])
            self.on_change(self)

    def scored(self, seed: int, score: float) -> None:
        self.scores[seed] = score
        self._leave(seed)
        self.on_change(self)

    def close(self) -> None:
        self.closed = True
        for seed in list(self.current):
            self._leave(seed)
        self.on_change(self)
        self.on_change = lambda _: None  # or the history would keep the job in memory

    def _leave(self, seed: int) -> None:
        if span := self.current.pop(seed, None):
            span.end = time.time()


class Activity:
    """The timelines of one ingress replica. They are only in its memory."""

    def __init__(self) -> None:
        self._unfinished: list[Timeline] = []
        self._finished: dict[str, deque[Timeline]] = defaultdict(lambda: deque(maxlen=MAX_RECENT))
        self.peak_memory_mb: dict[str, dict[str, float]] = {}  # by model and stage, in its latest run

    @contextlib.contextmanager
    def tracking(self, timeline: Timeline) -> Iterator[None]:
        self._unfinished.append(timeline)
        try:
            yield
        finally:
            timeline.close()
            self._unfinished.remove(timeline)
            self._finished[timeline.tenant].append(timeline)

    def of(self, tenant: str) -> Sequence[Timeline]:
        """Oldest first."""
        own = [*self._finished[tenant], *(each for each in self._unfinished if each.tenant == tenant)]
        return sorted((each for each in own if each.spans), key=lambda each: each.spans[0].start)

    def runs_by_phase(self, model: str | None = None) -> Counter[Phase]:
        """Of all tenants."""
        timelines = (each for each in self._unfinished if model in (None, each.model))
        return Counter(span.phase for each in timelines for span in each.current.values())
