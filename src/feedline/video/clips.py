"""The public functions: which frames to take, and how they become an array."""

import math
from collections import defaultdict
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import ArrayLike, NDArray

from feedline.arguments import whole_number
from feedline.image.shapes import Box, Range, Shape, Size, as_shape, check_box_ranges, random_crop_box, resized_shape
from feedline.media.opening import Encoded
from feedline.video.reading import Video, open_video
from feedline.video.timeline import MAX_PIXELS, MAX_SECONDS, Timeline

Clip = NDArray[np.uint8]

MAX_CLIP_PIXELS = 1_000_000_000
"""The most pixels in all the frames of one result, which is 3 GB."""

# Matroska rounds times to milliseconds, and frame 2 of 30 a second must still be the one at 2 / 30.
_TOLERANCE_SECONDS = 0.001


class Info(NamedTuple):
    """What a video holds.

    Attributes:
        seconds: How long it lasts.
        frames: How many it has.
        rate: Frames a second, on average.
        height, width: Of its frames, once they are upright.
        codec: FFmpeg's name for it.
        times: When each frame appears, in seconds after the first.
    """

    seconds: float
    frames: int
    rate: float
    height: int
    width: int
    codec: str
    times: NDArray[np.float64]


def info(source: Encoded, *, max_seconds: float = MAX_SECONDS, max_pixels: int = MAX_PIXELS) -> Info:
    """The length, size and frame times of a video. They are counted, and not taken from the header on trust.

    Args:
        source: A path, an fsspec URL, or the content of an MP4, MOV, Matroska, WebM, AVI or MPEG-TS file.
        max_seconds: A longer video is a `DataError`, raised from its header.
        max_pixels: The same, for the size of a frame.
    """
    with open_video(source, max_seconds, max_pixels) as (video, timeline):
        return _info(video, timeline)


def frames(
    source: Encoded,
    times: ArrayLike,
    size: Size | None = None,
    *,
    max_seconds: float = MAX_SECONDS,
    max_pixels: int = MAX_PIXELS,
) -> Clip:
    """The frame that is on screen at each time, upright, as uint8 RGB of shape (times, height, width, 3).

    A damaged file, or a time after the video's end, is a `DataError`.

    Args:
        source: A path, an fsspec URL, or the content of an MP4, MOV, Matroska, WebM, AVI or MPEG-TS file.
        times: Seconds after the first frame, in any order.
        size: (height, width), or one number for the shorter side. None keeps the size.
        max_seconds: A longer video is a `DataError`, raised from its header.
        max_pixels: The same, for the size of a frame.
    """
    moments = np.asarray(times, np.float64)
    if moments.ndim != 1 or not len(moments) or not (moments >= 0).all():
        raise ValueError(f"times must be a list of seconds, each 0 or more, not {times!r:.200}")
    if size is not None:
        as_shape(size)  # A wrong argument is no fault of the file.
    with open_video(source, max_seconds, max_pixels) as (video, timeline):
        about = _info(video, timeline)
        if moments.max() > about.seconds + _TOLERANCE_SECONDS:
            raise ValueError(f"it lasts {about.seconds:g} seconds, so it has no frame at {moments.max():g}")
        tolerance = min(_TOLERANCE_SECONDS, 0.25 / about.rate)
        numbers = np.searchsorted(about.times, moments + tolerance, side="right") - 1
        # A time from `info` means that very frame, however soon the next one follows.
        exact = np.searchsorted(about.times, moments, side="right") - 1
        numbers = np.where(about.times[exact] == moments, exact, numbers)
        shape = video.shape if size is None else resized_shape(video.shape, size)
        return _clip(video, timeline, numbers.tolist(), Box(0, 0, *video.shape), shape)


