"""`.shuffle()`: a permutation of the positions, or where elements have none, a window that they pass through.

The permutation is computed for any position on its own (`order/permutation.py`), so it takes no memory and a pass
can begin anywhere. Over files that don't fit in memory it keeps to a few blocks at a time (`order/blocks.py`).
Both forms are seeded from the epoch, the lap and the operator's number.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.ops.base import Context, Node, Operator, as_indexed
from feedline.ops.mix import IndexedMix
from feedline.order.blocks import Blocks, Order, Windows, edges_of
from feedline.order.dealing import into_stretches
from feedline.order.permutation import Positions, Tables, permute
from feedline.order.seeds import derive, generator
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.context import Item, TaskContext
from feedline.tasks.indexed import Fetched, IndexedNode, Moved, Selection, Source, joined_selections, nodes_in
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, UnarySequential, detached

_MOST_LISTED = 1 << 27  # positions, of 4 bytes each. This and the next decide the order.
_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class Shuffle(Operator):
    """Of a finite, indexed input."""

    commutes = True
    only_moves = True

    def series(self, inputs: Sequence[Node]) -> str:
        return "shuffle"

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        node, order = as_indexed(inputs[0]), context.order
        has_long_mix = any(isinstance(each, IndexedMix) and each.is_long for each in nodes_in(node))
        if order.version > 1 and (has_long_mix or needs_windows(node, order)):
            node = node.in_blocks()
        ranks = context.demand.ranks if order.version > 1 else 1  # in version 1 they took turns within each window
        shuffled: IndexedShuffle
        if order.version > 1 and (window := _window_for_scattered(node, order)):
            shuffled = ScatteredShuffle(node, context.number, window, ranks)
        elif windows := windows_of(node, order, ranks):
            shuffled = IndexedShuffle(node, context.number, windows)
        else:
            return IndexedShuffle(node, context.number)
        return Stretches(shuffled, ranks) if ranks > 1 else shuffled

    def readers(self, of_inputs: Sequence[int]) -> int:
        return min(1, *of_inputs)  # one window holds blocks of all that it reads


def windows_of(node: IndexedNode, order: Order, ranks: int = 1) -> Windows | None:
    """What a shuffle of the node keeps to."""
    return None if node.blocks is None else node.blocks.under(order, ranks)


def needs_windows(node: IndexedNode, order: Order) -> bool:
    """Whether the node reads blocks that a shuffle can't simply hold all of."""
    tables = _blocks_under(node)
    return any(blocks.dear for blocks in tables) or sum(each.total_bytes for each in tables) > (order.window_bytes or 0)


def _blocks_under(node: IndexedNode) -> list[Blocks]:
    return [each.blocks for each in nodes_in(node) if isinstance(each, Source) and each.blocks]


