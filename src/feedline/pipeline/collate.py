"""Samples become a batch of the same structure, and a batch becomes samples again."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from feedline.errors import StructureError
from feedline.pipeline.stacking import Allocate, Mismatch, Rows, Stack, expect_alike, stack, type_name
from feedline.pipeline.structure import child, child_path, fields, is_subscripted, leaves, rebuild

ROOT = "sample"

_FEW = 64  # for more samples, zip's iterator for each would set off the garbage collector


def collate(samples: Iterator[Any], capacity: int, pad: Any, allocate: Allocate, stack: Stack = stack) -> Any:
    """Join at least one and at most `capacity` samples. `stack` makes one leaf of the batch from its column."""
    first = next(samples)
    if pad is not None or not any(map(Rows.suits, leaves(first))):
        return _collate_column([first, *samples], ROOT, pad, allocate, stack)
    builder = _Builder(first, ROOT, capacity, allocate)
    for row, sample in enumerate(itertools.chain([first], samples)):
        builder.append(sample, row)
    return builder.finish(stack)


def _collate_column(column: Sequence[Any], path: str, pad: Any, allocate: Allocate, stack: Stack) -> Any:
    first = column[0]
    names = fields(first)
    if names is None:
        return stack(column, path, pad, allocate)
    pads = pads_of(pad, first, names, path)
    children = [
        _collate_column(values, child_path(path, first, name), child_pad, allocate, stack)
        for name, values, child_pad in zip(names, transpose(column, names, path), pads)
    ]
    return rebuild(first, names, children)


def transpose(column: Sequence[Any], names: Sequence[Any], path: str) -> Sequence[Sequence[Any]]:
    """For containers like the first, the values of each of its fields."""
    first = column[0]
    if operator.countOf(map(type, column), type(first)) < len(column):
        expect_alike(column, path, type_name)
        expect_alike(column, path, lambda value: f"class {id(type(value)):#x}", "It was defined twice.")
    if not is_subscripted(first):
        return [list(map(operator.attrgetter(name), column)) for name in names]
    # A defaultdict would make up a key that it lacks, so only the plain types take the short cut.
    plain = type(first) is dict or isinstance(first, (tuple, list))
    if not plain or operator.countOf(map(len, column), len(first)) < len(column):
        expect_alike(column, path, _outline)
    if type(first) is tuple and len(column) <= _FEW:
        return list(zip(*column))
    try:
        return [list(map(operator.itemgetter(name), column)) for name in names]
    except KeyError:
        expect_alike(column, path, _outline)
        raise


def _outline(container: Any) -> str:
    return f"keys {sorted(container, key=repr)}" if isinstance(container, Mapping) else f"{len(container)} items"


def pads_of(pad: Any, container: Any, names: Sequence[Any], path: str) -> list[Any]:
    """The pad of each field: a single value goes to all of them."""
    given = None if pad is None else range(len(pad)) if type(pad) is list else fields(pad)
    if given is None:
        return [pad] * len(names)
    by_name = {name: child(pad, name) for name in given}
    if not by_name.keys() <= set(names) or (isinstance(given, range) and len(given) != len(names)):
        raise StructureError(f"pad={pad!r} doesn't match `{path}`, a {type(container).__name__} of {list(names)}")
    return [by_name.get(name) for name in names]


class _Builder:
    """Takes samples apart one at a time, so that their large leaves go straight into the batch."""

    def __init__(self, first: Any, path: str, capacity: int, allocate: Allocate) -> None:
        self._first, self._path, self._allocate = first, path, allocate
        self._names = fields(first) if any(map(Rows.suits, leaves(first))) else None
        self._values: Rows | list[Any] = Rows(first, capacity, allocate) if Rows.suits(first) else []
        self._children = [
            _Builder(child(first, name), child_path(path, first, name), capacity, allocate)
            for name in self._names or ()
        ]

    def append(self, value: Any, row: int) -> None:
        if self._names is None:
            self._values.append(value)
            return
        kind = type(value)
        if kind is type(self._first) and (
            len(value) == len(self._names) if kind is tuple else kind is dict and list(value) == self._names
        ):
            for builder, part in zip(self._children, value if kind is tuple else value.values()):
                builder.append(part, row)
            return
        try:
            pairs = transpose((self._first, value), self._names, self._path)
        except Mismatch as mismatch:
            mismatch.row = row
            raise
        for builder, pair in zip(self._children, pairs):
            builder.append(pair[1], row)

    def finish(self, stack: Stack) -> Any:
        if self._names is not None:
            return rebuild(self._first, self._names, [builder.finish(stack) for builder in self._children])
        if isinstance(self._values, Rows):
            return self._values.finish(self._path, self._allocate, stack)
        return _collate_column(self._values, self._path, None, self._allocate, stack)


def unbatch(batch: Any, path: str = "batch") -> list[Any]:
    """The rows of a batch. A list is a column, as `collate` makes of strings, unless all its items are batched."""
    names = fields(batch)
    if type(batch) is list and not (names and all(_is_batched(item) for item in batch)):
        return batch
    if names is None:
        if not getattr(batch, "shape", ()):
            raise StructureError(f"`{path}` is {type_name(batch)} with no first dimension to unbatch")
        return list(batch)
    columns = [unbatch(child(batch, name), child_path(path, batch, name)) for name in names]
    if len(set(map(len, columns))) > 1:
        lengths = {child_path(path, batch, name): len(column) for name, column in zip(names, columns)}
        raise StructureError(f"the leaves of a batch must have equally many rows, but they have {lengths}")
    if type(batch) is tuple:
        return list(zip(*columns))
    return [rebuild(batch, names, row) for row in zip(*columns)]


def _is_batched(value: Any) -> bool:
    return all(getattr(leaf, "shape", ()) or type(leaf) is list for leaf in leaves(value))
