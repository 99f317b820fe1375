"""Reads a range of samples from a file: WAV and FLAC through libsndfile, and MP3, Ogg and M4A through FFmpeg.

A range is exactly that part of the whole sound. libsndfile seeks to the sample. A lossy decoder carries state from one
packet to the next, so FFmpeg decodes from the start; only MP3's state is known to be short enough to skip ahead.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import IO, NamedTuple, Protocol, TypeAlias, cast

import av
import numpy as np
import soundfile
from av.container import InputContainer
from numpy.typing import NDArray

from feedline.media import ffmpeg
from feedline.media.integrity import WAV_SIGNATURES, check_whole

Samples = NDArray[np.float32]
Packet: TypeAlias = "av.Packet[av.AudioStream]"

_FORMATS = "WAV, FLAC, MP3, Ogg or M4A"
# What libsndfile gives as the length of a FLAC file whose header has none.
_UNKNOWN_LENGTH = 2**63 - 1
# An MP3 frame may keep up to 511 bytes in earlier frames. At the lowest bit rate, these span less than this.
_MP3_WARM_UP_SECONDS = 3
_MP3_TAG_BYTES = 4096
# FFmpeg's score for a file that begins with a run of MPEG frames. It settles for less if nothing else fits.
_SURELY_MPEG = 51


class Info(NamedTuple):
    """What a file's header says.

    Attributes:
        rate: Samples a second.
        channels: How many there are.
        samples: The number in each channel.
    """

    rate: int
    channels: int
    samples: int

    @property
    def seconds(self) -> float:
        """How long the sound lasts."""
        return self.samples / self.rate


class Sound(Protocol):
    def info(self) -> Info: ...

    def read(self, start: int, stop: int) -> Samples:
        """Of shape (samples, channels). It has fewer only if the sound really ends before `stop`."""


@contextmanager
def open_sound(file: IO[bytes]) -> Iterator[Sound]:
    """A sound that can be read once."""
    check_whole(file)
    signature = file.read(4)
    file.seek(0)
    if signature in (*WAV_SIGNATURES, b"fLaC"):
        with soundfile.SoundFile(file) as opened:
            # For MP3 in a WAV file, libsndfile only guesses the length.
            if opened.frames != _UNKNOWN_LENGTH and opened.subtype != "MPEG_LAYER_III":
                yield _Lossless(opened)
                return
    with ffmpeg.open_container(file, "mp3,ogg,mov,flac,wav", _FORMATS) as container:
        yield _Packets(container)


def _check_length(found: int, stated: int) -> None:
    if found < stated:
        raise ValueError(f"it is cut off or damaged: it ends after {found:,} of its {stated:,} samples")


class _Lossless:
    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file = file

    def info(self) -> Info:
        return Info(self._file.samplerate, self._file.channels, self._file.frames)

    def read(self, start: int, stop: int) -> Samples:
        stop = min(stop, self._file.frames)
        start = min(start, stop)
        if start and self._file.seekable():
            self._file.seek(start)
        elif start:  # some telephone codecs in WAV
            self._file.read(start, "int16")
        samples: Samples = self._file.read(stop - start, "float32", always_2d=True)
        _check_length(start + len(samples), stop)
        return samples


class _Packets:
    def __init__(self, container: InputContainer) -> None:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        self._stream = container.streams.audio[0]
        ffmpeg.prepare_decoder(self._stream)
        decoder = self._stream.codec_context
        self._rate, self._channels = decoder.sample_rate, decoder.channels
        if not (self._rate and self._channels):
            raise ValueError("its header gives no sample rate or no channels")
        self._format, self._codec = container.format.name, decoder.codec.canonical_name
        if self._format == "mp3" and self._codec != "mp3" and container.probe_score < _SURELY_MPEG:
            # The samples of a file that has lost its header can look like MPEG's layers 1 and 2, and give noise.
            raise ValueError(f"it has no valid header of {_FORMATS}")
        self._samples_a_tick = Fraction(
            self._stream.time_base.numerator * self._rate, self._stream.time_base.denominator
        )
        self._packets = ffmpeg.all_packets(container, self._stream)
        self._origin = self._stream.start_time or 0
        stated = self._stream.duration if container.duration_estimation_method != "bitrate" else None
        if self._format == "mp3":
            self._packets = _without_trailer(self._packets, stated)
        if self._format == "ogg" and self._codec in ("opus", "vorbis"):
            packets = list(self._packets)
            self._length = self._in_samples(_ogg_ticks(packets, self._stream))
            self._packets = iter(packets)
        elif stated and self._format != "wav":
            self._length = self._in_samples(stated)
        else:  # The header has no length, and FFmpeg's guess from the bit rate can be far off.
            packets = list(self._packets)
            self._length = self._in_samples(sum(packet.duration or 0 for packet in packets) - self._origin)
            self._packets = iter(packets)

    def info(self) -> Info:
        return Info(self._rate, self._channels, self._length)

    def read(self, start: int, stop: int) -> Samples:
        position = 0
        if self._codec == "vorbis":
            # FFmpeg trims too much from the end of a sound that fits in one page. So do the trimming here.
            self._packets, stop = map(_untrimmed, self._packets), min(stop, self._length)
        if self._format == "mp3" and start > 2 * _MP3_WARM_UP_SECONDS * self._rate:
            position = self._skip_to(start - _MP3_WARM_UP_SECONDS * self._rate)
        # FFmpeg's queue is much cheaper than an array for each frame, and it refuses a change of format.
        kept = av.AudioFifo()
        for frame in self._frames():
            position += frame.samples
            if position > start:
                frame.pts = None  # or the queue would want them to begin at 0
                kept.write(frame)
            if position >= stop:
                break
        else:
            ffmpeg.check_duration(self._stream, (position + self._in_samples(max(self._origin, 0))) / self._rate)
            if self._format in ("mp3", "flac"):  # Their lengths are exact.
                _check_length(position, self._length)
        first = position - kept.samples
        return self._as_floats(kept.read())[start - first : max(stop - first, 0)]

    def _in_samples(self, ticks: int) -> int:
        return round(ticks * self._samples_a_tick)

    def _skip_to(self, sample: int) -> int:
        """Passes over the MP3 frames before this sample without decoding them, and gives the position reached."""
        end, target = self._origin, self._origin + int(sample / self._samples_a_tick)
        for packet in self._packets:
            end = (packet.pts or 0) + (packet.duration or 0)
            if end >= target:
                break
        return self._in_samples(end - self._origin)

    def _frames(self) -> Iterator[av.AudioFrame]:
        for packet in itertools.chain(self._packets, [None]):
            yield from self._stream.decode(packet)

    def _as_floats(self, frame: av.AudioFrame | None) -> Samples:
        if frame is None:
            return np.zeros((0, self._channels), np.float32)
        if (frame.sample_rate, frame.layout.nb_channels) != (self._rate, self._channels):
            raise ValueError("its sample rate or its channels are not those of its header")
        [converted] = av.AudioResampler("fltp", threads=1).resample(frame)
        return np.asarray(converted.to_ndarray(), np.float32).T


def _without_trailer(packets: Iterator[Packet], stated_ticks: int | None) -> Iterator[Packet]:
    """Tags and padding may follow an MP3's frames. Anywhere else, what is not a frame is damage."""
    sizes: dict[bytes, int] = {}  # The first three bytes of a frame decide its size.
    for packet in packets:
        header = bytes(memoryview(packet)[:3])
        if header[0] == 0xFF:
            if packet.size < sizes.setdefault(header, packet.size):
                raise ValueError("it is cut off in the middle of a frame")
            yield packet
        elif stated_ticks and (packet.pts or 0) >= stated_ticks:
            return
        elif packet.size > _MP3_TAG_BYTES or next(packets, None) is not None:
            raise ValueError(f"it is damaged near byte {packet.pos}")


def _ogg_ticks(packets: list[Packet], stream: av.AudioStream) -> int:
    """Ogg states only the time of its end. A recorded broadcast, or a part cut from a file, doesn't begin at 0."""
    durations = [packet.duration or 0 for packet in packets]
    if stream.codec_context.codec.canonical_name == "opus":
        return sum(durations) - stream.codec_context.initial_padding
    ticks = sum(durations[1:])  # Vorbis's first packet gives no samples.
    if not packets or packets[0].pos == packets[-1].pos:  # In a single page, FFmpeg's padding is too long.
        return min(ticks, stream.duration or ticks)
    if packets[-1].has_sidedata("skip_samples"):
        ticks -= int.from_bytes(bytes(packets[-1].get_sidedata("skip_samples"))[4:8], "little")
    return ticks


def _untrimmed(packet: Packet) -> Packet:
    if packet.has_sidedata("skip_samples") and (packet.pts or 0) >= 0:
        return cast("Packet", av.Packet(bytes(packet)))
    return packet
