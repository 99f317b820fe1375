"""`fill=`: what stands for a null in the columns of a Parquet or Arrow file."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.errors import require
from feedline.sources.arrow_shapes import is_list, is_text

Fill = float | str | bytes | Mapping[str, Any] | None


def checked_fill(fill: Fill) -> Fill:
    """As plain Python values."""
    if isinstance(fill, Mapping):
        return {name: _plain(value) for name, value in fill.items()}
    if fill is not None and not isinstance(_plain(fill), (numbers.Real, str, bytes)):
        raise TypeError(f'fill must be a number, a text or a dict such as {{"age": -1, "city": ""}}, not {fill!r}')
    plain: Fill = _plain(fill)
    return plain


def _plain(value: Any) -> Any:
    is_number = isinstance(value, (np.generic, np.ndarray)) and value.dtype.kind in "biuf"
    return value.tolist() if is_number else value


def fill_for(fill: Fill, field: Any) -> Any:
    """The value for one column, or None. A single value serves the columns of its own kind, and lists of those."""
    if isinstance(fill, Mapping):
        return fill.get(field.name)
    types, kind = require("pyarrow", "parquet").types, field.type
    while is_list(kind) or types.is_dictionary(kind):
        kind = kind.value_type
    if isinstance(fill, (str, bytes)):
        suits = is_text(kind) and isinstance(fill, str) == ("string" in str(kind))
    else:
        suits = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return fill if suits else None


def filled(column: Any, value: Any, name: str) -> Any:
    """A chunked array without nulls.

    Raises:
        ValueError: It has a null, and its type can't hold the value exactly.
    """
    library = require("pyarrow", "parquet")
    if not (column.null_count or (is_list(column.type) and len(column))):
        return column
    try:
        return library.chunked_array([_filled(chunk, value) for chunk in column.chunks])
    except (library.ArrowException, OverflowError, TypeError) as error:
        raise ValueError(
            f"column {name!r}, of type {column.type}, can't be filled with {value!r} ({error}). "
            f"Give it a value of its own, as in fill={{{name!r}: ...}}."
        ) from None


def _filled(array: Any, value: Any) -> Any:
    library, kind = require("pyarrow", "parquet"), array.type
    if is_list(kind) and not isinstance(value, list):
        return _filled_lists(array, value)
    if library.types.is_dictionary(kind):  # also without nulls, so that all chunks have one type
        texts = library.concat_arrays([array.dictionary, library.array([value], kind.value_type)])
        return library.DictionaryArray.from_arrays(array.indices.cast("int32").fill_null(len(texts) - 1), texts)
    if not array.null_count:
        return array
    if library.types.is_boolean(kind) and value in (0, 1):
        value = bool(value)
    if library.types.is_integer(kind):  # a cast refuses to drop a fraction
        return array.fill_null(library.scalar(value, "uint64" if value == 2**64 - 1 else None).cast(kind))
    return array.fill_null(library.scalar(value, kind))


def _filled_lists(lists: Any, value: Any) -> Any:
    """A null item becomes the value. A null list becomes an empty one, or if all have one size, one of such items."""
    library = require("pyarrow", "parquet")
    size = getattr(lists.type, "list_size", None)
    if lists.null_count:
        lists = lists.fill_null(library.scalar([None] * (size or 0), lists.type))
    items = _filled(lists.flatten(), value)
    if size is not None:
        return library.FixedSizeListArray.from_arrays(items, size)
    offsets = lists.offsets.to_numpy()
    return type(lists).from_arrays(offsets - offsets[0], items)
