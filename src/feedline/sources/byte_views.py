"""Views of a file's bytes for a format's scan, which only moves forwards, through compression if there is any.

A scan asks a view for the bytes at an offset. `Seeking` reads only those, `Streaming` reads the file once from end to
end, and `Held` has a block of it in memory. So each format writes its scan once.
"""

import codecs
import contextlib
import importlib
import itertools
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from feedline.errors import require
from feedline.sources.files import File, LocalFile
from feedline.sources.stores import REQUEST_BYTES

BLOCK = 1 << 20

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bzip2": lambda: importlib.import_module("bz2").BZ2Decompressor(),
    "xz": lambda: importlib.import_module("lzma").LZMADecompressor(),
    "zstd": lambda: require(_ZSTD, "zstd").ZstdDecompressor(),
}
_SUFFIXES = {
    "gzip": (".gz", ".tgz", ".gzip"),
    "bzip2": (".bz2", ".tbz2", ".tbz"),
    "xz": (".xz", ".txz"),
    "zstd": (".zst", ".zstd", ".tzst"),
}
SIGNATURE_BYTES = 12
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "zip (as an .xlsx file is)": rb"PK\x03\x04",
}


class Malformed(ValueError):
    """What is wrong with some bytes. Whoever catches it knows the file and the place."""


class Window(Protocol):
    def at(self, offset: int, size: int) -> bytes:
        """These bytes, or fewer at the end of the file."""


def compression_by_name(file: File) -> str | None:
    name = file.name.lower()
    return next((compression for compression, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)


def compression_by_content(beginning: bytes) -> str | None:
    """The compression of a file that begins like this, if it is one that can be read."""
    return next((compression for compression in _SUFFIXES if re.match(_SIGNATURES[compression], beginning)), None)


def check_not_compressed(beginning: bytes) -> None:
    """Says so if bytes that should be records are compressed. They would otherwise be called corrupt."""
    for compression, signature in _SIGNATURES.items():
        if re.match(signature, beginning):
            remedy = "Unpack it first."
            if compression in _SUFFIXES:
                remedy = f"Give it a name that ends in {_SUFFIXES[compression][0]}, or if it has one, unpack it once."
            raise Malformed(f"it is binary data that is compressed with {compression}. {remedy}")


class Seeking:
    """Skips what is not asked for."""

    def __init__(self, file: File) -> None:
        assert file.size is not None
        self._file, self._size = file, file.size
        self._least = 16 << 10 if isinstance(file, LocalFile) else REQUEST_BYTES
        self._start, self._held = 0, b""

    def at(self, offset: int, size: int) -> bytes:
        size = min(size, self._size - offset)
        if size <= 0:
            return b""
        if offset < self._start or offset + size > self._start + len(self._held):
            [self._held] = self._file.read([offset], [min(max(size, self._least), self._size - offset)])
            self._start = offset
        return self._held[offset - self._start : offset - self._start + size]


class Held:
    """Bytes that are all in memory, and a few more that are taken to follow them."""

    def __init__(self, data: bytes, trailer: bytes) -> None:
        self._data, self._trailer = data, trailer

    def at(self, offset: int, size: int) -> bytes:
        found = self._data[offset : offset + size]
        if len(found) < size:
            found += self._trailer[max(0, offset - len(self._data)) :][: size - len(found)]
        return found


class Streaming:
    """Reads everything once, and holds what has not been taken."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._start, self._held = 0, bytearray()

    def at(self, offset: int, size: int) -> bytes:
        begin = offset - self._start
        while len(self._held) < begin + size and (piece := next(self._pieces, None)) is not None:
            self._held += piece
        with memoryview(self._held) as held:
            return bytes(held[begin : begin + size])

    def take(self, edges: list[int]) -> list[bytes]:
        """The bytes between these offsets, which can't be asked for again."""
        offsets = [edge - self._start for edge in edges]
        with memoryview(self._held) as held:
            records = [bytes(held[start:stop]) for start, stop in itertools.pairwise(offsets)]
        del self._held[: offsets[-1]]
        self._start = edges[-1]
        return records


@contextlib.contextmanager
def streaming(
    stored: Generator[bytes, None, None], compression: str | None, recode_from: str | None = None
) -> Iterator[Streaming]:
    """The content of a file, from its `stored` pieces. With `recode_from`, text in that encoding comes as UTF-8."""
    with contextlib.closing(stored):
        pieces = stored if compression is None else decompressed(stored, compression)
        yield Streaming(pieces if recode_from is None else _recoded(pieces, recode_from))


def decompressed(pieces: Iterator[bytes], compression: str) -> Iterator[bytes]:
    """Not `bz2.open` or `lzma.open`: they take a corrupt second stream for the end of the file."""
    decompressor = DECOMPRESSORS[compression]()
    for piece in pieces:
        output = b""
        while piece or output:
            if decompressor.eof:
                if not (piece := piece.lstrip(b"\0")):  # gzip and xz allow padding
                    break
                decompressor = DECOMPRESSORS[compression]()
            try:
                output = decompressor.decompress(piece, BLOCK)
            except Exception as error:  # each library has its own class
                raise Malformed(f"its {compression} compression is corrupt ({error})") from error
            yield output
            piece = decompressor.unused_data if decompressor.eof else getattr(decompressor, "unconsumed_tail", b"")
    if not decompressor.eof:
        raise Malformed(f"the file is truncated: its {compression} compression stops before its end")


def _recoded(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(pieces, encoding))
    except UnicodeError as error:
        raise Malformed(f"it is not {encoding} text ({error})") from error
