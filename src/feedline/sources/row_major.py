"""Holds the numeric columns of a block side by side, so that a shuffled row costs one read from memory and not many.

A shuffle picks rows from hundreds of megabytes, and each value that it picks is a miss in the processor's cache. With
the numbers of one row next to each other, 40 columns cost three misses. The few rows that were picked are then turned
back into columns while they are still in the cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Struct
from feedline.data.memory import Allocate

_FEWEST = 4  # columns that are worth a matrix
_WIDEST = 256  # bytes in a row of one matrix, so that a batch of it fits in the cache
_TILE = 4096  # rows that are turned at a time


class Layout(NamedTuple):
    """Where the columns of a table are: in one of the matrices, or among the fields that follow those."""

    names: tuple[Any, ...]
    matrices: tuple[tuple[tuple[Any, np.dtype[Any]], ...], ...]  # the name and the dtype of each of their columns
    others: tuple[Any, ...]


def to_row_major(column: Column) -> tuple[Layout | None, Column]:
    """The same rows in the form that is quickest to take from. With no layout, it is the column itself."""
    if type(column) is not Struct or column.keys is None or column.template is not None:
        return None, column
    fields = dict(zip(column.keys, column.fields))
    by_width: dict[int, dict[Any, NDArray[Any]]] = {}
    for name, field in fields.items():
        if type(field) is np.ndarray and field.ndim == 1 and field.dtype.kind in "biufmM":
            by_width.setdefault(field.itemsize, {})[name] = field
    groups = []
    for width, arrays in by_width.items():
        if len(arrays) >= _FEWEST:
            names, count = list(arrays), -(-len(arrays) * width // _WIDEST)
            groups += [{name: arrays[name] for name in names[first::count]} for first in range(count)]
    if not groups:
        return None, column
    for group in groups:
        for name in group:
            del fields[name]
    matrices = tuple(tuple((name, array.dtype) for name, array in group.items()) for group in groups)
    layout = Layout(tuple(column.keys), matrices, tuple(fields))
    return layout, Struct([*(_matrix(list(group.values())) for group in groups), *fields.values()])


def _matrix(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Of their bits, since they have one width but may differ in dtype."""
    bits = [array.view(f"u{array.itemsize}") for array in arrays]
    matrix = np.empty((len(bits[0]), len(bits)), bits[0].dtype)
    for start in range(0, len(matrix), _TILE):
        for target, array in zip(matrix[start : start + _TILE].T, bits):
            target[...] = array[start : start + _TILE]
    return matrix


def from_row_major(layout: Layout, body: Column, allocate: Allocate) -> Struct:
    """The columns again. Each has memory of its own, so that to keep one is not to keep the others."""
    assert type(body) is Struct
    fields = dict(zip(layout.others, body.fields[len(layout.matrices) :]))
    for members, matrix in zip(layout.matrices, body.fields):
        assert isinstance(matrix, np.ndarray)
        for (name, dtype), bits in zip(members, matrix.T):
            fields[name] = array = allocate(bits.shape, dtype)
            array[...] = bits.view(dtype)
    return Struct(map(fields.__getitem__, layout.names), list(layout.names))
