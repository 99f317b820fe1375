"""Finds the damage that libsndfile and FFmpeg pass over.

Both are made for players. Given a WAV, AVI, Ogg, Matroska or MPEG-TS file that is cut off or has a hole, they return
what is left and report nothing. In these containers each part has a known size, so walking the parts shows the damage.
"""

import struct
import zlib
from typing import IO

from feedline.media.opening import size_of

# A recorder that writes to a pipe can't go back to fill in a size. It leaves a number just under 2 or 4 GiB.
_PLACEHOLDER_SIZES = (range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 0x100000000))

_OGG_PAGE = struct.Struct("<4sxB8xIIIB")  # signature, flags, stream, page number, checksum, count of segments
_OGG_LAST_PAGE = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_TS_BYTES, _TS_SYNC = 188, b"G"

_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = 0x18538067, 0x1F43B675
# Two kinds of block, a time, a position, a previous size, silent tracks, a checksum and padding.
_MATROSKA_IN_CLUSTER = (0xA0, 0xA3, 0xE7, 0xA7, 0xAB, 0x5854, 0xBF, 0xEC)


def check_whole(file: IO[bytes]) -> None:
    """Raises `ValueError` if the container is damaged. It leaves the file's position as it was."""
    position = file.tell()
    size = size_of(file)
    signature = file.read(4)
    if signature in (b"RIFF", b"RF64"):
        _check_riff(file, size)
    elif signature == b"OggS":
        _check_ogg(file)
    elif signature == b"\x1a\x45\xdf\xa3":
        _check_matroska(file, size)
    elif signature.startswith(_TS_SYNC):
        _check_transport_stream(file)
    file.seek(position)


def _check_end(end: int, size: int) -> None:
    if end > size:
        raise ValueError(f"it is cut off: it has {size:,} bytes, and should have at least {end:,}")


def _check_riff(file: IO[bytes], size: int) -> None:
    """WAV and AVI: the chunk that holds the samples or frames must fit in the file."""
    offset, long_length = 12, 0
    while offset + 8 <= size:
        file.seek(offset)
        name, length, content = struct.unpack("<4sI16s", file.read(24).ljust(24, b"\0"))
        if name == b"ds64":  # RF64 keeps the length of its samples here
            long_length = int.from_bytes(content[8:], "little")
        if name == b"data" or (name == b"LIST" and content.startswith(b"movi")):
            if any(length in sizes for sizes in _PLACEHOLDER_SIZES):
                length = long_length
            _check_end(offset + 8 + length, size)
            return
        offset += 8 + length + length % 2


def _check_ogg(file: IO[bytes]) -> None:
    """Each stream's pages must be numbered in a row, match their checksums, and end with a last page."""
    next_page: dict[int, int] = {}  # of each stream that has not ended
    file.seek(0)
    while len(header := file.read(_OGG_PAGE.size)) == _OGG_PAGE.size and header.startswith(b"OggS"):
        _, flags, stream, number, checksum, segments = _OGG_PAGE.unpack(header)
        if not next_page and file.tell() > _OGG_PAGE.size:
            raise ValueError("it is several Ogg files joined into one, which has no single length. Split it")
        lengths = file.read(segments)
        page = header[:22] + bytes(4) + header[26:] + lengths + file.read(sum(lengths))
        if _ogg_checksum(page) != checksum or next_page.pop(stream, number) != number:
            break
        if not flags & _OGG_LAST_PAGE:
            next_page[stream] = number + 1
    else:
        if not next_page:
            return
    raise ValueError(f"it is cut off or damaged near byte {file.tell():,}")


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order, and without its inversions."""
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_REVERSED_BITS))


def _check_transport_stream(file: IO[bytes]) -> None:
    """MPEG-TS is packets of one size, which begin with the same byte."""
    file.seek(0)
    if file.read(3 * _TS_BYTES)[::_TS_BYTES] != 3 * _TS_SYNC:  # another format that happens to begin so
        return
    while block := file.read(4096 * _TS_BYTES):
        if len(block) % _TS_BYTES or block[::_TS_BYTES].strip(_TS_SYNC):
            raise ValueError(f"it is cut off or damaged before byte {file.tell():,}")


def _check_matroska(file: IO[bytes], size: int) -> None:
    """Matroska and WebM: elements must follow each other to the end. Frames are blocks, in clusters, in a segment."""
    offset, segment_end, cluster_end = 0, size, 0
    while offset < segment_end:
        file.seek(offset)
        kind, _ = _read_number(file)
        length, marker = _read_number(file)
        is_in_cluster = offset < cluster_end
        if is_in_cluster and kind not in _MATROSKA_IN_CLUSTER:
            raise ValueError(f"it is damaged at byte {offset:,}")
        offset, length = file.tell(), length - marker
        is_open_ended = length == marker - 1  # as in a live recording
        if not is_open_ended:
            _check_end(offset + length, size)
        if kind not in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER):
            offset += length
        elif kind == _MATROSKA_SEGMENT and not is_open_ended:
            segment_end = offset + length
        elif not is_open_ended:
            cluster_end = offset + length


def _read_number(file: IO[bytes]) -> tuple[int, int]:
    """A Matroska number, and its highest set bit, which marks how many bytes it has."""
    first = file.read(1)
    if first in (b"", b"\0"):
        raise ValueError(f"it is cut off or damaged at byte {file.tell():,}")
    count = 9 - first[0].bit_length()
    return int.from_bytes(first + file.read(count - 1)), 1 << 7 * count
