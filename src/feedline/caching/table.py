"""A filled cache, as a source.

`memory.py` and `disk.py` only say where each row's record lies. `CacheTable` makes elements of those: one at a time for
the user's code, or a whole batch side by side, where equal leaves are copied straight into the batch's arrays.
"""

import abc
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.caching.inputs import Inputs
from feedline.caching.records import RecordReader, opened, padded
from feedline.data.columns import Column, Struct
from feedline.data.copying import copy_value
from feedline.data.failures import Failed
from feedline.data.memory import Allocate
from feedline.errors import DataError
from feedline.order.permutation import Positions
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.indexed import Table

_NUMBERS = [np.dtype(code).str for code in "?bBhHiIqQefdFD"]


class MissingRow(NamedTuple):
    """A row that holds nothing, because its sample failed, or some samples of its batch did."""

    failure_count: int
    bookmark: Bookmark  # from which the plan makes that row
    failed: Failed | None = None  # while the cache is being filled


class CacheTable(Table):
    """The base of the caches in memory and on disk."""

    classes: list[Any]  # that the records name by number
    missing_rows: dict[int, MissingRow]
    inputs: Inputs
    contents: str | None = None  # a digest of the records
    may_unpickle = False

    def __getstate__(self) -> dict[str, Any]:
        """Workers have no use for the inputs, which may list a million files."""
        return {name: value for name, value in vars(self).items() if name != "inputs"}

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def records(self, rows: list[int]) -> list[memoryview]:
        """The bytes of these rows, in the form of `records.py`."""

    def __getitem__(self, row: int) -> Any:
        """With arrays of its own, since the user's code may change them."""
        [record] = self.records([row])
        return RecordReader(record, 0, self.classes, self.may_unpickle, copy=True).element()

    def columns(self, rows: Positions, allocate: Allocate) -> Column:
        records = self.records(rows.tolist())
        outlines, positions = opened(records)
        return _Gathering(self, records, positions, allocate).column(outlines)


class WithFailures(CacheTable):
    """A table with missing rows, as one pass sees it: each has what came of trying its samples again."""

    def __init__(self, table: CacheTable, failed_elements: dict[int, Failed]) -> None:
        self._table, self._failed_elements = table, {row: _copied(failed) for row, failed in failed_elements.items()}
        self.classes, self.may_unpickle = table.classes, table.may_unpickle

    def key_values(self) -> list[object]:
        return [self._table]

    def __len__(self) -> int:
        return len(self._table)

    def records(self, rows: list[int]) -> list[memoryview]:
        if not self._failed_elements.keys().isdisjoint(rows):
            raise DataError("some of these rows have failed")  # so the batch is made a sample at a time
        return self._table.records(rows)

    def __getitem__(self, row: int) -> Any:
        return _copied(self._failed_elements[row]) if row in self._failed_elements else self._table[row]


def _copied(failed: Failed) -> Failed:
    """Raising a failure changes it, and its error holds the frames that it came through."""
    failures = []
    for failure in failed.failures:
        try:
            error = copy.deepcopy(failure.error)
        except Exception:
            error = DataError(repr(failure.error))
        failures.append(dataclasses.replace(failure, error=error))
    return Failed(copy_value(failed.value), failures)


class _Gathering:
    """Reads records side by side, a leaf at a time, which spares making each element."""

    def __init__(self, table: CacheTable, records: list[memoryview], positions: list[int], allocate: Allocate) -> None:
        self._table, self._records, self._positions, self._allocate = table, records, positions, allocate

    def column(self, outlines: Sequence[Any]) -> Column:
        """The column of one node of the samples' structure, given that node of each record's outline."""
        types = set(map(type, outlines))
        if list not in types:
            return list(outlines)
        if types == {list} and _are_equal(list(map(len, outlines))):
            kind, *first = outlines[0]
            if kind in ("array", "scalar") and first[0] and first[1] in _NUMBERS and _are_equal(outlines):
                return self._stacked(*first)
            kinds, *parts = zip(*outlines)
            if kind == "tuple" and parts and _are_equal(kinds):
                return Struct(map(self.column, parts))
            names = [kinds, *parts[::2]]
            if kind == "dict" and parts and all(type(name[0]) is str and _are_equal(name) for name in names):
                return Struct(map(self.column, parts[1::2]), first[::2])
        return self._values(outlines)

    def _stacked(self, size: int, dtype: str, shape: list[int]) -> Column:
        """The next blob of every record, in one array."""
        batch = self._allocate((len(self._records), *shape), np.dtype(dtype))
        target, step = batch.reshape(-1).view(np.uint8).data, padded(size)
        for start, record, position in zip(range(0, len(target), size), self._records, self._positions):
            target[start : start + size] = record[position : position + size]
        self._positions = [position + step for position in self._positions]
        return batch

    def _values(self, outlines: Sequence[Any]) -> list[Any]:
        """The general way, for records that differ at this node."""
        classes, may_unpickle = self._table.classes, self._table.may_unpickle
        readings = [RecordReader(*place, classes, may_unpickle) for place in zip(self._records, self._positions)]
        values = list(map(RecordReader.value, readings, outlines))
        self._positions = [reading.position for reading in readings]
        return values


def _are_equal(values: Sequence[Any]) -> bool:
    return values.count(values[0]) == len(values)
