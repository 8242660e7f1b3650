import asyncio

import numpy as np
import pytest

from deployments.generation.decode_parts import join_parts
from models.wire import Frames, Trace

CLIP = np.arange(9 * 2 * 6 * 3, dtype=np.uint8).reshape(1, 9, 2, 6, 3)


async def stream(pixels, cuts):
    for chunk in np.split(pixels, cuts, axis=1):
        yield Frames(chunk, Trace())


@pytest.mark.parametrize(
    ("axis", "parts"),
    [
        ("time", [(CLIP[:, :5], [1]), (CLIP[:, 5:], [])]),
        ("width", [(CLIP[:, :, :, :2], [1, 5]), (CLIP[:, :, :, 2:3], []), (CLIP[:, :, :, 3:], [2, 3, 4])]),
    ],
)
def test_parts_join_however_they_are_chunked(axis, parts):
    async def main():
        return [chunk.pixels async for chunk in join_parts([stream(*part) for part in parts], axis)]

    assert np.array_equal(np.concatenate(asyncio.run(main()), axis=1), CLIP)
