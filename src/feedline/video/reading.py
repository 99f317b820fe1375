"""Decodes chosen frames of a video, with as little work as gives the same pixels as decoding all of it.

For each group of wanted frames it seeks to their key frame, and decodes up to the last of them. On the way it skips
each unwanted frame that no other refers to. If that fails in any way, it decodes plainly from the start. Only what
fails then too is damage.
"""

import functools
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import IO, Literal

import av
import numpy as np
from av.stream import Disposition
from av.video.stream import VideoStream

from feedline.image.formats import check_pixels
from feedline.image.orientation import Orientation
from feedline.image.shapes import Shape
from feedline.media import ffmpeg
from feedline.media.integrity import check_whole
from feedline.media.opening import Encoded, blaming, open_encoded
from feedline.video import timeline
from feedline.video.timeline import Timeline

# Listing a larger file's frames takes longer than decoding a clip, so the list is kept for the next call.
_LARGE_FILE_BYTES = 16 << 20

Receiver = Callable[[int, av.VideoFrame], None]


class Video:
    """An open video. `shape` is (height, width) as it is shown: after `orientation` has turned the stored pixels."""

    def __init__(self, file: IO[bytes], max_seconds: float, max_pixels: int) -> None:
        self._file, self._max_seconds, self._max_pixels = file, max_seconds, max_pixels
        self._open()
        decoder = self._stream.codec_context
        self.codec = decoder.codec.canonical_name
        self.tick = float(self._stream.time_base)  # in seconds
        self.orientation = _orientation(decoder.coded_side_data.get("display_matrix"))
        self.shape: Shape = self.orientation.turn_shape((decoder.height, decoder.width))
        check_pixels(*self.shape, max_pixels)
        if 0 in self.shape:
            raise ValueError(f"its frames have no valid size of at most {max_pixels:,} pixels, which is max_pixels")
        self._check_stated_seconds()

    def close(self) -> None:
        self._container.close()

    def list_frames(self) -> Timeline:
        stored = check_whole(self._file, self._stream.id)
        packets = timeline.list_packets(self._container, self._stream, self._max_seconds)
        # In interlaced video, the container may count each of a frame's two fields.
        if len(packets) < stored and (timeline.is_progressive(self._stream) or 2 * len(packets) != stored):
            raise ValueError(f"it is damaged: only {len(packets):,} of its {stored:,} frames can be read")
        return timeline.from_packets(packets, self._stream) or timeline.from_frames(
            self._from_the_start(), packets, self._stream
        )

    def read(self, frames: Timeline, numbers: list[int], receive: Receiver) -> None:
        """Passes these frames to `receive`, with their numbers, which must rise. It may pass one twice."""
        if len(frames.key_ticks):
            try:
                return self._read_by_seeking(frames, numbers, receive)
            except (av.FFmpegError, ValueError):
                pass  # Not every frame that is marked as a key is one, and not every container seeks well.
        wanted = set(numbers)
        for number, frame in enumerate(self._from_the_start()):
            if len(frames.key_ticks) and frame.pts != frames.ticks[number]:
                break
            if number in wanted:
                receive(number, frame)
            if number == numbers[-1]:
                return None
        raise ValueError(f"it is damaged: frames are missing on the way to frame {numbers[-1]}")

    def _check_stated_seconds(self) -> None:
        stated = (self._stream.duration or 0) * self.tick or (self._container.duration or 0) / av.time_base
        if stated > self._max_seconds and self._container.format.name.startswith("matroska"):
            # It states when it ends, however late it begins.
            for packet in itertools.islice(ffmpeg.packets(self._container, self._stream), 1):
                stated -= (packet.pts or 0) * self.tick
            self.close()
            self._open()
        timeline.check_seconds(stated, self._max_seconds)

    def _open(self) -> None:
        # To learn what the header leaves out, FFmpeg would decode some frames, of any size.
        probing = {"skip_frame": "all", "max_pixels": str(min(2 * self._max_pixels + (1 << 16), 2**31 - 1))}
        self._container = ffmpeg.open_container(
            self._file, "mov,matroska,avi,mpegts", "MP4, MOV, Matroska, WebM, AVI or MPEG-TS", **probing
        )
        streams = [each for each in self._container.streams.video if Disposition.attached_pic not in each.disposition]
        if not streams:
            raise ValueError("it has no video")
        self._stream = streams[0]
        ffmpeg.prepare_decoder(self._stream, max_pixels=probing["max_pixels"])

    def _from_the_start(self) -> Iterator[av.VideoFrame]:
        self.close()
        self._open()
        for packet in itertools.chain(ffmpeg.packets(self._container, self._stream), [None]):
            yield from map(_intact, self._stream.decode(packet))

    def _read_by_seeking(self, frames: Timeline, numbers: list[int], receive: Receiver) -> None:
        keys = np.searchsorted(frames.key_ticks, frames.ticks[numbers], side="right") - 1
        for key, group in itertools.groupby(zip(keys, numbers), lambda pair: pair[0]):
            wanted = {int(frames.ticks[number]): number for _, number in group}
            self._container.seek(int(frames.seek_ticks[key]), stream=self._stream)
            for frame in self._from_key(int(frames.key_ticks[key]), set(wanted)):
                if frame.pts == frames.key_ticks[key] and not frame.key_frame:
                    raise ValueError("the container's key frame is none")
                if (tick := _intact(frame).pts) is not None and tick in wanted:
                    receive(wanted.pop(tick), frame)
            if wanted:
                raise ValueError("seeking has missed a frame")

    def _from_key(self, key_tick: int, wanted: set[int]) -> Iterator[av.VideoFrame]:
        decoder, unwanted = self._stream.codec_context, _frames_to_skip(self._stream)
        packets = ffmpeg.packets(self._container, self._stream)
        for packet in itertools.dropwhile(lambda packet: packet.pts != key_tick, packets):
            decoder.skip_frame = "DEFAULT" if packet.pts in wanted else unwanted
            yield from decoder.decode(packet)
            wanted.discard(packet.pts)
            if not wanted:
                break
        yield from decoder.decode(None)  # those that it holds back to put them in order


