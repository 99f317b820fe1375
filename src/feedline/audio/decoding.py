"""From a file to samples at the rate that the caller wants."""

import math

import numpy as np
import soxr

from feedline.arguments import whole_number
from feedline.audio.formats import Info, Samples, Sound, open_sound
from feedline.media.opening import Encoded, blaming, open_encoded

MAX_SECONDS = 3600
"""The default of `max_seconds`."""

MAX_SAMPLES = 400_000_000
"""The default of `max_samples`. It is 1.6 GB as float32, and a little over an hour of stereo at 48 kHz."""

# How far the resampler's filter reaches, in samples of the lower rate, with room to spare.
_FILTER_REACH = 512


def info(source: Encoded) -> Info:
    """The sample rate, the channels and the length of a sound, from its header.

    Args:
        source: A path, an fsspec URL, or the content of a WAV, FLAC, MP3, Ogg or M4A file.
    """
    name, file = open_encoded(source, "a sound")
    with file, blaming(name), open_sound(file) as sound:
        return sound.info()


def decode(
    source: Encoded,
    rate: int | None = None,
    mono: bool = True,
    start: float = 0,
    seconds: float | None = None,
    *,
    max_seconds: float = MAX_SECONDS,
    max_samples: int = MAX_SAMPLES,
) -> Samples:
    """Decode a sound, or a part of it, into float32 samples whose full scale is -1 to 1.

    A part is that slice of the whole result. A truncated or corrupt file is a `DataError`.

    Args:
        source: A path, an fsspec URL, or the content of a WAV, FLAC, MP3, Ogg or M4A file.
        rate: Samples a second. None keeps the file's own rate, which `info` tells.
        mono: Average the channels, into the shape (samples,). False gives (samples, channels).
        start: Seconds to leave out at the beginning. A start after the end is a `DataError`.
        seconds: How much to decode, or less if the sound ends before. None is all the rest.
        max_seconds: To decode more is a `DataError`, raised from the header.
        max_samples: The same, for the samples of all channels, before or after resampling.
    """
    if rate is not None:
        rate = whole_number("rate", rate, least=1)
    if not 0 <= start < math.inf or not (seconds is None or 0 < seconds < math.inf):
        raise ValueError(f"start must be 0 or more, and seconds positive or None, not {start!r} and {seconds!r}")
    name, file = open_encoded(source, "a sound")
    with file, blaming(name), open_sound(file) as sound:
        header = sound.info()
        rate = rate or header.rate
        longest = min(max_seconds, max_samples / header.channels / max(rate, header.rate))
        wanted = math.inf if seconds is None else seconds
        _check_limit(min(wanted, header.seconds - start), longest)
        # A header may understate the length, so read a little past the limit, and look again.
        count = max(round(min(wanted, longest + 1, 2**32) * rate), 1)
        samples = _read_at_rate(sound, rate, round(start * rate), count, mono)
        _check_limit((len(samples) - 1) / rate, longest)
        if not len(samples):
            raise ValueError(f"it lasts {header.seconds:g} seconds, so it has no samples from {start=} on")
    return np.ascontiguousarray(samples)


def _check_limit(seconds: float, longest: float) -> None:
    if seconds > longest:
        raise ValueError(
            f"{seconds:,.1f} seconds of it are over the limit of {longest:,.1f}. Decode a part with start= and "
            "seconds=, or if you trust it, pass a higher max_seconds and max_samples"
        )


def _read_at_rate(sound: Sound, rate: int, first: int, count: int, mono: bool) -> Samples:
    """`first` and `count` are in samples of the new rate."""
    own_rate = sound.info().rate
    if rate == own_rate:
        return _mixed(sound.read(first, first + count), mono)
    # For the same values as in the whole sound, the filter needs the samples on both sides, and must begin at a
    # moment at which both rates have a sample.
    moments_a_second = math.gcd(rate, own_rate)
    margin = _FILTER_REACH * math.ceil(rate / own_rate)
    moment = max(first - margin, 0) * moments_a_second // rate
    stop = math.ceil((first + count + margin) * own_rate / rate)
    samples = _mixed(sound.read(moment * own_rate // moments_a_second, stop), mono)
    resampled: Samples = soxr.resample(samples, own_rate, rate)
    return resampled[first - moment * rate // moments_a_second :][:count]


def _mixed(samples: Samples, mono: bool) -> Samples:
    if not mono:
        return samples
    first, *others = samples.T
    if not others:
        return first  # type: ignore[no-any-return]
    # Many times faster than a mean along the short axis.
    total: Samples = sum(others, first)
    total /= samples.shape[1]
    return total
