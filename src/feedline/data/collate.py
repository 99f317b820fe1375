"""Samples become a batch of the same structure, and a batch becomes samples again."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from feedline.data.stacking import Allocate, Mismatch, Rows, Stack, expect_alike, stack, type_name
from feedline.data.structure import (
    FieldList,
    child,
    child_path,
    copy_value,
    fields,
    is_subscripted,
    rebuild,
    sample_fields,
)
from feedline.data.tables import is_table, rows_of
from feedline.data.taking_apart import Room, Zipped, take_apart
from feedline.errors import StructureError

ROOT = "sample"

_TO_KEEP = "Make each list one array and use .batch(n, pad=0), or keep the lists with .batch(n, collate=list)."

_FEW = 64  # for more samples, zip's iterator for each would set off the garbage collector


def collate(samples: Iterator[Any], capacity: int, pad: Any, allocate: Allocate, stack: Stack = stack) -> Any:
    """Join at least one and at most `capacity` samples. `stack` makes one leaf of the batch from its column."""
    first = next(samples)
    if pad is not None or not has_large_leaves(first):
        return _collate_column([first, *samples], ROOT, pad, allocate, stack)
    builder = _Builder(first, ROOT, capacity, allocate)
    for row, sample in enumerate(itertools.chain([first], samples)):
        builder.append(sample, row)
    return builder.finish(stack)


def collate_at_once(samples: Iterator[Any], capacity: int, allocate: Allocate) -> Any:
    """The same for samples that the user's code may fill again: each is copied before the next is made."""
    first = next(samples)
    if has_large_leaves(first):
        return collate(itertools.chain([first], samples), capacity, None, allocate)
    return _collate_copied(take_apart(first, samples, Room(capacity, allocate)), ROOT, allocate)


def _collate_copied(column: Any, path: str, allocate: Allocate) -> Any:
    if type(column) is list:  # the general route promotes unlike samples, or says how they differ
        return _collate_column(column, path, None, allocate, stack)
    if type(column) is not Zipped:
        return column
    named = zip(column.keys or itertools.count(), column.fields)
    return column.element(_collate_copied(field, f"{path}[{name!r}]", allocate) for name, field in named)


def has_large_leaves(sample: Any) -> bool:
    names = sample_fields(sample)
    if names is None:
        return Rows.suits(sample)
    return any(has_large_leaves(child(sample, name)) for name in names)


def _collate_column(column: Sequence[Any], path: str, pad: Any, allocate: Allocate, stack: Stack) -> Any:
    first = column[0]
    names = sample_fields(first)
    if names is None or (type(first) is list and _has_records(column)):
        return stack(column, path, pad, allocate)
    pads = pads_of(pad, first, names, path)
    children = [
        _collate_column(values, child_path(path, first, name), child_pad, allocate, stack)
        for name, values, child_pad in zip(names, transpose(column, names, path), pads)
    ]
    return rebuild(first, names, children)


def _has_records(column: Sequence[Any]) -> bool:
    return any(type(value) is list and sample_fields(value) is None and fields(value) for value in column)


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
        expect_alike(column, path, _outline, _TO_KEEP if type(first) is list else "")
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
        self._names = sample_fields(first) if has_large_leaves(first) else None
        self._values: Rows | list[Any] = Rows(first, capacity, allocate) if Rows.suits(first) else []
        self._children = [
            _Builder(child(first, name), child_path(path, first, name), capacity, allocate)
            for name in self._names or ()
        ]

    def append(self, value: Any, row: int) -> None:
        if self._names is None:
            self._values.append(value if type(self._values) is Rows else copy_value(value))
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


def with_field_lists(samples: Iterator[Any]) -> Iterator[Any]:
    """The samples, with each list that collation will take for their fields marked as such."""
    first = next(samples)
    samples = itertools.chain([first], samples)
    return map(_marked, samples) if _has_field_list(first) else samples


def _has_field_list(value: Any) -> bool:
    names = sample_fields(value)
    if names is None:
        return False
    return isinstance(value, list) or any(_has_field_list(child(value, name)) for name in names)


def _marked(value: Any) -> Any:
    names = sample_fields(value)
    if names is None:
        return value
    children = [_marked(child(value, name)) for name in names]
    if type(value) is list:
        return FieldList(children, 1)
    if type(value) is FieldList:
        return FieldList(children, value.depth + 1)
    return rebuild(value, names, children)


def unbatch(batch: Any, is_collated: bool = False) -> list[Any]:
    """The rows of a batch. A list has an item for each sample, unless `.batch` itself made it of lists of fields.

    `is_collated` says that it comes straight from `.batch`.
    """
    if type(batch) is list and not is_collated and _look_like_fields(batch):
        raise StructureError(
            "unbatch takes a list to be a list of samples, but this one holds unlike arrays of one length, as a list "
            "of fields does. Give fields as a tuple, with .map(tuple), or take the items with .flat_map(list)."
        )
    return _rows(batch, "batch") or []


def _look_like_fields(items: list[Any]) -> bool:
    if not all(getattr(item, "ndim", 0) and hasattr(item, "dtype") for item in items):
        return False
    return len({item.shape[0] for item in items}) == 1 and len({(item.ndim, item.dtype) for item in items}) > 1


def _rows(batch: Any, path: str) -> list[Any] | None:
    """None for a container with no leaves, which fits any number of rows."""
    if type(batch) is list:
        return batch
    names = range(len(batch)) if type(batch) is FieldList else fields(batch)
    if names is None:
        if is_table(batch):
            return rows_of(batch)
        if not getattr(batch, "shape", ()):
            raise StructureError(f"`{path}` is {type_name(batch)} with no first dimension to unbatch")
        return list(batch)
    paths = [child_path(path, batch, name) for name in names]
    found = [_rows(child(batch, name), each) for name, each in zip(names, paths)]
    lengths = {each: len(rows) for each, rows in zip(paths, found) if rows is not None}
    if not lengths:
        return None
    if len(set(lengths.values())) > 1:
        raise StructureError(
            f"the leaves of a batch must have equally many rows, but they have {lengths}. A list counts as one item "
            "for each sample: give several fields as a tuple or a dict."
        )
    count = max(lengths.values())
    columns = [
        [copy_value(child(batch, name)) for _ in range(count)] if rows is None else rows
        for name, rows in zip(names, found)
    ]
    if type(batch) is tuple:
        return list(zip(*columns))
    if type(batch) is FieldList:
        return [FieldList(row, batch.depth - 1) if batch.depth > 1 else list(row) for row in zip(*columns)]
    return [rebuild(batch, names, row) for row in zip(*columns)]
