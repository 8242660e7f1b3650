"""Gathers a clip's sound on the disk, at one sample rate and channel count, until it is encoded."""

import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

LAYOUTS = {1: "mono", 2: "stereo"}
# Mixing surround down to stereo adds channels together, which would clip.
DOWNMIX = {"rematrix_maxval": "1"}

_CHUNK_SAMPLES = 1 << 14
_SAMPLE_BYTES = 4


class SoundTrack:
    def __init__(self, folder: Path, rate: int, channels: int) -> None:
        if rate < 1 or channels not in LAYOUTS:
            raise ValueError(f"sound needs a positive rate and 1 or 2 channels, not {rate} and {channels}")
        self.rate, self.channels, self.layout = rate, channels, LAYOUTS[channels]
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._resampler: av.AudioResampler | None = None
        self._input = rate, channels  # what the resampler was made for

    def add(self, samples: np.ndarray, rate: int) -> None:
        # One resampler serves all the calls at a rate, since a new one would click where they meet.
        if (rate, len(samples)) != self._input:
            self._drain()
            self._input = rate, len(samples)
        for start in range(0, samples.shape[1], _CHUNK_SAMPLES):
            chunk = np.nan_to_num(samples[:, start : start + _CHUNK_SAMPLES], posinf=1, neginf=-1)
            if len(chunk) == 1:  # FFmpeg would make it 3 dB quieter
                chunk = chunk.repeat(self.channels, axis=0)
            self._resampler = self._resampler or av.AudioResampler(
                "flt", self.layout, self.rate, options=DOWNMIX
            )
            self._write(self._resampler.resample(_frame(chunk, rate)))

    def pad(self, seconds: Fraction) -> None:
        size = round(seconds * self.rate) * self.channels * _SAMPLE_BYTES
        if size > self._file.tell():
            self._drain()
        if size > self._file.tell():
            self._file.truncate(size)  # which fills it with zeros
            self._file.seek(size)

    def read(self, seconds: Fraction) -> Iterator[av.AudioFrame]:
        """Exactly this much, from the start. Nothing can be added afterwards."""
        self._drain()
        self.pad(seconds)
        self._file.seek(0)
        length = round(seconds * self.rate)
        for start in range(0, length, _CHUNK_SAMPLES):
            data = self._file.read(min(_CHUNK_SAMPLES, length - start) * self.channels * _SAMPLE_BYTES)
            frame = _frame(np.frombuffer(data, np.float32).reshape(-1, self.channels).T, self.rate)
            frame.pts, frame.time_base = start, Fraction(1, self.rate)
            yield frame

    def close(self) -> None:
        self._file.close()

    def _drain(self) -> None:
        resampler, self._resampler = self._resampler, None
        if resampler:
            self._write(resampler.resample(None))

    def _write(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            self._file.write(frame.to_ndarray().tobytes())


def _frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    interleaved = np.array(samples.T, np.float32, order="C").reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, "flt", LAYOUTS.get(len(samples), f"{len(samples)}c"))
    frame.sample_rate = rate
    return frame
