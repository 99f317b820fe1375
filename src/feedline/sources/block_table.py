"""The one reader under every table that is decoded a block at a time: Parquet, Arrow, CSV and JSON Lines.

A format says how many rows each block has and about how large it is, and decodes a block into a column. The reader

1. finds the blocks that some rows lie in, and gets their bundles from the plan's `BlockCache`;
2. keeps each decoded bundle as *sheets*: blocks that are alike, joined end to end in row-major form;
3. takes the rows from all sheets that are alike at once (`gathering.py`). Mostly, all are.

A block that can't be decoded is a `Damaged` column, so it is decoded once, and fails each of its rows in turn.
"""

import abc
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Integers, Ragged, Struct, concat, copied, take
from feedline.data.memory import Allocate, BatchMemory, is_from
from feedline.errors import DataError
from feedline.ops.base import Context
from feedline.order.blocks import Blocks, edges_of, find, grouped
from feedline.order.permutation import Positions, inverse
from feedline.sources.byte_views import Malformed
from feedline.sources.files import File, LocalFile
from feedline.sources.gathering import Lazy, Picks
from feedline.sources.row_major import Layout, from_row_major, padding_bytes, to_row_major
from feedline.sources.rows import FileTable, are_consecutive, recycle_freed_pages
from feedline.tasks.block_cache import BlockCache, Bundle

_BUNDLES = 16  # that a full cache has, where blocks are small enough
_RUN = 8  # consecutive rows, which show that a table is being read in order


class Damaged(Lazy):
    """Stands for a block that can't be decoded."""

    def __init__(self, length: int, message: str) -> None:
        super().__init__(length)
        self.message = message

    def take(self, rows: Integers) -> Column:
        raise DataError(self.message)


class _Sheet(NamedTuple):
    numbers: Positions  # of its blocks
    shifts: Positions  # for each, from the number of a row in the table to that in `body`
    layout: Layout | None
    body: Column
    kind: Hashable  # equal for sheets that can be taken from at once


class _Expected:
    """Rows from all over the table that will be read soon. The first read of any takes all from their blocks."""

    def __init__(self, rows: Positions) -> None:
        self.rows = np.sort(rows)
        self._column: Column | None = None
        self._has_failed = False
        self._lock = threading.Lock()

    def places_of(self, rows: Positions) -> tuple[Positions, NDArray[np.bool_]]:
        """Where they are among these, and which are."""
        places = self.rows.searchsorted(rows)
        return places, self.rows.take(places, mode="clip") == rows

    def column(self, read: Callable[[Positions, Allocate], Column]) -> Column | None:
        """None if one of them is bad. It will then fail when it is read with its own batch."""
        with self._lock:
            if self._column is None and not self._has_failed:
                try:
                    self._column = read(self.rows, np.empty)
                except (DataError, Malformed):
                    self._has_failed = True
            return self._column