def random_clip(
    source: Encoded,
    rng: np.random.Generator,
    frames: int = 16,
    stride: int = 4,
    size: Size = 224,
    *,
    scale: Range = (0.08, 1.0),
    ratio: Range = (3 / 4, 4 / 3),
    pad: bool = False,
    max_seconds: float = MAX_SECONDS,
    max_pixels: int = MAX_PIXELS,
) -> Clip:
    """Frames from a random place, all with one random resized crop, as uint8 RGB of shape (frames, height, width, 3).

    A damaged file is a `DataError`.

    Args:
        source: A path, an fsspec URL, or the content of an MP4, MOV, Matroska, WebM, AVI or MPEG-TS file.
        rng: The source of the draws.
        frames: How many frames to take.
        stride: 4 takes every fourth frame.
        size: A square's side, or (height, width).
        scale: The least and the greatest share of a frame's area that the crop has.
        ratio: The crop's least and greatest width over height.
        pad: If the video is too short, repeat its last frame. Without it, that is a `DataError`.
        max_seconds: A longer video is a `DataError`, raised from its header.
        max_pixels: The same, for the size of a frame.
    """
    span = (whole_number("frames", frames, least=1) - 1) * whole_number("stride", stride, least=1) + 1
    shape = as_shape(size)
    check_box_ranges(scale, ratio)
    _check_clip_size(frames, shape)
    with open_video(source, max_seconds, max_pixels) as (video, timeline):
        count = len(timeline.ticks)
        if count < span and not pad:
            raise ValueError(
                f"it has {count} frames, and {frames} at a stride of {stride} span {span}. "
                "Ask for a shorter clip, or pass pad=True to repeat the last frame"
            )
        first = int(rng.random() * (max(count - span, 0) + 1))
        numbers = [min(number, count - 1) for number in range(first, first + span, stride)]
        return _clip(video, timeline, numbers, random_crop_box(video.shape, rng, scale, ratio), shape)


def _info(video: Video, timeline: Timeline) -> Info:
    ticks = timeline.ticks
    seconds = (timeline.end - int(ticks[0])) * video.tick
    return Info(seconds, len(ticks), len(ticks) / seconds, *video.shape, video.codec, (ticks - ticks[0]) * video.tick)


def _check_clip_size(count: int, shape: Shape) -> None:
    if count * math.prod(shape) > MAX_CLIP_PIXELS:
        raise ValueError(
            f"{count:,} frames of shape {shape} are over the limit of {MAX_CLIP_PIXELS:,} pixels. "
            "Ask for fewer at a time, or for a smaller size"
        )


def _clip(video: Video, timeline: Timeline, numbers: list[int], box: Box, shape: Shape) -> Clip:
    """Works on the pixels as they are stored, and turns only the small result."""
    _check_clip_size(len(numbers), shape)
    clip = np.empty((len(numbers), *shape, 3), np.uint8)
    places = defaultdict(list)
    for place, number in enumerate(numbers):
        places[number].append(place)
    turn, scaler = video.orientation, VideoReformatter()
    stored_box, stored_shape = turn.stored_box(box, video.shape), turn.turn_shape(video.shape)

    def receive(number: int, frame: av.VideoFrame) -> None:
        if (frame.height, frame.width) != stored_shape:
            raise ValueError(f"its frames change in size, from {stored_shape} to {(frame.height, frame.width)}")
        clip[places[number]] = turn.upright(_to_rgb(frame, stored_box, turn.turn_shape(shape), scaler))

    video.read(timeline, sorted(places), receive)
    return clip


def _to_rgb(frame: av.VideoFrame, box: Box, shape: Shape, scaler: VideoReformatter) -> Clip:
    """Crops and resizes first, so that only the few pixels of the result have their colour converted."""
    # Most videos store one colour for 2x2 pixels, so a crop begins at an even place.
    frame.crop_top, frame.crop_left = int(box.top) // 2 * 2, int(box.left) // 2 * 2
    frame.crop_bottom = frame.height - frame.crop_top - int(box.bottom - box.top)
    frame.crop_right = frame.width - frame.crop_left - int(box.right - box.left)
    frame.apply_cropping(unaligned=True)
    resized = scaler.reformat(frame, shape[1], shape[0], "rgb24", interpolation="BILINEAR", threads=1)
    return np.asarray(resized.to_ndarray(), np.uint8)
