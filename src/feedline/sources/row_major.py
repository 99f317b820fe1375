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
    if type(first) is not Struct or first.keys is None or first.template is not None:
        return None, concat(parts, allocate)
    fields = dict(zip(first.keys, zip(*(part.fields for part in parts))))
    groups = _groups(dict(zip(first.keys, first.fields)))
    if not groups:
        return None, concat(parts, allocate)
    members = tuple(tuple((name, fields[name][0].dtype) for name in names) for names in groups)
    matrices = [_matrix([fields.pop(name) for name in names], allocate) for names in groups]
    others = [concat(pieces, allocate) for pieces in fields.values()]
    return Layout(tuple(first.keys), members, tuple(fields)), Struct([*matrices, *others])


def _groups(fields: dict[Any, Column]) -> list[list[Any]]:
    """The names of the columns that share each matrix."""
    by_width: dict[int, list[Any]] = {}
    for name, field in fields.items():
        if type(field) is np.ndarray and field.ndim == 1 and field.dtype.kind in "biufmM":
            by_width.setdefault(field.itemsize, []).append(name)
    groups = []
    for width, names in by_width.items():
        if len(names) >= _FEWEST:
            count = -(-len(names) * width // _WIDEST)
            groups += [names[first::count] for first in range(count)]
    return groups


def _matrix(columns: list[Sequence[NDArray[Any]]], allocate: Allocate) -> NDArray[Any]:
    """Of their bits, since they have one width but may differ in dtype. Each column comes as a piece for each block."""
    dtype = np.dtype(f"u{columns[0][0].itemsize}")
    matrix = rest = allocate((sum(map(len, columns[0])), len(columns)), dtype)
    rows = _IN // matrix[0].nbytes | 1  # a stride that is a power of two would map all columns to one set of the cache
    for pieces in zip(*columns):
        bits = [piece.view(dtype) for piece in pieces]
        for start in range(0, len(bits[0]), rows):
            tile = np.concatenate([array[start : start + rows] for array in bits]).reshape(len(bits), -1).T
            rest[: len(tile)] = tile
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
        for (name, dtype), bits in zip(members, _turned(np.asarray(matrix), order, allocate)):
            fields[name] = adopt(allocate, bits.view(dtype))
    return Struct(map(fields.__getitem__, layout.names), list(layout.names))


def _turned(matrix: NDArray[Any], order: Integers, allocate: Allocate) -> NDArray[Any]:
    """These rows as columns. Each tile is turned by itself, within the first-level cache, and then put in its place."""
    count, width, rows = len(order), matrix.shape[1], _OUT // matrix[0].nbytes
    stride = (count * matrix.itemsize // _LINE + 1) * _LINE // matrix.itemsize
    turned, whole = allocate((width, stride), matrix.dtype)[:, :count], count - count % rows
    for start in range(0, whole, _TILES * rows):
        span = slice(start, min(start + _TILES * rows, whole))
        tiles = matrix.take(order[span], axis=0, mode="clip").reshape(-1, rows, width).transpose(0, 2, 1).copy()
        turned[:, span].reshape(width, -1, rows)[...] = tiles.transpose(1, 0, 2)
    turned[:, whole:] = matrix.take(order[whole:], axis=0, mode="clip").T
    return turned
