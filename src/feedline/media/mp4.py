"""Checks the index of an MP4, MOV or M4A file. FFmpeg reads a damaged one as far as it can, and reports nothing.

A file is a tree of boxes, each with a size and a name. Tables in the `moov` box list the packets of each track. A
fragmented file lists them a few at a time, in `moof` boxes.
"""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"wide", b"free")
_HEADER = struct.Struct(">I4s")


class _Box(NamedTuple):
    name: bytes
    start: int  # of its content
    end: int


def check_index(file: IO[bytes], size: int) -> None:
    """Raises `ValueError` if the boxes don't fit together, or their tables contradict each other."""
    is_fragmented, has_empty_packets, end, unlisted = False, False, 0, 0
    for box in _boxes(file, 0, size):
        end = box.end
        if box.name == b"moov":
            is_fragmented = bool(_find(file, box, b"mvex"))
            for track in _find(file, box, b"trak", b"mdia", b"minf"):
                is_media = bool(_find(file, track, b"vmhd") or _find(file, track, b"smhd"))
                for tables in _find(file, track, b"stbl"):
                    total, smallest = _check_tables(file, tables, size)
                    unlisted -= total
                    has_empty_packets |= is_media and smallest == 0
        elif box.name == b"moof":
            _check_fragment(file, box)
        elif box.name == b"mdat":
            unlisted += box.end - box.start
    # A recorder may list a dropped frame as empty, but then it has stored nothing for it.
    if has_empty_packets and unlisted > 0:
        raise ValueError(f"it is damaged: its index has empty packets, and leaves out {unlisted:,} bytes")
    # Phones append data of their own to a file. That is harmless, unless more fragments may lie there.
    if is_fragmented and end != size:
        raise ValueError(f"it is cut off or damaged at byte {end:,}")


def _boxes(file: IO[bytes], offset: int, end: int) -> Iterator[_Box]:
    """Up to the first that has no valid header."""
    while offset + _HEADER.size <= end:
        file.seek(offset)
        length, name = _HEADER.unpack(file.read(_HEADER.size))
        if length == 1:
            length = int.from_bytes(file.read(8))
        start, offset = file.tell(), offset + length if length else end
        if not (start <= offset <= end and name.replace(b" ", b"").isalnum()):
            return
        yield _Box(name, start, offset)


def _children(file: IO[bytes], parent: _Box) -> list[_Box]:
    children = list(_boxes(file, parent.start, parent.end))
    # QuickTime may end a list with up to eight zeros.
    _expect(bool(children) and parent.end - children[-1].end <= _HEADER.size, parent)
    return children


def _find(file: IO[bytes], parent: _Box, *path: bytes) -> list[_Box]:
    found = [parent]
    for name in path:
        found = [child for box in found for child in _boxes(file, box.start, box.end) if child.name == name]
    return found


def _numbers(file: IO[bytes], box: _Box) -> NDArray[np.uint32]:
    """The first holds the box's version and flags."""
    file.seek(box.start)
    return np.frombuffer(file.read((box.end - box.start) // 4 * 4), ">u4")


def _expect(is_sound: bool, box: _Box) -> None:
    if not is_sound:
        raise ValueError(f"it is damaged: its index makes no sense near byte {box.start:,}")


def _check_tables(file: IO[bytes], parent: _Box, size: int) -> tuple[int, int | None]:
    """Returns the bytes of all the track's packets, and of its smallest."""
    tables = {box.name: box for box in _children(file, parent)}
    if b"stsz" not in tables:
        return 0, None
    common_size, count = _numbers(file, tables[b"stsz"])[1:3].tolist()
    if common_size:  # Uncompressed sound, whose tables count in different units.
        return common_size * count, common_size
    sizes = _numbers(file, tables[b"stsz"])[3:][:count]
    if (total := int(sizes.sum(dtype=np.uint64))) > size:
        raise ValueError(f"it is cut off or damaged: it has {size:,} bytes, and its index lists {total:,}")
    _expect(len(sizes) == count, tables[b"stsz"])
    for name in tables.keys() & {b"stts", b"ctts"}:  # runs of packets with one duration, or one delay
        numbers = _numbers(file, tables[name])
        timed = int(numbers[2::2][: numbers[1]].sum(dtype=np.uint64))
        # Some writers leave out the last packet, and some write an empty table of delays.
        _expect(abs(timed - count) <= 1 or (name == b"ctts" and len(numbers) == 2), tables[name])
    return total, int(sizes.min()) if count else None


def _check_fragment(file: IO[bytes], fragment: _Box) -> None:
    for track in _children(file, fragment):
        if track.name != b"traf":
            continue
        for run in _children(file, track):
            if run.name == b"trun":
                numbers = _numbers(file, run)
                flags, count = numbers[:2].tolist()
                # The flags say which fields the run has once, and which for each packet.
                _expect(len(numbers) == 2 + (flags & 0x5).bit_count() + count * (flags & 0xF00).bit_count(), run)
