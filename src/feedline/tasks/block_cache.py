"""The decoded blocks that one process holds for one pass, within one budget for all of the pass's sources.

Blocks are decoded in *bundles*: a large one alone, or several small ones that were wanted at the same moment. The least
recently used bundle is dropped first. Sizes are the estimates that the order was made from, so a shuffle's window
always fits.

Threads share the work. One that wants a bundle which nobody has begun decodes it, and it waits for another thread only
when there is nothing left to begin. A bundle that has been dropped lives on for the threads that still read it.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from feedline.data.memory import Allocate
from feedline.tasks.block_memory import BlockMemory


class Bundle:
    """Some blocks of one table, which are decoded and dropped together."""

    def __init__(self, owner: Hashable, numbers: list[int], size: int) -> None:
        self.owner, self.numbers, self.size = owner, numbers, size
        self.content: Any = None  # until it has been decoded
        self.was_held = False
        self.lock = threading.Lock()  # held by the thread that decodes it


class BlockCache:
    """A copy that is sent to another process is empty."""

    def __init__(self, budget: int, readers: int = 1) -> None:
        """`readers` is the number of places in the plan that read blocks at one time."""
        self.budget, self.readers = budget, readers
        self.largest = self.total = 0  # bytes of the largest block, and of all
        self.memory = BlockMemory()
        self._bundles: dict[Bundle, None] = {}  # those that are decoded, the least recently used first
        self._homes: dict[tuple[Hashable, int], Bundle] = {}  # of each table's blocks, also before decoding
        self._size = 0
        self._earlier: list[tuple[weakref.ref[BlockCache], Hashable]] = []  # whose blocks of a table it has taken over
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self.budget, self.readers), {"largest": self.largest, "total": self.total}

    def expect(self, largest: int, total: int) -> None:
        """Each table tells its sizes while the plan is compiled."""
        self.largest, self.total = max(self.largest, largest), self.total + total

    @property
    def holds_all(self) -> bool:
        """Whether no block is ever dropped."""
        return self.total <= self.limit

    @property
    def limit(self) -> int:
        """A window has at least two blocks. One more is for a thread that is a little behind."""
        return max(self.budget, 2 * self.largest * self.readers) + self.largest

    def bundles_for(
        self, owner: Hashable, numbers: Iterable[int], plan: Callable[[list[int]], Iterable[Bundle]]
    ) -> list[Bundle]:
        """The bundles that hold these blocks. `plan` makes empty ones for the blocks that have none, if it likes."""
        with self._lock:
            while self._earlier:
                self._empty(*self._earlier.pop())
            found: dict[Bundle, None] = {}
            missing = []
            for number in numbers:
                if (bundle := self._homes.get((owner, number))) is None:
                    missing.append(number)
                else:
                    found[bundle] = None
            for bundle in found:
                if bundle in self._bundles:
                    self._bundles[bundle] = self._bundles.pop(bundle)
            if missing:
                for bundle in plan(missing):
                    self._register(bundle)
                    found[bundle] = None
            return list(found)

    def drop(self, owner: Hashable, before: int) -> None:
        """Forget the blocks of a table that come before this one."""
        with self._lock:
            for bundle in [each for each in self._bundles if each.owner is owner and each.numbers[-1] < before]:
                self._remove(bundle)

    def adopt(self, other: "BlockCache", owner: Hashable) -> None:
        """Keep what the cache of an earlier pass has decoded of a table."""
        with self._lock:
            self.memory = other.memory
            self._earlier.append((weakref.ref(other), owner))
            for bundle in other._bundles.copy():
                is_new = not any((owner, number) in self._homes for number in bundle.numbers)
                # A bundle that a window wants only a part of would take the room of blocks that it wants.
                suits = len(bundle.numbers) == 1 or (self.holds_all and other.holds_all)
                if bundle.owner is owner and bundle.content is not None and is_new and suits:
                    self._register(bundle)
                    self._hold(bundle)

    def allocator(self, size: int) -> Allocate:
        """For the arrays of one bundle. There is room for gaps, and for dropped bundles that are still being read."""
        held = min(self.total, self.limit)
        return self.memory.allocator(size, held + held // 2 + self.largest)

    def decoded(
        self,
        bundles: list[Bundle],
        decode: Callable[[Sequence[int]], Any],
        store: Callable[[Any], Any] = lambda content: content,
    ) -> Iterator[Bundle]:
        """Each bundle, once it has its content. The list is emptied on the way, so that it keeps none alive.

        Args:
            bundles: From `bundles_for`.
            decode: Of the numbers of a bundle's blocks.
            store: Makes the content of what `decode` gave. By then older bundles have made room for it.
        """
        while bundles:
            ready = (bundle for bundle in bundles if bundle.content is not None)
            free = (bundle for bundle in bundles if not bundle.lock.locked())
            bundle = next(ready, None) or next(free, bundles[0])
            if bundle.content is None:
                with bundle.lock:
                    if bundle.content is None:
                        bundle.content = store(self._make_room(bundle, decode(bundle.numbers)))
            bundles.remove(bundle)
            yield bundle

    def _make_room(self, bundle: Bundle, decoded: Any) -> Any:
        """Only once it is decoded, so that a thread which is a little behind still finds the older ones."""
        with self._lock:
            if not bundle.was_held:  # as it was if storing it has failed once
                self._hold(bundle)
        return decoded

    @staticmethod
    def _empty(reference: "weakref.ref[BlockCache]", owner: Hashable) -> None:
        """Once this pass reads, an earlier one must not keep blocks alive. It never waits: a fork may hold the lock."""
        if (other := reference()) is not None and other._lock.acquire(blocking=False):
            try:
                for bundle in [each for each in other._bundles if each.owner is owner]:
                    other._remove(bundle)
            finally:
                other._lock.release()

    def _register(self, bundle: Bundle) -> None:
        self._homes.update({(bundle.owner, number): bundle for number in bundle.numbers})

    def _hold(self, bundle: Bundle) -> None:
        bundle.was_held = True
        while self._bundles and self._size + bundle.size > self.limit:
            self._remove(next(iter(self._bundles)))
        self._bundles[bundle] = None
        self._size += bundle.size

    def _remove(self, bundle: Bundle) -> None:
        del self._bundles[bundle]
        for number in bundle.numbers:
            del self._homes[bundle.owner, number]
        self._size -= bundle.size
