"""Holds the numeric columns of a block side by side, so that a shuffled row costs one read from memory and not many.

A shuffle picks rows from hundreds of megabytes, and each value that it picks is a miss in the processor's cache. With
the numbers of one row next to each other, 40 columns cost three misses. The few rows that were picked are then turned
back into columns while they are still in the cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Struct
from feedline.data.memory import Allocate, adopt

_FEWEST = 4  # columns that are worth a matrix
_WIDEST = 256  # bytes in a row of one matrix, so that a batch of it fits in the cache
_LINE = 64  # bytes in a line of the cache, and the alignment that JAX and TensorFlow want of a batch
# Bytes that are turned at a time, into rows and back into columns. These were the quickest.
_IN, _OUT = 1 << 20, 40 << 10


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
    rows = _IN // matrix[0].nbytes | 1  # a stride that is a power of two would map all columns to one set of the cache
    for start in range(0, len(matrix), rows):
        tile = np.concatenate([array[start : start + rows] for array in bits])
        matrix[start : start + rows] = tile.reshape(len(bits), -1).T
    return matrix


def from_row_major(layout: Layout, body: Column, allocate: Allocate) -> Struct:
    """The columns again. Those of one matrix lie in one piece of memory, each contiguous and aligned."""
    assert type(body) is Struct
    fields = dict(zip(layout.others, body.fields[len(layout.matrices) :]))
    for members, matrix in zip(layout.matrices, body.fields):
        assert isinstance(matrix, np.ndarray)
        count, rows = len(matrix), _OUT // matrix[0].nbytes
        stride = (count * matrix.itemsize // _LINE + 1) * _LINE // matrix.itemsize
        turned = allocate((len(members), stride), matrix.dtype)[:, :count]
        for start in range(0, count, rows):
            turned[:, start : start + rows] = matrix[start : start + rows].T
        for (name, dtype), bits in zip(members, turned):
            fields[name] = adopt(allocate, bits.view(dtype))
    return Struct(map(fields.__getitem__, layout.names), list(layout.names))
