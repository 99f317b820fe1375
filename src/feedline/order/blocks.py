"""Orders for rows that are decoded a block at a time, such as a row group or a stretch of text.

A full permutation of such rows would decode most blocks for every batch, unless all of them fit in memory. So a shuffle
of larger data permutes the blocks, and then the rows within each *window* of as many blocks as fit.

`Blocks` says where a node's blocks lie and how large they are. `Order` says how much memory a shuffle may count on, and
which version of these rules applies. Together they give `Windows`, which does the arithmetic.

In a job, the shuffled blocks are first cut into a stretch for each rank, and no window reaches over the end of one.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from feedline.order.dealing import stretch_starts
from feedline.order.permutation import TABLE_LIMIT, Positions, Tables, permute
from feedline.order.seeds import derive

SHUFFLE_BYTES = 256 << 20

_GOLDEN = 0.6180339887498949
_CELLS = 32  # for each stretch, in the table that `find` makes
# Rows of a window, up to which its permutation is a table. Making one stops all threads, for 15 ns a row. It decides
# the order in version 2.
_LONGEST_TABLE = 1 << 16
_MOST_BLOCKS = 1 << 20  # that the laps of a repeat may add up to


class Order(NamedTuple):
    """What decides the order of a pass, besides the pipeline, the data and the seed. A saved state holds it.

    In version 1 only Parquet had windows, each source had a budget of its own, and sizes were guessed from above.
    Ranks took turns within each window, and kept the same shards of a stream in every lap.
    """

    version: int = 2
    window_bytes: int | None = None  # for each shuffle. The compiler works it out, unless a state has it.
    dear: tuple[int, ...] | None = None  # the sources that are read as dear blocks, by number. Likewise.


NEWEST = Order()


class Windows:
    """Block `i` holds the rows from `edges[i]` up to `edges[i + 1]`. A shuffle mixes `window` blocks at a time."""

    def __init__(self, edges: Positions, window: int, ranks: int = 1, longest_table: int = TABLE_LIMIT) -> None:
        self.edges, self.window, self.ranks = edges, window, ranks
        self._layout: tuple[int, Positions, Positions, Positions] | None = None
        self._tables = Tables(longest=longest_table)

    def shuffled(self, positions: Positions, seed: int) -> Positions:
        """Shuffles the blocks, then the rows within each `window` of them."""
        shifts, edges, window_edges = self._laid_out(seed)
        mixed = permute_within(window_edges, positions, seed, self._tables)
        mixed += shifts.take(find(edges, mixed))
        return mixed

    def runs(self, positions: Positions, seed: int) -> list[Positions]:
        """Rising positions, cut wherever a window ends. Others are left whole."""
        if len(positions) < 2:
            return [positions]
        window_edges = self._laid_out(seed)[2]
        first, last = find(window_edges, positions[[0, -1]]).tolist()
        if first >= last or (positions[1:] < positions[:-1]).any():
            return [positions]
        return [
            run for run in np.split(positions, positions.searchsorted(window_edges[first + 1 : last + 1])) if len(run)
        ]

    def in_use(self, position: int, seed: int) -> range:
        """The window that holds a position, and from a quarter of the way through it, the next of the same rank."""
        window_edges = self._laid_out(seed)[2]
        number = int(window_edges.searchsorted(position, side="right")) - 1
        start, stop = window_edges[number : number + 2].tolist()
        has_next = position - start >= (stop - start) // 4 and stop not in self._stretch_ends
        return range(number, number + 1 + has_next)

    def rows_in(self, number: int, seed: int) -> Positions:
        """A row of each block of a window."""
        shifts, edges, window_edges = self._laid_out(seed)
        start, stop = window_edges[number : number + 2].tolist()
        places = np.arange(edges.searchsorted(start, side="right") - 1, edges.searchsorted(stop))
        places = places[edges[places] < edges[places + 1]]
        rows: Positions = edges[places] + shifts[places]
        return rows

    @functools.cached_property
    def _stretches(self) -> Positions:
        return stretch_starts(np.arange(self.ranks + 1), int(self.edges[-1]), self.ranks)

    @functools.cached_property
    def _stretch_ends(self) -> set[int]:
        return set(self._stretches[1:].tolist())

    def _laid_out(self, seed: int) -> tuple[Positions, Positions, Positions]:
        """With the blocks in their new order: how far each is from its old place, their edges, and the windows'."""
        layout = self._layout
        if layout is None or layout[0] != seed:
            count = len(self.edges) - 1
            order = permute(np.arange(count, dtype=np.int64), count, seed)
            edges = edges_of(np.diff(self.edges)[order])
            layout = self._layout = seed, self.edges[order] - edges[:-1], edges, self._window_edges(edges)
        return layout[1:]

    def _window_edges(self, edges: Positions) -> Positions:
        """The blocks that each stretch touches are divided evenly among as few windows as hold them."""
        starts, stops = self._stretches[:-1], self._stretches[1:]
        firsts, ends = find(edges, starts), edges.searchsorted(stops)
        firsts[0], ends[-1] = 0, len(edges) - 1
        blocks = np.maximum(ends - firsts, 0)
        windows = -(-blocks // self.window)
        ranks = np.repeat(np.arange(self.ranks), windows)
        numbers = np.arange(len(ranks)) - edges_of(windows)[ranks]
        inner = np.maximum(edges[firsts[ranks] + numbers * blocks[ranks] // windows[ranks]], starts[ranks])
        return np.append(inner, edges[-1])


@dataclass(frozen=True, eq=False)
class Blocks:
    """The blocks of a node.

    Args:
        edges: Block `i` holds the positions from `edges[i]` up to `edges[i + 1]`.
        largest_bytes: What the largest takes in memory, once decoded.
        total_bytes: What all take.
        dear: They cost so much to fetch that a shuffle goes by blocks even if all fit.
        format_1: The windows that version 1 of the order has here, if any. The members of a split follow from these.
    """

    edges: Positions
    largest_bytes: int
    total_bytes: int
    dear: bool = False
    format_1: Windows | None = None

    @classmethod
    def of(
        cls, counts: Sequence[int] | Positions, largest_bytes: int, total_bytes: int, dear: bool = False
    ) -> "Blocks":
        """With `counts` rows in each."""
        return cls(edges_of(counts), largest_bytes, total_bytes, dear)

    def window(self, order: Order) -> int | None:
        """How many a shuffle mixes at a time, or None if it makes a full permutation."""
        budget = SHUFFLE_BYTES if order.window_bytes is None else order.window_bytes
        if self.total_bytes <= budget and not self.dear:
            return None
        return max(2, budget // max(1, self.largest_bytes))

    def under(self, order: Order, ranks: int = 1) -> Windows | None:
        """The windows of a shuffle, or None if it makes a full permutation."""
        if order.version == 1:
            return self.format_1
        window = self.window(order)
        if window is None or (window >= len(self.edges) - 1 and not self.dear):
            return None
        return Windows(self.edges, window, ranks, _LONGEST_TABLE)

    def moved(self, move: Callable[[Positions], Positions]) -> "Blocks":
        """Those of a node that keeps some of these rows, in order. `move` gives its edges for these."""
        edges, format_1 = move(self.edges), self.format_1
        if format_1 is not None:
            format_1 = Windows(move(format_1.edges), format_1.window)
        total = min(self.total_bytes, self.largest_bytes * (len(edges) - 1))
        return replace(self, edges=edges, total_bytes=total, format_1=format_1)

    def sliced(self, start: int, stop: int) -> "Blocks":
        """Those of the rows from `start` up to `stop`."""
        return self.moved(lambda edges: np.unique(np.clip(edges, start, stop)) - start)

    def repeated(self, laps: int) -> "Blocks | None":
        """Each lap has blocks of its own, so that a row's repeats lie far apart. They take no more memory."""
        if laps * len(self.edges) > _MOST_BLOCKS:
            return None
        return replace(self, edges=edges_of(np.tile(np.diff(self.edges), laps)), format_1=None)


def joined_blocks(parts: Sequence[tuple[int, Blocks | None]]) -> Blocks | None:
    """The blocks of several nodes, one after another. Each comes with its length."""
    known = [blocks for _, blocks in parts if blocks is not None]
    if not known:
        return None
    usual = max(1, int(np.concatenate([np.diff(blocks.edges) for blocks in known]).mean()))
    counts, counts_1 = [], []
    for length, blocks in parts:
        if blocks is None:  # it can be read anywhere. As a single block, all of it would fall into one window.
            counts.append(np.diff(np.arange(0, length, max(usual, length // _MOST_BLOCKS)), append=length))
        else:
            counts.append(np.diff(blocks.edges))
        counts_1.append(np.diff(blocks.format_1.edges if blocks and blocks.format_1 else [0, length]))
    format_1 = None
    if windows := [blocks.format_1.window for blocks in known if blocks.format_1]:
        format_1 = Windows(edges_of(np.concatenate(counts_1)), min(windows))
    return Blocks(
        edges_of(np.concatenate(counts)),
        max(blocks.largest_bytes for blocks in known),
        sum(blocks.total_bytes for blocks in known),
        any(blocks.dear for blocks in known),
        format_1,
    )


class Part:
    """A random share of every block, from the fraction `begin` to `end`. Shares that don't overlap are disjoint."""

    def __init__(self, whole: Windows, begin: float, end: float, seed: int) -> None:
        sizes = np.diff(whole.edges)
        # Each block rounds in its own way, so that small blocks don't all round towards the same part.
        rounding = (0.5 + np.arange(len(sizes)) * _GOLDEN) % 1
        low, high = (np.minimum((sizes * edge + rounding).astype(np.int64), sizes) for edge in (begin, end))
        self.windows = Windows(edges_of(high - low), whole.window)
        self._shifts, self._whole, self._seed = whole.edges[:-1] + low - self.windows.edges[:-1], whole, seed
        self._tables = Tables(room=4 * whole.window * max(1024, int(sizes.max())))  # one for each block of a window

    def rows(self, positions: Positions) -> Positions:
        """The row of the whole at each position of this part."""
        unmixed = positions + self._shifts.take(find(self.windows.edges, positions))
        return permute_within(self._whole.edges, unmixed, self._seed, self._tables)


def find(edges: Positions, positions: Positions) -> Positions:
    """The number of the stretch that holds each position."""
    cells = _CELLS * len(edges)
    if len(positions) < 2 * cells or len(edges) < 3:
        return np.searchsorted(edges, positions, side="right") - 1
    # A binary search of shuffled positions costs 20 to 50 ns each. A table of equal cells finds all but a few in 3.
    shift = (int(edges[-1]) // cells).bit_length()
    starts = np.arange(cells + 1) << shift
    table = np.searchsorted(edges, starts, side="right") - 1
    table[:-1][table[1:] != table[:-1]] = -1  # an edge runs through this cell
    numbers = table.take(positions >> shift, mode="clip")
    unsure = np.flatnonzero(numbers < 0)
    numbers[unsure] = np.searchsorted(edges, positions[unsure], side="right") - 1
    return numbers


def edges_of(counts: Sequence[int] | Positions) -> Positions:
    """Of stretches of these lengths, end to end from 0."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts, dtype=np.int64)])


def grouped(numbers: Positions) -> Iterator[tuple[int, Positions]]:
    """Each number that occurs, from the least, with the indices at which it does."""
    least = int(numbers.min())
    span = int(numbers.max()) - least
    order = (numbers - least).astype(np.min_scalar_type(span)).argsort(kind="stable")  # narrow ones sort by radix
    rising = numbers.take(order)
    starts = [0, *(np.flatnonzero(rising[1:] != rising[:-1]) + 1).tolist()]
    return zip(rising[starts].tolist(), map(order.__getitem__, map(slice, starts, [*starts[1:], None])))


def permute_within(edges: Positions, positions: Positions, seed: int, tables: Tables) -> Positions:
    """Moves each position within the stretch that holds it."""

    def permuted(inside: Positions, stretch: int) -> Positions:
        start, stop = edges[stretch : stretch + 2].tolist()
        result: Positions = start + permute(inside - start, stop - start, derive(seed, "block", stretch), tables)
        return result

    moved = np.empty_like(positions)
    if not len(positions):
        return moved
    first, last = find(edges, np.array([positions.min(), positions.max()])).tolist()
    if first == last:
        return permuted(positions, first)
    for stretch, places in grouped(find(edges, positions)):
        moved[places] = permuted(positions[places], stretch)
    return moved
