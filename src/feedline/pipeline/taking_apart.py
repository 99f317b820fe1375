"""Small samples that the user's code may fill again are copied, field by field, as each is made.

This loop is most of the cost of such a sample, so it checks, copies and transposes in one go.
"""

import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.pipeline.copying import IMMUTABLE, own
from feedline.pipeline.failures import own_element
from feedline.pipeline.stacking import Allocate

_TINY = 1024  # bytes of an array that costs less to hold as bytes than to write into a row of the batch
_TINY_WITHOUT_BATCH = 4096  # or than to hold as a copy

Layout = tuple[Any, Any]  # a dtype and a shape, or None twice


class Room(NamedTuple):
    """For samples that are to be one batch."""

    capacity: int
    allocate: Allocate


def take_apart(
    first: tuple[Any, ...] | dict[Any, Any], others: Iterator[Any], room: Room | None = None
) -> tuple[list[Any], list[Any]]:
    """A column for each field, which is an array for small arrays and otherwise a list, and an empty list.

    If the samples turn out not to be alike, there are no columns, and the second list has a copy of each sample.
    `first` has at least one field.
    """
    kind, width = type(first), len(first)
    keys = list(first) if kind is dict else None
    names = keys or range(width)
    layouts = [_layout(first[name], room) for name in names]
    columns = [_empty_column(first[name], layout, room) for name, layout in zip(names, layouts)]
    samples: Iterator[Any] = itertools.chain([first], others)
    count = 0
    if kind is tuple and width == 2 and type(first[1]) in IMMUTABLE:
        if layouts[0][0] is not None:
            samples = _take_pairs(samples, layouts[0], columns[0], columns[1])
        else:
            samples = _take_constant_pairs(samples, columns[0], columns[1])
        count = len(columns[1])

    plan = [(name, *layout, column) for name, layout, column in zip(names, layouts, columns)]
    ndarray, immutable = np.ndarray, IMMUTABLE
    misfits = []
    for sample in samples:
        if type(sample) is not kind or len(sample) != width or (keys and list(sample) != keys):
            misfits.append(own_element(sample))
            break
        for name, dtype, shape, column in plan:
            leaf = sample[name]
            if dtype is None:
                column.append(leaf if type(leaf) in immutable else own(leaf))
            elif type(leaf) is not ndarray or (leaf.dtype is not dtype and leaf.dtype != dtype) or leaf.shape != shape:
                break
            elif type(column) is ndarray:
                column[count] = leaf
            else:
                column.write(leaf.tobytes())
        else:
            count += 1
            continue
        misfits.append(own(sample))
        break

    columns = [_finished(column, layout, count, room) for column, layout in zip(columns, layouts)]
    if not misfits:
        return columns, []
    earlier = [row if keys is None else dict(zip(keys, row)) for row in zip(*columns)]
    return [], [*earlier, *misfits, *map(own_element, others)]


def _take_pairs(samples: Iterator[Any], layout: Layout, arrays: Any, labels: list[Any]) -> Iterator[Any]:
    """The same loop, unrolled for the commonest sample: an array and its label. Gives the samples that it leaves."""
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
        return []
    if room is None or leaf.nbytes <= _TINY:
        return io.BytesIO()
    return room.allocate((room.capacity, *shape), dtype)


def _finished(column: Any, layout: Layout, count: int, room: Room | None) -> Any:
    dtype, shape = layout
    if dtype is None:
        return column
    if type(column) is np.ndarray:
        return column[:count]
    rows = np.ndarray((count, *shape), dtype, column.getbuffer())
    if room is None:
        return rows.copy()
    batch = room.allocate(rows.shape, dtype)
    batch[...] = rows
    return batch
