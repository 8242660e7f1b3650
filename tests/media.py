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


def encoded(picture, image_format="PNG"):
    picture.save(file := io.BytesIO(), image_format)
    return file.getvalue()


def inline(data):
    return base64.b64encode(data).decode()


def video_file(frames, fps=8, tone_hz=None):
    """A lossless MOV of uint8 frames. With `tone_hz` it has that sound throughout."""
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        video = container.add_stream(
            "png", fps, width=frames.shape[2], height=frames.shape[1], pix_fmt="rgb24"
        )
        if tone_hz:
            audio = container.add_stream("pcm_f32le", 16_000, layout="mono")
            times = np.arange(round(len(frames) / fps * 16_000), dtype=np.float32) / 16_000
            sound = av.AudioFrame.from_ndarray(np.sin(2 * np.pi * tone_hz * times)[None] / 2, "flt", "mono")
            sound.sample_rate, sound.pts = 16_000, 0
            container.mux([*audio.encode(sound), *audio.encode(None)])
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(video.encode(None))
    return file.getvalue()


def sound_of(data):
    """The first channel, and its rate."""
    with open_mp4(data) as file:
        blocks = [frame.to_ndarray()[0] for frame in file.decode(audio=0)]
        return np.concatenate(blocks), file.streams.audio[0].rate


def psnr_db(frames, others):
    return 10 * np.log10(255**2 / max(((frames.astype(float) - others) ** 2).mean(), 1e-9))
