"""The large arrays inside the user's objects lie in one mapping, which every worker sees copy-on-write."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from feedline import linux
from feedline.transport.memory import ALIGNMENT, Handle, Segment, address_of, attach

LARGE = 16 * 1024

_PIECE = 8 << 20
_SLACK = 1 << 20


def raw_bytes(array: NDArray[Any]) -> tuple[NDArray[np.uint8], int, tuple[int, ...]]:
    """The bytes to store for an array, with its offset and strides in them.

    A view with gaps is made dense. One that overlaps itself, as sliding windows do, stays as it is.
    """
    array = np.asarray(array)
    low, high = byte_bounds(array)
    if high - low > array.nbytes:
        return raw_bytes(np.ascontiguousarray(array))
    lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides), ...)]
    span = as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,))
    return span, array.ctypes.data - low, array.strides


class Shelf:
    """Kept from pass to pass, and written only where the arrays have changed."""

    def __init__(self) -> None:
        self.segment: Segment | None = None
        self.version = 0  # of the segment, not of its contents

    def store(self, spans: Sequence[NDArray[np.uint8]], before_writing: Callable[[], None]) -> list[tuple[int, int]]:
        """Give the offset and size of each span."""
        layout = [(0, 0)] * len(spans)
        end = 0
        # Largest first, so that a small array which changes its size doesn't move a large one.
        for index in sorted(range(len(spans)), key=lambda index: -len(spans[index])):
            layout[index] = end, len(spans[index])
            end += -(-len(spans[index]) // ALIGNMENT) * ALIGNMENT
        if not spans:
            self.segment = None
            return layout
        fresh = self.segment is None or not end <= self.segment.size <= 2 * (end + _SLACK)
        if self.segment is None or fresh:
            self.segment, self.version = Segment(end + end // 16 + _SLACK), self.version + 1
        stored = np.frombuffer(self.segment.view, np.uint8)
        pieces = [
            (stored[offset : offset + size][start : start + _PIECE], span[start : start + _PIECE])
            for span, (offset, size) in zip(spans, layout)
            for start in range(0, size, _PIECE)
        ]
        if not fresh:
            pieces = [piece for piece, differs in zip(pieces, _each(_differs, pieces)) if differs]
            if pieces:
                before_writing()
        _each(np.copyto, pieces)
        return layout


def _each(function: Callable[[Any, Any], Any], pieces: list[tuple[Any, Any]]) -> list[Any]:
    if sum(len(piece) for piece, _ in pieces) <= _PIECE:
        return [function(*piece) for piece in pieces]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        return list(threads.map(function, *zip(*pieces)))


def _differs(stored: NDArray[np.uint8], span: NDArray[np.uint8]) -> bool:
    whole = len(span) // 8 * 8
    return bool(
        (stored[:whole].view(np.uint64) != span[:whole].view(np.uint64)).any() or (stored[whole:] != span[whole:]).any()
    )


class ShelfView:
    """A worker's view. It is mapped anew only if the user's code wrote to it, as faulting it in again is slow."""

    def __init__(self) -> None:
        self._view = memoryview(b"")
        self._version = 0

    def refresh(self, handle: Handle, size: int, version: int) -> memoryview:
        if version != self._version or not linux.is_unwritten(address_of(self._view), size):
            self._view, self._version = attach(handle, size, private=True), version
        return self._view
