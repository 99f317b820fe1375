"""The text in a table's cells becomes numbers, flags or whatever the user's function makes of it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.sources.byte_views import Malformed
from feedline.sources.column_types import LARGEST_EXACT, WHOLE, is_missing, with_point
from feedline.sources.rows import Column
from feedline.sources.text import excerpt

_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_LEADING_ZERO = re.compile(r"\n0[0-9]+(?![^\n])")


class _LossError(ValueError):
    """A cell reads as a number, but not as the one that was written."""


class Converter(NamedTuple):
    name: str  # of the column
    kind: Callable[[str], Any]
    inferred: bool  # from the first rows, so a later cell that it would change is refused

    def convert(self, cells: Sequence[str], decimal: str) -> Column:
        try:
            if self.kind is float:
                return self._reals(cells, decimal)
            if self.kind is int:
                self._check_digits(cells)
                return np.fromiter(map(int, cells), np.int64, len(cells))
            if self.kind is bool:
                return np.array([_FLAGS[cell.strip().lower()] for cell in cells], np.bool_)
            return list(cells if self.kind is str else map(self.kind, cells))
        except Exception as error:  # when there are several cells, each is then tried alone
            raise Malformed(f"column {self.name!r} has {excerpt(cells[0])}, {self._advice(cells[0], error)}") from error

    def _check_digits(self, cells: Sequence[str]) -> None:
        text = "\n" + "\n".join(cells)
        if "_" in text:
            raise ValueError("Python would read 1_2 as 12")
        if self.inferred and _LEADING_ZERO.search(text):
            raise _LossError("it has a leading zero")

    def _reals(self, cells: Sequence[str], decimal: str) -> NDArray[np.float64]:
        self._check_digits(cells)
        if decimal != ".":
            cells = [with_point(cell, decimal) for cell in cells]
        try:
            values = np.fromiter(map(float, cells), np.float64, len(cells))
        except ValueError:
            values = np.array([np.nan if is_missing(cell) else float(cell) for cell in cells], np.float64)
        if self.inferred:
            for row in (np.abs(values) >= LARGEST_EXACT).nonzero()[0].tolist():
                _check_exact(cells[row].strip(), float(values[row]))
        return values

    def _advice(self, cell: str, error: Exception) -> str:
        if isinstance(error, _LossError):
            return (
                f"which would change as the {self.kind.__name__} that the first rows made of the column: {error}. "
                f"Pass types={{{self.name!r}: str}} to keep it as written, or {self.kind.__name__} to accept that."
            )
        other = "float" if self.kind is int and not isinstance(error, OverflowError) else "str"
        advice = (
            f"which {getattr(self.kind, '__name__', 'its function')} can't read. "
            f"If the value is right, give the column another type, as in types={{{self.name!r}: {other}}}."
        )
        if other == "float":
            advice += " A float rounds numbers of 16 digits or more; str keeps them."
        if self.kind in (int, float) and "," in cell:
            advice += ' For a decimal comma, pass decimal=",".'
        return advice


def _check_exact(cell: str, value: float) -> None:
    if np.isinf(value) and "inf" not in cell.lower():
        raise _LossError("it is too large")
    if WHOLE.fullmatch(cell) and int(cell) != value:
        raise _LossError("it would be rounded")
