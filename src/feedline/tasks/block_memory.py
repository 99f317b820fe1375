"""The memory that decoded blocks lie in: one mapping for all of a cache, apart from the allocators of NumPy and Arrow.

Those keep freed pages for the thread that had them. Blocks are decoded by one thread and dropped by another, so a
process would come to hold its blocks twice over. Here a bundle gets the lowest stretch of the mapping that is free. So
no more pages are touched than are needed at one time, and they are used again, by any thread.

Each array begins at a multiple of the size of its rows. The mapping can then be seen as one long array of such rows,
and a batch can take its rows from all blocks in one call.
"""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.memory import Allocate
from feedline.order.permutation import Positions

_SMALLEST = 256 << 10  # bytes that are worth a stretch
_PAGE = 4096
_PATIENCE = 0.1  # seconds. After a fork, the thread that holds the lock may be gone.
_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}  # or a fork would share its pages


class _Stretch(NamedTuple):
    start: int
    stop: int
    root: "weakref.ref[NDArray[np.uint8]]"  # every array in the stretch keeps it alive


class BlockMemory:
    """What doesn't fit goes into plain arrays, which are only slower to take from."""

    def __init__(self) -> None:
        self._bytes: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._stretches: list[_Stretch] = []  # from the lowest up
        self._lock = threading.Lock()

    def allocator(self, size: int, capacity: int) -> Allocate:
        """For arrays that will be freed together.

        Args:
            size: Their bytes, with those of one more row for each.
            capacity: How large the mapping is to be.
        """
        if size < _SMALLEST or not self._lock.acquire(timeout=_PATIENCE):
            return np.empty
        try:
            first, root = self._reserve(size, capacity)
        except (MemoryError, OSError):
            return np.empty
        finally:
            self._lock.release()
        used = 0

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
            nonlocal used
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            start = used + -(first + used) % max(1, row_bytes)
            stop = start + shape[0] * row_bytes
            if dtype.hasobject or not start < stop <= len(root):
                return np.empty(shape, dtype)
            used = stop
            return root[start:stop].view(dtype).reshape(shape)

        return allocate

    def _reserve(self, size: int, capacity: int) -> tuple[int, NDArray[np.uint8]]:
        """The lowest free stretch, and where it starts."""
        if len(self._bytes) < capacity:
            mapping = mmap.mmap(-1, capacity, **_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has these pages, which spare most faults
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._bytes, self._stretches = np.frombuffer(mapping, np.uint8), []
        size += -size % max(_PAGE, 1 << size.bit_length() - 7)  # so that blocks of about one size fit each other's gaps
        self._stretches = [each for each in self._stretches if each.root() is not None]
        start = place = 0
        while place < len(self._stretches) and self._stretches[place].start < start + size:
            start, place = self._stretches[place].stop, place + 1
        if start + size > len(self._bytes):
            raise MemoryError
        root = np.frombuffer(self._bytes.data, np.uint8, size, start)  # a slice's own views would not keep it alive
        self._stretches.insert(place, _Stretch(start, start + size, weakref.ref(root)))
        return start, root

    def spanning(self, arrays: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], Positions] | None:
        """One array that has all of these in it, and the row at which each begins. None unless all lie here.

        They have one dtype, and rows of one shape. The caller must keep them alive while it reads.
        """
        whole, dtype, shape = self._bytes, arrays[0].dtype, arrays[0].shape[1:]
        row_bytes = math.prod(shape) * dtype.itemsize
        if not row_bytes or not all(array.flags.c_contiguous for array in arrays):
            return None
        starts = np.array([array.ctypes.data for array in arrays], np.int64) - whole.ctypes.data
        if starts.min() < 0 or starts.max() >= len(whole) or (starts % row_bytes).any():
            return None
        return np.ndarray((len(whole) // row_bytes, *shape), dtype, whole), starts // row_bytes
