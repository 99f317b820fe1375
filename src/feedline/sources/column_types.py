"""What the text in a table's cells stands for: the type of each column, and the mark of decimals.

These rules look only at a sample of cells. `cells.py` converts the rest, and refuses a cell that the sample's type
would change.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from feedline.sources.byte_views import Malformed
from feedline.sources.text import excerpt

LARGEST_EXACT = 2**53  # beyond this, a float64 can't hold every whole number
WHOLE = re.compile(r"[-+]?[0-9]+")

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "\\n"})
_REAL = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)", re.IGNORECASE)
# Postal codes and long identifiers, which a number would not give back as they were written.
_CODE = re.compile(r"0[0-9]+|[-+]?[0-9]{19,}")
# A number as people write one: with a currency, a sign of percent, groups of thousands or a decimal comma.
_DRESSED = re.compile(
    r"[-+\u2212(']?(?:[$€£¥] ?)?[-\u2212]?(?:\d{1,3}(?:[,.'\u2019 \xa0\u202f]\d{3})+|\d+)(?:[.,]\d+)?"
    r"(?:[eE][-+]?\d+)?\s?[%$€£¥]?[-)]?"
)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_SWAP_MARKS = str.maketrans(",.", ".,")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_flag(cell: str) -> bool:
    return cell.lower() in ("true", "false")


def is_number(cell: str) -> bool:
    """However it is written."""
    return bool(_REAL.fullmatch(cell) or _DRESSED.fullmatch(cell))


def with_point(cell: str, decimal: str) -> str:
    """A number with this decimal mark as Python reads it. One with the other mark becomes unreadable."""
    return cell if decimal == "." else cell.translate(_SWAP_MARKS)


def find_decimal(columns: Mapping[str, Sequence[str]]) -> str:
    """The decimal mark of a table with semicolons, which is what spreadsheets write where the comma is that mark.

    It is the comma if some number can only be read so, and none can only be read with a point.
    """
    marks: set[str] = set()
    doubt = None
    for name, cells in columns.items():
        counts = Counter(cell for cell in map(str.strip, cells) if not is_missing(cell))
        if 2 * sum(count for cell, count in counts.items() if is_number(cell)) <= counts.total():
            continue
        # A column that is written to three decimals has no bare 850 among its 1.200s. One with thousands has.
        has_bare_numbers = any(map(WHOLE.fullmatch, counts))
        for cell in counts:
            if not _THOUSANDS_OR_DECIMALS.fullmatch(cell):
                marks.update(mark for mark in ".," if mark in cell and _REAL.fullmatch(with_point(cell, mark)))
            elif "." in cell and has_bare_numbers:
                doubt = name, cell
    if marks == {","}:
        return ","
    if doubt and not marks:
        name, cell = doubt
        raise Malformed(
            f"column {name!r} has {excerpt(cell)}, whose point may mark decimals or thousands. "
            f'Pass decimal="." for decimals, or types={{{name!r}: a function that reads a cell}}.'
        )
    return "."


def infer(name: str, cells: Sequence[str], decimals: Sequence[str]) -> type:
    """The type of a column that begins with these cells, each of which has its file's decimal mark."""
    distinct = set(map(str.strip, cells))
    present = {cell for cell in distinct if cell.lower() not in _MISSING}
    if not present or any(map(_CODE.fullmatch, present)):
        return str
    if all(map(is_flag, present)):
        return bool
    if all(map(WHOLE.fullmatch, present)):
        if present == distinct:
            return int
        return float if all(abs(int(cell)) <= LARGEST_EXACT for cell in present) else str
    if "," not in decimals and all(map(_REAL.fullmatch, present)):
        return float
    filled = Counter(pair for pair in zip(map(str.strip, cells), decimals) if pair[0] in present)
    odd = [(cell, decimal) for cell, decimal in filled if not _REAL.fullmatch(with_point(cell, decimal))]
    if not odd:
        return float
    # A few cells, such as a total or a second header, must not turn a column of numbers into text.
    words = [pair for pair in odd if not _DRESSED.fullmatch(pair[0])]
    word_count, total = sum(map(filled.__getitem__, words)), sum(filled.values())
    only_first = word_count == 1 < total and words[0][0] == cells[0].strip()
    if 2 * word_count < total or only_first:
        raise _mixed_column(name, *odd[0])
    return str


def _mixed_column(name: str, cell: str, decimal: str) -> Malformed:
    message = (
        f"column {name!r} has numbers, but {excerpt(cell)} is not a plain one. Pass types={{{name!r}: str}} for text, "
        f"types={{{name!r}: float}} to fail only such rows, or in place of a type, a function that reads a cell."
    )
    if not is_number(cell):
        message += " If it is from a title or a second header, pass skip_lines, with names=[...] if need be."
    elif decimal == ",":
        message += " This file's decimal mark is the comma, and thousands can't be marked."
    elif "," in cell:
        message += ' If its comma marks decimals, pass decimal=",".'
    return Malformed(message)
