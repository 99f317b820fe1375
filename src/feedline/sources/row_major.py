"""Holds the numeric columns of a block side by side, so that a shuffled row costs one read from memory and not many.

A shuffle picks rows from hundreds of megabytes, and each value that it picks is a miss in the processor's cache. With
the numbers of one row next to each other, 40 columns cost three misses. The few rows that were picked are then turned
back into columns while they are still in the cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Struct, concat, take
from feedline.data.memory import Allocate, adopt
from feedline.order.permutation import Positions

_FEWEST = 2  # columns that are worth a matrix
_WIDEST = 256  # bytes in a row of one matrix, so that a batch of it fits in the cache
_LINE = 64  # bytes in a line of the cache, and the alignment that JAX and TensorFlow want of a batch
# Bytes that are turned at a time, into rows and back into columns. These were the quickest.
_IN, _OUT = 1 << 20, 32 << 10
_TILES = 16  # of `_OUT` bytes, in one call


class Layout(NamedTuple):
    """Where the columns of a table are: in one of the matrices, or among the fields that follow those."""

    names: tuple[Any, ...]
    matrices: tuple[tuple[tuple[Any, np.dtype[Any]], ...], ...]  # the name and the dtype of each of their columns
    others: tuple[Any, ...]


def to_row_major(column: Column, allocate: Allocate) -> tuple[Layout | None, Column]:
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
    return layout, Struct([*(_matrix(list(group.values()), allocate) for group in groups), *fields.values()])


def _matrix(arrays: list[NDArray[Any]], allocate: Allocate) -> NDArray[Any]:
    """Of their bits, since they have one width but may differ in dtype."""
    bits = [array.view(f"u{array.itemsize}") for array in arrays]
    matrix = allocate((len(bits[0]), len(bits)), bits[0].dtype)
    rows = _IN // matrix[0].nbytes | 1  # a stride that is a power of two would map all columns to one set of the cache
    for start in range(0, len(matrix), rows):
        tile = np.concatenate([array[start : start + rows] for array in bits])
        matrix[start : start + rows] = tile.reshape(len(bits), -1).T
    return matrix


def from_row_major(layout: Layout, bodies: Sequence[Column], order: Positions | None, allocate: Allocate) -> Struct:
    """The columns of several bodies end to end, with their rows in this order.

    The columns of one matrix lie in one piece of memory, each contiguous and aligned.
    """
    parts = list(zip(*(body.fields for body in bodies if isinstance(body, Struct))))
    fields = {}
    for name, pieces in zip(layout.others, parts[len(layout.matrices) :]):
        fields[name] = concat(pieces) if order is None else take(concat(pieces), order, allocate)
    for members, pieces in zip(layout.matrices, parts):
        for (name, dtype), bits in zip(members, _turned(np.asarray(concat(pieces)), order, allocate)):
            fields[name] = adopt(allocate, bits.view(dtype))
    return Struct(map(fields.__getitem__, layout.names), list(layout.names))


def _turned(matrix: NDArray[Any], order: Positions | None, allocate: Allocate) -> NDArray[Any]:
    """Each tile is turned by itself, within the first-level cache, and then put in its place."""
    (count, width), rows = matrix.shape, _OUT // matrix[0].nbytes
    stride = (count * matrix.itemsize // _LINE + 1) * _LINE // matrix.itemsize
    turned, whole = allocate((width, stride), matrix.dtype)[:, :count], count - count % rows

    def part(span: slice) -> NDArray[Any]:
        return matrix[span] if order is None else matrix.take(order[span], axis=0, mode="clip")

    for start in range(0, whole, _TILES * rows):
        span = slice(start, min(start + _TILES * rows, whole))
        tiles = part(span).reshape(-1, rows, width).transpose(0, 2, 1).copy()
        turned[:, span].reshape(width, -1, rows)[...] = tiles.transpose(1, 0, 2)
    turned[:, whole:] = part(slice(whole, count)).T
    return turned
