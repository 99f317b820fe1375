"""Walks a Matroska or WebM file. At an element that it can't read, FFmpeg skips to the next cluster without a word.

A file is a tree of elements, each with a kind and a length. Frames are blocks, in clusters, in a segment.
"""

from collections import Counter
from collections.abc import Iterator
from typing import IO

SIGNATURE = b"\x1a\x45\xdf\xa3"

_SEGMENT, _CLUSTER, _TRACKS = 0x18538067, 0x1F43B675, 0x1654AE6B
_TRACK, _TRACK_NUMBER, _TRACK_TYPE, _VIDEO = 0xAE, 0xD7, 0x83, 1
_SIMPLE_BLOCK, _BLOCK_GROUP, _BLOCK = 0xA3, 0xA0, 0xA1
# Besides blocks: a time, a position, a previous size, silent tracks, a checksum and padding.
_IN_CLUSTER = (_SIMPLE_BLOCK, _BLOCK_GROUP, 0xE7, 0xA7, 0xAB, 0x5854, 0xBF, 0xEC)
# Besides these three: the file's header, a table of contents, information, cues, attachments, chapters and tags.
_OUTER = (
    _SEGMENT,
    _CLUSTER,
    _TRACKS,
    0x1A45DFA3,
    0x114D9B74,
    0x1549A966,
    0x1C53BB6B,
    0x1941A469,
    0x1043A770,
    0x1254C367,
)
_BLOCK_HEADER_BYTES = 4


def count_frames(file: IO[bytes], size: int) -> int:
    """The blocks of the first video track. Raises `ValueError` unless elements follow each other to the end."""
    types: dict[int, int] = {}  # of each track
    blocks = Counter[int]()
    for kind, start, end in _elements(file, size):
        if kind == _TRACKS:
            types.update(_track(file, *place) for child, *place in _children(file, start, end) if child == _TRACK)
        elif kind == _BLOCK_GROUP:
            inner = [place for child, *place in _children(file, start, end) if child == _BLOCK]
            if not inner:
                raise ValueError(f"it is damaged at byte {start:,}")
            start, end = inner[0]
        if kind in (_SIMPLE_BLOCK, _BLOCK_GROUP):
            file.seek(start)
            number, marker = _read_number(file)
            blocks[number - marker] += end - start > _BLOCK_HEADER_BYTES  # an empty one is no frame
    if blocks.keys() - types.keys():
        raise ValueError("it is damaged: a block belongs to no track")
    return next((blocks[number] for number in types if types[number] == _VIDEO), 0)


def _elements(file: IO[bytes], size: int) -> Iterator[tuple[int, int, int]]:
    """The kind, start and end of what the segment and its clusters hold. Those two need not state their length."""
    offset, segment_end, cluster_end = 0, size, 0
    while offset < segment_end:
        is_in_cluster = offset < cluster_end
        kind, start, end = _read_header(file, offset)
        if end is not None and end > size:
            raise ValueError(f"it is cut off: it has {size:,} bytes, and should have at least {end:,}")
        if kind not in _IN_CLUSTER and (is_in_cluster or kind not in _OUTER):
            raise ValueError(f"it is damaged at byte {offset:,}")
        if kind == _SEGMENT:
            offset, segment_end = start, end or size
        elif kind == _CLUSTER:
            offset, cluster_end = start, end or 0
        elif end is None or (is_in_cluster and end > cluster_end):
            raise ValueError(f"it is damaged at byte {offset:,}")
        else:
            yield kind, start, end
            offset = end


def _children(file: IO[bytes], offset: int, parent_end: int) -> Iterator[tuple[int, int, int]]:
    while offset < parent_end:
        kind, start, end = _read_header(file, offset)
        if end is None or end > parent_end:
            raise ValueError(f"it is damaged at byte {offset:,}")
        yield kind, start, end
        offset = end


def _track(file: IO[bytes], start: int, end: int) -> tuple[int, int]:
    """Its number and its type."""
    fields = {
        kind: int.from_bytes(file.read(stop - first))
        for kind, first, stop in _children(file, start, end)
        if kind in (_TRACK_NUMBER, _TRACK_TYPE)
    }
    return fields.get(_TRACK_NUMBER, 0), fields.get(_TRACK_TYPE, 0)


def _read_header(file: IO[bytes], offset: int) -> tuple[int, int, int | None]:
    """An element's kind, and where its content starts and ends. In a live recording, the end may be open."""
    file.seek(offset)
    kind, _ = _read_number(file)
    length, marker = _read_number(file)
    start = file.tell()
    if length == 2 * marker - 1:
        return kind, start, None
    return kind, start, start + length - marker


def _read_number(file: IO[bytes]) -> tuple[int, int]:
    """A Matroska number, and its highest set bit, which marks how many bytes it has."""
    first = file.read(1)
    if first in (b"", b"\0"):
        raise ValueError(f"it is cut off or damaged at byte {file.tell():,}")
    count = 9 - first[0].bit_length()
    return int.from_bytes(first + file.read(count - 1)), 1 << 7 * count