@contextmanager
def open_video(source: Encoded, max_seconds: float, max_pixels: int) -> Iterator[tuple[Video, Timeline]]:
    """Any error inside becomes a `DataError` that names the file."""
    name, file = open_encoded(source, "a video")
    with file, blaming(name), closing(Video(file, max_seconds, max_pixels)) as video:
        if hasattr(file, "name") and (status := os.fstat(file.fileno())).st_size > _LARGE_FILE_BYTES:
            version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            frames = _kept_timeline(os.path.abspath(file.name), version, max_seconds, max_pixels)
        else:
            frames = video.list_frames()
        yield video, frames


@functools.lru_cache(maxsize=128)
def _kept_timeline(path: str, version: tuple[int, ...], max_seconds: float, max_pixels: int) -> Timeline:
    """`version` changes with the file, so that a changed one is listed anew."""
    with open(path, "rb") as file, closing(Video(file, max_seconds, max_pixels)) as video:
        return video.list_frames()


def _intact(frame: av.VideoFrame) -> av.VideoFrame:
    if frame.is_corrupt:
        raise ValueError(f"it is damaged at {frame.time} seconds")
    return frame


def _frames_to_skip(stream: VideoStream) -> Literal["NONREF", "DEFAULT"]:
    """NONREF has the decoder pass over a frame that no other refers to."""
    codec, header = stream.codec_context.name, stream.codec_context.extradata or b""
    # In HEVC, such a frame may still serve a higher temporal layer. MP4's and Matroska's header counts the layers.
    has_one_layer = len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    if codec in ("h264", "mpeg4", "mpeg2video") or (codec == "hevc" and has_one_layer):
        return "NONREF"
    return "DEFAULT"


def _orientation(display_matrix: bytes | None) -> Orientation:
    """The matrix takes a stored (x, y) to (a x + c y, b x + d y). Other angles count as the nearest quarter turn."""
    if display_matrix is None:
        return Orientation()
    a, b, _, c, d = struct.unpack_from("=5i", display_matrix)
    if abs(b) > abs(a):
        return Orientation(transpose=True, flip_rows=b < 0, flip_columns=c < 0)
    return Orientation(flip_rows=d < 0, flip_columns=a < 0)
