"""Arrow columns, in a form from which any few rows can be taken quickly."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.errors import require
from feedline.pipeline.permutation import Positions
from feedline.sources.rows import LARGE, Column

Take = Callable[[Positions], Column]


def taker(column: Any) -> Take:
    """A function from rows to their values, which share no memory with the column unless they are immutable."""
    types = require("pyarrow", "parquet").types
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if _is_numeric(column, types):
        return functools.partial(column.to_numpy().take, axis=0)
    if str(kind) in ("string", "large_string", "binary", "large_binary"):
        if column.nbytes >= LARGE * len(column):  # each is copied only when it is wanted
            return functools.partial(_take_singly, column)
        texts = column.to_numpy()  # pyarrow's `take` lets other threads in, and then waits for them
        return lambda rows: texts[rows].tolist()
    if types.is_integer(kind):  # with nulls
        numbers = np.array([*column.fill_null(0).to_numpy(), None], object)[:-1]
        numbers[column.is_null().to_numpy()] = None
        return lambda rows: numbers[rows].tolist()
    if "_view" in str(kind):  # `take` has no kernel for string and binary views, at any depth
        return functools.partial(_take_singly, column)
    array = column.combine_chunks()
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _list_taker(array, types)
    return lambda rows: array.take(rows).to_pylist()


def _is_numeric(column: Any, types: Any) -> bool:
    """Whether NumPy has a dtype for it. A null float is NaN, as pandas writes NaN as null, and a null time is NaT."""
    kind = column.type
    if types.is_floating(kind) or types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind):
        return True
    return bool((types.is_integer(kind) or types.is_boolean(kind)) and not column.null_count)


def _take_singly(column: Any, rows: Positions) -> list[Any]:
    return [column[row].as_py() for row in rows.tolist()]


def _list_taker(array: Any, types: Any) -> Take:
    flat = array.flatten()
    if not _is_numeric(flat, types):
        return lambda rows: array.take(rows).to_pylist()
    values = flat.to_numpy(zero_copy_only=False)
    if types.is_fixed_size_list(array.type):
        lengths = np.full(len(array), array.type.list_size)
    else:
        lengths = np.diff(array.offsets.to_numpy())
    if not array.null_count and lengths.min() == lengths.max():
        return functools.partial(values.reshape(len(array), lengths[0]).take, axis=0)
    valid = array.is_valid().to_numpy(zero_copy_only=False)
    ends = np.cumsum(lengths * valid)

    def take(rows: Positions) -> list[Any]:
        spans = zip(ends[rows].tolist(), lengths[rows].tolist(), valid[rows].tolist())
        return [values[end - length : end].copy() if present else None for end, length, present in spans]

    return take
