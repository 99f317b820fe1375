"""The headers of ustar, GNU and pax archives.

`tarfile` takes a corrupt header, or a file that is cut between members, for the end of the archive.
"""

import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from feedline.sources.byte_views import Malformed

Read = Callable[[int, int], bytes]

_BLOCK = 512
_MOST_METADATA = 1 << 20  # before one member
_MOST_PADDING = 4 << 20
_PLAIN, _FOLDERS, _METADATA, _NO_DATA = b"0\x007", b"5DV", b"xXgLK", b"123456"
_PAX_FIELD = re.compile(rb"([1-9]\d{0,6}) ([^=]+)=")
_TRUNCATED = "the file is truncated: it stops before the zeros that end a tar archive"


class Member(NamedTuple):
    name: str
    start: int  # of its data
    size: int
    end: int  # of its padding
    is_plain: bool


def members(read: Read, stop: float = math.inf) -> Iterator[Member]:
    """The members, with no name for folders, up to the offset `stop` or the end of the archive."""
    offset = previous = 0
    overrides: dict[bytes, bytes] = {}
    while offset < stop:
        header = read(offset, _BLOCK)
        if len(header) < _BLOCK:
            raise Malformed(_TRUNCATED)
        if not header[0] and not header.strip(b"\0") and offset == previous:
            return _check_padding(read, offset)
        _check_sum(header, offset)
        kind, start, size = header[156], offset + _BLOCK, _number(header[124:136])
        if kind in _METADATA:
            if start + size - previous > _MOST_METADATA:
                raise Malformed(f"the tar header at byte {offset} has over {_MOST_METADATA:,} bytes of metadata")
            overrides.update(_overrides(kind, read(start, size), size))
            offset = start + size + -size % _BLOCK
            continue
        if b"size" in overrides:
            size = _number(overrides[b"size"], 10)
        if kind in _NO_DATA:
            size = 0
        offset = previous = start + size + -size % _BLOCK
        name = b"" if kind in _FOLDERS else overrides.get(b"path") or _name(header)
        is_plain = kind in _PLAIN and b"sparse" not in overrides
        yield Member(name.decode("utf-8", "surrogateescape"), start, size, offset, is_plain)
        overrides = {}


def _check_sum(header: bytes, offset: int) -> None:
    stored = header[148:156]
    # Adler-32 holds the sum of the bytes modulo 65521, and is ten times as fast as sum().
    total = (zlib.adler32(header, 0) & 0xFFFF) - sum(stored) + 8 * ord(" ")
    try:
        if (total - _number(stored)) % 65521 == 0:
            return
    except Malformed:
        pass
    raise Malformed(f"the tar header at byte {offset} fails its checksum, so the file is corrupt or is not a tar file")


def _number(field: bytes, base: int = 8) -> int:
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:])
    try:
        if (number := int(field.strip(b" \0") or b"0", base)) >= 0:
            return number
    except ValueError:
        pass
    raise Malformed(f"a tar header has {field[:40]!r} in place of a number")


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _overrides(kind: int, data: bytes, size: int) -> dict[bytes, bytes]:
    """What a metadata member says about the member after it."""
    if len(data) < size:
        raise Malformed(_TRUNCATED)
    if kind == ord("L"):
        return {b"path": data.partition(b"\0")[0]}
    found, at = {}, 0
    while kind in b"xX" and at < size:
        field = _PAX_FIELD.match(data, at)
        if field is None or not field.end() < (at := at + int(field[1])) <= size or data[at - 1] != ord("\n"):
            raise Malformed("a pax header of the tar file is corrupt")
        found[b"sparse" if field[2].startswith(b"GNU.sparse") else field[2]] = data[field.end() : at - 1]
    return found


def _check_padding(read: Read, offset: int) -> None:
    rest = read(offset, _MOST_PADDING + 1)
    if rest.count(0) < len(rest):
        raise Malformed(
            f"data follows the zeros at byte {offset} that end the tar archive: "
            "a header was wiped, or archives were joined with cat"
        )
    if len(rest) > _MOST_PADDING:
        raise Malformed(f"the file has megabytes of zeros from byte {offset} on, as an unfinished download does")
