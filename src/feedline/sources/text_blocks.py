"""CSV, and JSON Lines with named columns, as blocks of text that pyarrow decodes.

The scan of the files (`offsets.py`) knows where every record lies, and the format can decode any records by itself.
That is exact and explains what is wrong, but costs microseconds a row. So neighbouring records make a block, which the
format hands to pyarrow in one piece. The records are still used for

- a block that pyarrow can't read, or might read differently. A bad value thus fails only its own row;
- rows that are scattered over more blocks than fit in memory, as after `.shuffle().take(n).shuffle()`.

Both ways give the same values, so which one is taken never shows.
"""

import abc
from typing import Any, Self

import numpy as np

from feedline.data.columns import Column, Integers, Struct
from feedline.data.memory import Allocate
from feedline.ops.base import Context
from feedline.order.blocks import find
from feedline.order.permutation import Positions
from feedline.sources.block_table import BlockTable
from feedline.sources.files import File
from feedline.sources.gathering import Lazy
from feedline.sources.offsets import Index
from feedline.sources.rows import FileTable, column_of
from feedline.sources.text import Text

# These and `decoded_bytes` decide the order of a shuffle, so a change to them needs a new version of `Order`.
_BLOCK_BYTES = 4 << 20  # of text, at most
_BLOCKS_IN_BUDGET = 16  # at least, or a small budget would hold too few to mix

_WASTE = 8  # bytes that may be decoded for each that is used, before records are the cheaper way
_PROBED_ROWS = 100


class TextTable(Text):
    """A format whose records are rows."""

    @abc.abstractmethod
    def parse(self, data: bytes, count: int, head: Any) -> Struct | None:
        """The `count` records in `data`, decoded by pyarrow. None if `decode` might give anything else."""

    @abc.abstractmethod
    def decoded_bytes(self, rows: Positions, text_bytes: Positions) -> Positions:
        """About what `parse` makes of blocks of these sizes."""

    def as_samples(self, column: Column) -> Column:
        """What `decode` gives for the rows that `parse` gave."""
        return column

    def table(self, index: Any) -> FileTable:
        """Large records are as cheap to read one by one, and the user's functions must be called in their turn."""
        if index.blocks is not None or not index.reads_together or not self.shuffle_bytes:
            return super().table(index)
        return TextBlocks(self, index)


class TextBlocks(BlockTable):
    def __init__(self, kind: TextTable, index: Index) -> None:
        edges, text_bytes = index.stretches(max(1, min(_BLOCK_BYTES, kind.shuffle_bytes // _BLOCKS_IN_BUDGET)))
        counts = np.diff(edges)
        super().__init__(counts, kind.decoded_bytes(counts, text_bytes))
        self.kind, self.index, self.files = kind, index, index.files
        self._file_numbers = find(index.edges, edges[:-1])
        self._stacks = False  # its columns go straight into batches
        self._decoded = self._used = 0  # in bytes, by this process in this pass
        # pyarrow lets threads run side by side. Where it is of no use, processes are quicker.
        self.runs_user_code = index.is_remote or self._parsed(0, min(int(counts[0]), _PROBED_ROWS)) is None

    def key_values(self) -> list[object]:
        return [self.index]

    def opened(self, context: Context) -> Self:
        twin = super().opened(context)
        twin._stacks = context.demand.read_only
        return twin

    def file_of(self, number: int) -> File:
        return self.files[int(self._file_numbers[number])]

    def decode_block(self, number: int) -> Column:
        start, stop = self.blocks.edges[number : number + 2].tolist()
        return self._parsed(start, stop) or _Records(self.index, start, stop)

    def _parsed(self, start: int, stop: int) -> Struct | None:
        data, head = self.index.read_stretch(start, stop)
        return self.kind.parse(data, stop - start, head)

    def columns(self, rows: Positions, allocate: Allocate) -> Column:
        column = super().columns(rows, allocate)
        return column if self._stacks else self.as_samples(column)

    def as_samples(self, column: Column) -> Column:
        return self.kind.as_samples(column)

    def from_blocks(self, rows: Positions, allocate: Allocate) -> Column:
        self._used += len(rows) * (1 + self.blocks.total_bytes // len(self))
        return super().from_blocks(rows, allocate)

    def may_decode(self, missing: list[int]) -> bool:
        size = int(self.sizes[missing].sum())
        if not self.cache.holds_all and self._decoded + size > 2 * self.cache.limit + _WASTE * self._used:
            return False
        self._decoded += size
        return True

    def read_scattered(self, rows: Positions) -> Column:
        return column_of(self.index.decode(rows))


class _Records(Lazy):
    """A block that is decoded record by record, as its rows are wanted."""

    def __init__(self, index: Index, start: int, stop: int) -> None:
        super().__init__(stop - start)
        self._index, self._start = index, start

    def take(self, rows: Integers) -> Column:
        return column_of(self._index.decode(rows.astype(np.int64) + self._start))
