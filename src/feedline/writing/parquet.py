"""Shards as Parquet files, with a column for each leaf.

An array is a list of its numbers, or if it is `Leaf.is_raw`, its bytes. With two axes or more it has a second column
for its shape. Arrow's tensor types would make the schema depend on whether the shapes in a shard happen to vary.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import StructureError, require
from feedline.plan.pipeline import Pipeline
from feedline.sources.arrow_shapes import cannot_hold_null
from feedline.sources.index_file import Entry, parquet_entry
from feedline.sources.parquet import parquet
from feedline.writing.formats import SHAPE, Contents, ShardFormat, expect_distinct
from feedline.writing.layout import Branch, Column, Layout, Leaf, named_leaves

_ROW_GROUP_BYTES = 4 << 20  # small, so that a shuffle's window holds many


class ParquetShards(ShardFormat):
    name = "parquet"

    def encode(self, file: str, columns: Sequence[Column], positions: Sequence[int]) -> tuple[Contents, Entry]:
        pyarrow, names, arrays = require("pyarrow", "parquet"), [], []
        for name, leaf, values in columns:
            names.append(name)
            arrays.append(_arrow_array(leaf, values))
            if leaf.ndim > 1 or not leaf.kind:  # where this shard has only None, another may have such arrays
                shapes = [None if value is None else value.shape for value in values]
                names.append(name + SHAPE)
                arrays.append(pyarrow.array(shapes, pyarrow.list_(pyarrow.int64())))
        expect_distinct(names)
        table, sink = pyarrow.table(arrays, names), pyarrow.BufferOutputStream()
        rows, footers = max(1, _ROW_GROUP_BYTES * len(table) // max(1, table.nbytes)), list[Any]()
        require("pyarrow.parquet", "parquet").write_table(
            table, sink, row_group_size=rows, write_page_checksum=True, metadata_collector=footers
        )
        contents, [footer] = memoryview(sink.getvalue()).cast("B"), footers
        counts = [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]
        exact = [
            (name, array)
            for name, array in zip(names, arrays)
            if cannot_hold_null(array.type) or array.type == pyarrow.null()
        ]
        nulls = [name for name, array in exact if array.null_count]
        return contents, parquet_entry(file, len(contents), counts, nulls)

    def source(self, files: list[str], layout: Layout, largest: int, **options: Any) -> Pipeline:
        leaves = named_leaves(layout)
        columns = [name for name, _ in leaves] + [name + SHAPE for name, leaf in leaves if leaf.ndim > 1]
        return parquet(files, columns, **options)

    def value(self, row: Mapping[str, Any], name: str, leaf: Leaf) -> Any:
        stored = row[name]
        if stored is None or (leaf.has_none and _reads_null_as_nan(leaf) and stored != stored):
            return None
        return leaf.restored(stored, row[name + SHAPE] if leaf.ndim > 1 else None)

    def check(self, layout: Layout) -> None:
        for name, leaf in named_leaves(layout):
            if leaf.has_none and leaf.has_nan and _reads_null_as_nan(leaf):
                raise StructureError(
                    f"{name!r} is None in some samples and NaN in others, and a Parquet column of floats is read with "
                    'NaN for both. Use one of them, or format="tar".'
                )

    def rows_are_samples(self, layout: Layout) -> bool:
        if not isinstance(layout, Branch) or layout.kind != "dict":
            return False
        return all(isinstance(key, str) and _is_read_as_it_was(each) for key, each in layout.children.items())


def _arrow_array(leaf: Leaf, values: Sequence[Any]) -> Any:
    pyarrow = require("pyarrow", "parquet")
    if leaf.kind in ("", "python"):
        kind = pyarrow.type_for_alias({"": "null", "bytes": "binary", "json": "str"}.get(leaf.dtype, leaf.dtype))
        if leaf.dtype == "json":
            values = [None if value is None else leaf.texts(value) for value in values]
        return pyarrow.array(values, pyarrow.list_(kind) if leaf.ndim else kind)
    if leaf.is_raw:
        return pyarrow.array([None if value is None else value.tobytes() for value in values], pyarrow.binary())
    dtype, is_none = np.dtype(leaf.dtype).newbyteorder("="), np.array([value is None for value in values])
    if not leaf.ndim:
        return pyarrow.array(np.array([0 if value is None else value for value in values], dtype), mask=is_none)
    flat = np.concatenate([value.ravel() for value in values if value is not None], dtype=dtype)
    offsets = np.cumsum([0, *(0 if value is None else value.size for value in values)])
    return pyarrow.ListArray.from_arrays(pyarrow.array(offsets, pyarrow.int32()), flat, mask=pyarrow.array(is_none))


def _reads_null_as_nan(leaf: Leaf) -> bool:
    return leaf.is_numeric and not leaf.ndim and not leaf.is_raw and np.dtype(leaf.dtype).kind == "f"


def _is_read_as_it_was(layout: Layout) -> bool:
    """Such columns go into batches without a Python object for each row."""
    if not isinstance(layout, Leaf) or layout.has_none or layout.is_raw:
        return False
    if not layout.is_numeric:
        return not layout.ndim
    return (layout.kind, layout.ndim) in (("scalar", 0), ("array", 1)) and np.dtype(layout.dtype).isnative
