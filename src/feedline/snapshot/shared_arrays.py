"""The large arrays inside the user's objects lie in one mapping, which every worker sees copy-on-write.

So a dataset's arrays cost one copy, however many workers there are, and what a worker writes to them stays its own.

A pass must see the arrays as they are when it begins, and nothing tells that an array was written to. So each pass
hashes them piece by piece, and writes the pieces whose digest is new. That is done in place, once the last pass's tasks
have ended. Only if the arrays no longer fit, or the old contents must stay, is there a new mapping.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from feedline import linux
from feedline.ipc.memory import Handle, SharedMemory, address_of, attach, round_up

LARGE = 16 * 1024

PIECE = 2 << 20
_SLACK = 1 << 20

Region = tuple[int, NDArray[np.uint8]]  # an offset in the mapping, and what belongs there


def raw_bytes(array: NDArray[Any]) -> tuple[NDArray[np.uint8], int, tuple[int, ...]]:
    """The bytes to store for an array, with its offset and strides in them.

    A view with gaps is made dense. One that overlaps itself, as sliding windows do, stays as it is.
    """
    array = np.asarray(array)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    low = sum(reach for reach in reaches if reach < 0)
    high = sum(reach for reach in reaches if reach > 0) + array.itemsize
    if high - low > array.nbytes:
        return raw_bytes(np.ascontiguousarray(array))
    lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides), ...)]
    span = as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,))
    return span, -low, array.strides


class SharedArrays:
    """Kept from pass to pass, and written only where the arrays have changed."""

    def __init__(self) -> None:
        self.memory: SharedMemory | None = None
        self.version = 0  # of the memory, not of its contents
        self.stamps = np.zeros(0, np.int64)  # how often each PIECE bytes of the memory have been written to
        self._digests: dict[tuple[int, int], bytes] = {}  # by offset and size: a comparison would read twice as much

    def store(
        self, spans: Sequence[NDArray[np.uint8]], before_writing: Callable[[], None] | None
    ) -> list[tuple[int, int]]:
        """Bring the mapping up to date, and give the offset and size of each span in it.

        Args:
            spans: The bytes of each array, from `raw_bytes`.
            before_writing: Returns when no worker reads the old contents any more. With None, they are never written
                over.
        """
        regions, layout, end = _lay_out(spans)
        if not spans:
            self.memory = None
            return layout
        pieces = [piece for offset, span in regions for piece in _pieces(span, offset)]
        if self.memory is not None and end <= self.memory.size <= 2 * (end + _SLACK):
            if not (changed := self._changed(pieces)):
                return layout
            if before_writing is not None:
                before_writing()
                self._write(self.memory, changed)
                return layout
        self._digests, self.version = {}, self.version + 1
        self.memory = SharedMemory(end + end // 16 + _SLACK)
        self.stamps = np.zeros(-(-self.memory.size // PIECE), np.int64)
        self._write(self.memory, pieces)
        return layout

    def _changed(self, pieces: list[Region]) -> list[Region]:
        """The pieces that differ from what is stored. It forgets the digests of all that will be written over."""
        found = {(offset, len(piece)): digest for (offset, piece), digest in zip(pieces, _digests_of(pieces))}
        self._digests = dict(self._digests.items() & found.items())
        return [(offset, piece) for offset, piece in pieces if (offset, len(piece)) not in self._digests]

    def _write(self, memory: SharedMemory, pieces: list[Region]) -> None:
        """The digest is of what was stored, since another thread may be changing the array."""

        def write(offset: int, piece: NDArray[np.uint8]) -> None:
            stored = np.frombuffer(memory.view, np.uint8, len(piece), offset)
            stored[...] = piece
            self._digests[offset, len(piece)] = xxhash.xxh3_128_digest(stored.data)

        for offset, piece in pieces:
            self.stamps[offset // PIECE : (offset + len(piece) - 1) // PIECE + 1] += 1
        _each(write, pieces)


def digest_of(array: NDArray[Any]) -> bytes:
    """Of the bytes of a C-contiguous array."""
    return b"".join(_digests_of(_pieces(array.reshape(-1).view(np.uint8))))


def _pieces(span: NDArray[np.uint8], offset: int = 0) -> list[Region]:
    return [(offset + start, span[start : start + PIECE]) for start in range(0, len(span), PIECE)]


def _digests_of(pieces: list[Region]) -> list[bytes]:
    return _each(lambda offset, piece: xxhash.xxh3_128_digest(piece.data), pieces)


def _lay_out(spans: Sequence[NDArray[np.uint8]]) -> tuple[list[Region], list[tuple[int, int]], int]:
    """Spans that overlap, as many windows on one series do, are stored once."""
    starts = [span.ctypes.data for span in spans]
    groups: list[tuple[int, list[int]]] = []  # where each ends, and its spans
    for index in sorted(range(len(spans)), key=starts.__getitem__):
        end = starts[index] + len(spans[index])
        if groups and starts[index] < groups[-1][0]:
            groups[-1][1].append(index)
            groups[-1] = max(end, groups[-1][0]), groups[-1][1]
        else:
            groups.append((end, [index]))
    regions, layout, offset = [], [(0, 0)] * len(spans), 0
    # Largest first, so that a small array which changes its size doesn't move a large one.
    for end, members in sorted(groups, key=lambda group: (starts[group[1][0]] - group[0], min(group[1]))):
        start = starts[members[0]]
        regions.append((offset, as_strided(spans[members[0]], (end - start,), (1,))))
        for index in members:
            layout[index] = offset + starts[index] - start, len(spans[index])
        offset += round_up(end - start)
    return regions, layout, offset


def _each(function: Callable[[int, NDArray[np.uint8]], Any], pieces: list[Region]) -> list[Any]:
    """On a few threads. Not a ThreadPoolExecutor, which refuses work once the main thread has ended."""
    results: list[Any] = [None] * len(pieces)
    waiting = deque(enumerate(pieces))

    def work() -> None:
        while waiting:
            with contextlib.suppress(IndexError):
                index, piece = waiting.popleft()
                results[index] = function(*piece)

    count = min(os.cpu_count() or 1, 8, 1 + sum(len(piece) for _, piece in pieces) // (4 * PIECE))
    helpers = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
    try:
        for helper in helpers:
            helper.start()
        work()
    finally:
        waiting.clear()
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return results


class SharedArraysView:
    """A worker's view. It is mapped anew only if the user's code wrote to it, as faulting it in again is slow."""

    def __init__(self) -> None:
        self._view = memoryview(b"")
        self._version = 0

    def refresh(self, handle: Handle, size: int, version: int) -> memoryview:
        """The arrays' bytes, without what this worker wrote to them in the last pass."""
        if version != self._version or not linux.is_unwritten(address_of(self._view), size):
            self._view, self._version = attach(handle, size, private=True), version
        return self._view
