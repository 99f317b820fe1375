"""The memory that decoded blocks lie in, apart from the allocators of NumPy and Arrow.

Those keep freed pages for the thread that had them. Blocks are decoded by one thread and dropped by another, so a
process came to hold its blocks twice over. Here each bundle has one mapping of its own. Fresh pages are dear, so the
last few mappings that were let go are used again, by any thread.
"""

import contextlib
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.memory import Allocate

_SMALLEST = 1 << 20  # bytes that are worth a mapping
_SPARES = 2
_ALIGNMENT = 64
_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}  # or a fork would share its pages


class BlockMemory:
    """It takes no lock, as a mapping comes back whenever and wherever its last array is freed."""

    def __init__(self) -> None:
        self._spares: deque[mmap.mmap] = deque(maxlen=_SPARES)

    def allocator(self, size: int) -> Allocate:
        """For arrays of about so many bytes in all, which will be freed together. Any beyond that are plain ones."""
        if size < _SMALLEST:
            return np.empty
        mapping = self._mapping(size)
        whole, used = np.frombuffer(mapping, np.uint8), 0  # every view keeps `whole` alive
        weakref.finalize(whole, _give_back, weakref.ref(self), mapping).atexit = False

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            nonlocal used
            start, count = used, int(np.prod(shape)) * dtype.itemsize
            if dtype.hasobject or not count or start + count > len(whole):
                return np.empty(shape, dtype)
            used += count + -count % _ALIGNMENT
            return whole[start : start + count].view(dtype).reshape(shape)

        return allocate

    def _mapping(self, size: int) -> mmap.mmap:
        with contextlib.suppress(IndexError):
            while not size + size // 64 <= len(spare := self._spares.pop()) <= size + size // 4:
                pass
            return spare
        mapping = mmap.mmap(-1, size + size // 16, **_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only Linux has these pages, which spare most faults
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping


def _give_back(owner: "weakref.ref[BlockMemory]", mapping: mmap.mmap) -> None:
    if (memory := owner()) is not None:
        memory._spares.append(mapping)
