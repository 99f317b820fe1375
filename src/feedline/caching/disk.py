"""A cache in one file, which appears whole or not at all.

Format 1: the records; an index of (start, stop, CRC-32) as little-endian int64 for each; a JSON footer; and a trailer
of the footer's length, the CRC-32 of index and footer, the format version and a magic word.
"""

import array
import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from feedline import linux
from feedline.caching.records import Writer, field_names
from feedline.caching.table import Cached
from feedline.errors import DataError
from feedline.pipeline.shortages import explain
from feedline.transport.interrupts import uninterrupted

FORMAT = 1

_TRAILER = struct.Struct("<QII8s")
_MAGIC = b"FEEDLINE"
_ENTRY = 24

_verified: dict[str, bytearray] = {}  # the rows that this process has checked, for each file


def write(path: Path, version: str, elements: Iterable[Any]) -> None:
    writer, index, end = Writer(may_pickle=False), array.array("q"), 0
    with _published(path) as file:
        for element in elements:
            start, checksum = end, 0
            for piece in writer.pieces(element):
                end += file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            index.extend((start, end, checksum))
        classes = [[kind.__module__, kind.__qualname__, field_names(kind)] for kind in writer.classes]
        about = {"version": version, "length": len(index) // 3, "classes": classes, "id": os.urandom(16).hex()}
        footer = json.dumps(about).encode()
        tail = np.asarray(index, "<i8").tobytes() + footer
        file.write(tail + _TRAILER.pack(len(footer), zlib.crc32(tail), FORMAT, _MAGIC))


@contextlib.contextmanager
def _published(path: Path) -> Iterator[BinaryIO]:
    """Of two jobs that write at once, the first to finish wins, and both go on to read its file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        with contextlib.ExitStack() as closing:
            with uninterrupted():
                unnamed = linux.unnamed_file(path.parent)  # of which not even a kill leaves anything
                file = closing.enter_context(open(draft if unnamed is None else unnamed, "wb"))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                linux.give_name(unnamed, draft)
        try:
            os.link(draft, path)
        except OSError:  # the other job has won, or this file system has no links
            if not path.exists():
                os.replace(draft, path)
    except OSError as error:
        explain(error, f"while filling the cache in {path.parent}")
        raise
    finally:
        draft.unlink(missing_ok=True)


class DiskCache(Cached):
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size < _TRAILER.size:
            raise self._damaged("it is truncated")
        self._data = data = np.asarray(np.memmap(path, np.uint8, "r"))
        end = len(data) - _TRAILER.size
        footer_size, checksum, format_version, magic = _TRAILER.unpack(data[end:].tobytes())
        if magic != _MAGIC or footer_size > end:
            raise self._damaged("it is truncated")
        if format_version > FORMAT:
            raise DataError(f"{path} has cache format {format_version}: upgrade feedline, or name another version")
        try:
            about = json.loads(data[end - footer_size : end].tobytes())
            start = end - footer_size - _ENTRY * about["length"]
            if start < 0 or zlib.crc32(data[start:end].data) != checksum:
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise self._damaged("its index is corrupt") from None
        self._index = data[start : end - footer_size].view("<i8").reshape(-1, 3)
        self._id: str = f"{about['id']} {path.stat().st_mtime_ns}"
        self.classes = [self._loaded_class(*described) for described in about["classes"]]

    def _damaged(self, how: str) -> DataError:
        return DataError(f"the cache {self.path} is damaged: {how}. Delete it, and it will be filled again.")

    def _loaded_class(self, module: str, name: str, fields: list[str]) -> type:
        """Among the classes that the program has defined: a cache never makes it import anything."""
        kinds: list[type] = [object]
        seen: set[int] = set()
        for kind in kinds:
            children: list[type] = type.__subclasses__(kind)
            fresh = [child for child in children if id(child) not in seen]
            seen.update(map(id, fresh))
            kinds += fresh
        # Of one defined again, as in a notebook, the latest. A script's class may since have moved to a module.
        if alike := [kind for kind in reversed(kinds) if kind.__qualname__ == name and field_names(kind) == fields]:
            return max(alike, key=lambda kind: kind.__module__ == module)
        raise DataError(
            f"the cache {self.path} holds instances of {name}({', '.join(fields)}), which this program has not "
            "defined. Import that class, or name a new version."
        )

    def __len__(self) -> int:
        return len(self._index)

    @property
    def checksums(self) -> Any:
        return self._index[:, 2]

    def records(self, rows: list[int]) -> list[memoryview]:
        data, entries = self._data.data, self._index.take(rows, 0).tolist()
        verified = _verified.get(self._id) or _verified.setdefault(self._id, bytearray(len(self)))
        for row, (start, stop, checksum) in zip(rows, entries):
            if not verified[row] and zlib.crc32(data[start:stop]) != checksum:
                raise self._damaged(f"record {row}, at byte {start}, is corrupt")
            verified[row] = True
        return [data[start:stop] for start, stop, _ in entries]
