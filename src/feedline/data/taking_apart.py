"""Small samples that the user's code may fill again are copied, field by field, as each is made.

This loop is most of the cost of such a sample, so it checks, copies and transposes in one go.
"""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.data.copying import IMMUTABLE, copy_value
from feedline.data.failures import copy_element
from feedline.data.stacking import Allocate

_TINY = 1024  # bytes of an array that costs less to hold as bytes than to write into a row of the batch
_TINY_WITHOUT_BATCH = 4096  # or than to hold as a copy
_ndarray = np.ndarray

Layout = tuple[Any, Any]  # a dtype and a shape, or None twice


class Zipped(Sequence[Any]):
    """Tuples, or dicts with these `keys`, as a column for each field."""

    def __init__(self, fields: Iterable[Any], keys: list[Any] | None = None) -> None:
        self.fields, self.keys = list(fields), keys

    def element(self, values: Iterable[Any]) -> Any:
        return tuple(values) if self.keys is None else dict(zip(self.keys, values))

    def __len__(self) -> int:
        return len(self.fields[0])

    def __iter__(self) -> Iterator[Any]:
        rows = zip(*self.fields)
        return rows if self.keys is None else map(dict, map(zip, itertools.repeat(self.keys), rows))

    def __getitem__(self, index: Any) -> Any:
        parts = [field[index] for field in self.fields]
        return Zipped(parts, self.keys) if type(index) is slice else self.element(parts)


class Room(NamedTuple):
    """For samples that are to be one batch."""

    capacity: int
    allocate: Allocate


def take_apart(first: Any, others: Iterator[Any], room: Room | None = None) -> Any:
    """A column of copies: a `Zipped` for like tuples or dicts, an array for like small arrays, and otherwise a list."""
    if _has_fields(first):
        return _Fields(first, room).column_of(itertools.chain([first], others))
    if room is None or _layout(first, room)[0] is None:
        return [copy_element(first), *map(copy_element, others)]
    wrapped = take_apart((first,), zip(others), room)
    return wrapped.fields[0] if type(wrapped) is Zipped else [sample for (sample,) in wrapped]


def _has_fields(value: Any) -> bool:
    return type(value) in (tuple, dict) and len(value) > 0


class _Fields:
    """The columns for tuples or dicts like the first. A field that is one too has `_Fields` of its own."""

    def __init__(self, first: Any, room: Room | None) -> None:
        self._kind, self._width, self._room = type(first), len(first), room
        self._keys = list(first) if self._kind is dict else None
        self._plan: list[tuple[Any, Any, Any, Any]] = []  # each field's name, dtype, shape and column
        for name in self._keys or range(self._width):
            layout = _layout(first[name], room)
            self._plan.append((name, *layout, _empty_column(first[name], layout, room)))

    def column_of(self, samples: Iterator[Any]) -> Any:
        count = 0
        if self._kind is tuple and self._width == 2:
            (_, dtype, shape, values), (_, _, _, labels) = self._plan
            if type(labels) is list and type(values) is not _Fields:
                if dtype is None:
                    samples = _take_constant_pairs(samples, values, labels)
                else:
                    samples = _take_pairs(samples, (dtype, shape), values, labels)
                count = len(labels)
        for sample in samples:
            if not self.take(sample, count):
                return [*self.finish(count), copy_element(sample), *map(copy_element, samples)]
            count += 1
        return self.finish(count)

    def take(self, sample: Any, row: int) -> bool:
        """False if it is unlike the first, which may leave some columns a row longer."""
        if type(sample) is not self._kind or len(sample) != self._width or (self._keys and list(sample) != self._keys):
            return False
        for name, dtype, shape, column in self._plan:
            leaf = sample[name]
            if dtype is None:
                if type(column) is list:
                    column.append(leaf if type(leaf) in IMMUTABLE else copy_value(leaf))
                elif not column.take(leaf, row):
                    return False
            elif type(leaf) is not _ndarray or (leaf.dtype is not dtype and leaf.dtype != dtype) or leaf.shape != shape:
                return False
            elif type(column) is _ndarray:
                column[row] = leaf
            else:
                column.write(leaf.tobytes())
        return True

    def finish(self, count: int) -> Zipped:
        columns = [_finished(column, (dtype, shape), count, self._room) for _, dtype, shape, column in self._plan]
        return Zipped(columns, self._keys)


def _take_pairs(samples: Iterator[Any], layout: Layout, arrays: Any, labels: list[Any]) -> Iterator[Any]:
    """`_Fields.take`, unrolled for the commonest sample: an array and its label. Gives the samples that it leaves."""
    dtype, shape = layout
    ndarray, immutable, is_tiny = np.ndarray, IMMUTABLE, type(arrays) is io.BytesIO
    for sample in samples:
        if type(sample) is tuple and len(sample) == 2:
            array, label = sample
            if type(array) is ndarray and array.dtype is dtype and array.shape == shape and type(label) in immutable:
                try:
                    if is_tiny:
                        arrays.write(array)
                    else:
                        arrays[len(labels)] = array
                except ValueError:  # it isn't contiguous
                    return itertools.chain([sample], samples)
                labels.append(label)
                continue
        return itertools.chain([sample], samples)
    return samples


def _take_constant_pairs(samples: Iterator[Any], values: list[Any], labels: list[Any]) -> Iterator[Any]:
    """The same for a number or a text and its label."""
    immutable = IMMUTABLE
    for sample in samples:
        if type(sample) is tuple and len(sample) == 2:
            value, label = sample
            if type(value) in immutable and type(label) in immutable:
                values.append(value)
                labels.append(label)
                continue
        return itertools.chain([sample], samples)
    return samples


def _layout(leaf: Any, room: Room | None) -> Layout:
    """That of an array of numbers which is to be stacked at once."""
    if type(leaf) is not np.ndarray or not leaf.ndim or not leaf.size:
        return None, None
    if leaf.dtype.kind in "biuf" and leaf.dtype.isnative and (room is not None or leaf.nbytes <= _TINY_WITHOUT_BATCH):
        return leaf.dtype, leaf.shape
    return None, None


def _empty_column(leaf: Any, layout: Layout, room: Room | None) -> Any:
    dtype, shape = layout
    if dtype is None:
        return _Fields(leaf, room) if _has_fields(leaf) else []
    if room is None or leaf.nbytes <= _TINY:
        return io.BytesIO()
    return room.allocate((room.capacity, *shape), dtype)


def _finished(column: Any, layout: Layout, count: int, room: Room | None) -> Any:
    dtype, shape = layout
    if type(column) is _Fields:
        return column.finish(count)
    if type(column) is not io.BytesIO:
        return column[:count]
    rows = np.ndarray((count, *shape), dtype, column.getbuffer())
    if room is None:
        return rows.copy()
    batch = room.allocate(rows.shape, dtype)
    batch[...] = rows
    return batch
