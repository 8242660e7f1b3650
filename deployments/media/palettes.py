"""Dithers each frame of a GIF to 256 colours of its own.

FFmpeg picks colours by how much they differ. Pillow picks them by how common they are, which loses small
things, such as a red ball under a wide sky.
"""

import math
from fractions import Fraction

import av
import numpy as np
from PIL import Image

_SAMPLE_PIXELS = 1 << 17  # counting takes memory for each colour, and a sample finds much the same palette


class Ditherer:
    """One serves all the frames of a clip, because only the garbage collector frees a filter graph."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._step = math.ceil(math.sqrt(size[0] * size[1] / _SAMPLE_PIXELS))
        self._frames = 0
        self._graph = graph = av.filter.Graph()
        graph.threads = 1
        self._whole, self._sample = (
            graph.add("buffer", f"video_size={width}x{height}:pix_fmt=rgb24:time_base=1:pixel_aspect=1")
            for width, height in (size, [math.ceil(side / self._step) for side in size])
        )
        choose = graph.add("palettegen", "stats_mode=single:reserve_transparent=0")
        dither = graph.add("paletteuse", "new=1:dither=sierra2_4a")
        self._sink = graph.add("buffersink")
        self._sample.link_to(choose)
        self._whole.link_to(dither, 0, 0)
        choose.link_to(dither, 0, 1)
        dither.link_to(self._sink)
        graph.configure()

    def dither(self, picture: Image.Image) -> Image.Image:
        """From mode RGB to mode P."""
        rgb = np.asarray(picture)
        for source, pixels in ((self._whole, rgb), (self._sample, rgb[:: self._step, :: self._step])):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = self._frames, Fraction(1)
            source.push(frame)
        self._frames += 1
        dithered = self._sink.pull()
        assert isinstance(dithered, av.VideoFrame)
        indices, argb = dithered.to_ndarray()
        result = Image.fromarray(indices)
        result.putpalette(argb[:, 1:].tobytes())
        return result
