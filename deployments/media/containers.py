"""Opens a video file with FFmpeg, picks its video stream, and turns FFmpeg's failures into refusals."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import av
from av.container import InputContainer
from av.stream import Disposition

from deployments.media import formats
from deployments.media.media_file import MediaFile, head, mapped, open_file, tail
from deployments.media.timeline import MAX_FRAME_PIXELS, TRUNCATED
from models.errors import Refused

# An allowlist, because FFmpeg also opens playlists, which name other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng,ivf,yuv4mpegpipe"
_AUDIO_FORMATS = "mp3,wav,flac,aac"  # opened only so that the error can say "no video stream"
_CODEC_ADVICE = "send H.264, HEVC, VP9 or AV1"

DECODER_OPTIONS = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}


@contextmanager
def open_stream(source: MediaFile) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with open_file(source) as file, _open_stream(source, file) as opened:
        yield opened


@contextmanager
def _open_stream(source: MediaFile, file: IO[bytes]) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    start = head(source)
    if start.startswith(b"GIF8") and not tail(source).rstrip(b"\0").endswith(b";"):
        raise Refused(f"{TRUNCATED}: the GIF has no end mark")  # FFmpeg would just stop at the cut
    options = {
        "format_whitelist": f"{_CONTAINERS},{_AUDIO_FORMATS}",
        "protocol_whitelist": "none",
        "merge_pmt_versions": "1",  # joined transport streams may number their video differently
        **DECODER_OPTIONS,  # opening a file may decode a frame
    }
    try:
        container = av.open(file, "r", options=options, metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Refused(_why_unreadable(start, error)) from None
    with container:
        streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        if not streams:
            raise Refused("the file has no video stream")
        # An AVIF or HEIF sequence also has a still picture, as a stream of one frame.
        stream = min(streams, key=lambda s: (s.frames == 1, not s.disposition & Disposition.default))
        if stream.codec_context is None:
            with mapped(source) as data:
                tag = formats.codec_tag(data) or "unknown"
            raise Refused(f"the video's codec ({tag}) is unsupported; {_CODEC_ADVICE}")
        stream.codec_context.options = dict(DECODER_OPTIONS)
        try:
            yield container, stream
        except (av.FFmpegError, OSError) as error:
            if not _is_unsupported(error):
                raise Refused(f"{TRUNCATED}: {error.strerror}") from None
            codec = stream.codec_context
            form = ", ".join(filter(None, [codec.codec.canonical_name, codec.profile, codec.pix_fmt]))
            raise Refused(
                f"this kind of video ({form}) is unsupported; {_CODEC_ADVICE} in 4:2:0 YCbCr"
            ) from None


def _is_unsupported(error: Exception) -> bool:
    missing = isinstance(error, av.error.PatchWelcomeError | av.error.DecoderNotFoundError)
    return missing or getattr(error, "errno", None) in (errno.ENOSYS, errno.ENOTSUP)


def _why_unreadable(data: bytes, error: Exception) -> str:
    picture = formats.identify(data, formats.PICTURES)
    if picture and picture not in ("GIF", "AVIF", "HEIF") and b"acTL" not in data[:4096]:
        reason = f"it is a still {picture} picture, which is unsupported here; send it as an image"
    elif other := formats.identify(data, formats.UNSUPPORTED):
        reason = f"it is {other}, which is unsupported; send MP4, MOV, WebM or MKV"
    elif name := picture or formats.identify(data, formats.VIDEOS):
        if _is_unsupported(error):
            return f"this kind of {name} file is unsupported; {_CODEC_ADVICE}"
        return f"{TRUNCATED}: its {name} header or index is missing or invalid"
    else:
        reason = "its format is unknown or unsupported; send MP4, MOV, WebM or MKV"
    return f"the file is not a video that can be read: {reason}"
