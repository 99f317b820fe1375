"""Opens a file with PyAV, set for training and not for playing: damage is an error, and no thread is started."""

from collections.abc import Iterator
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Stream

# Even undamaged files differ a little from their header, by an encoder's delay or by rounding.
_DURATION_SLACK_SECONDS = 0.5


def open_container(file: IO[bytes], demuxers: str, formats: str, **options: str) -> InputContainer:
    """Reads the header. `demuxers` are those of FFmpeg that may be used, and `formats` says the same for people.

    FFmpeg also knows playlists, which would make it open whatever files and URLs they name.
    """
    file.seek(0)
    first_bytes = file.read(16)
    file.seek(0)
    options = {"format_whitelist": demuxers, "protocol_whitelist": "none", "threads": "1", **options}
    try:
        return av.open(_Nameless(file), "r", options=options)
    except av.FFmpegError as error:
        raise ValueError(
            f"it has no valid header of {formats} ({error.strerror}); its first bytes are {first_bytes!r}"
        ) from None


def prepare_decoder(stream: Stream, **options: str) -> None:
    """By default a decoder hides damage, by filling in from what is near."""
    decoder = stream.codec_context
    if decoder is None:
        raise ValueError(f"this build of PyAV has no decoder for its {stream.type}")
    decoder.thread_count = 1
    decoder.options = {"err_detect": "crccheck+explode", **options}


def packets(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """The stream's packets from where the container stands, without the empty one that PyAV adds at the end."""
    try:
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise ValueError(f"it is cut off or damaged near byte {packet.pos}")
            if packet.size:
                yield packet
    except av.error.MemoryError:
        raise ValueError("it is damaged: a packet's size is more than can be held") from None


def all_packets(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """From a container that has just been opened. At the end, checks that none in its index was missing."""
    listed, found = len(stream.index_entries), 0
    for packet in packets(container, stream):
        found += 1
        yield packet
    if found < listed and container.format.name.startswith(("mov", "avi")):  # Only these list every packet.
        listed = sum(entry.size > 0 for entry in stream.index_entries)
        if found < listed:
            raise ValueError(f"it is cut off or damaged: it has {found:,} of its {listed:,} packets")


def check_duration(stream: Stream, found_seconds: float) -> None:
    """FFmpeg reads an MP4's index only up to a damaged entry. The duration in the header then shows what is missing."""
    if stream.container.format.name.startswith("mov"):
        stated = (stream.duration or 0) * float(stream.time_base)
        if found_seconds < stated - _DURATION_SLACK_SECONDS:
            raise ValueError(f"it is damaged: it has {found_seconds:g} of its {stated:g} seconds")


class _Nameless:
    """A file whose content alone decides its format, as that of bytes does. FFmpeg would go by the name too."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):  # FFmpeg tries places before the start, and expects a negative answer
            return -1
