"""Aligned arrays, gathered a batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import StructureError
from feedline.pipeline.collate import unbatch
from feedline.pipeline.compiler import Compiler
from feedline.pipeline.description import Pipeline
from feedline.pipeline.permutation import Positions
from feedline.pipeline.stacking import Allocate
from feedline.pipeline.steps import Table
from feedline.pipeline.structure import NUMBERS, is_list_of, leaves, map_leaves
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor


def arrays(*columns: Any) -> Pipeline:
    """The rows of equally long arrays: `arrays(x, y)` gives tuples, `arrays({"x": x})` dicts, `arrays(x)` rows."""
    table = Arrays(map_leaves(_column, columns[0] if len(columns) == 1 else columns))
    len(table)
    return Pipeline("arrays(...)", Compiler.source, ("arrays(...)", table))


def _column(leaf: Any) -> Any:
    if is_list_of(leaf, NUMBERS) or hasattr(leaf, "iloc"):  # a pandas object takes labels in [], not positions
        return np.asarray(leaf)
    if type(leaf) is not list and not getattr(leaf, "shape", ()):
        raise TypeError(f"arrays takes arrays with a row for each sample, not a {type(leaf).__name__}")
    return leaf


class Arrays(Table):
    def __init__(self, columns: Any) -> None:
        self.columns = columns
        self.runs_user_code = not all(_is_plain(leaf) or type(leaf) is list for leaf in leaves(columns))

    def __len__(self) -> int:
        lengths = [len(leaf) if type(leaf) is list else leaf.shape[0] for leaf in leaves(self.columns)]
        if len(set(lengths)) != 1:
            raise StructureError(f"arrays takes one or more arrays of one length, but their lengths are {lengths}")
        return int(lengths[0])

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        return unbatch(self.gather(np.asarray(rows, np.int64), np.empty))

    def gather(self, rows: Positions, allocate: Allocate) -> Any:
        return map_leaves(lambda column: _gather(column, rows, allocate), self.columns)


def _is_plain(column: Any) -> bool:
    return type(column) is np.ndarray or type(column) is np.memmap or is_plain_tensor(column)


def _gather(column: Any, rows: Positions, allocate: Allocate) -> Any:
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "OSUT" and column.ndim == 1:
            return column[rows].tolist()  # as the default collation gives strings and objects
        if not _is_plain(column):
            return column[rows]
        batch = allocate((len(rows), *column.shape[1:]), column.dtype)
        if column.flags.c_contiguous and column.flags.aligned:
            column.take(rows, axis=0, out=batch, mode="clip")  # any other mode goes through a second buffer
        else:
            batch[...] = column[rows]  # take() would copy the whole column first
        return batch
    if type(column) is list:
        return [column[row] for row in rows.tolist()]
    if is_plain_tensor(column):
        return as_tensor(_gather(as_array(column), rows, allocate), dtype_name(column))
    # h5py and its kind want each row once, in rising order.
    distinct, order = np.unique(rows, return_inverse=True)
    return _gather(np.asarray(column[distinct]), order, allocate)
