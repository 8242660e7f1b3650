"""The stand-in's settings and counters."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

CUDA, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
_NOT_CALLERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent))


@dataclass(eq=False)
class Device:
    """What `standin_gpu` yields. Sizes are in bytes, and a test may assign to any field."""

    capability: tuple[int, int]
    memory: int
    limit: float  # an allocation that takes `live` past this raises torch.OutOfMemoryError
    hollow_above: float = float("inf")  # new device tensors with more elements than this get no bytes

    live: int = 0
    peak: int = 0
    flops: int = 0
    h2d: int = 0
    d2h: int = 0
    blocking_h2d: int = 0  # the part of h2d that came from unpinned memory, or without non_blocking
    h2d_by_stream: Counter = field(default_factory=Counter)  # by `stream_id`; the default stream is 0
    syncs: Counter = field(default_factory=Counter)  # times the host waited, by "reason folder/file.py:line"
    emptied_at: list[int] = field(default_factory=list)  # `live` at each call of empty_cache()
    pinned_ranges: dict[int, int] = field(default_factory=dict)  # address -> size
    captured: list | None = None  # the operators of the CUDA graph that is being recorded

    @property
    def pinned(self):
        return sum(list(self.pinned_ranges.values()))

    def reset(self):
        """Start counting afresh, for example after loading."""
        self.peak = self.live
        self.flops = self.h2d = self.d2h = self.blocking_h2d = 0
        for record in (self.h2d_by_stream, self.syncs, self.emptied_at):
            record.clear()

    def count_sync(self, reason):
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
            frame = frame.f_back
        self.syncs[f"{reason} {'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"] += 1


device: Device | None = None  # set while a `standin_gpu` block runs
