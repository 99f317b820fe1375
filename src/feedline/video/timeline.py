"""Lists the frames of a video: when each is shown, and which packets it takes to decode it.

A file stores packets in the order of decoding, which with B-frames is not that of showing. A header's frame count and
rate are often wrong, and with a variable rate they say little. So all packets are read once, without decoding them.
Where one packet surely is one frame with a true time, that is the list. Elsewhere the video is decoded to count them.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from feedline.media import ffmpeg

MAX_SECONDS = 4 * 3600
"""The default of `max_seconds`."""

MAX_PIXELS = 40_000_000
"""The default of `max_pixels`, which is for one frame. 8K has 33 million."""

MAX_FRAMES = 2_000_000
"""A file with more frames is a `DataError`."""

Integers = NDArray[np.int64]

# Not VP8, which has packets that are never shown.
_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1")
_PROGRESSIVE = (0, 1)  # FFmpeg's field orders "unknown" and "progressive". With the others, a field may be a packet.


class Packet(NamedTuple):
    """Times are in ticks of the stream's clock."""

    shown_at: int | None
    decoded_at: int | None
    duration: int
    is_key: bool  # decoding can begin here
    is_hidden: bool  # an edit list has cut it out, but other frames need it


class Timeline(NamedTuple):
    """Frames are numbered from 0, in the order in which they are shown."""

    ticks: Integers  # when each frame is shown
    end: int  # when the last one stops being shown
    key_ticks: Integers  # when each key frame is shown. It is empty if frames can't be found by their times.
    seek_ticks: Integers  # the time to seek to, for each key frame


def check_seconds(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise ValueError(
            f"it lasts {seconds:,.1f} seconds or more, over the limit of {max_seconds:,}. "
            "If you trust it, pass a higher max_seconds"
        )


def list_packets(container: InputContainer, stream: VideoStream, max_seconds: float) -> list[Packet]:
    packets = [
        Packet(packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe, packet.is_discard)
        for packet in itertools.islice(ffmpeg.all_packets(container, stream), MAX_FRAMES + 1)
    ]
    if len(packets) > MAX_FRAMES:
        raise ValueError(f"it has over {MAX_FRAMES:,} frames, which is the limit. Cut it into parts")
    if not packets:
        raise ValueError("it has no frames")
    times = [packet.shown_at for packet in packets if packet.shown_at is not None and not packet.is_hidden] or [0]
    check_seconds((max(times) - min(times)) * float(stream.time_base), max_seconds)  # The header may not have said.
    longest = max(packet.duration for packet in packets)
    ffmpeg.check_duration(stream, (max(times) - min(*times, 0) + 2 * longest) * float(stream.time_base))
    return packets


def from_packets(packets: list[Packet], stream: VideoStream) -> Timeline | None:
    """None if the packets may not match the frames one to one."""
    decoder = stream.codec_context
    if decoder.codec.canonical_name not in _ONE_FRAME_A_PACKET or not is_progressive(stream):
        return None
    if _lacks_times(stream) and decoder.codec.canonical_name not in ("mjpeg", "ffv1"):
        return None
    times = [packet.shown_at for packet in packets if packet.shown_at is not None]
    # A stream that was cut out of a longer one may begin with frames that need what came before.
    if len(set(times)) < len(packets) or not packets[0].is_key or times[0] != min(times):
        return None
    # Frames that are reordered, with times that are not: a bare stream was put into a container without them.
    if decoder.has_b_frames and times == sorted(times):
        return None
    shown = sorted((time, packet.duration) for time, packet in zip(times, packets) if not packet.is_hidden)
    keys = [(time, packet.decoded_at) for time, packet in zip(times, packets) if packet.is_key]
    key_ticks = np.array([time for time, _ in keys], np.int64)
    seek_ticks = np.array(
        [time if decoded_at is None else min(time, decoded_at) for time, decoded_at in keys], np.int64
    )
    return _timeline([time for time, _ in shown], shown[-1][1] if shown else 0, key_ticks, seek_ticks)


def from_frames(frames: Iterator[av.VideoFrame], packets: list[Packet], stream: VideoStream) -> Timeline:
    """By decoding all of the video."""
    lacks_times = _lacks_times(stream)  # Ask now, since decoding opens the file anew.
    times: list[Any] = [frame.pts for frame in frames]
    if lacks_times or None in times:
        # Frames are shown at the pace at which packets are stored.
        stored = sorted(packet.decoded_at for packet in packets if packet.decoded_at is not None)
        if len(stored) < len(times):
            raise ValueError("its frames have no times")
        if None in times or len(stored) == len(times):
            times = stored[: len(times)]
    no_keys = np.zeros(0, np.int64)
    return _timeline(sorted(times), packets[-1].duration, no_keys, no_keys)


def is_progressive(stream: VideoStream) -> bool:
    return stream.codec_context.field_order in _PROGRESSIVE


def _lacks_times(stream: VideoStream) -> bool:
    """AVI stores only the order of the packets. The times that FFmpeg gives them are guesses."""
    return stream.container.format.name == "avi"


def _timeline(times: list[int], last_duration: int, key_ticks: Integers, seek_ticks: Integers) -> Timeline:
    if not times:
        raise ValueError("it has no frames")
    if not last_duration and len(times) > 1:
        last_duration = times[-1] - times[-2]
    return Timeline(np.array(times, np.int64), times[-1] + max(last_duration, 1), key_ticks, seek_ticks)
