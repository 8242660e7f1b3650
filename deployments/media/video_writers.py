"""Writes clips as MP4 (H.264 and AAC) and WebM (VP9 and Opus), in yuv420p tagged BT.709.

A player wants frames and sound interleaved, but either may arrive long before the other. So both wait on
the disk, the frames already encoded, and are muxed in order at the end.
"""

import contextlib
import heapq
import struct
import tempfile
from abc import abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter

from deployments.media import mp4
from deployments.media.clip_writer import ClipFile
from deployments.media.provenance import SOURCE_TYPE, Provenance
from deployments.media.sound_track import SoundTrack

_PACKET = struct.Struct("<qq?I")  # pts and dts in frames, whether it is a keyframe, and its size
_BITEXACT = {"fflags": "+bitexact"}  # no random ids or library versions
_XMP_BOX_ID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_OPUS_RATE = 48_000
# Looking ahead would hold 25 frames. The number of threads is fixed because it can change the bytes.
_VP9 = {"b": "0", "cpu-used": "4", "row-mt": "1", "threads": "4", "lag-in-frames": "0", "g": "120"}


class _VideoFile(ClipFile):
    def __init__(
        self,
        path: Path,
        size: tuple[int, int],
        fps: float,
        tags: Provenance,
        crf: int,
        sound: tuple[int, int] | None,
    ) -> None:
        super().__init__(path, size, fps)
        self._tags, self._scaler = tags, VideoReformatter()
        with contextlib.ExitStack() as opened:
            self._packets = opened.enter_context(tempfile.TemporaryFile(dir=path.parent))
            self._file = opened.enter_context(self._open())
            self._file.metadata["comment"] = tags.comment
            if tags.description:
                self._file.metadata["description"] = tags.description
            self._video = self._add_video(crf)
            mp4.set_picture_format(self._video, size)
            self._sound: tuple[SoundTrack, av.AudioStream] | None = None
            if sound:
                track = opened.enter_context(contextlib.closing(SoundTrack(path.parent, *sound)))
                self._sound = track, self._add_audio(track)
            self._file.start_encoding()
            self._opened = opened.pop_all()

    def add_sound(self, samples: np.ndarray, rate: int) -> None:
        if self._sound:
            self._sound[0].add(samples, rate)
        else:
            super().add_sound(samples, rate)

    def pad_sound(self, frames: int) -> None:
        if self._sound:
            self._sound[0].pad(frames / self._rate)

    def close(self) -> None:
        # `finish` has closed the container itself, so an error here is about a file that nobody wants.
        with contextlib.suppress(av.FFmpegError, OSError):
            self._opened.close()

    @abstractmethod
    def _open(self) -> OutputContainer: ...

    @abstractmethod
    def _add_video(self, crf: int) -> av.VideoStream: ...

    @abstractmethod
    def _add_audio(self, track: SoundTrack) -> av.AudioStream: ...

    def _add_frame(self, rgb: np.ndarray) -> None:
        frame = mp4.to_yuv(self._scaler, rgb, self._size)
        frame.pts, frame.time_base = self.frames, 1 / self._rate
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._video.encode(frame):
            self._packets.write(_PACKET.pack(packet.pts, packet.dts, packet.is_keyframe, packet.size))
            self._packets.write(bytes(packet))

    def _complete(self) -> None:
        self._encode(None)
        for packet in heapq.merge(self._video_packets(), self._audio_packets(), key=_decoding_time):
            self._file.mux(packet)
        self._file.close()

    def _video_packets(self) -> Iterator[av.Packet]:
        self._packets.seek(0)
        while header := self._packets.read(_PACKET.size):
            pts, dts, keyframe, size = _PACKET.unpack(header)
            packet = av.Packet(size)
            packet.update(self._packets.read(size))
            packet.stream, packet.time_base = self._video, 1 / self._rate
            packet.pts, packet.dts, packet.duration, packet.is_keyframe = pts, dts, 1, keyframe
            yield packet

    def _audio_packets(self) -> Iterator[av.Packet]:
        if self._sound:
            track, stream = self._sound
            for frame in track.read(self.frames / self._rate):
                yield from stream.encode(frame)  # the encoder resamples if it must
            yield from stream.encode(None)


class Mp4File(_VideoFile):
    def _open(self) -> OutputContainer:
        return av.open(str(self.path), "w", format="mp4", options={"movflags": "+faststart", **_BITEXACT})

    def _add_video(self, crf: int) -> av.VideoStream:
        options = mp4.x264_options(self._size) | {"crf": str(crf)}
        return self._file.add_stream("libx264", self._rate, options=options)

    def _add_audio(self, track: SoundTrack) -> av.AudioStream:
        rate = mp4.aac_rate(track.rate)
        return self._file.add_stream("aac", rate, layout=track.layout, bit_rate=96_000 * track.channels)

    def _complete(self) -> None:
        super()._complete()
        body = _XMP_BOX_ID + self._tags.xmp()  # FFmpeg reads this box, but does not write it
        with self.path.open("ab") as file:
            file.write(struct.pack(">I4s", 8 + len(body), b"uuid") + body)


class WebmFile(_VideoFile):
    def _open(self) -> OutputContainer:
        options = {"cues_to_front": "1", **_BITEXACT}  # so that a player can seek before it has the end
        file = av.open(str(self.path), "w", format="webm", options=options)
        file.metadata["digital_source_type"] = SOURCE_TYPE  # WebM has no place for XMP
        return file

    def _add_video(self, crf: int) -> av.VideoStream:
        stream = self._file.add_stream("libvpx-vp9", self._rate, options=_VP9 | {"crf": str(crf)})
        assert isinstance(stream, av.VideoStream)
        return stream

    def _add_audio(self, track: SoundTrack) -> av.AudioStream:
        bit_rate = 64_000 * track.channels
        stream = self._file.add_stream("libopus", _OPUS_RATE, layout=track.layout, bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        return stream


def _decoding_time(packet: av.Packet) -> Fraction:
    return (packet.dts or 0) * packet.time_base
