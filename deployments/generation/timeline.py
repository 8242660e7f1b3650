"""Stage timings that never count a moment twice."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from math import floor

from models.wire import Span


def stage_ms(spans: Iterable[Span], start: float, end: float) -> dict[str, float]:
    """Divides the time from `start` to `end` among the stages.

    Stages that overlap share that time equally. Time in no stage, which is waiting for a replica and the
    hop to it, is `queue`. Spans are clipped, so the sum holds even if another node's clock is off.
    """
    edges = [(start, 0, "queue"), (end, 0, "queue")]
    seconds = {"queue": 0.0}
    for span in sorted(spans, key=lambda span: span.start):
        seconds.setdefault(span.stage, 0.0)
        edges += [
            (min(max(t, start), end), step, span.stage) for t, step in ((span.start, 1), (span.end, -1))
        ]
    running: dict[str, int] = defaultdict(int)
    for (moment, step, stage), (following, _, _) in pairwise(sorted(edges)):
        running[stage] += step
        active = [name for name, count in running.items() if count > 0] or ["queue"]
        for name in active:
            seconds[name] += (following - moment) / len(active)
    return {name: floor(total * 1e6) / 1000 for name, total in seconds.items()}
