"""Small samples that the user's code may fill again are copied, field by field, as each is made.

This loop is most of the cost of such a sample, so it checks, copies and transposes in one go.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.pipeline.copying import IMMUTABLE, own
from feedline.pipeline.failures import own_element

_TINY = 2048  # bytes of an array that costs less to hold as bytes than as a copy


def take_apart(first: tuple[Any, ...] | dict[Any, Any], others: Iterator[Any]) -> tuple[list[Any], list[Any]]:
    """A column for each field, which is an array for tiny arrays and otherwise a list, and an empty list.

    If the samples turn out not to be alike, there are no columns, and the second list has a copy of each sample.
    `first` has at least one field.
    """
    kind, width = type(first), len(first)
    keys = list(first) if kind is dict else None
    names = keys or range(width)
    layouts = [_tiny_layout(first[name]) for name in names]
    columns: list[Any] = [[] for _ in names]
    plan = [(name, *layout, column) for name, layout, column in zip(names, layouts, columns)]
    ndarray, immutable = np.ndarray, IMMUTABLE
    misfits = []
    for sample in itertools.chain([first], others):
        if type(sample) is not kind or len(sample) != width or (keys and list(sample) != keys):
            misfits.append(own_element(sample))
            break
        for name, dtype, shape, column in plan:
            leaf = sample[name]
            if dtype is None:
                column.append(leaf if type(leaf) in immutable else own(leaf))
            elif type(leaf) is ndarray and (leaf.dtype is dtype or leaf.dtype == dtype) and leaf.shape == shape:
                column.append(leaf.tobytes())
            else:
                break
        else:
            continue
        misfits.append(own(sample))
        break

    count = min(map(len, columns))
    for number, (dtype, shape) in enumerate(layouts):
        if dtype is not None:
            columns[number] = np.ndarray((count, *shape), dtype, bytearray().join(columns[number]))
    if not misfits:
        return columns, []
    earlier = [row if keys is None else dict(zip(keys, row)) for row in zip(*columns)]
    return [], [*earlier, *misfits, *map(own_element, others)]


def _tiny_layout(leaf: Any) -> tuple[Any, Any]:
    """The dtype and shape of a tiny array of numbers, or None twice."""
    is_tiny = type(leaf) is np.ndarray and leaf.ndim and 0 < leaf.nbytes <= _TINY
    if is_tiny and leaf.dtype.kind in "biuf" and leaf.dtype.isnative:
        return leaf.dtype, leaf.shape
    return None, None
