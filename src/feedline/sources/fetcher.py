"""Downloads the blocks of one table ahead of their use, several at a time, for one pass in one process.

A shuffle tells which blocks come next. Without one, they are taken to come in order. The fetcher holds a block only
until its table takes it: from then on the plan's `BlockCache` does. Worker processes go through a `ShardCache`, the
user's or a temporary one, so that a block that all of them need is downloaded once.
"""

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any, Protocol

import xxhash

from feedline.sources.files import REQUESTS_AT_ONCE, FileList, RemoteFile
from feedline.sources.retries import abandoned
from feedline.sources.shard_cache import Parts, ShardCache, TemporaryCache

_IN_ORDER_BYTES = 64 << 20  # fetched ahead when blocks come in order
_THRASHING = 20

logger = logging.getLogger("feedline")


class BlockLoader(Protocol):
    """The blocks of a table. It doesn't hold the table, so that dropping that ends the downloads."""

    files: FileList
    count: int
    largest_bytes: int
    timeout: float

    def name(self) -> str:
        """Tells these blocks from those of the pipeline's other tables."""

    def key(self, number: int) -> Sequence[object] | None:
        """Plain values that tell this block's bytes from any others, or None if there are none such."""

    def load(self, number: int) -> Parts:
        """Downloads the block."""


class Fetcher:
    """A copy that is sent to another process is empty.

    Args:
        loader: Gives the blocks.
        window: How many a shuffle mixes at a time.
        cache: The user's, if any.
    """

    def __init__(self, loader: BlockLoader, window: int, cache: ShardCache | None, home: int | None = None) -> None:
        self._loader, self._window, self._cache = loader, window, cache
        self._home = os.getpid() if home is None else home  # the process that compiled the plan
        self._temporary: TemporaryCache | None = None
        self._futures: dict[int, Future[Parts]] = {}  # the oldest first
        self._queue: deque[int] = deque()  # of those that have not begun
        self._lock = threading.Lock()
        self._threads = self._taken = 0
        self._is_told = False
        self._is_gone = threading.Event()
        weakref.finalize(self, self._is_gone.set).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self._loader, self._window, self._cache, 0)

    def expect(self, numbers: Iterable[int]) -> None:
        """These will be wanted soon. They begin with the next `start`, so that laying a task out downloads nothing."""
        with self._lock:
            self._is_told = True
            self._add(numbers)

    def start(self, wanted: Sequence[int] = ()) -> None:
        """Sets the downloads going, with those that are `wanted` now before the others."""
        if not wanted and not self._queue:
            return
        with self._lock:
            self._add(wanted)
            self._queue.extendleft(reversed(wanted))
            self._taken += len(wanted)
            self._check_for_thrashing(len(wanted))
            if wanted and not self._is_told and self._taken > 1:
                ahead = min(2 * self._taken, REQUESTS_AT_ONCE, max(1, _IN_ORDER_BYTES // self._loader.largest_bytes))
                self._add(range(max(wanted) + 1, min(max(wanted) + 1 + ahead, self._loader.count)))
            file = self._loader.files[0]
            at_once = file.store.downloads_at_once if isinstance(file, RemoteFile) else REQUESTS_AT_ONCE
            for _ in range(min(len(self._queue), at_once - self._threads)):
                arguments = weakref.ref(self), self._is_gone
                threading.Thread(target=_work, args=arguments, name="feedline-fetch", daemon=True).start()
                self._threads += 1

    def take(self, number: int) -> Parts:
        """The block, once it has come. If it has not begun, this thread downloads it."""
        with self._lock:
            future = self._futures.pop(number, None)
        if future is None or future.cancel():
            return _fetch(self._loader, self._sharing(), number)
        while not future.done():  # a wait with no limit would look like a deadlock to the watch on forked workers
            wait([future], 1)
        return future.result()

    def _check_for_thrashing(self, newly_taken: int) -> None:
        """Blocks that nobody announced, and that have all been fetched several times, are being read at random."""
        if not self._is_told and self._taken - newly_taken < _THRASHING * self._loader.count <= self._taken:
            logger.warning(
                "each block of %s has been fetched %d times on average. Unless the data is repeated that often, its "
                "rows are being read in a scattered order: put .shuffle() right after the source or its .split().",
                self._loader.files[0].name,
                _THRASHING,
            )

    def _add(self, numbers: Iterable[int]) -> None:
        fresh = [number for number in numbers if number not in self._futures]
        # This worker may never be given a task that needs some of what it has fetched.
        while self._futures and len(self._futures) + len(fresh) > max(2 * self._window, 2 * REQUESTS_AT_ONCE):
            self._futures.pop(next(iter(self._futures))).cancel()
        self._futures.update({number: Future() for number in fresh})
        self._queue += fresh

    def _next(self) -> tuple[int, "Future[Parts]"] | None:
        with self._lock:
            while self._queue:
                future = self._futures.get(number := self._queue.popleft())
                if future is not None and not future.running() and not future.done():
                    future.set_running_or_notify_cancel()
                    return number, future
            self._threads -= 1
            return None

    def _sharing(self) -> ShardCache | None:
        if self._cache is not None or os.getpid() == self._home:
            return self._cache
        with self._lock:
            if self._temporary is None:
                name = xxhash.xxh3_64_hexdigest(ascii(self._loader.name()).encode())
                self._temporary = TemporaryCache(name, 3 * self._window * self._loader.largest_bytes)
            return self._temporary


def _fetch(loader: BlockLoader, cache: ShardCache | None, number: int) -> Parts:
    if cache is None or (key := loader.key(number)) is None:
        return loader.load(number)
    return cache.get(key, lambda: loader.load(number), loader.timeout)


def _work(owner: "weakref.ref[Fetcher]", is_gone: threading.Event) -> None:
    """A daemon thread's: one of a pool would keep the program from ending while it retries."""
    abandoned.set((is_gone,))
    while (fetcher := owner()) is not None and (job := fetcher._next()) is not None:
        (number, future), loader, cache = job, fetcher._loader, fetcher._sharing()
        del fetcher
        try:
            future.set_result(_fetch(loader, cache, number))
        except BaseException as error:
            future.set_exception(error)
