"""Opens the writer of a clip's format."""

from pathlib import Path

from deployments.media.animation_writers import GifFile, WebpFile
from deployments.media.clip_formats import ClipFormat
from deployments.media.clip_writer import ClipFile
from deployments.media.provenance import Provenance
from deployments.media.video_writers import Mp4File, WebmFile


def open_clip(
    path: Path,
    format: ClipFormat,
    size: tuple[int, int],
    fps: float,
    tags: Provenance,
    sound: tuple[int, int] | None = None,
) -> ClipFile:
    """`sound` is the sample rate and the channels, 1 or 2. Unnamed scratch files go in `path`'s folder."""
    format.check(size, fps, 1)
    if sound and not format.has_sound:
        raise ValueError(f"a {format.name} cannot hold sound")
    crf = format.effective_crf
    if crf is None:
        return GifFile(path, size, fps, tags)
    if format.name == "webp":
        return WebpFile(path, size, fps, tags, crf)
    return (Mp4File if format.name == "mp4" else WebmFile)(path, size, fps, tags, crf, sound)
