"""Has pyarrow decode the named keys of many JSON lines at once, wherever it is sure to give what `json.loads` would.

JSON has no schema, and Arrow needs one, so the first line sets it. Arrow would then make a float of a later integer,
and a null of a missing key. Where that may have happened the answer is None, and the lines are read one by one.
"""

import json
import re
from typing import Any

import numpy as np

from feedline.data.columns import Column, Ragged, Struct
from feedline.errors import require
from feedline.sources.arrow_columns import from_arrow

_TYPES: dict[type, str] = {int: "int64", float: "float64", bool: "bool", str: "string"}
_FIRST_LINE = re.compile(rb"\s*([^\r\n]*)")


def parse(data: bytes, count: int, names: list[str]) -> Struct | None:
    """Of `count` lines of UTF-8."""
    library, reader = require("pyarrow", "jsonl"), require("pyarrow.json", "jsonl")
    schema = _schema(data, names)
    if schema is None or b"\0" in data:
        return None
    try:
        table = reader.read_json(
            library.BufferReader(data),
            reader.ReadOptions(use_threads=False, block_size=len(data) + 1),
            reader.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # half of a surrogate pair is no UTF-8
    except library.ArrowException:
        return None
    if table.num_rows != count or not all(_is_as_written(table[name], name, data) for name in names):
        return None
    return Struct([from_arrow(table[name]) for name in names], names)


def _schema(data: bytes, names: list[str]) -> Any:
    """None unless each value in the first line is a number, a flag, a text, or a list of numbers."""
    library, line = require("pyarrow", "jsonl"), _FIRST_LINE.match(data)
    assert line is not None
    try:
        first, fields = json.loads(line[1].decode()), {}
        for name in names:
            value = first[name]
            if type(value) is not list:
                fields[name] = library.type_for_alias(_TYPES[type(value)])
            else:
                fields[name] = library.list_({int: library.int64(), float: library.float64()}[type([*value, 0][0])])
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return library.schema(fields)


def _is_as_written(column: Any, name: str, data: bytes) -> bool:
    library = require("pyarrow", "jsonl")
    is_list = library.types.is_list(column.type)
    items = column.combine_chunks().flatten() if is_list else column
    if column.null_count or items.null_count:
        return False
    if not library.types.is_floating(items.type):
        return True
    values = np.asarray(items)
    if not np.isfinite(values).all():
        return False
    if (values != np.trunc(values)).all():
        return True
    # Some are whole. Were they written as `1` or as `1.0`? A name with no need of escapes can be looked for.
    if is_list or not (name.isascii() and name.replace(" ", "_").isidentifier()):
        return False
    return not re.search(rb'"%b"\s*:\s*-?\d++(?![.eE])' % name.encode(), data)


def as_python(column: Column) -> Column:
    """The values that `json.loads` gives: lists and Python's numbers, in place of NumPy's."""
    if type(column) is Struct:
        return column.with_fields(map(as_python, column.fields))
    if type(column) is Ragged:
        return list(Ragged(column.flat.tolist(), column.offsets - column.offsets[0]))
    return column.tolist() if isinstance(column, np.ndarray) else column
