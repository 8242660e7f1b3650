"""The sample inputs, ways to make more, and how a decoded picture is compared with them."""

import io
import json
import struct
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageSequence

from deployments.media.clip_files import open_clip
from deployments.media.clip_formats import ClipFormat
from deployments.media.provenance import Provenance

INPUTS = Path(__file__).parents[2] / "data" / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_text())
FILES = EXPECTED["files"]
REFERENCE = FILES["reference.png"]
PIXELS = np.asarray(Image.open(INPUTS / "reference.png").convert("RGB"))


def named(kind, outcome):
    return [name for name, case in FILES.items() if (case["send_as"], case["expect"]) == (kind, outcome)]


def read(name):
    return (INPUTS / name).read_bytes()


def quadrants(picture):
    pixels = np.asarray(picture)
    height, width, _ = pixels.shape
    return np.array([pixels[height * y // 4, width * x // 4] for y in (1, 3) for x in (1, 3)], dtype=int)


def assert_shows(picture, case):
    assert np.asarray(picture).shape == (case["height"], case["width"], 3)
    wanted = list(case["quadrants"].values())
    np.testing.assert_allclose(quadrants(picture), wanted, atol=EXPECTED["colour_tolerance"])


def cause(name):
    return "(?i)" + "|".join(FILES[name]["message_has_one_of"])


def encode(frames, kind="mp4", codec="libx264", options=None, rate=10, setup=lambda stream: None, **colour):
    file = io.BytesIO()
    with av.open(file, "w", kind, options=options) as container:
        stream = container.add_stream(codec, Fraction(rate))
        stream.height, stream.width, _ = frames[0].shape
        setup(stream)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), _layout(pixels))
            container.mux(stream.encode(frame.reformat(format=stream.pix_fmt or "yuv420p", **colour)))
        container.mux(stream.encode())
    return file.getvalue()


def ramp(count):
    """Frame i has the grey level 5i, and a corner of noise to give it weight."""
    frames = [np.full((64, 64, 3), 5 * i, np.uint8) for i in range(count)]
    for i, frame in enumerate(frames):
        frame[:16] = np.random.default_rng(i).integers(0, 256, (16, 64, 3))
    return frames


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def _layout(pixels):
    return "rgb48le" if pixels.dtype == np.uint16 else "rgba" if pixels.shape[2] == 4 else "rgb24"


def with_chunks(png, **chunks):
    """The PNG with these chunks after its header."""
    added = b""
    for kind, body in chunks.items():
        chunk = kind.encode() + body
        added += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png[:33] + added + png[33:]


def with_property(data, kind, body):
    """The AVIF or HEIF file with an essential property added to its first item, before any rotation."""
    file = bytearray(data)

    def grow(name, amount):
        at = file.index(name) - 4
        file[at : at + 4] = (int.from_bytes(file[at : at + 4]) + amount).to_bytes(4)

    box = struct.pack(">I4s", 8 + len(body), kind) + body
    at = file.index(b"ipco") - 4
    end, at, kinds = at + int.from_bytes(file[at : at + 4]), at + 8, []
    while at < end:
        kinds.append(bytes(file[at + 4 : at + 8]))
        at += int.from_bytes(file[at : at + 4])
    at = file.index(b"ipma") + 14
    listed = [kinds[(index & 127) - 1] for index in file[at + 1 : at + 1 + file[at]]]
    file[at] += 1
    file.insert(at + 1 + sum(name not in (b"irot", b"imir") for name in listed), 128 + len(kinds) + 1)
    file[end:end] = box
    for name, amount in {b"ipma": 1, b"ipco": len(box), b"iprp": len(box) + 1, b"meta": len(box) + 1}.items():
        grow(name, amount)
    at = file.index(b"iloc") + 8  # the pixels have moved, so move each item's offset
    has_base, at, items = file[at + 1] >> 4, at + 4, file[at + 3]
    for _ in range(items):
        offset = at + (4 if has_base else 6)
        file[offset : offset + 4] = (int.from_bytes(file[offset : offset + 4]) + len(box) + 1).to_bytes(4)
        at += 18 if has_base else 14
    return bytes(file)


def tone(hertz, seconds, rate, channels=1):
    """The samples and their rate."""
    wave = np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate).astype(np.float32) / 2
    return np.stack([wave] * channels), rate


def write_clip(folder, name, frames, fps=10, size=None, crf=None, sound=None, tags=None):
    size, track = size or frames[0].shape[1::-1], sound and (sound[1], len(sound[0]))
    clip = open_clip(folder / "clip", ClipFormat(name, crf), size, fps, tags or Provenance("demo"), track)
    if sound:
        clip.add_sound(*sound)
    clip.add_frames(np.asarray(frames))
    clip.finish()
    return clip.path.read_bytes()


def played(data, name):
    """A clip's frames and seconds, read without our loader."""
    if name in ("gif", "webp"):
        shown = [
            (np.asarray(frame.convert("RGB")), frame.info["duration"])
            for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))
        ]
        return np.stack([pixels for pixels, _ in shown]), sum(ms for _, ms in shown) / 1000
    with av.open(io.BytesIO(data)) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        return frames, file.duration / av.time_base
