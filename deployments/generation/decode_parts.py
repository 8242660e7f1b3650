"""Joins the streams of VAE replicas that each decode a part of one clip."""

from collections.abc import AsyncIterator, Sequence
from functools import reduce
from operator import or_

import numpy as np

from models.wire import Frames, Sound

Chunks = AsyncIterator[Sound | Frames]


async def join_parts(streams: Sequence[Chunks], axis: str | None) -> Chunks:
    """The streams are already running, and Ray keeps what they send until it is read."""
    if axis != "width" or len(streams) == 1:
        for stream in streams:
            async for chunk in stream:
                yield chunk
        return
    waiting: list[np.ndarray | None] = [None] * len(streams)
    async for chunk in streams[0]:
        if isinstance(chunk, Sound):
            yield chunk
            continue
        strips, traces, count = [chunk.pixels], [chunk.trace], chunk.pixels.shape[1]
        for index in range(1, len(streams)):
            # A replica that fell back to tiles sends other runs of frames than the first.
            while (held := waiting[index]) is None or held.shape[1] < count:
                more = await anext(streams[index])
                assert isinstance(more, Frames)
                waiting[index] = more.pixels if held is None else np.concatenate([held, more.pixels], axis=1)
                traces.append(more.trace)
            strips.append(held[:, :count])
            waiting[index] = held[:, count:]
        yield Frames(np.concatenate(strips, axis=3), reduce(or_, traces), chunk.warnings)
    for stream in streams[1:]:
        await anext(stream, None)  # lets the call end, instead of being cancelled
