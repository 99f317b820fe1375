"""The one reader under every table that is decoded a block at a time: Parquet, Arrow, CSV and JSON Lines.

A format says how many rows each block has and about how large it is, and decodes a block into a column. The reader

1. finds the blocks that some rows lie in, and gets their bundles from the plan's `BlockCache`;
2. keeps each decoded bundle as *sheets*: blocks that are alike, joined end to end in row-major form;
3. takes each sheet's share of the rows, and puts the shares back in the order that was asked for.

A block that can't be decoded is a `Damaged` column, so it is decoded once, and fails each of its rows in turn.
"""

import abc
import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.data.columns import Column, Columnar, Integers, Ragged, Struct, concat, copied, take
from feedline.data.memory import Allocate, BatchMemory, is_from
from feedline.errors import DataError
from feedline.ops.base import Context
from feedline.order.blocks import Blocks, edges_of, find, grouped
from feedline.order.permutation import Positions, inverse
from feedline.sources.files import File, LocalFile
from feedline.sources.row_major import Layout, from_row_major, to_row_major
from feedline.sources.rows import FileTable, are_consecutive, recycle_freed_pages
from feedline.tasks.block_cache import BlockCache, Bundle

_BUNDLES = 16  # that a full cache has, where blocks are small enough
_RUN = 8  # consecutive rows, which show that a table is being read in order


class Lazy(Columnar):
    """A column whose rows are made only when they are taken. A subclass writes `take`."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.slice(0, len(self)))

    @property
    def nbytes(self) -> int:
        return 0

    def slice(self, start: int, stop: int) -> Column:
        return self.take(np.arange(start, stop))

    def with_arrays(self, replace: Callable[[Any], Any]) -> Column:
        """The same rows, over `replace(array)` for the large arrays of numbers that it holds."""
        return self

    def likeness(self) -> Hashable:
        """Equal for columns that `concat` can join with no row being made."""
        return id(self)


class Damaged(Lazy):
    """Stands for a block that can't be decoded."""

    def __init__(self, length: int, message: str) -> None:
        super().__init__(length)
        self.message = message

    def take(self, rows: Integers) -> Column:
        raise DataError(self.message)


class _Sheet(NamedTuple):
    numbers: list[int]  # of its blocks
    shifts: list[int]  # for each, from the number of a row in the table to that in `body`
    layout: Layout | None
    body: Column


