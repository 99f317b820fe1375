"""The collator: a column of samples becomes a batch of the same structure.

Every default batch is made by `collate_column`, whether its rows come from the user's code, from a table or from a
cache. It walks down the structure, which for a list of samples means transposing it, and has `stacking.py` make one
array of each leaf. A leaf that is an array already costs one copy, or none if it was gathered into the batch's memory.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.data.columns import Column, Columnar, Ragged, Strings, Struct
from feedline.data.memory import Allocate, BatchMemory, is_from
from feedline.data.padding import Padding, mask_leaf, pad_leaf, pads_of
from feedline.data.stacking import expect_alike, type_name
from feedline.data.structure import child_path, fields, is_subscripted, sample_fields

ROOT = "sample"  # how the path to a leaf begins, in an error

_TO_KEEP = "Make each list one array and use .batch(n, pad=0), or keep the lists with .batch(n, collate=list)."
_KNOWN = (list, Struct, Ragged, Strings)  # the kinds of column that need not be `built`
_ALIGNMENT = 64  # bytes. JAX and TensorFlow copy an array that begins anywhere else.
_start = operator.attrgetter("start")

_Leaf = Callable[[Column, str, Any, Allocate], Any]  # of a leaf's column, its path and its pad


def collate_column(column: Column, pad: Any, allocate: Allocate, path: str = ROOT) -> Any:
    """The batch of one or more rows. It shares no memory with them, unless a `BatchMemory` gave that.

    Args:
        column: The samples, in a list or any other column.
        pad: None, a value for all leaves, a structure with a value for each, or a `Padding`.
        allocate: Gives the memory for the batch's arrays.
        path: What an error calls a row.

    Raises:
        Mismatch: The samples differ in a way that one batch can't hold.
    """
    if type(allocate) is not BatchMemory:
        allocate = BatchMemory(allocate)
    batch = _walk(column, path, pad, allocate, pad_leaf)
    if type(pad) is Padding and pad.mask:
        return batch, _walk(column, path, pad, allocate, mask_leaf)
    return batch


def collate_spans(column: Column, spans: Sequence[slice], pad: Any, allocate: Allocate, path: str = ROOT) -> list[Any]:
    """The batch of each span of the rows. Many small batches may be views of one array that `allocate` gave."""
    if type(pad) is Padding:
        return [collate_column(column[span], pad, allocate, path) for span in spans]
    return _split(column, spans, math.gcd(*map(_start, spans)), pad, allocate, path)


def _split(column: Any, spans: Sequence[slice], step: int, pad: Any, allocate: Allocate, path: str) -> list[Any]:
    """Every span begins at a multiple of `step`."""
    if type(column) is not Struct:
        if _is_ready(column, step, allocate):
            return [column[span] for span in spans]
        parts = [column] if len(spans) == 1 else [column[span] for span in spans]
        return [collate_column(part, pad, allocate, path) for part in parts]
    like = () if column.template is None else column.template
    pads = itertools.repeat(None) if pad is None else pads_of(pad, column, path)
    batches = []
    for name, field, own_pad in zip(column.names, column.fields, pads):
        if _is_ready(field, step, allocate):  # asked here too, as a table may have hundreds of such fields
            batches.append([field[span] for span in spans])
        else:
            batches.append(_split(field, spans, step, own_pad, allocate, child_path(path, like, name)))
    return list(column.with_fields(batches))


def _is_ready(column: Any, step: int, allocate: Allocate) -> bool:
    """Whether its slices can be the batches' arrays."""
    if type(column) is not np.ndarray or column.dtype.kind not in "biufc":
        return False
    return is_from(allocate, column) and not step * column.strides[0] % _ALIGNMENT


def _walk(column: Column, path: str, pad: Any, allocate: Allocate, leaf: _Leaf) -> Any:
    if type(column) is np.ndarray:
        if column.dtype.kind == "O" and column.ndim == 1:
            column = column.tolist()
    elif type(column) not in _KNOWN and isinstance(column, Columnar):
        column = column.built(allocate)
    if type(column) is list:
        column = _by_field(column, path)
    if type(column) is not Struct:
        return leaf(column, path, pad, allocate)
    return column.container([_walk(field, at, own, allocate, leaf) for field, at, own in _children(column, path, pad)])


def _children(struct: Struct, path: str, pad: Any) -> Iterator[tuple[Column, str, Any]]:
    """The column, the path and the pad of each field."""
    like = () if struct.template is None else struct.template
    paths = [child_path(path, like, name) for name in struct.names]
    return zip(struct.fields, paths, itertools.repeat(None) if pad is None else pads_of(pad, struct, path))


def _by_field(samples: list[Any], path: str) -> Column:
    """A list of containers as a `Struct`, and a list of leaves as it is."""
    first = samples[0]
    names = sample_fields(first)
    if names is None or (type(first) is list and _has_records(samples)):
        return samples
    return Struct(_transpose(samples, names, path), names, template=first)


def _has_records(column: Sequence[Any]) -> bool:
    return any(type(value) is list and sample_fields(value) is None and fields(value) for value in column)


def _transpose(column: Sequence[Any], names: Sequence[Any], path: str) -> list[list[Any]]:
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
    try:
        return [list(map(operator.itemgetter(name), column)) for name in names]
    except KeyError:
        expect_alike(column, path, _outline)
        raise


def _outline(container: Any) -> str:
    return f"keys {sorted(container, key=repr)}" if isinstance(container, Mapping) else f"{len(container)} items"
