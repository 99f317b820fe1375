"""A cache in shared memory: one copy, which every worker maps.

The records lie end to end in a few `Sealed` parts, and an array says where each one is. Such a part travels in a
snapshot as a handle, so a pass costs nothing for the size of the cache.
"""

import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from feedline.caching.records import RecordWriter
from feedline.caching.table import CacheTable
from feedline.snapshot.sealed import Sealed

_FIRST_PART, _LARGEST_PART = 4 << 20, 4 << 30


class MemoryCache(CacheTable):
    """Is filled as it is made.

    Args:
        elements: What it is to hold. One that is no plain data is kept as a pickle.
    """

    may_unpickle = True

    def __init__(self, elements: Iterable[Any]) -> None:
        writer = RecordWriter(may_pickle=True)
        self._parts: list[Sealed] = []  # shared memory can't grow on every system, so it comes in growing parts
        places, end = array.array("q"), 0
        hasher = xxhash.xxh3_128()
        for element in elements:
            pieces = list(writer.pieces(element))
            size = sum(map(len, pieces))
            if not self._parts or end + size > len(self._parts[-1].view):
                self._parts.append(Sealed(max(size, min(_FIRST_PART << len(self._parts), _LARGEST_PART))))
                end = 0
            places.extend((len(self._parts) - 1, end, end + size))
            for piece in pieces:
                self._parts[-1].view[end : end + len(piece)] = piece
                end += len(piece)
                hasher.update(piece)
        self._places = np.array(places, np.int64).reshape(-1, 3)
        self.classes, self.contents = writer.classes, hasher.hexdigest()

    def __len__(self) -> int:
        return len(self._places)

    def records(self, rows: list[int]) -> list[memoryview]:
        return [self._parts[part].view[start:stop] for part, start, stop in self._places.take(rows, 0).tolist()]