class BlockTable(FileTable):
    """It may serve many passes. Each plan reads a copy of it that `opened` has tied to that plan's cache."""

    blocks: Blocks
    has_sample_column = True
    is_batched = False  # in this plan its rows go straight into batches

    def __init__(self, counts: Sequence[int] | Positions, sizes: Sequence[int] | Positions, dear: bool = False) -> None:
        """For each block, its number of rows (at least 1) and about how many bytes it takes once decoded."""
        self.sizes = np.asarray(sizes, np.int64)
        self.blocks = Blocks.of(counts, int(self.sizes.max()), int(self.sizes.sum()), dear)
        self.row_bytes = 1 + self.blocks.total_bytes // len(self)
        self.cache = BlockCache(0)
        self._owner = object()  # what caches know it by, and its copies too
        self._caches: list[weakref.ref[BlockCache]] = []
        self._expected: list[_Expected] = []  # the last two stretches

    @abc.abstractmethod
    def decode_block(self, number: int) -> Column:
        """All of its rows. Threads call this at the same time. A `DataError` is kept as the block's damage."""

    def file_of(self, number: int) -> File | None:
        """The file that holds a block, if a change to it is to be noticed also while the block is held."""
        return None

    def may_decode(self, missing: list[int]) -> bool:
        """False if the rows that are wanted of these blocks are better read by `read_scattered`."""
        return True

    def read_scattered(self, rows: Positions) -> Column:
        raise NotImplementedError

    def as_samples(self, column: Column) -> Column:
        """The same rows with the types that a sample has, if `decode_block` gives those of a batch."""
        return column

    def __len__(self) -> int:
        return int(self.blocks.edges[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_caches": [], "_expected": []}

    def opened(self, context: Context) -> Self:
        """It takes over what the loader's last pass has left decoded."""
        twin, cache = copy.copy(self), context.block_cache or BlockCache(0)
        twin.cache, twin.is_batched = cache, context.demand.stacked
        if context.demand.whole:
            twin.check_batchable(0, len(self))
        cache.expect(self.blocks.largest_bytes, self.blocks.total_bytes)
        earlier = [each for each in (reference() for reference in self._caches) if each is not None]
        for other in earlier:
            if other is not cache:
                cache.adopt(other, self._owner)
        self._caches = [weakref.ref(each) for each in (*earlier, cache)]
        return twin

    def decode(self, rows: Positions) -> list[Any]:
        return list(self.sample_column(rows))

    def sample_column(self, rows: Positions) -> Column:
        recycle_freed_pages()
        return copied(self.as_samples(self.gather(rows, np.empty)), arrays=False)

    def columns(self, rows: Positions, allocate: Allocate) -> Column:
        recycle_freed_pages()
        return self.gather(rows, allocate)

    def expect(self, rows: Positions) -> None:
        if len(rows):
            self._expected = [*self._expected[-1:], _Expected(rows)]

    def gather(self, rows: Positions, allocate: Allocate) -> Column:
        """A copy of these rows, but for the objects in lists."""
        if isinstance(file := self.file_of(int(find(self.blocks.edges, rows[:1])[0])), LocalFile):
            file.check_unchanged()
        column = self._from_expected(rows, allocate) if self._expected else None
        return self.from_blocks(rows, allocate) if column is None else column

    def _from_expected(self, rows: Positions, allocate: Allocate) -> Column | None:
        """None unless all of the rows were expected, and could be read."""
        found, left = [], np.arange(len(rows))
        for expected in self._expected:
            inner, has = expected.places_of(rows[left])
            if has.any():
                found.append((expected, inner[has], left[has]))
                left = left[~has]
        if len(left):
            return None
        shares = []
        for expected, inner, _ in found:
            if (column := expected.column(self.from_blocks)) is None:
                return None
            shares.append(take(column, inner))
        return self._in_order(shares, [places for _, _, places in found], allocate)

    def from_blocks(self, rows: Positions, allocate: Allocate) -> Column:
        """As `gather`, for rows that were not expected, or for all that are."""
        numbers = find(self.blocks.edges, rows)
        first = int(numbers.min())
        if len(rows) >= _RUN and not self.cache.holds_all and are_consecutive(rows):
            self.cache.drop(self._owner, before=first - 1)
        numbers -= first
        wanted = (np.flatnonzero(np.bincount(numbers)) + first).tolist()
        bundles = self.cache.bundles_for(self._owner, wanted, self._bundled)
        if not {number for bundle in bundles for number in bundle.numbers}.issuperset(wanted):
            return self.read_scattered(rows)
        by_block = functools.cache(lambda: dict(grouped(numbers + first)))
        shares, places = [], []
        for sheets in self._alike(bundles):
            held = set(np.concatenate([sheet.numbers for sheet in sheets]).tolist())
            if held.issuperset(wanted):
                return self._taken(sheets, rows, numbers, first, allocate)
            if own := [by_block()[number] for number in held if number in by_block()]:
                places.append(np.concatenate(own))
                shares.append(self._taken(sheets, rows[places[-1]], numbers[places[-1]], first, np.empty))
        return self._in_order(shares, places, allocate)

    def _in_order(self, shares: list[Column], places: list[Positions], allocate: Allocate) -> Column:
        """One column, in which the rows of each share are at its places."""
        if len(set(map(_likeness, shares))) > 1:
            shares = list(map(self.as_samples, shares))
        return take(concat(shares), inverse(np.concatenate(places)), allocate)

    def _bundled(self, missing: list[int]) -> Iterator[Bundle]:
        """Small blocks are joined, since a batch pays a little for each sheet that it draws on."""
        if not self.may_decode(missing):
            return
        numbers: list[int] = []
        size = 0
        for number, own_size in zip(missing, self.sizes[missing].tolist()):
            if numbers and size + own_size > self.cache.budget // _BUNDLES:
                yield Bundle(self._owner, numbers, size)
                numbers, size = [], 0
            numbers.append(number)
            size += own_size
        yield Bundle(self._owner, numbers, size)

    def _alike(self, bundles: list[Bundle]) -> Iterator[list[_Sheet]]:
        """Their sheets, by kind. Of more than the cache holds they come one by one, so that each can be let go."""
        fit = sum(bundle.size for bundle in bundles) <= self.cache.limit
        by_kind: dict[Hashable, list[_Sheet]] = {}
        for bundle in self.cache.decoded(bundles, self._decoded_blocks, self._sheets):
            for sheet in bundle.content:
                if fit:
                    by_kind.setdefault(sheet.kind, []).append(sheet)
                else:
                    yield [sheet]
        yield from by_kind.values()

    def _taken(
        self, sheets: list[_Sheet], rows: Positions, blocks: Positions, first: int, allocate: Allocate
    ) -> Column:
        """`blocks` are the numbers of the rows' blocks, less `first`."""
        numbers = np.concatenate([sheet.numbers for sheet in sheets]) - first
        known = numbers >= 0
        homes, shifts = np.zeros((2, numbers.max() + 1), np.int64)
        homes[numbers[known]] = np.arange(len(sheets)).repeat([len(sheet.numbers) for sheet in sheets])[known]
        shifts[numbers[known]] = np.concatenate([sheet.shifts for sheet in sheets])[known]
        picks, bodies = Picks(rows, blocks, homes, shifts, self.cache.memory), [sheet.body for sheet in sheets]
        if (layout := sheets[0].layout) is None:
            return picks.taken(bodies, allocate)
        return from_row_major(layout, bodies, picks, allocate)

    def _decoded_blocks(self, numbers: Sequence[int]) -> dict[int, Column]:
        columns: dict[int, Column] = {}
        for number in numbers:
            try:
                columns[number] = self.decode_block(number)
            except DataError as error:
                columns[number] = Damaged(int(self.blocks.edges[number + 1] - self.blocks.edges[number]), str(error))
        return columns

    def _sheets(self, columns: dict[int, Column]) -> list[_Sheet]:
        """Moves decoded blocks into the cache's memory."""
        allocate = BatchMemory(self.cache.allocator(sum(map(_room_for, columns.values()))))
        alike: dict[Hashable, list[int]] = {}
        for number, column in columns.items():
            alike.setdefault(_likeness(column), []).append(number)
        sheets = []
        for numbers in alike.values():
            parts = [columns[number] for number in numbers]
            shifts = edges_of(list(map(len, parts)))[:-1] - self.blocks.edges[numbers]
            layout, body = to_row_major(parts, allocate)
            body = _with_arrays(body, functools.partial(_moved, allocate=allocate))
            kind = id(body) if isinstance(body, Lazy) else (layout, _likeness(body, lazy_alike=True))
            sheets.append(_Sheet(np.array(numbers), shifts, layout, body, kind))
        return sheets


def _with_arrays(column: Column, change: Callable[[NDArray[Any]], Any]) -> Any:
    """The same column over `change(array)` for each of its arrays of numbers."""
    if type(column) is Struct:
        return column.with_fields(_with_arrays(field, change) for field in column.fields)
    if isinstance(column, Ragged):
        return column.with_values(_with_arrays(column.values, change), change(column.offsets))
    if isinstance(column, Lazy):
        return column.with_arrays(change)
    return change(column) if type(column) is np.ndarray and not column.dtype.hasobject else column


def _room_for(column: Column) -> int:
    """The bytes of its arrays in row-major form, with one more row for each."""
    sizes = []

    def note(array: NDArray[Any]) -> NDArray[Any]:
        sizes.append(array.nbytes + array[:1].nbytes)
        return array

    _with_arrays(column, note)
    return sum(sizes) + padding_bytes(column)


def _moved(array: NDArray[Any], allocate: Allocate) -> NDArray[Any]:
    if is_from(allocate, array):
        return array
    moved = allocate(array.shape, array.dtype)
    moved[...] = array
    return moved


def _likeness(column: Column, lazy_alike: bool = False) -> Hashable:
    """Equal for columns that join into one of the same kind. Lazy ones needn't, for rows to be taken from each."""
    if isinstance(column, np.ndarray):
        return column.dtype, column.shape[1:]
    if isinstance(column, Struct):
        return tuple(column.names), *(_likeness(field, lazy_alike) for field in column.fields)
    if isinstance(column, Ragged):
        return type(column), column.offsets.dtype, _likeness(column.values)
    if isinstance(column, Lazy):
        return Lazy if lazy_alike else column.likeness()
    return type(column)
