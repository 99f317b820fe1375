"""How a table lies in a file of delimited text: its delimiter, its title, its header, and what its odd rows mean.

These rules see only the beginning of a file, or one row, and decode nothing. Each takes what is clear, and otherwise
raises with the option that settles it.
"""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from feedline.sources.byte_views import Malformed
from feedline.sources.column_types import WHOLE, is_flag, is_missing, is_number
from feedline.sources.dialects import Dialect
from feedline.sources.text import excerpt

Row = list[str]

INDEX_NAME = "Unnamed: 0"  # as pandas calls a first column that has no name

_DELIMITERS = ",;\t|"
_ROWS_SEEN = 100
_HEADER_CELLS = 3  # of text, for the lines above them to be a title. Two may be a line such as `Author,Ann`
_SHORT_TITLE, _ROWS_UNDER_LONG_TITLE = 20, 2
_PLAIN_NUMBER = re.compile(r"[-+]?\d*\.?\d+")
_YEAR = re.compile(r"(?:1[89]|2[01])\d\d")
_FILE_SUFFIX = re.compile(r"(?<=\w)\.[a-z][a-z0-9]{1,4}$", re.IGNORECASE)


class Hints(NamedTuple):
    """What the user has said of the table."""

    names: list[str] | None  # if the file has no header
    mentioned: list[str]  # the columns that `columns` and `types` speak of
    delimiter: str | None
    quote: str | None


class Beginning(NamedTuple):
    """The first rows of a file, read with one delimiter."""

    dialect: Dialect
    title_bytes: int
    rows: list[Row]  # below the title. One that can't be split has no cells
    first_row_is_apart: bool  # from the others, by a blank line


def fits(cells: Row, names: Row) -> bool:
    """Whether a row has a cell for each name. Empty ones at the end of either don't count."""
    return len(cells) == len(names) or not (any(cells[len(names) :]) or any(names[len(cells) :]))


def read_beginning(data: bytes, is_all: bool, encoding: str, hints: Hints) -> Beginning:
    """With the delimiter that makes the best table of `data`, which begins a file and may be all of it."""
    if hints.delimiter is not None:
        return _read_with(hints.delimiter, data, is_all, encoding, hints)
    readings = [_read_with(mark, data, is_all, encoding, hints) for mark in _DELIMITERS if mark.encode() in data]
    scores = [_score(reading.rows, hints.names) for reading in readings]
    whole = [reading for reading, score in zip(readings, scores) if score.all_fit]
    if whole:
        shortest_title = min(reading.title_bytes for reading in whole)
        return _choose([reading for reading in whole if reading.title_bytes == shortest_title], data)
    best = max(scores, default=_Score())
    if not best.fitting:
        # A mark that parts only the later rows shows that the first is no header. Those rows will say so.
        for reading, score in zip(readings, scores):
            if score.width or _parts_later_rows(reading.rows):
                return reading
        return _read_with(",", data, is_all, encoding, hints)
    rivals = [reading for reading, score in zip(readings, scores) if score.fitting == best.fitting]
    return _choose(rivals, data)


def _read_with(delimiter: str, data: bytes, is_all: bool, encoding: str, hints: Hints) -> Beginning:
    dialect = Dialect(delimiter, hints.quote)
    pieces = dialect.split(data)
    if not is_all and len(pieces) > 1:
        pieces.pop()
    starts, rows, offset = [], [], 0
    gaps = set()  # the numbers of the rows that a blank line comes before
    # However long a title is, as many rows of the table are seen.
    first_parted = next((place for place, piece in enumerate(pieces) if delimiter.encode() in piece), 0)
    for piece in pieces[: first_parted + _ROWS_SEEN]:
        if piece.strip(dialect.filler):
            starts.append(offset)
            rows.append(_cells(piece.decode(encoding, "replace"), dialect))
        else:
            gaps.add(len(rows))
        offset += len(piece)
    title = _title_rows(rows, hints)
    is_apart = len(rows) > 2 and gaps - {0, len(rows)} == {1}
    return Beginning(dialect, starts[title] if title else 0, rows[title:], is_apart)


def _cells(line: str, dialect: Dialect) -> Row:
    try:
        return dialect.cells(line)
    except Malformed:
        text = line.strip().rstrip(dialect.delimiter)
        return [] if dialect.delimiter in text else [text]  # a title may begin with a quotation


