"""Recycled buffers for large arrays, since fresh pages cost more than filling them does.

Theory of operation

A shared buffer has one writer and one reader, which are the two ends of a connection. The writer makes it, gives it a
number, and announces it once; from then on both have it mapped, and messages name it by that number. At any time it is
in one of three states:

1. Idle. It is in the writer's `Outgoing`, which may `take` it and fill it.
2. Lent. A message has named it. The reader's `Incoming` makes one root array over it, and every array, slice or tensor
   that the consumer gets keeps that root alive. The writer doesn't touch it.
3. Returning. The root has died, which a weak reference reports. The number rides back on the next message that the
   reader sends anyway, and the writer makes the buffer idle.

The guarantees follow from that:

- A batch is the user's to keep and to change. Its buffer is written again only after its last view has died.
- Nobody ever waits for a buffer. A writer with none idle makes another, so a consumer that keeps every batch costs
  memory and never a deadlock. The prefetch is bounded by the scheduler, and not here.
- A batch outlives its worker, since the reader has a mapping of its own.

The reader has a buffer dropped, and not reused, in two cases. One is that enough of its size are idle. The other is
that this process forked while the buffer was lent: the child has the same shared pages and its own copy of the views,
whose death can't be seen from here.

`LocalBuffers` does the same for batches that never leave their process.
"""

import math
import os
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline import linux
from feedline.ipc.memory import SharedMemory, address_of, aligned_bytes

SMALL = 16 * 1024  # below this an array is copied, so that keeping labels never pins the images beside them

_MOST_LENT = 4096  # past this many, arrays are copied out: each buffer is a mapping, and kernels limit those
_WORTH_POPULATING = 256 * 1024  # bytes
_IDLE_BYTES, _IDLE_LEAST, _IDLE_MOST = 256 << 20, 8, 2048  # spare buffers worth keeping, for each size

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def capacity_for(size: int) -> int:
    """Sizes round up to a power of two, which costs nothing until the pages are touched."""
    return 1 << (size - 1).bit_length()


