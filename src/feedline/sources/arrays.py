"""`fl.arrays`: equally long arrays, whose rows are the samples.

A batch is one gather from each array, straight into the batch's memory, so no sample is ever made for it. The tables of
other libraries are first taken apart into such arrays by `frames.py`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Struct
from feedline.data.copying import copy_value
from feedline.data.memory import Allocate, adopt
from feedline.data.stacking import exact_array
from feedline.data.structure import NUMBERS, child, fields, is_list_of, leaves, rebuild
from feedline.data.tables import is_sparse, is_table
from feedline.errors import StructureError
from feedline.ops.source import IndexedSource
from feedline.order.permutation import Positions
from feedline.plan.pipeline import Pipeline
from feedline.sources.frames import ArrowColumn, columns_of
from feedline.tasks.indexed import Table
from feedline.tensors import as_array, as_tensor, dtype_name, is_plain_tensor, is_tensor

_NAME = "arrays(...)"


def arrays(*columns: Any) -> Pipeline:
    """The rows of equally long arrays: `arrays(x, y)` gives tuples, `arrays({"x": x})` dicts, `arrays(x)` rows.

    Args:
        columns: Arrays, tensors, lists, h5py datasets, sparse matrices or data frames, or tuples and dicts of them.
    """
    structure = columns[0] if len(columns) == 1 else columns
    Arrays(structure)  # refuses what is wrong now, not at the first batch
    return Pipeline(IndexedSource(_NAME, structure, convert=Arrays))


def map_columns(function: Callable[[Any], Any], structure: Any) -> Any:
    """The structure with `function(column)` for each column. A list is one column."""
    names = None if isinstance(structure, list) else fields(structure)
    if names is None:
        return function(structure)
    return rebuild(structure, names, [map_columns(function, child(structure, name)) for name in names])


def _column(leaf: Any) -> Any:
    if is_table(leaf):
        return columns_of(leaf)
    if isinstance(leaf, range):
        return exact_array(list(leaf)) if leaf and abs(leaf[0]) + abs(leaf[-1]) >= 2**63 else np.asarray(leaf)
    if isinstance(leaf, list):
        if is_list_of(leaf, NUMBERS) and not (leaf and type(leaf[0]) is list):
            try:
                return exact_array(leaf)
            except OverflowError as error:
                raise StructureError(f"in a list that was given to arrays, {error}") from None
        if any(getattr(item, "ndim", 0) > 0 for item in leaf[:1]):
            raise TypeError(
                "a list of arrays could be several columns, or the rows of one. "
                "Give several as a tuple or dict; for rows, use numpy.stack(rows) or fl.source(rows)."
            )
        return np.fromiter(leaf, object, len(leaf))
    if not getattr(leaf, "shape", ()):
        raise TypeError(f"arrays takes arrays with a row for each sample, not a {type(leaf).__name__}")
    return leaf


class Arrays(Table):
    def __init__(self, structure: Any) -> None:
        self.structure = map_columns(_column, structure)
        self.runs_user_code = not all(map(is_plain, leaves(self.structure)))
        lengths = [leaf.shape[0] for leaf in leaves(self.structure)]
        if len(set(lengths)) != 1:
            raise StructureError(f"arrays takes one or more arrays of one length, but their lengths are {lengths}")
        self._length = int(lengths[0])
        numeric = all(type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" for leaf in leaves(self.structure))
        sizes = [leaf[:1].nbytes for leaf in leaves(self.structure)] if numeric else []
        self.row_bytes = sum(sizes) or None

    def key_values(self) -> list[object]:
        return [self.structure]

    def with_arrays(self, replace: Callable[[NDArray[Any]], NDArray[Any]]) -> "Arrays":
        def replaced(column: Any) -> Any:
            if is_plain_tensor(column):
                return as_tensor(replace(as_array(column)), dtype_name(column))
            return replace(column) if type(column) is np.ndarray else column

        twin = copy.copy(self)
        twin.structure = map_columns(replaced, self.structure)
        return twin

    def rows(self) -> Any:
        """The structure, with arrays whose first axis runs over the samples."""
        return self.structure

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        if not len(rows):
            return []
        positions = np.asarray(rows)
        if positions.dtype.kind not in "iu" or positions.min() < -self._length or positions.max() >= self._length:
            raise IndexError(f"rows are read by position, from 0 to {self._length - 1}, and not by {list(rows)!r}")
        positions = positions.astype(np.int64) % self._length
        return _split(self.rows(), lambda column: list(_gather(column, positions, np.empty)))

    def columns(self, rows: Positions, allocate: Allocate) -> Column:
        column: Column = _gather_all(self.rows(), rows, allocate)
        return column


def _gather_all(structure: Any, rows: Positions, allocate: Allocate) -> Any:
    """Not a nested function: one that calls itself is a cycle, which would hold the batch until a collection."""
    names = fields(structure)
    if names is None:
        return adopt(allocate, _gather(structure, rows, allocate))
    template = rebuild(structure, names, [None] * len(names))
    return Struct([_gather_all(child(structure, name), rows, allocate) for name in names], names, template)


def _split(structure: Any, pieces_of: Callable[[Any], list[Any]]) -> list[Any]:
    """A structure for each piece, of which every column gives equally many."""
    names = fields(structure)
    if names is None:
        return pieces_of(structure)
    columns = [_split(child(structure, name), pieces_of) for name in names]
    return (
        list(zip(*columns)) if type(structure) is tuple else [rebuild(structure, names, row) for row in zip(*columns)]
    )


def is_plain(column: Any) -> bool:
    return type(column) is np.ndarray or type(column) is np.memmap or is_plain_tensor(column)


def _gather(column: Any, rows: Positions, allocate: Allocate) -> Any:
    """An array; or for a column of strings or other objects, a list."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "OSUT" and column.ndim == 1:
            return list(map(copy_value, column[rows].tolist()))
        if column.dtype.hasobject:
            return copy_value(column[rows])
        if not is_plain(column):
            return column[rows]
        batch = allocate((len(rows), *column.shape[1:]), column.dtype)
        if column.flags.c_contiguous and column.flags.aligned:
            column.take(rows, axis=0, out=batch, mode="clip")  # any other mode goes through a second buffer
        else:
            batch[...] = column[rows]  # take() would copy the whole column first
        return batch
    if is_plain_tensor(column):
        return as_tensor(_gather(as_array(column), rows, allocate), dtype_name(column))
    if is_sparse(column):
        return _gather(column[rows].toarray(), np.arange(len(rows)), allocate)
    if is_tensor(column) and column.is_sparse:
        return column.index_select(0, as_tensor(rows, "int64")).to_dense()
    if isinstance(column, ArrowColumn):
        return column.take(rows)
    # h5py and its kind want each row once, in rising order.
    distinct, order = np.unique(rows, return_inverse=True)
    found = np.asarray(column[distinct])
    if found.shape[:1] != distinct.shape:
        raise TypeError(
            f"a {type(column).__name__} gave an array of shape {found.shape} for {len(distinct)} of its rows. "
            "Convert it to a NumPy array, or read its rows in a function: fl.source(range(n)).map(read_row)."
        )
    return _gather(found, order, allocate)
