"""What all tables over files have in common.

A format decodes some records into a list of samples, or into a dict of named columns. A `FileTable` hands those on as
samples, for the user's function, or as one column, for a batch.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Struct
from feedline.data.memory import Allocate
from feedline.ops.base import Context
from feedline.order.permutation import Positions, inverse
from feedline.sources.files import File
from feedline.tasks.indexed import Table

Record = bytes | memoryview
Column = list[Any] | NDArray[Any]
AnyColumn = TypeVar("AnyColumn", list[Any], NDArray[Any], Column)
Decoded = list[Any] | dict[str, Column]

LARGE = 4096  # from this many bytes on, copying a value costs more than handling it


def samples_of(decoded: Decoded) -> list[Any]:
    if isinstance(decoded, list):
        return decoded
    names = list(decoded)
    return [dict(zip(names, row)) for row in zip(*decoded.values())]


def column_of(decoded: Decoded) -> Struct | list[Any]:
    return decoded if isinstance(decoded, list) else Struct(decoded.values(), list(decoded))


@functools.cache
def recycle_freed_pages() -> None:
    """glibc gives freed pages back until it has once freed a block this large, and faulting them in again would
    halve the speed of large records. This one is never touched. It is freed where the reading is done, as the main
    thread's heap may have room for it, and then it would not count."""
    np.empty(31 << 20, np.uint8)


class FileTable(Table):
    files: list[File]
    reads_together = True

    def opened(self, context: Context) -> "FileTable":
        """The table as one plan is to read it."""
        return self

    def labels(self) -> list[Any]:
        """Values that rows get from the paths of their files."""
        return []

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def decode(self, rows: Positions) -> Decoded: ...

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        recycle_freed_pages()
        return samples_of(self.decode(np.asarray(rows, np.int64)))

    def columns(self, rows: Positions, allocate: Allocate) -> Sequence[Any] | NDArray[Any]:
        recycle_freed_pages()
        return column_of(self.decode(rows))


def runs(values: NDArray[Any]) -> list[tuple[int, int, int]]:
    """The value, start and stop of each run of equal values."""
    starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
    return list(zip(values[starts].tolist(), starts, [*starts[1:], len(values)]))


def are_consecutive(rows: Positions) -> bool:
    first, last = int(rows[0]), int(rows[-1])
    return last - first == len(rows) - 1 and rows.tobytes() == np.arange(first, last + 1, dtype=rows.dtype).tobytes()


def rising(rows: Positions) -> tuple[Positions, Positions | None]:
    """The rows in rising order, and if that is another, the indices that put them back."""
    if (rows[1:] >= rows[:-1]).all():
        return rows, None
    order = rows.argsort()
    return rows[order], inverse(order)


def reordered(column: AnyColumn, back: Positions | None) -> AnyColumn:
    if back is None:
        return column
    return list(map(column.__getitem__, back.tolist())) if isinstance(column, list) else column[back]


def column_names(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"columns must be a list of one or more distinct names, not {columns!r}")
    return names