class _Share(NamedTuple):
    """The rows that one sheet gave."""

    places: Positions  # among those that were asked for
    layout: Layout | None
    body: Column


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
        return {**vars(self), "_caches": []}

    def opened(self, context: Context) -> Self:
        """It takes over what the loader's last pass has left decoded."""
        twin, cache = copy.copy(self), context.block_cache or BlockCache(0)
        twin.cache, twin.is_batched = cache, context.demand.read_only and context.demand.group > 1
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

    def gather(self, rows: Positions, allocate: Allocate) -> Column:
        """A copy of these rows, but for the objects in lists."""
        numbers = find(self.blocks.edges, rows)
        first = int(numbers.min())
        if isinstance(file := self.file_of(int(numbers[0])), LocalFile):
            file.check_unchanged()
        if len(rows) >= _RUN and not self.cache.holds_all and are_consecutive(rows):
            self.cache.drop(self._owner, before=first - 1)
        numbers -= first
        wanted = (np.flatnonzero(np.bincount(numbers)) + first).tolist()
        bundles = self.cache.bundles_for(self._owner, wanted, self._bundled)
        if not {number for bundle in bundles for number in bundle.numbers}.issuperset(wanted):
            return self.read_scattered(rows)
        shares = list(self._shares(rows, numbers, first, bundles))
        return self._in_order(shares, allocate)

    def _bundled(self, missing: list[int]) -> Iterator[Bundle]:
        """Small blocks are joined, since a batch pays a few calls for each sheet that it draws on."""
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

    def _shares(self, rows: Positions, numbers: Positions, first: int, bundles: list[Bundle]) -> Iterator[_Share]:
        """`numbers` are those of the rows' blocks, less `first`. Each bundle is let go once it has given its rows."""
        homes = {number: place for place, bundle in enumerate(bundles) for number in bundle.numbers}
        count = int(numbers.max()) + 1
        by_bundle = {0: np.arange(len(rows))}
        if len(bundles) > 1:
            by_bundle = dict(grouped(_table(homes.items(), first, count).take(numbers)))
        for bundle in self.cache.decoded(bundles, self._sheets):
            places, sheets = by_bundle[homes[bundle.numbers[0]]], bundle.content
            groups = [(0, places)]
            if len(sheets) > 1:
                pairs = ((number, place) for place, sheet in enumerate(sheets) for number in sheet.numbers)
                sheet_of = _table(pairs, first, count).take(numbers.take(places))
                groups = [(place, places[own]) for place, own in grouped(sheet_of)]
            for place, own in groups:
                sheet = sheets[place]
                inner = rows.take(own)
                if len(sheet.numbers) == 1:
                    inner += sheet.shifts[0]
                else:
                    inner += _table(zip(sheet.numbers, sheet.shifts), first, count).take(numbers.take(own))
                yield _Share(own, sheet.layout, take(sheet.body, inner))

    def _in_order(self, shares: list[_Share], allocate: Allocate) -> Column:
        layout, bodies = shares[0].layout, [share.body for share in shares]
        if len(shares) == 1:
            return _joined(layout, bodies, None, allocate)
        if len({(share.layout, _likeness(share.body)) for share in shares}) > 1:
            layout = None
            bodies = [self.as_samples(_joined(share.layout, [share.body], None, np.empty)) for share in shares]
        return _joined(layout, bodies, inverse(np.concatenate([share.places for share in shares])), allocate)

    def _sheets(self, numbers: Sequence[int]) -> list[_Sheet]:
        edges, allocate = self.blocks.edges, BatchMemory(self._allocator(numbers))
        alike: dict[tuple[Layout | None, Hashable], dict[int, Column]] = {}
        for number in numbers:
            column: Column
            try:
                column = self.decode_block(number)
            except DataError as error:
                column = Damaged(int(edges[number + 1] - edges[number]), str(error))
            layout, body = to_row_major(column, allocate if len(numbers) == 1 else np.empty)
            alike.setdefault((layout, _likeness(body)), {})[number] = body
        sheets = []
        for (layout, _), bodies in alike.items():
            shifts = edges_of(list(map(len, bodies.values())))[:-1] - edges[list(bodies)]
            sheets.append(
                _Sheet(list(bodies), shifts.tolist(), layout, _moved(concat(bodies.values(), allocate), allocate))
            )
        return sheets

    def _allocator(self, numbers: Sequence[int]) -> Allocate:
        """The memory is taken only once an array needs it, when an older bundle is more likely to have left its own."""
        made = functools.cache(lambda: self.cache.memory.allocator(int(self.sizes[numbers].sum())))
        return lambda shape, dtype: made()(shape, dtype)


def _moved(column: Column, allocate: Allocate) -> Column:
    """With its numbers in memory that `allocate` gave."""
    if type(column) is Struct:
        return column.with_fields(_moved(field, allocate) for field in column.fields)
    if isinstance(column, Ragged):
        return column.with_values(_moved(column.values, allocate), np.asarray(_moved(column.offsets, allocate)))
    if isinstance(column, Lazy):
        return column.with_arrays(lambda array: _moved(array, allocate))
    if type(column) is not np.ndarray or column.dtype.hasobject or is_from(allocate, column):
        return column
    moved = allocate(column.shape, column.dtype)
    moved[...] = column
    return moved


def _table(pairs: Iterable[tuple[int, int]], first: int, count: int) -> Positions:
    """The value that is paired with each of `count` blocks from `first` on."""
    table = np.zeros(count, np.int64)
    for number, value in pairs:
        if 0 <= number - first < count:
            table[number - first] = value
    return table


def _joined(layout: Layout | None, bodies: list[Column], order: Positions | None, allocate: Allocate) -> Column:
    if layout is not None:
        return from_row_major(layout, bodies, order, allocate)
    return concat(bodies) if order is None else take(concat(bodies), order, allocate)


def _likeness(column: Column) -> Hashable:
    """Equal for columns that join into one of the same kind."""
    if isinstance(column, np.ndarray):
        return column.dtype, column.shape[1:]
    if isinstance(column, Struct):
        return tuple(column.names), *map(_likeness, column.fields)
    if isinstance(column, Ragged):
        return type(column), _likeness(column.values)
    if isinstance(column, Lazy):
        return column.likeness()
    return type(column)
