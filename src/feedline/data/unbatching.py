"""A batch becomes samples again.

A list in a batch is ambiguous. It may have an item for each sample, as a batch of strings does, or an item for each
field, if the samples were lists such as `[image, mask]`. `unbatch` takes a plain list to be the former. So when a
pipeline has an `.unbatch()` further on, `.batch` first marks each list of fields as a `FieldList`.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from feedline.data.copying import copy_value
from feedline.data.stacking import type_name
from feedline.data.structure import FieldList, child, child_path, fields, rebuild, sample_fields
from feedline.data.tables import is_table, rows_of
from feedline.errors import StructureError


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
