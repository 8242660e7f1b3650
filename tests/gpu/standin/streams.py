"""Streams and events. Work runs at once, but an order that CUDA would not guarantee is refused.

Each stream numbers its operators, and keeps a vector clock: for every stream, the last operator that it is
known to come after. The host has one too, since whatever it has waited for comes before all later work.
"""

import contextlib
import itertools
import threading
import time

from tests.gpu.standin import state
from tests.gpu.standin.state import CUDA

_ids = itertools.count()
_host_clock = {}


class StreamRace(AssertionError):
    """On a GPU this would be silently wrong some of the time. No `except RuntimeError` hides it."""


def _merge(clock, other):
    for stream_id, tick in other.copy().items():
        clock[stream_id] = max(clock.get(stream_id, 0), tick)


class Stream:
    device, device_index = CUDA, 0

    def __init__(self, device=None, priority=0):
        self.stream_id = self.cuda_stream = next(_ids)
        self.clock = {self.stream_id: 0}
        self.freed_in_use = {}  # when other streams last used blocks that are back in this stream's pool
        self._entered = []
        _streams.append(self)

    def follows(self, stream_id, tick):
        return max(self.clock.get(stream_id, 0), _host_clock.get(stream_id, 0)) >= tick

    def use(self, tensor, writes):
        """Notes that this stream's current operator reads or writes a device tensor."""
        if size := tensor.nbytes:
            width = tensor.itemsize
            if not tensor.is_contiguous():
                last = sum([(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)])
                size = (last + 1) * width
            start = tensor.storage_offset() * width
            if (block := tensor.untyped_storage().block) is None:
                raise AssertionError("This tensor's storage has been resized to 0.")
            block.use(self, start, start + size, writes)

    def wait_stream(self, other):
        _merge(self.clock, other.clock)

    def wait_event(self, event):
        _merge(self.clock, event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        _merge(_host_clock, self.clock)
        return True

    def synchronize(self, reason="stream"):
        state.device.count_sync(reason)
        self.query()

    def __enter__(self):
        self._entered.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *error):
        set_stream(self._entered.pop())


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self._recorded_at = {}, None

    def record(self, stream=None):
        self.clock, self._recorded_at = (stream or current_stream()).clock.copy(), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        _merge(_host_clock, self.clock)
        return True

    def synchronize(self):
        state.device.count_sync("event")
        self.query()

    def elapsed_time(self, end):
        return (end._recorded_at - self._recorded_at) * 1000


_streams = []
_default = Stream()


class _Thread(threading.local):
    stream = _default


_thread = _Thread()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return _thread.stream


def set_stream(stream):
    _thread.stream = stream


def stream(chosen):
    return contextlib.nullcontext() if chosen is None else chosen


def synchronize(device=None):
    state.device.count_sync("synchronize")
    for each in _streams:
        each.query()


def forget():
    del _streams[1:]
    _default.freed_in_use.clear()
    set_stream(_default)


class Block:
    """One allocation, and when each stream last read or wrote each part of it."""

    def __init__(self):
        self.owner = current_stream()
        self.recorded = {self.owner.stream_id}
        self.uses = {}
        pending, self.owner.freed_in_use = self.owner.freed_in_use, {}
        if pending and not all(self.owner.follows(*use) for use in pending.items()):
            raise StreamRace(
                "This allocation may reuse a freed tensor that another stream is still using. "
                "Call record_stream() on that tensor, or make this stream wait for the other."
            )

    def use(self, now, start, end, writes):
        if len(_streams) > 1:
            for (stream_id, first, last, wrote), tick in self.uses.copy().items():
                if (wrote or writes) and first < end and start < last and not now.follows(stream_id, tick):
                    raise StreamRace(
                        f"Stream {now.stream_id} {'writes' if writes else 'reads'} a tensor that stream "
                        f"{stream_id} may still be {'writing' if wrote else 'reading'}. Wait for that stream."
                    )
        self.uses[now.stream_id, start, end, writes] = now.clock[now.stream_id]

    def free(self):
        """torch's allocator hands a freed block straight back to the stream that allocated it."""
        # The collector may free a tensor long after its test. The streams of that test no longer count.
        others = {each.stream_id for each in _streams} - self.recorded
        for (stream_id, _, _, _), tick in self.uses.items():
            if stream_id in others:
                _merge(self.owner.freed_in_use, {stream_id: tick})


def begin_operator():
    now = current_stream()
    now.clock[now.stream_id] += 1
    return now
