"""Joins the streams of VAE replicas that each decode a part of one clip."""

from collections.abc import AsyncIterator, Sequence
from functools import reduce
from operator import or_

import numpy as np

from models.wire import Frames, Sound

Chunks = AsyncIterator[Sound | Frames]


async def join_parts(streams: Sequence[Chunks], axis: str | None) -> Chunks:
    """Parts along `axis` "width" are joined side by side; other parts follow each other in time.

    All streams are already running, and Ray buffers their chunks until they are read.
    """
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
            # A replica that fell back to tiles may send its frames in chunks of another length.
            while (buffered := waiting[index]) is None or buffered.shape[1] < count:
                more = await anext(streams[index])
                assert isinstance(more, Frames)
                waiting[index] = (
                    more.pixels if buffered is None else np.concatenate([buffered, more.pixels], axis=1)
                )
                traces.append(more.trace)
            strips.append(buffered[:, :count])
            waiting[index] = buffered[:, count:]
        yield Frames(np.concatenate(strips, axis=3), reduce(or_, traces), chunk.warnings)
    for stream in streams[1:]:
        await anext(stream, None)  # lets the call end, instead of being cancelled
