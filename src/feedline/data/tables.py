"""Tells the tables of other libraries, whose `[]` and `for` go by label or by column, and not by row.

Taking one for a sequence of samples would give wrong data with no error. So code that is handed the user's data asks
here first, and reads a table by position.
"""

import sys
from typing import Any

_CLASSES = {
    "pandas": ("DataFrame", "Series"),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("Table", "RecordBatch", "Array", "ChunkedArray"),
}


def library_of(value: object) -> str | None:
    """The library whose table or column this is. None of them is imported for the question."""
    for library, names in _CLASSES.items():
        module = sys.modules.get(library)
        if any(isinstance(value, getattr(module, name, ())) for name in names):
            return library
    return None


def is_sparse(value: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def is_table(value: object) -> bool:
    return is_sparse(value) or library_of(value) is not None


def rows_of(table: Any) -> list[Any]:
    """By position, as plain values. The row of a table with named columns is a dict."""
    library = library_of(table)
    rows: list[Any]
    if library == "pandas":
        rows = table.to_dict("records") if table.ndim == 2 else table.tolist()
    elif library == "polars":
        rows = table.to_dicts() if hasattr(table, "columns") else table.to_list()
    elif library == "pyarrow":
        rows = table.to_pylist()
    else:
        rows = list(table.toarray())
    return rows
