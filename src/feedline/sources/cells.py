"""The text in a table's cells becomes numbers, flags or whatever the user's function makes of it."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.sources.rows import Column
from feedline.sources.text import excerpt
from feedline.sources.windows import Malformed

Converter = Callable[[Sequence[str]], Column]

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "\\n"})
_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_WHOLE = re.compile(r"[-+]?[0-9]+")
_REAL = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)", re.IGNORECASE)
# Postal codes and long identifiers, which a number would not give back as they were written.
_CODE = re.compile(r"0[0-9]+|[-+]?[0-9]{19,}")
_DRESSED = re.compile(
    r"[-+\u2212(']?(?:[$€£¥] ?)?[-\u2212]?(?:\d{1,3}(?:[,.'\u2019 \xa0\u202f]\d{3})+|\d+)(?:[.,]\d+)?"
    r"(?:[eE][-+]?\d+)?\s?[%$€£¥]?[-)]?"
)
_SWAP_MARKS = str.maketrans(",.", ".,")


def infer(name: str, cells: Sequence[str], decimal: str) -> type:
    """The type of a column that begins with these cells."""
    distinct = list(dict.fromkeys(map(str.strip, cells)))
    present = [cell for cell in distinct if cell.lower() not in _MISSING]
    if not present or any(map(_CODE.fullmatch, present)):
        return str
    if all(cell.lower() in ("true", "false") for cell in present):
        return bool
    if all(map(_WHOLE.fullmatch, present)):
        if len(present) == len(distinct):
            return int
        return float if all(abs(int(cell)) <= 2**53 for cell in present) else str
    odd = [cell for cell in present if not _REAL.fullmatch(_with_point(cell, decimal))]
    if not odd:
        return float
    if all(map(_DRESSED.fullmatch, odd)) or _are_strays(odd, cells):
        raise Malformed(
            f'column {name!r} has numbers, but {excerpt(odd[0])} is not a plain one. Pass decimal="," for a decimal '
            f"comma, types={{{name!r}: str}} for text, types={{{name!r}: float}} to fail only such rows, "
            "or in place of a type, a function that reads a cell."
        )
    return str


def _are_strays(odd: list[str], cells: Sequence[str]) -> bool:
    """Whether a few cells, such as a total or a repeated header, would turn a column of numbers into text."""
    text, filled = set(odd), [cell.strip() for cell in cells if cell.strip().lower() not in _MISSING]
    return 2 * sum(cell in text for cell in filled) < len(filled)


def _with_point(cell: str, decimal: str) -> str:
    return cell if decimal == "." else cell.translate(_SWAP_MARKS)


def converter(name: str, kind: Callable[[str], Any], decimal: str) -> Converter:
    return functools.partial(_convert, name, kind, decimal)


def _convert(name: str, kind: Callable[[str], Any], decimal: str, cells: Sequence[str]) -> Column:
    try:
        if kind is float:
            return _reals(_plain(cells) if decimal == "." else [_with_point(cell, decimal) for cell in _plain(cells)])
        if kind is int:
            return np.fromiter(map(int, _plain(cells)), np.int64, len(cells))
        if kind is bool:
            return np.array([_FLAGS[cell.strip().lower()] for cell in cells], np.bool_)
        return list(cells if kind is str else map(kind, cells))
    except Exception as error:  # when there are several cells, each is then tried alone
        raise Malformed(
            f"column {name!r} has {excerpt(cells[0])}, which {getattr(kind, '__name__', 'its function')} can't read. "
            f"If the value is right, give the column another type, as in types={{{name!r}: "
            f"{'float' if kind is int else 'str'}}}."
        ) from error


def _plain(cells: Sequence[str]) -> Sequence[str]:
    if "_" in "".join(cells):
        raise ValueError("Python would read 1_2 as 12")
    return cells


def _reals(cells: Sequence[str]) -> Column:
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return np.array([np.nan if cell.strip().lower() in _MISSING else float(cell) for cell in cells], np.float64)