def _title_rows(rows: list[Row], hints: Hints) -> int:
    """How many rows are a title: lines of at most one filled cell, above a header of three or more cells of text."""
    count = next((place for place, row in enumerate(rows) if not row or sum(map(bool, row)) > 1), 0)
    if not count or hints.names is not None:
        return 0
    header, below = rows[count], rows[count + 1 :]
    if hints.mentioned and set(hints.mentioned) <= set(rows[0]) - set(header):
        return 0
    if hints.delimiter is None and _has_other_delimiter(rows[count - 1 :]):
        return 0
    is_header = sum(bool(cell) and not is_number(cell) for cell in header) >= _HEADER_CELLS
    # In a table of one column, a line of text may happen to hold a few delimiters. The lines below it seldom do.
    fitting = sum(fits(row, header) for row in below)
    heads_a_table = 2 * fitting > len(below) or not below
    if is_header and heads_a_table and (count <= _SHORT_TITLE or fitting >= _ROWS_UNDER_LONG_TITLE):
        return count
    return 0


def _has_other_delimiter(rows: list[Row]) -> bool:
    """Whether a mark runs through all these rows, so that the first is no title but a row that the mark parts."""
    return any(all(mark in "".join(row) for row in rows) for mark in _DELIMITERS)


class _Score(NamedTuple):
    all_fit: bool = False
    fitting: int = 0  # the rows that have a cell for each name
    width: int = 0


def _score(rows: list[Row], names: Row | None) -> _Score:
    if not rows or len(rows[0]) < 2:
        return _Score()
    header = names or rows[0]
    fitting = sum(len(row) > 1 and fits(row, header) for row in rows)
    return _Score(fitting == len(rows) > 1, fitting, len(rows[0]))


