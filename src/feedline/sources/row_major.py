"""Holds the numeric columns of a block side by side, so that a shuffled row costs one read from memory and not many.

A shuffle picks rows from hundreds of megabytes, and each value that it picks is a miss in the processor's cache. With
the numbers of one row next to each other, 40 columns cost three misses. The few rows that were picked are then turned
back into columns while they are still in the cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Integers, Struct, concat
from feedline.data.memory import Allocate, adopt
from feedline.sources.gathering import Picks

_FEWEST = 2  # columns that are worth a matrix
_WIDEST = 256  # bytes in a row of one matrix, so that a batch of it fits in the cache
_QUICK = 32  # bytes. NumPy takes rows of a power of two up to this in less than half the time of others.
_LINE = 64  # bytes in a line of the cache, and the alignment that JAX and TensorFlow want of a batch
# Bytes that are turned at a time, into rows and back into columns. These were the quickest.
_IN, _OUT = 1 << 20, 32 << 10
_TILES = 16  # of `_OUT` bytes, in one call


class Layout(NamedTuple):
    """Where the columns of a table are: in one of the matrices, or among the fields that follow those."""

    names: tuple[Any, ...]
    matrices: tuple[tuple[tuple[Any, np.dtype[Any]], ...], ...]  # the name and the dtype of each of their columns
    others: tuple[Any, ...]


def to_row_major(parts: Sequence[Any], allocate: Allocate) -> tuple[Layout | None, Column]:
    """Columns that are alike, end to end, in the form that is quickest to take from. With no layout, it is theirs."""
    first = parts[0]
    if not (groups := _groups(first)):
        return None, concat(parts, allocate)
    fields = dict(zip(first.keys, zip(*(part.fields for part in parts))))
    members = tuple(tuple((name, array.dtype) for name, array in group.items()) for group in groups)
    matrices = [_matrix([fields.pop(name) for name in names], allocate) for names in groups]
    others = [concat(pieces, allocate) for pieces in fields.values()]
    return Layout(tuple(first.keys), members, tuple(fields)), Struct([*matrices, *others])


def padding_bytes(column: Column) -> int:
    """How much larger than its arrays the row-major form is, at most."""
    size = 0
    for group in _groups(column):
        first = next(iter(group.values()))
        size += (_padded(len(group), first.itemsize) - len(group)) * (first.nbytes + first.itemsize)
    return size


def _groups(column: Column) -> list[dict[Any, NDArray[Any]]]:
    """The fields that share each matrix, by name."""
    if type(column) is not Struct or column.keys is None or column.template is not None:
        return []
    by_width: dict[int, dict[Any, NDArray[Any]]] = {}
    for name, field in zip(column.keys, column.fields):
        if type(field) is np.ndarray and field.ndim == 1 and field.dtype.kind in "biufmM":
            by_width.setdefault(field.itemsize, {})[name] = field
    groups = []
    for width, arrays in by_width.items():
        if len(arrays) >= _FEWEST:
            names, count = list(arrays), -(-len(arrays) * width // _WIDEST)
            groups += [{name: arrays[name] for name in names[first::count]} for first in range(count)]
    return groups


def _padded(count: int, itemsize: int) -> int:
    """The width of a matrix of so many columns. It gains a few unused ones if NumPy then takes its rows quickly."""
    padded = 1 << (count - 1).bit_length()
    return padded if padded * itemsize <= _QUICK and 3 * padded <= 4 * count else count


def _matrix(columns: list[Sequence[NDArray[Any]]], allocate: Allocate) -> NDArray[Any]:
    """Of their bits, since they have one width but may differ in dtype. Each column comes as a piece for each block."""
    dtype = np.dtype(f"u{columns[0][0].itemsize}")
    matrix = rest = allocate((sum(map(len, columns[0])), _padded(len(columns), dtype.itemsize)), dtype)
    rows = _IN // matrix[0].nbytes | 1  # a stride that is a power of two would map all columns to one set of the cache
    for pieces in zip(*columns):
        bits = [piece.view(dtype) for piece in pieces]
        for start in range(0, len(bits[0]), rows):
            tile = np.concatenate([array[start : start + rows] for array in bits]).reshape(len(bits), -1).T
            rest[: len(tile), : len(bits)] = tile
            rest = rest[len(tile) :]
    return matrix


def from_row_major(layout: Layout, bodies: Sequence[Any], picks: Picks, allocate: Allocate) -> Struct:
    """The picked rows of several bodies, as columns.

    The columns of one matrix lie in one piece of memory, each contiguous and aligned.
    """
    parts = list(zip(*(body.fields for body in bodies)))
    fields = {name: picks.taken(each, allocate) for name, each in zip(layout.others, parts[len(layout.matrices) :])}
    for members, pieces in zip(layout.matrices, parts):
        matrix, order = picks.located(pieces)
        for (name, dtype), bits in zip(members, _turned(np.asarray(matrix), order, len(members), allocate)):
            fields[name] = adopt(allocate, bits.view(dtype))
    return Struct(map(fields.__getitem__, layout.names), list(layout.names))


def _turned(matrix: NDArray[Any], order: Integers, width: int, allocate: Allocate) -> NDArray[Any]:
    """These rows as `width` columns. Each tile is turned within the first-level cache, and then put in its place."""
    count, rows = len(order), _OUT // matrix[0].nbytes
    stride = (count * matrix.itemsize // _LINE + 1) * _LINE // matrix.itemsize
    turned, whole = allocate((width, stride), matrix.dtype)[:, :count], count - count % rows

    def part(span: slice) -> NDArray[Any]:
        return matrix.take(order[span], axis=0, mode="clip")[:, :width]

    for start in range(0, whole, _TILES * rows):
        span = slice(start, min(start + _TILES * rows, whole))
        tiles = part(span).reshape(-1, rows, width).transpose(0, 2, 1).copy()
        turned[:, span].reshape(width, -1, rows)[...] = tiles.transpose(1, 0, 2)
    turned[:, whole:] = part(slice(whole, count)).T
    return turned
