"""A cache in one file, which appears whole or not at all.

It has the records; an index of (start, stop, CRC-32) as little-endian int64 for each; a JSON footer; and a trailer of
the footer's length, the CRC-32 of index and footer, the format version and a magic word.

The footer has "length", "classes" and a random "id". Format 2 adds what the file was made from ("parts", "inputs"), a
digest of its records ("contents"), and the rows that hold null because a sample failed ("missing"). Format 1 stored
such failures as records. A file with "same_as" has no records, and names the file that has them.
"""

import array
import contextlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedline import linux
from feedline.caching.inputs import Inputs
from feedline.caching.records import RecordWriter, defined_class, field_names
from feedline.caching.table import CacheTable, MissingRow
from feedline.errors import DataError
from feedline.ipc.interrupts import uninterrupted
from feedline.shortages import explain
from feedline.tasks.bookmarks import Bookmark

FORMAT = 2

_TRAILER = struct.Struct("<QII8s")
_MAGIC = b"FEEDLINE"
_ENTRY = 24
# What comes of bytes that pass their checksum, and yet were not written here.
_NONSENSE = (AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError, struct.error)

_verified: dict[str, bytearray] = {}  # the rows that this process has checked, for each file


class Draft:
    """A file that is being written. It has no name until it is published, and leaves nothing if it isn't."""

    def __init__(self, folder: Path, file: BinaryIO, finish: Callable[[], Path]) -> None:
        self._folder, self._file, self._finish = folder, file, finish
        self._writer, self._index = RecordWriter(may_pickle=False), array.array("q")

    def write(self, elements: Iterable[Any]) -> str:
        """Gives a digest of the contents."""
        end, hasher = 0, xxhash.xxh3_128()
        for element in elements:
            start, checksum = end, 0
            for piece in self._writer.pieces(element):
                end += self._file.write(piece)
                checksum = zlib.crc32(piece, checksum)
                hasher.update(piece)
            self._index.extend((start, end, checksum))
        hasher.update(json.dumps(self._classes()).encode())
        return hasher.hexdigest()

    def _classes(self) -> list[Any]:
        return [[kind.__module__, kind.__qualname__, field_names(kind)] for kind in self._writer.classes]

    def publish(self, name: str, about: dict[str, Any]) -> Path:
        """Of two jobs that publish under one name, the first wins, and both go on to read its file."""
        about = {**about, "length": len(self._index) // 3, "classes": self._classes(), "id": os.urandom(16).hex()}
        text = json.dumps(about).encode()
        tail = np.asarray(self._index, "<i8").tobytes() + text
        self._file.write(tail + _TRAILER.pack(len(text), zlib.crc32(tail), FORMAT, _MAGIC))
        finished, path = self._finish(), self._folder / name
        try:
            os.link(finished, path)
        except OSError:  # the other job has won, or this file system has no links
            if not path.exists():
                os.replace(finished, path)
        return path


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Draft]:
    """A new file in the folder, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{os.urandom(8).hex()}.partial"

    def finish() -> Path:
        file.flush()
        os.fsync(file.fileno())
        if unnamed is not None:
            linux.give_name(unnamed, partial)
        file.close()
        return partial

    try:
        with contextlib.ExitStack() as closing:
            with uninterrupted():
                unnamed = linux.unnamed_file(folder)  # of which not even a kill leaves anything
                file = closing.enter_context(open(partial if unnamed is None else unnamed, "wb"))
            yield Draft(folder, file, finish)
    except OSError as error:
        explain(error, f"while filling the cache in {folder}")
        raise
    finally:
        partial.unlink(missing_ok=True)


def footer(path: Path) -> dict[str, Any]:
    """What the file says of itself. It raises `DataError` if the file is damaged."""
    return _opened(path)[2]


def _opened(path: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64], dict[str, Any]]:
    """The whole file, its index and its footer."""
    if path.stat().st_size < _TRAILER.size:
        raise _damaged(path, "it is truncated")
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    end = len(data) - _TRAILER.size
    footer_size, checksum, format_version, magic = _TRAILER.unpack(data[end:].tobytes())
    if magic != _MAGIC or footer_size > end:
        raise DataError(f"{path} is truncated, or is no cache. If it is one, delete it, and it will be filled again.")
    if format_version > FORMAT:
        raise DataError(f"{path} has cache format {format_version}: upgrade feedline, or use another folder")
    try:
        about = json.loads(data[end - footer_size : end].tobytes())
        start = end - footer_size - _ENTRY * about["length"]
        if start < 0 or zlib.crc32(data[start:end].data) != checksum:
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise _damaged(path, "its index is corrupt") from None
    return data, data[start : end - footer_size].view("<i8").reshape(-1, 3), about


def _damaged(path: Path, how: str) -> DataError:
    return DataError(f"the cache {path} is damaged: {how}. Delete it, and it will be filled again.")


class DiskCache(CacheTable):
    """A published file, mapped read-only. Each process checks a record's CRC when it first reads that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._data, self._index, about = _opened(path)
        try:
            self.id: str = about["id"]
            self.contents = about.get("contents")
            self.classes = [defined_class(f"the cache {path}", *described) for described in about["classes"]]
            self.missing_rows = {
                row: MissingRow(count, Bookmark.from_json(at)) for row, count, at in about.get("missing", ())
            }
            if "inputs" in about:
                self.inputs = Inputs(*about["inputs"])
        except _NONSENSE as error:
            raise _damaged(path, f"its footer makes no sense ({error!r:.200})") from None
        self._edition = f"{self.id} {path.stat().st_mtime_ns}"

    def __getitem__(self, row: int) -> Any:
        try:
            return super().__getitem__(row)
        except _NONSENSE as error:
            raise _damaged(self.path, f"record {row} makes no sense ({error!r:.200})") from None

    def __len__(self) -> int:
        return len(self._index)

    def key_values(self) -> list[object]:
        """For a later cache, if this file is a source. A file is never changed, so its id stands for its records."""
        return [self.id]

    @property
    def checksums(self) -> Any:
        return self._index[:, 2]

    def records(self, rows: list[int]) -> list[memoryview]:
        data, entries = self._data.data, self._index.take(rows, 0).tolist()
        verified = _verified.get(self._edition) or _verified.setdefault(self._edition, bytearray(len(self)))
        for row, (start, stop, checksum) in zip(rows, entries):
            if not verified[row] and zlib.crc32(data[start:stop]) != checksum:
                raise _damaged(self.path, f"record {row}, at byte {start}, is corrupt")
            verified[row] = True
        return [data[start:stop] for start, stop, _ in entries]
