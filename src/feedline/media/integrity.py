"""Finds the damage that libsndfile and FFmpeg pass over.

Both are made for players. Given a file that is cut off or has a hole, they return what is left and report nothing.
In most containers each part has a known size, so walking the parts shows the damage. WAV, AVI and Ogg are walked here,
and the others in modules of their own.
"""

import re
import struct
import zlib
from typing import IO

from feedline.media import flac, matroska, mp4, mpegts
from feedline.media.opening import size_of

WAV_SIGNATURES = (b"RIFF", b"RF64", b"RIFX")  # AVI has the first too

# A recorder that writes to a pipe can't go back to fill in a size. It leaves a number just under 2 or 4 GiB.
_PLACEHOLDER_SIZES = (range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 0x100000000))
_STRAY_BYTES = 1024  # after the samples of a WAV file, which may be anything
_TAGS, _CHUNK_NAME = (b"ID3", b"TAG", b"APETAGEX"), re.compile(rb"[ -~]{4}")

_OGG_PAGE = struct.Struct("<4sxB8xIIIB")  # signature, flags, stream, page number, checksum, count of segments
_OGG_LAST_PAGE = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_whole(file: IO[bytes], stream_id: int | None = None) -> int:
    """Raises `ValueError` if the container is damaged. It leaves the file's position as it was.

    Returns the frames of video that it has passed, for the caller to compare with those that FFmpeg finds. That is 0
    for a container with an index. `stream_id` is that of the video in MPEG-TS.
    """
    position = file.tell()
    size = size_of(file)
    signature, first_box = file.read(4), file.read(4)
    frames = 0
    if signature in WAV_SIGNATURES:
        _check_riff(file, size, ">" if signature == b"RIFX" else "<")
    elif signature == b"OggS":
        _check_ogg(file)
    elif (start := flac.start_of(file)) is not None:
        flac.check_header(file, start, size)
    elif signature == matroska.SIGNATURE:
        frames = matroska.count_frames(file, size)
    elif first_box in mp4.FIRST_BOXES:
        mp4.check_index(file, size)
    elif stream_id is not None and (prefix := mpegts.prefix_bytes(file)) is not None:
        frames = mpegts.count_frames(file, prefix, stream_id)
    file.seek(position)
    return frames


def _check_riff(file: IO[bytes], size: int, byte_order: str) -> None:
    """WAV and AVI: the chunk that holds the samples or frames must fit in the file."""
    offset, long_length = 12, 0
    while offset + 8 <= size:
        file.seek(offset)
        name, length, content = struct.unpack(byte_order + "4sI16s", file.read(24).ljust(24, b"\0"))
        if name == b"ds64":  # RF64 keeps the length of its samples here
            long_length = int.from_bytes(content[8:], "little")
        if name == b"data" or (name == b"LIST" and content.startswith(b"movi")):
            if is_placeholder := any(length in sizes for sizes in _PLACEHOLDER_SIZES):
                length = long_length
            if (end := offset + 8 + length) > size:
                raise ValueError(f"it is cut off: it has {size:,} bytes, and should have at least {end:,}")
            if name == b"data" and (length or not is_placeholder) and _has_samples_from(file, end, size, byte_order):
                raise ValueError(
                    f"it is damaged, unfinished, or several files joined: its header states {length:,} bytes of "
                    f"samples, and {size - end:,} more follow"
                )
            return
        offset += 8 + length + length % 2


def _has_samples_from(file: IO[bytes], start: int, size: int, byte_order: str) -> bool:
    """Whether the rest of a WAV file is more than chunks, a tag or padding, as when its recorder was killed.

    Another file that was joined to it looks like a chunk, and counts too.
    """
    if size - start <= _STRAY_BYTES:
        return False
    file.seek(start)
    rest = file.read(_STRAY_BYTES).lstrip(b"\0").ljust(8, b"\0")
    if rest.startswith(_TAGS) or not any(rest):
        return False
    name, length = struct.unpack_from(byte_order + "4sI", rest)
    return name in WAV_SIGNATURES or not (_CHUNK_NAME.fullmatch(name) and length <= size - start)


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