def _parts_later_rows(rows: list[Row]) -> bool:
    widths = [len(row) for row in rows[len(rows) // 2 :]]
    return len(rows) > 2 and len(set(widths)) == 1 and widths[0] > 1


def _choose(rivals: list[Beginning], data: bytes) -> Beginning:
    """Of the delimiters that part the rows equally well, the one that gives the most columns."""
    if len(rivals) > 1 and _commas_are_content(data):
        rivals = [rival for rival in rivals if rival.dialect.delimiter != ","]
    marks = [rival.dialect.delimiter for rival in rivals]
    widths = [len(rival.rows[0]) for rival in rivals]
    widest = rivals[widths.index(max(widths))]
    # Decimal commas would always give more columns than the semicolons between them.
    may_be_decimals = widest.dialect.delimiter == "," and ";" in marks and len(widest.rows) > 1
    if widths.count(max(widths)) > 1 or may_be_decimals:
        raise Malformed(f"its delimiter may be any of {marks}. Pass delimiter, and names=[...] if there is no header.")
    return widest


def _commas_are_content(data: bytes) -> bool:
    """As in `Item;Price, net` above `pen;1,5`: with spaces after them in the header, and between digits below."""
    header, *below = data.strip().splitlines()[:_ROWS_SEEN]
    is_prose = header.count(b",") == header.count(b", ")
    return is_prose and bool(below) and not re.search(rb"\D,|,\D", b"\n".join(below))


def check_header(names: Row, beginning: Beginning) -> None:
    """Raises if the first row may be data, which would be lost if it were taken for names, or may be a title."""
    below = [row for row in beginning.rows[1:] if row and fits(row, names)]
    if len(names) > 1:
        below = [row for row in below if row != names]  # a header that comes again is refused in its turn
    elif beginning.first_row_is_apart or _begins_with_heading(_filled(below, 0)):
        raise Malformed(
            f"its first line, {excerpt(names[0])}, may be a title. If it is, pass skip_lines. "
            f"If it is the header, pass columns={names}."
        )
    if _looks_like_data(names, below):
        raise Malformed(
            f"its first row, {excerpt(', '.join(names))}, looks like data. If there is no header, pass names=[...]. "
            "If lines come before the header, pass skip_lines. If this is the header, choose from it with "
            "columns=[...], or pass it as names=[...] with skip_lines=1."
        )


def _looks_like_data(names: Row, below: list[Row]) -> bool:
    columns = [(name, _filled(below, place)) for place, name in enumerate(names) if name]
    has_heading = any(cells and not _is_value(name) and all(map(_is_value, cells)) for name, cells in columns)
    numbers = [name for name in names if _PLAIN_NUMBER.fullmatch(name)]
    if numbers:
        if len(numbers) < 2 or not all(map(str.isdecimal, numbers)) or sorted(set(numbers), key=int) != numbers:
            return True
        are_pandas_defaults = names == ["", *map(str, range(len(numbers)))]
        numbered = [cell for name, cells in columns if name in numbers for cell in cells]
        are_years = all(map(_YEAR.fullmatch, numbers)) and not any(map(_YEAR.fullmatch, numbered))
        return not (has_heading or are_pandas_defaults or are_years)
    return not has_heading and any(_form(name) in map(_form, cells) for name, cells in columns)


def _begins_with_heading(cells: list[str]) -> bool:
    """Whether a word stands above cells that are all of one other form, such as dates or names of files."""
    if len(cells) < 3 or _form(cells[0]) != cells[0]:
        return False
    forms = set(map(_form, cells[1:]))
    return len(forms) == 1 and not forms & set(cells)


def _filled(rows: list[Row], place: int) -> list[str]:
    return [row[place] for row in rows if place < len(row) and not is_missing(row[place])]


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_flag(cell) or is_missing(cell)


def _form(cell: str) -> str:
    """What cells of one column tend to share, and a heading lacks: `a.jpg` is like `b.jpg`, and a date like a date."""
    if _is_value(cell):
        return "0"
    if "://" in cell:
        return "://"
    if suffix := _FILE_SUFFIX.search(cell):
        return suffix[0].lower()
    return re.sub(r"\d+", "0", cell)


def only_counts_rows(below: list[Row]) -> bool:
    """Whether the first column is empty, or is the index that pandas and R write by default. Any other is data."""
    cells = [row[0] for row in below if row]
    return not any(cells) or any(cells == list(map(str, range(first, first + len(cells)))) for first in (0, 1))


class EmptyRows(enum.Enum):
    """What to do with a line of bare delimiters.

    A spreadsheet writes one for a spacer, and for formatted cells below the table. pandas writes one for a row of NaNs.
    """

    SKIP = enum.auto()
    KEEP = enum.auto()
    REFUSE = enum.auto()
    REFUSE_INSIDE = enum.auto()  # and skip those below the table

    @classmethod
    def judged(cls, rows: list[Row]) -> "EmptyRows":
        columns = [[row[place] for row in rows if place < len(row)] for place in range(max(map(len, rows), default=0))]
        has_counts = any(all(map(WHOLE.fullmatch, cells)) for cells in columns)
        has_text = any(not all(map(_is_value, cells)) for cells in columns)
        if has_counts and has_text:  # a list of things, as people keep it. A row of NaNs would have made 1.0 of its 1
            return cls.SKIP
        if has_counts or has_text or not rows:
            return cls.REFUSE_INSIDE
        return cls.REFUSE


def empty_row_error(where: str) -> Malformed:
    return Malformed(
        f"a line of bare delimiters comes {where}, which may be a spacer or a row of missing values. "
        'Pass empty_rows="skip" or empty_rows="keep".'
    )


class StrayQuotes:
    """Finds a quoted cell of several lines that may be whole rows, of which the first and the last have a stray quote.

    Such a file is sound by the grammar, but would lose those rows.
    """

    def __init__(self, delimiter: str, width: int, number_places: Sequence[int]) -> None:
        self.delimiter, self.width, self.number_places = delimiter, width, number_places
        # A line within a record that could be a row. Few have one, so this spares the others a closer look.
        mark = re.escape(delimiter)
        cell = rf"[^{mark}\r\n]*+"
        if number_places:
            before = number_places[0]
            number = rf"[^{mark}\r\n\d]{{0,7}}+(?:\d{cell})?"  # or a flag, or a gap
            cells = rf"(?:{cell}{mark}){{{before}}}{number}(?:{mark}{cell}){{{width - before - 1}}}"
        else:
            no_space = "" if delimiter == "\t" else "(?! )"
            cells = rf"{cell}(?:{mark}{no_space}{cell}){{{width - 1}}}"
        row = rf"(?![\r\n]){cells}(?![^\r\n])"
        self._after_lf, self._after_cr = re.compile("\n" + row), re.compile("\r" + row)

    def check(self, record: str) -> None:
        inner_row = self._after_lf if "\n" in record else self._after_cr
        if record.count('"') != 2 or self.width < 2 or not inner_row.search(record):
            return
        rows = [line.split(self.delimiter) for line in re.split(r"[\r\n]+", record) if line.strip()]
        if len(rows) > 1 and all(len(row) == self.width for row in rows) and self._are_rows(rows):
            raise Malformed(
                f"a quoted cell runs over {len(rows)} lines that each look like a row: {excerpt(record.strip())}. "
                "If quotes are plain text, pass quote=None; if they enclose cells, pass quote='\"'."
            )

    def _are_rows(self, rows: list[Row]) -> bool:
        if self.number_places:
            return all(any(_is_given(row[place].strip()) for place in self.number_places) for row in rows)
        # With only text to go by: prose often has commas, and a space after each. It seldom has tabs.
        if self.delimiter != "\t" and (len(rows) < 3 or any(cell.startswith(" ") for row in rows for cell in row[1:])):
            return False
        return all(sum(bool(cell.strip(' "')) for cell in row) > 1 for row in rows)


def _is_given(cell: str) -> bool:
    return is_number(cell) or is_flag(cell)


@dataclass(frozen=True)
class Layout:
    """How the table lies in one file."""

    dialect: Dialect
    names: list[str]  # a column with no name has ""
    places: list[int]  # of the wanted columns
    unnamed: list[int]  # must be empty, as they are left out
    has_row_numbers: bool  # the first column is left out, so it may hold nothing but digits
    is_all_text: bool
    stray_quotes: StrayQuotes | None
