"""Has pyarrow decode many rows of CSV at once, wherever it is sure to give what `cells.py` would.

pyarrow is more lenient than we are: it takes `007` and `0x1F` for integers, rounds a long one among floats, and joins
text to a closing quote. It is also stricter, about spaces around cells. So a few passes over the bytes look for such
things first. Whenever there is a doubt the answer is None, and the rows are read one by one, which also says why.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column
from feedline.errors import require
from feedline.sources.arrow_columns import from_arrow, numbers_of
from feedline.sources.byte_views import Malformed
from feedline.sources.cells import Converter
from feedline.sources.column_types import LARGEST_EXACT
from feedline.sources.dialects import Dialect
from feedline.sources.layouts import Layout
from feedline.sources.text import line_ends

_TYPES: dict[Any, str] = {int: "int64", float: "float64", bool: "bool", str: "string"}
_GAPS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "-", "?", "\\N"]  # the usual spellings
_CACHED = 1 << 17  # bytes that are searched at a time
_MOST_SPACES = 32  # around a cell

Codes = NDArray[np.uint8]


def parse(
    data: bytes, count: int, layout: Layout, converters: Sequence[Converter], decimal: str
) -> list[Column] | None:
    """The wanted columns of `count` rows of UTF-8."""
    library = require("pyarrow", "csv")
    if b"\0" in data or not all(each.kind in _TYPES for each in converters):
        return None
    # With a line's end on each side, every cell has two neighbours, and no byte-order mark comes first.
    codes = _trimmed(b"\n%b\n" % data, layout)
    if codes is None:
        return None
    kinds = {place: each.kind for place, each in zip(layout.places, converters)}
    unwanted = [place for place in [0] * layout.has_row_numbers + layout.unnamed if place not in kinds]
    quote = layout.dialect.quote
    has_quotes = quote is not None and quote.encode() in data
    try:
        table = _read(codes, layout, kinds | dict.fromkeys(unwanted, str), decimal, has_quotes)
        if table.num_rows != count or not _is_plain_table(table, layout, kinds):
            return None
        _check_numbers(table, codes, layout, converters, decimal)
    except (library.ArrowInvalid, Malformed):
        return None
    return [from_arrow(table[str(place)]) for place in layout.places]


def _read(codes: Codes, layout: Layout, kinds: dict[int, Any], decimal: str, has_quotes: bool = True) -> Any:
    """The columns at the places in `kinds`, each named by its place. Not looking for quotes saves a tenth."""
    library, csv, dialect = require("pyarrow", "csv"), require("pyarrow.csv", "csv"), layout.dialect
    types = {str(place): _TYPES[kind] for place, kind in kinds.items()}
    names = list(map(str, range(len(layout.names))))
    quote = (has_quotes and dialect.quote) or False
    return csv.read_csv(
        library.BufferReader(library.py_buffer(codes)),
        csv.ReadOptions(use_threads=False, block_size=len(codes) + 1, column_names=names),
        csv.ParseOptions(delimiter=dialect.delimiter, quote_char=quote, newlines_in_values=True),
        csv.ConvertOptions(
            check_utf8=False, column_types=types, null_values=_GAPS, decimal_point=decimal, include_columns=list(types)
        ),
    )


def _trimmed(data: bytes, layout: Layout) -> Codes | None:
    """Without the spaces around bare cells. None if a quote stands where it would need thought."""
    dialect, codes = layout.dialect, np.frombuffer(data, np.uint8)
    if b" " not in data and (dialect.quote is None or dialect.quote.encode() not in data):
        return codes
    for _ in range(_MOST_SPACES):
        quotes = dialect.regular_quotes(codes)
        if quotes is None or len(quotes) % 2:
            return None
        spaces = _outer_spaces(codes, dialect) if dialect.delimiter != " " and b" " in data else quotes[:0]
        spaces = spaces[quotes.searchsorted(spaces) % 2 == 0]
        if not len(spaces):
            return None if len(quotes) and _may_have_stray_quotes(codes, layout) else codes
        codes = np.delete(codes, spaces)
    return None


def _outer_spaces(codes: Codes, dialect: Dialect) -> NDArray[np.int64]:
    """The spaces that touch a delimiter or a line's end."""
    is_edge = (codes == ord(dialect.delimiter)) | (codes == ord("\n")) | (codes == ord("\r"))
    return np.flatnonzero((codes[1:-1] == ord(" ")) & (is_edge[:-2] | is_edge[2:])) + 1


