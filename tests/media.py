"""Reads an MP4 as a player would, and makes a plain picture."""

import base64
import io

import av
import numpy as np
from PIL import Image


def open_mp4(data):
    return av.open(io.BytesIO(data))


def frames_of(data):
    with open_mp4(data) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def track_seconds(data):
    with open_mp4(data) as file:
        return {stream.type: float(stream.duration * stream.time_base) for stream in file.streams}


def png(width, height):
    file = io.BytesIO()
    Image.new("RGB", (width, height), "teal").save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
