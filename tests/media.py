"""Reads an MP4 as a player would."""

import io

import av
import numpy as np


def open_mp4(data):
    return av.open(io.BytesIO(data))


def frames_of(data):
    with open_mp4(data) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def track_seconds(data):
    with open_mp4(data) as file:
        return {stream.type: float(stream.duration * stream.time_base) for stream in file.streams}