def _may_have_stray_quotes(codes: Codes, layout: Layout) -> bool:
    """Only a row of several lines can, so most blocks have none to look at."""
    if layout.stray_quotes is None:
        return False
    data = codes.tobytes()
    lines, ends = line_ends(data), layout.dialect.ends(data)
    if len(lines) == len(ends):
        return False
    try:
        for row in np.flatnonzero(np.diff(lines.searchsorted(ends)) > 1).tolist():
            layout.stray_quotes.check(data[ends[row] : ends[row + 1]].decode())
    except Malformed:
        return True
    return False


def _is_plain_table(table: Any, layout: Layout, kinds: dict[int, Any]) -> bool:
    """Whether it has no gap that its types can't hold, no second header, and nothing in the columns left out."""
    if any(table[str(place)].null_count for place, kind in kinds.items() if kind is not float):
        return False
    last = layout.places[-1]
    if layout.is_all_text and _compute().index(table[str(last)], layout.names[last]).as_py() >= 0:
        return False
    if layout.has_row_numbers and 0 not in kinds and _matching(table["0"], "[^0-9]").any():
        return False
    return not any(_matching(table[str(place)], "(?s).").any() for place in layout.unnamed)


def _compute() -> Any:
    """It takes 0.1 s to import, and most tables don't need it."""
    return require("pyarrow.compute", "csv")


def _check_numbers(table: Any, codes: Codes, layout: Layout, converters: Sequence[Converter], decimal: str) -> None:
    """Gives the cells that a number might not stand for to their converters, which raise if that is so."""
    numbers = {place: each for place, each in zip(layout.places, converters) if each.kind in (int, float)}
    extreme = {place: _extreme(table[str(place)]) for place, each in numbers.items() if each.kind is float}
    if not numbers or not (any(rows.any() for rows in extreme.values()) or _has_leading_zero(codes, layout.dialect)):
        return
    texts = _read(codes, layout, dict.fromkeys(numbers, str), decimal)
    for place, converter in numbers.items():
        doubtful = _matching(texts[str(place)], r"^\s*-?0[0-9xX]") | extreme.get(place, False)
        if doubtful.any():
            converter.convert(texts[str(place)].filter(doubtful).to_pylist(), decimal)


def _extreme(floats: Any) -> NDArray[np.bool_]:
    """Which are too large to be exact, or NaN though they are no gap."""
    rows: NDArray[np.bool_] = ~(np.abs(numbers_of(floats)) < LARGEST_EXACT)
    if floats.null_count:
        rows &= floats.is_valid().to_numpy()
    return rows


def _has_leading_zero(codes: Codes, dialect: Dialect) -> bool:
    """Whether a cell of any column begins with 0, and goes on with a digit or an x."""
    marks = ord(dialect.delimiter), ord(dialect.quote or '"')
    for start in range(0, len(codes), _CACHED):
        some = codes[start : start + _CACHED + 2]
        before, after = some[:-2], some[2:]
        begins = (before <= ord(" ")) | (before == marks[0]) | (before == marks[1])
        goes_on = (after - np.uint8(ord("0")) < 10) | (after | 0x20 == ord("x"))
        if (begins & goes_on & (some[1:-1] == ord("0"))).any():
            return True
    return False


def _matching(texts: Any, pattern: str) -> NDArray[np.bool_]:
    matches: NDArray[np.bool_] = _compute().match_substring_regex(texts, pattern).to_numpy()
    return matches
