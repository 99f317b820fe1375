"""Takes rows from several decoded blocks at once, as if they were one column.

A shuffled batch has a few rows of each block. Taking each block's share, joining the shares and putting them in order
would move every value three times, in many short calls at each of which threads hand over the interpreter lock. So
arrays that lie in the cache's one mapping (`tasks/block_memory.py`) are read in one call. Other leaves go the long way.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from feedline.data.columns import Column, Columnar, Integers, Ragged, Struct, concat, items_of, offsets_of, take
from feedline.data.memory import Allocate
from feedline.order.blocks import grouped
from feedline.order.permutation import Positions, inverse
from feedline.tasks.block_memory import BlockMemory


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

    def gathered(self, parts: Sequence[Self], picks: "Picks") -> Column | None:
        """The picked rows of columns of this class, if it has a quicker way than to `take` from each."""
        return None


class Picks:
    """Some rows of a table whose blocks lie in several *parts*. Parts are columns that are alike.

    Args:
        rows: Their numbers in the table.
        blocks: The block of each.
        homes: For each block, the number of its part.
        shifts: For each block, from the number of a row in the table to that in the part.
        memory: Where the arrays of the parts may lie.
    """

    def __init__(
        self, rows: Positions, blocks: Positions, homes: Positions, shifts: Positions, memory: BlockMemory
    ) -> None:
        self._rows, self._blocks, self._homes, self._shifts, self._memory = rows, blocks, homes, shifts, memory

    def taken(self, parts: Sequence[Any], allocate: Allocate = np.empty) -> Column:
        """A copy of the rows, but for the objects in lists."""
        first = parts[0]
        if type(first) is Struct:
            fields = zip(*(part.fields for part in parts))
            return first.with_fields(self.taken(field, allocate) for field in fields)
        if len(parts) > 1 and len(set(map(type, parts))) == 1:
            if isinstance(first, Lazy) and (column := first.gathered(parts, self)) is not None:
                return column
            if type(first) is Ragged and not first.has_long_rows and (column := self._sequences(parts)) is not None:
                return column
        return take(*self.located(parts), allocate)

    def located(self, parts: Sequence[Any]) -> tuple[Column, Integers]:
        """One column that has all the rows, and where each is in it."""
        if len(parts) == 1:
            return parts[0], self._rows + self._shifts.take(self._blocks)
        if type(parts[0]) is np.ndarray and (found := self._memory.spanning(parts)):
            whole, firsts = found
            return whole, self._moved(self._rows, firsts[self._homes] + self._shifts)
        shares, back = self.shares
        return concat(take(parts[home], rows) for home, rows in shares), back

    @functools.cached_property
    def shares(self) -> tuple[list[tuple[int, Positions]], Positions]:
        """The rows of each part, and the order that puts those shares, end to end, back as they were asked for."""
        inner = self._moved(self._rows, self._shifts)
        places = dict(grouped(self._homes.take(self._blocks)))
        shares = [(home, inner.take(own)) for home, own in places.items()]
        return shares, inverse(np.concatenate(list(places.values())))

    def _sequences(self, parts: Sequence[Ragged]) -> Column | None:
        """Short rows, item by item. None unless their arrays lie in the mapping."""
        found_offsets = self._memory.spanning([part.offsets for part in parts])
        found_values = found_offsets and self._memory.spanning([part.values for part in parts])
        if not found_offsets or not found_values:
            return None
        (offsets, first_rows), (values, first_items) = found_offsets, found_values
        rows = self._moved(self._rows, first_rows[self._homes] + self._shifts)
        starts = offsets.take(rows)
        taken_offsets = offsets_of(offsets[1:].take(rows) - starts)
        items = items_of(self._moved(starts, first_items[self._homes]), taken_offsets)
        return Ragged(take(values, items), taken_offsets)

    def _moved(self, numbers: Integers, by_block: Positions) -> Positions:
        moved = by_block.take(self._blocks)
        moved += numbers
        return moved
