"""Many small samples are held and sent as a few stacked arrays, which costs a tenth of handling them one by one.

A column is any sequence of elements: a list, an array or tensor of rows, or one of the classes here.
"""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.collate import collate
from feedline.data.failures import Failed, copy_element
from feedline.data.stacking import Allocate, Rows, stack_same_arrays
from feedline.data.structure import IMMUTABLE, size_of
from feedline.data.taking_apart import Zipped as Zipped
from feedline.data.taking_apart import take_apart
from feedline.tensors import is_plain_tensor

_FEW = 4
_layout = operator.attrgetter("shape", "dtype")


class Chained(Sequence[Any]):
    """The rows of several arrays, all of one shape and dtype."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return sum(map(len, self.arrays))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.arrays)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self[rows : rows + 1][0]
        starts = itertools.accumulate(map(len, self.arrays), initial=0)
        return joined(
            array[max(0, rows.start - start) : rows.stop - start]
            for array, start in zip(self.arrays, starts)
            if rows.start - len(array) < start < rows.stop
        )


class Ragged(Sequence[Any]):
    """Arrays that differ only in length, end to end."""

    def __init__(self, flat: NDArray[Any], edges: list[int]) -> None:
        self.flat, self.edges = flat, edges

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __iter__(self) -> Iterator[Any]:
        return map(self.flat.__getitem__, map(slice, self.edges, self.edges[1:]))

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self.flat[self.edges[rows] : self.edges[rows + 1]]
        return [self.flat[self.edges[row] : self.edges[row + 1]] for row in rows]


def stacked(column: Any, allocate: Allocate = np.empty) -> Any:
    """The same elements, field by field where they are alike."""
    if type(column) is Zipped:
        return Zipped((stacked(field, allocate) for field in column.fields), column.keys)
    if type(column) is not list or len(column) <= _FEW:
        return column
    first, kind = column[0], type(column[0])
    if operator.countOf(map(type, column), kind) < len(column):
        return column
    if (kind is tuple or kind is dict) and first and len(set(map(len if kind is tuple else tuple, column))) == 1:
        keys = list(first) if kind is dict else None
        fields = (list(map(operator.itemgetter(key), column)) for key in keys or range(len(first)))
        return stacked(Zipped(fields, keys), allocate)
    if issubclass(kind, np.generic) and first.dtype.kind in "biuf":
        return np.array(column)
    if kind is np.ndarray and first.ndim and first.nbytes < Rows.LARGE and not first.dtype.hasobject:
        with contextlib.suppress(TypeError, ValueError):  # they differ
            return _stack_arrays(column, allocate)
    if all(map(is_plain_tensor, column)) and first.nbytes < Rows.LARGE and len(set(map(_layout, column))) == 1:
        return sys.modules["torch"].stack(column)
    return column


def copied_at_once(elements: Iterator[Any]) -> Any:
    """A column of copies, each made before the next element is."""
    for first in elements:
        return take_apart(first, elements)
    return []


def _stack_arrays(column: list[NDArray[Any]], allocate: Allocate) -> Any:
    first, lengths = column[0], list(map(len, column))
    if lengths.count(len(first)) == len(column):
        return column if (array := stack_same_arrays(first, column, allocate)) is None else array
    edges = list(itertools.accumulate(lengths, initial=0))
    return Ragged(np.concatenate(column, out=allocate((edges[-1], *first.shape[1:]), first.dtype), casting="no"), edges)


def paired(firsts: Sequence[Any], seconds: Any) -> Sequence[Any]:
    return list(zip(firsts, seconds)) if type(seconds) is list else Zipped((firsts, seconds))


def unpaired(pairs: Sequence[Any]) -> list[Any]:
    return pairs.fields if type(pairs) is Zipped else [[first for first, _ in pairs], [second for _, second in pairs]]


def joined(columns: Iterable[Any]) -> Any:
    """One after another, without a copy of any array."""
    parts = list(filter(len, columns))
    if len(parts) == 1:
        return parts[0]
    if _are_zipped_alike(parts):
        return Zipped(map(joined, zip(*(part.fields for part in parts))), parts[0].keys)
    if {np.ndarray, Chained}.issuperset(map(type, parts)):
        arrays = [array for part in parts for array in _arrays(part)]
        if _have_like_rows(arrays):
            return Chained(arrays)
    return list(itertools.chain.from_iterable(parts))


def interleaved(columns: Sequence[Any]) -> Any:
    """One element of each in turn. They are equally long."""
    if len(columns) == 1:
        return columns[0]
    if _are_zipped_alike(columns):
        return Zipped(map(interleaved, zip(*(column.fields for column in columns))), columns[0].keys)
    if set(map(type, columns)) == {np.ndarray} and _have_like_rows(columns):
        first = columns[0]
        return np.stack(columns, axis=1, dtype=first.dtype).reshape(len(first) * len(columns), *first.shape[1:])
    return list(itertools.chain.from_iterable(zip(*columns)))


def _are_zipped_alike(columns: Sequence[Any]) -> bool:
    return set(map(type, columns)) == {Zipped} and all(
        column.keys == columns[0].keys and len(column.fields) == len(columns[0].fields) for column in columns
    )


def _have_like_rows(arrays: Sequence[NDArray[Any]]) -> bool:
    return len({(array.shape[1:], array.dtype) for array in arrays}) == 1


def _arrays(column: Any) -> list[NDArray[Any]]:
    return column.arrays if type(column) is Chained else [column]


def owned(column: Any, keep: Callable[[Any], Any] = copy_element) -> Any:
    """It shares no memory with what the elements were made from. Stacking has copied all but the lists."""
    if type(column) is Zipped:
        return Zipped((owned(field, keep) for field in column.fields), column.keys)
    if type(column) is not list or IMMUTABLE.issuperset(map(type, column)):
        return column
    return list(map(keep, column))


def bytes_in(column: Any) -> int:
    """About how many bytes its elements hold."""
    if type(column) is Zipped:
        return sum(map(bytes_in, column.fields))
    if type(column) is Chained:
        return size_of(tuple(column.arrays))
    if type(column) is Ragged:
        return column.flat.nbytes
    return size_of(column)


def is_stacked(column: object) -> bool:
    """If so, no failure is among its elements."""
    return type(column) in (Zipped, Chained, np.ndarray)


def has_failure(column: Any) -> bool:
    return type(column) is list and Failed in map(type, column)


def collated(column: Any, allocate: Allocate) -> Any:
    """What `collate` makes of its elements."""
    if type(column) is Zipped:
        return column.element(collated(field, allocate) for field in column.fields)
    if not is_stacked(column):
        return collate(iter(column), len(column), None, allocate)
    arrays = _arrays(column)
    return np.concatenate(arrays, out=allocate((len(column), *arrays[0].shape[1:]), arrays[0].dtype))