def _window_for_scattered(node: IndexedNode, order: Order) -> int | None:
    """How many blocks fit, if the node's elements lie all over more than that, and are few enough to be listed."""
    if not node.single or not 0 < (node.length or 0) <= _MOST_LISTED or not needs_windows(node, order):
        return None
    if not any(each.scatters and _blocks_under(each) for each in nodes_in(node)):
        return None
    return max(2, (order.window_bytes or 0) // max(1, *(blocks.largest_bytes for blocks in _blocks_under(node))))


@dataclass(frozen=True, eq=False)
class WindowShuffle(Operator):
    """Of any other input, through a buffer of `size` elements."""

    size: int

    def series(self, inputs: Sequence[Node]) -> str:
        return "window"

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return SequentialShuffle(context.sequential(inputs[0]), self.size, context.number)


@functools.lru_cache(maxsize=64)
def _shuffle_seed(seed: int, number: int) -> int:
    return derive(seed, "shuffle", number)


class IndexedShuffle(Moved):
    """A new permutation for each epoch and lap, or with `fixed`, the one that it names. It keeps to any `windows`."""

    scatters = True

    def __init__(
        self, child: IndexedNode, number: int, windows: Windows | None = None, fixed: int | None = None
    ) -> None:
        super().__init__(child, child.length)
        self.number, self.windows, self.fixed = number, windows, fixed
        self._tables = Tables()
        self._announced: dict[tuple[int, int], None] = {}  # the latest windows, with their keys

    def in_blocks(self) -> IndexedNode:
        return self.child.in_blocks()

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        runs = self._runs(positions, seed)
        if len(runs) == 1 or self.leads:
            return super().fetch(positions, seed, context)
        parts = [Moved.fetch(self, run, seed, context) for run in runs]
        elements = itertools.chain.from_iterable(part.elements for part in parts)
        return Fetched(elements, [sample for part in parts for sample in part.samples])

    def select(self, positions: Positions, seed: int) -> Selection | None:
        runs = self._runs(positions, seed)
        parts = [part for run in runs if (part := Moved.select(self, run, seed)) is not None]
        return joined_selections(parts) if len(parts) == len(runs) else None

    def _runs(self, positions: Positions, seed: int) -> list[Positions]:
        """One window is finished before the next begins, whose blocks would push out some that are still wanted."""
        if self.windows is None or not len(positions):
            return [positions]
        runs = self.windows.runs(positions, self._own_seed(seed))
        if self.child.blocks and self.child.blocks.dear:
            for run in runs:
                self._announce(self.windows, int(run[-1]), seed)
        return runs

    def _announce(self, windows: Windows, position: int, seed: int) -> None:
        """Tells the sources of the blocks that they are to fetch ahead, once for each window."""
        for number in windows.in_use(position, self._own_seed(seed)):
            if (seed, number) not in self._announced:
                self._announced = dict.fromkeys([*list(self._announced)[-7:], (seed, number)])
                self.child.expect(windows.rows_in(number, self._own_seed(seed)), seed)

    def _own_seed(self, seed: int) -> int:
        return _shuffle_seed(seed, self.number) if self.fixed is None else self.fixed

    def move(self, positions: Positions, seed: int) -> Positions:
        assert isinstance(self.length, int)
        seed = self._own_seed(seed)
        if self.windows is not None:
            return self.windows.shuffled(positions, seed)
        return permute(positions, self.length, seed, self._tables)


class ScatteredShuffle(IndexedShuffle):
    """Of elements that lie all over the blocks, as after `.shuffle().take(n)`.

    For each epoch and lap it lists the child's positions block by block, and shuffles that list by windows.
    """

    def __init__(self, child: IndexedNode, number: int, window: int, ranks: int) -> None:
        super().__init__(child, number)
        self._window, self._ranks = window, ranks
        self._lists: dict[int, tuple[NDArray[np.uint32], Windows]] = {}  # for the last two keys

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lists": {}}

    def _listed(self, seed: int) -> tuple[NDArray[np.uint32], Windows]:
        assert isinstance(self.length, int)
        with self._tables.lock:
            if seed not in self._lists:
                by_block: dict[Hashable, list[NDArray[np.uint32]]] = {}
                for start in range(0, self.length, _AT_ONCE):
                    positions = np.arange(start, min(start + _AT_ONCE, self.length))
                    for home, places in self.child.homes(positions, seed):
                        by_block.setdefault(home, []).append(positions[places].astype(np.uint32))
                edges = edges_of([sum(map(len, parts)) for parts in by_block.values()])
                listed = np.concatenate(list(itertools.chain.from_iterable(by_block.values())))
                self._lists = dict([*self._lists.items()][-1:])
                self._lists[seed] = listed, Windows(edges, self._window, self._ranks)
            return self._lists[seed]

    def _runs(self, positions: Positions, seed: int) -> list[Positions]:
        return self._listed(seed)[1].runs(positions, self._own_seed(seed))

    def move(self, positions: Positions, seed: int) -> Positions:
        listed, windows = self._listed(seed)
        return listed.take(windows.shuffled(positions, self._own_seed(seed))).astype(np.int64)


class Stretches(Moved):
    """Arranges a shuffle so that the rank which takes every `ranks`th position gets one stretch of its windows."""

    def __init__(self, child: IndexedShuffle, ranks: int) -> None:
        super().__init__(child, child.length)
        self.ranks = ranks

    def in_blocks(self) -> IndexedNode:
        return self.child.in_blocks()

    def move(self, positions: Positions, seed: int) -> Positions:
        assert isinstance(self.length, int)
        return into_stretches(positions, self.length, self.ranks)


class SequentialShuffle(UnarySequential):
    """Shuffles through a buffer: each new item takes the place of a random one, which goes out."""

    _DRAWS = 1024

    def __init__(self, child: SequentialNode, size: int, number: int) -> None:
        super().__init__(child, child.length)
        self.size, self.number = size, number

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        """Its resume points give the oldest item held. It begins by taking that in, with stand-ins for all before."""
        at = log.find(self, seed, count)
        if not at.point or (start := at.point[0] - self.size) <= 0:
            return Bookmark(0, count)
        return self.over_child(log, seed, Bookmark(start, count - start), at.point[0])

    def _slots(self, rng: np.random.Generator, log: ResumeLog, seed: int, start: int) -> Iterator[list[int]]:
        """Drawn in fixed blocks, so that how the items were chunked can't matter."""
        stride = max(16, min(self._DRAWS, 1 << self.size.bit_length() >> 2))
        came_at = np.zeros(self.size, np.int64)
        for block in itertools.count(0, self._DRAWS):
            slots = rng.integers(self.size, size=self._DRAWS)
            for made in range(block, block + self._DRAWS, stride) if block + self._DRAWS > start else ():
                log.record(self, seed, made, int(came_at.min()))
                first = max(made, start)
                some = slots[first - block : made + stride - block]
                came_at[some] = np.arange(len(some)) + first + self.size
                yield some.tolist()

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        rng = generator(seed, "window", self.number)
        slots = itertools.chain.from_iterable(self._slots(rng, runner.resume_log, seed, at.start))
        held: list[Item] = [(None, None)] * self.size if at.start else []
        for chunk in map(detached, chunks):
            room = self.size - len(held)
            held += chunk[:room]
            out = []
            for item, slot in zip(chunk[room:], slots):
                out.append(held[slot])
                held[slot] = item
            yield out
        yield [held[index] for index in rng.permutation(len(held)).tolist()]
