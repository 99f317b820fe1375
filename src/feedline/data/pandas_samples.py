"""A sample that is a pandas Series or DataFrame becomes an array by position. This says when that would change it."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray


def reordered(column: Sequence[Any]) -> tuple[int, list[Any], list[Any]] | None:
    """The first row that has the first one's names in another order, and both orders. Numbers are no names."""
    first = _names(column[0])
    for row, value in enumerate(column):
        names = _names(value)
        if names != first and set(names) == set(first):
            return row, names, first
    return None


def _names(value: Any) -> list[Any]:
    labels: Any = getattr(value, "columns" if getattr(value, "ndim", 0) == 2 else "index", None)
    return labels.tolist() if hasattr(labels, "dtype") and labels.dtype.kind == "O" else []


def rounded_integer(table: Any, array: NDArray[Any]) -> int | None:
    """An integer of the table that its array of floats doesn't hold."""
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    for column, stored in zip(columns, array.reshape(len(array), -1).T):
        for number, as_stored in zip(column.astype(object).tolist(), stored.tolist()):
            if isinstance(number, int) and number != as_stored:
                return number
    return None