def _worth_keeping(idle: int, capacity: int) -> bool:
    """Whether to keep one more buffer of this capacity, when `idle` of them are spare already."""
    return idle < min(max(_IDLE_LEAST, _IDLE_BYTES // capacity), _IDLE_MOST)


class _Loan(weakref.ref[NDArray[np.uint8]]):
    """A weak reference to the root array over a buffer, which remembers the buffer and how often the process had
    forked.
    """

    __slots__ = ("buffer", "forks")
    buffer: Any
    forks: int


class _Loans:
    """Tells which buffers have lost their last view."""

    def __init__(self) -> None:
        self._open: dict[int, _Loan] = {}
        self._ended: deque[_Loan] = deque()

    def __len__(self) -> int:
        return len(self._open)

    def lend(self, view: memoryview, buffer: object) -> NDArray[np.uint8]:
        """The root array over `view`. When it has died, `ended` gives `buffer`."""
        # Every array, tensor and slice made from this one keeps it alive.
        root = np.frombuffer(view, np.uint8)
        # The callback is C code: safe on any thread, and no Ctrl-C can get lost in it.
        loan = _Loan(root, self._ended.append)
        loan.buffer, loan.forks = buffer, _forks
        self._open[id(loan)] = loan
        return root

    def buffers(self) -> set[Any]:
        """Those that are lent now."""
        return {loan.buffer for loan in self._open.values()}

    def ended(self) -> Iterator[tuple[Any, bool]]:
        """Each buffer that has come back, and whether a forked child of this process may still be reading it."""
        while self._ended:
            loan = self._ended.popleft()
            del self._open[id(loan)]
            yield loan.buffer, loan.forks != _forks


class LocalBuffers:
    """For batches that are made in the process that reads them. Each thread has its own."""

    def __init__(self) -> None:
        self._loans = _Loans()
        self._idle: defaultdict[int, list[memoryview]] = defaultdict(list)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An aligned, uninitialised array, whose memory is used again once nothing views it."""
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            return np.empty(shape, dtype)
        if size < 8 * SMALL:  # malloc recycles these well enough
            return np.ndarray(shape, dtype, aligned_bytes(size))
        for view, _ in self._loans.ended():
            if _worth_keeping(len(self._idle[len(view)]), len(view)):
                self._idle[len(view)].append(view)
        idle = self._idle[capacity_for(size)]
        view = idle.pop() if idle else aligned_bytes(capacity_for(size)).data
        return np.ndarray(shape, dtype, self._loans.lend(view[:size], view))


class Outgoing:
    """The shared buffers that this end of a connection writes.

    Args:
        announce: Tells the reader of a new buffer and its number, before any message can name it.
    """

    def __init__(self, announce: Callable[[int, SharedMemory], None]) -> None:
        self._announce = announce
        self._views: dict[int, memoryview] = {}
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._mapped: dict[int, int] = {}  # how many bytes of each have pages here
        self._made = 0

    def take(self, size: int) -> tuple[int, memoryview]:
        """The number and the memory of a buffer of at least this size. It is the caller's until `give_back`."""
        capacity = capacity_for(size)
        if idle := self._idle[capacity]:
            number = idle.pop()  # the newest, which is the likeliest to be in the cache
        else:
            number = self._made = self._made + 1
            memory = SharedMemory(capacity)
            self._views[number] = memory.view
            self._announce(number, memory)
        if size > self._mapped.get(number, _WORTH_POPULATING):
            self._mapped[number] = size
            linux.populate(address_of(self._views[number]), size)
        return number, self._views[number]

    def adopt(self, views: Sequence[memoryview]) -> None:
        """Begin with buffers that the reader has mapped already, and has given to `Incoming.adopt`."""
        for self._made, view in enumerate(views, 1):
            self._views[self._made] = view
            self._idle[len(view)].append(self._made)

    def give_back(self, number: int) -> None:
        """A negative number means that the reader wants the buffer dropped."""
        if number < 0:
            del self._views[-number]
            self._mapped.pop(-number, None)
        else:
            self._idle[len(self._views[number])].append(number)


class Incoming:
    """The shared buffers that this end of a connection reads.

    It also counts which of them the writer has idle, since it is the reader that decides when one is dropped.
    """

    def __init__(self) -> None:
        self._views: dict[int, memoryview] = {}
        self._loans = _Loans()
        self._idle: set[int] = set()
        self._idle_by_size = Counter[int]()

    def add(self, number: int, view: memoryview) -> None:
        """Note a buffer that the writer has announced."""
        self._views[number] = view

    def adopt(self, views: Sequence[memoryview]) -> None:
        """Begin with buffers of an earlier worker, in the order in which the new one gives them to `Outgoing.adopt`."""
        for number, view in enumerate(views, 1):
            self._views[number] = view
            self._idle.add(number)
            self._idle_by_size[len(view)] += 1

    def surrender(self) -> list[memoryview]:
        """Once their writer has ended: the buffers that nothing here refers to, for another writer to adopt."""
        self.returns()
        lent, views, self._views = self._loans.buffers(), self._views, {}
        return [view for number, view in views.items() if number not in lent]

    def borrow(self, number: int) -> NDArray[np.uint8]:
        """The root array over a buffer that a message has named."""
        view = self._views[number]
        if number in self._idle:
            self._idle.remove(number)
            self._idle_by_size[len(view)] -= 1
        return self._loans.lend(view, number)

    @property
    def crowded(self) -> bool:
        """Whether the consumer keeps so many batches that further ones should be copied out of their buffers."""
        return len(self._loans) > _MOST_LENT

    def returns(self) -> list[int]:
        """The buffers to hand back to their writer, as `Outgoing.give_back` takes them."""
        numbers = []
        for number, seen_by_a_fork in self._loans.ended():
            size = len(self._views[number])
            if seen_by_a_fork or not _worth_keeping(self._idle_by_size[size], size):
                del self._views[number]
                numbers.append(-number)
            else:
                self._idle.add(number)
                self._idle_by_size[size] += 1
                numbers.append(number)
        return numbers
