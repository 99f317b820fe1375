"""The tables of pandas, polars and Arrow, and sparse matrices, as columns that are read by position."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, take
from feedline.data.tables import is_sparse, library_of
from feedline.errors import StructureError, require
from feedline.order.permutation import Positions


class ArrowColumn:
    """Gives the same values as that column of a Parquet file."""

    def __init__(self, column: Any, field: Any = None) -> None:
        if not hasattr(column, "chunks"):
            column = require("pyarrow", "parquet").chunked_array([column])
        self._column, self._field, self.shape = column, field, (len(column),)

    def key_values(self) -> list[object]:
        return [self._column, self._field]

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowColumn, (self._column, self._field)

    @functools.cached_property
    def _rows(self) -> Column:
        from feedline.sources.arrow_columns import from_arrow  # few need it, and importing feedline must be quick

        return from_arrow(self._column, self._field)

    def take(self, rows: Positions) -> Column:
        taken = take(self._rows, rows)
        if isinstance(taken, np.ndarray) and not taken.dtype.hasobject:
            return taken
        return list(taken)


def columns_of(table: Any) -> Any:
    """A dict of columns, each of its own dtype, or one column for what has no more."""
    if is_sparse(table):
        return table.tocsr()
    library = library_of(table)
    if library == "pandas":
        if table.ndim == 1:
            return _pandas_column(table)
        return _named(list(table.columns), [_pandas_column(column) for _, column in table.items()])
    if library == "polars":
        if not hasattr(table, "columns"):
            return _polars_column(table)
        return _named(table.columns, [_polars_column(column) for column in table.get_columns()])
    if not hasattr(table, "columns"):
        return _arrow_column(table)
    return _named(table.schema.names, list(map(_arrow_column, table.columns, table.schema)))


def _named(names: Sequence[Any], columns: Sequence[Any]) -> dict[Any, Any]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise StructureError(f"a row is a dict, but this table has several columns named {repeated}: rename them")
    return dict(zip(names, columns))


def _arrow_column(column: Any, field: Any = None) -> Any:
    types = require("pyarrow", "parquet").types
    if (types.is_integer(column.type) or types.is_floating(column.type)) and not column.null_count:
        return np.asarray(column)  # which workers share, and gather fastest
    return ArrowColumn(column, field)


def _pandas_column(series: Any) -> Any:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return series.to_numpy()
    if hasattr(dtype, "pyarrow_dtype"):
        return _arrow_column(series.array.__arrow_array__())
    missing = series.isna().to_numpy()
    if hasattr(dtype, "categories") and not missing.any():
        return _pandas_column(series.astype(dtype.categories.dtype))
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", None))  # of a nullable or a sparse column
    if isinstance(plain, np.dtype) and dtype.kind in "biuf":
        if not missing.any():
            return series.to_numpy(plain)
        if plain.kind == "f":
            return series.to_numpy(plain, na_value=np.nan)
    values: NDArray[Any] = series.astype(object).to_numpy(copy=True)
    is_time = dtype.kind in "mM" or hasattr(dtype, "freq")  # whose missing values stay NaT
    if missing.any() and not is_time and not any(isinstance(value, float) for value in values[~missing]):
        values[missing] = None  # pandas writes NaN also for a missing string, which is no number
    return values


def _polars_column(series: Any) -> Any:
    dtype = series.dtype
    if dtype.is_float() or ((dtype.is_integer() or str(dtype) == "Boolean") and not series.null_count()):
        return series.to_numpy()
    if dtype.is_integer() or str(dtype) in ("String", "Binary", "Boolean", "Object"):
        return np.fromiter(series.to_list(), object, len(series))
    require("pyarrow", "parquet")
    return ArrowColumn(series.to_arrow())
