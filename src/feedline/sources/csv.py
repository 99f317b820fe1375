"""`fl.csv`: tables of delimited text, with the names of the columns in the first row.

`layouts.py` and `column_types.py` decide what a file means, and `dialects.py` finds where its rows end. pyarrow then
decodes them many at a time (`arrow_csv.py`). Rows that it can't be trusted with are split here and converted by
`cells.py`, which is the definition of what is right, and the source of the messages.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feedline.arguments import whole_number
from feedline.data.columns import Struct, concat
from feedline.errors import require
from feedline.order.blocks import SHUFFLE_BYTES
from feedline.order.permutation import Positions
from feedline.plan.pipeline import Pipeline
from feedline.sources import arrow_csv, column_types, layouts
from feedline.sources.byte_views import Malformed, Window
from feedline.sources.cells import Converter
from feedline.sources.dialects import Dialect
from feedline.sources.files import File, Locations, Options, find_files
from feedline.sources.framing import MAX_RECORD_BYTES, naming
from feedline.sources.layouts import INDEX_NAME, Beginning, EmptyRows, Hints, Layout, Row, StrayQuotes
from feedline.sources.records import records
from feedline.sources.rows import LARGE, Column, Decoded, Record, column_names
from feedline.sources.text import Lines, excerpt
from feedline.sources.text_blocks import TextTable

_SAMPLE_ROWS, _SAMPLE_BYTES = 10_000, 8 << 20
_BEGINNING_BYTES, _WIDE_BEGINNING_BYTES = 64 << 10, 512 << 10
_WORTH_ARROW = 32  # rows. Fewer are split sooner than pyarrow starts.
_CELL_BYTES = 8
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?(?:\r\n?|\n)')
_EMPTY_ROWS = {"auto": None, "skip": EmptyRows.SKIP, "keep": EmptyRows.KEEP}


def csv(
    files: Locations,
    columns: Sequence[str] | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    skip_lines: int = 0,
    delimiter: str | None = None,
    quote: str | None = "auto",
    decimal: str | None = None,
    empty_rows: Literal["auto", "skip", "keep"] = "auto",
    encoding: str = "utf-8",
    shuffle_bytes: int = SHUFFLE_BYTES,
    stream: bool = False,
    shuffle_files: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline:
    """Each row of CSV files, as a dict.

    Args:
        files: A path, a glob, a URL, or a list of these. They may be compressed.
        columns: Those to read, in place of all.
        types: `int`, `float`, `bool`, `str` or a function of the text, by column. Others are told from the first rows.
        names: The names of the columns, for files with no header.
        skip_lines: How many lines come before the table. A plain title is passed over without it.
        delimiter: None finds a comma, semicolon, tab or bar.
        quote: What encloses a cell, or None. "auto" is the double quote, but refuses a pair that may be stray ones.
        decimal: "." or ",". None finds a comma in files with semicolons, and is otherwise the point.
        empty_rows: Whether to "skip" or "keep" a line of bare delimiters. "auto" refuses one that may be a row of gaps.
        encoding: Of the files. Excel's plain "CSV" on Western Windows is "cp1252", and its "Unicode Text" is "utf-16".
        shuffle_bytes: How much decoded data a process holds. A shuffle mixes that much at a time.
        stream: Read the files from start to end, with no scan before the first batch, and no `len`.
        shuffle_files: Stream the files in a new order in each epoch.
        max_record_bytes: A longer row is an error.
        storage_options: For fsspec.
    """
    require("pyarrow.csv", "csv")
    quote_mark = '"' if quote == "auto" else quote
    for option, mark in (("delimiter", delimiter), ("quote", quote_mark)):
        if mark is not None and not (len(mark) == 1 and mark.isascii() and mark not in "\r\n"):
            raise ValueError(f"{option} must be one ASCII character, not {mark!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    if empty_rows not in _EMPTY_ROWS:
        raise ValueError(f'empty_rows must be "auto", "skip" or "keep", not {empty_rows!r}')
    types = types or {}
    if not isinstance(types, Mapping) or not all(map(callable, types.values())):
        raise TypeError(f'types must be a dict such as {{"price": float, "zip": str}}, not {types!r}')
    wanted = column_names(columns)
    settings = Settings(
        columns=wanted,
        hints=Hints(column_names(names), [*(wanted or ()), *types], delimiter, quote_mark),
        skip_lines=whole_number("skip_lines", skip_lines),
        doubts_quotes=quote == "auto",
        decimal=decimal,
        empty_rows=_EMPTY_ROWS[empty_rows],
    )
    kind, found = Csv(settings, encoding, max_record_bytes), find_files(files, storage_options)
    kind.shuffle_bytes = max(1, whole_number("shuffle_bytes", shuffle_bytes))
    kind.choose_types(found, types)
    return records("csv", kind, found, stream, shuffle_files)


@dataclass(frozen=True)
class Settings:
    """What the user has asked for. None leaves it to the first file."""

    columns: list[str] | None
    hints: Hints
    skip_lines: int
    doubts_quotes: bool
    decimal: str | None
    empty_rows: EmptyRows | None


class Csv(TextTable):
    """The first file and the first rows settle all that follows, so that no column ever changes its meaning."""

    def __init__(self, settings: Settings, encoding: str, max_record_bytes: int) -> None:
        super().__init__(encoding, max_record_bytes)
        self.settings = settings
        self.columns = settings.columns or []
        self.empty_rows = settings.empty_rows
        self.semicolon_decimal = "."
        self.converters: list[Converter] = []
        self._layouts: dict[tuple[str, ...], Layout] = {}  # files that are alike share one

    def choose_types(self, files: list[File], types: Mapping[str, Any]) -> None:
        sample = list(itertools.islice(self._first_rows(files), _SAMPLE_ROWS))
        if unknown := types.keys() - self.columns:
            raise ValueError(f"types names {sorted(unknown, key=str)}, but the columns are {self.columns}")
        self.may_draw = any(kind not in (int, float, bool, str) for kind in types.values())
        with naming(files[0]):
            if self.settings.decimal is None:
                rows = [row for row, layout in sample if layout.dialect.delimiter == ";"]
                columns = {name: cells for name, *cells in zip(self.columns, *rows) if types.get(name, float) is float}
                self.semicolon_decimal = column_types.find_decimal(columns)
            decimals = [self._decimal(layout) for _, layout in sample]
            for name, *cells in zip(self.columns, *(row for row, _ in sample)):
                kind = types.get(name) or column_types.infer(name, cells, decimals)
                self.converters.append(Converter(name, kind, inferred=name not in types))
        self._layouts.clear()  # they were made before the types were known

    def _first_rows(self, files: list[File]) -> Iterator[tuple[Row, Layout]]:
        seen = 0
        for layout, edges, found in itertools.chain.from_iterable(map(self.streamed, files)):
            for record in found:
                try:
                    yield self._row(self.text(record), layout), layout
                except Malformed:  # it fails in its turn, where it can be skipped
                    continue
            if (seen := seen + edges[-1] - edges[0]) > _SAMPLE_BYTES:
                return

    def _decimal(self, layout: Layout) -> str:
        if self.settings.decimal is not None:
            return self.settings.decimal
        return self.semicolon_decimal if layout.dialect.delimiter == ";" else "."

    def head(self, window: Window, file: File) -> tuple[int, Layout]:
        start, _ = super().head(window, file)
        start, beginning = self._beginning(window, start)
        names, rows = self.settings.hints.names, beginning.rows
        if names is None:
            rows = rows[1:]
            start, names = self._header(window, start, beginning)
        self.columns = self.columns or list(filter(None, names))
        self.empty_rows = self.empty_rows or EmptyRows.judged(rows)
        return start, self._layout(beginning.dialect.delimiter, names)

    def _beginning(self, window: Window, start: int) -> tuple[int, Beginning]:
        """Where the table begins, and its first rows."""
        hints = self.settings.hints
        for _ in range(self.settings.skip_lines):
            start += len(self.record_at(window, start, Lines()))
        if excel_hint := _EXCEL_HINT.match(window.at(start, 16)):
            start += excel_hint.end()
            hints = hints._replace(delimiter=hints.delimiter or self.text(excel_hint[1]))
        size = _BEGINNING_BYTES
        if len(window.at(start, size).splitlines()) < 4:
            size = _WIDE_BEGINNING_BYTES
        data = window.at(start, size)
        beginning = layouts.read_beginning(data, len(data) < size, self.encoding, hints)
        return start + beginning.title_bytes, beginning

    def _header(self, window: Window, start: int, beginning: Beginning) -> tuple[int, Row]:
        """Where the header ends, and its names."""
        dialect = beginning.dialect
        end = next((int(ends[0]) for ends in self.scan_lines(window, start, dialect)), None)
        if end is None:
            raise Malformed("it is empty, with not even a header")
        text = self.text(window.at(start, end - start))
        try:
            names = [name.strip() for name in dialect.cells(text)]
        except Malformed as error:
            raise Malformed(f"in its first row, {error} If lines come before the header, pass skip_lines.") from None
        is_first = not self.columns
        if is_first and not set(self.settings.hints.mentioned) & set(names):
            layouts.check_header(names, beginning)
        if not names[0] and INDEX_NAME not in names:
            is_asked_for = INDEX_NAME in self.columns or INDEX_NAME in self.settings.hints.mentioned
            if is_asked_for or (is_first and not layouts.only_counts_rows(beginning.rows[1:])):
                names[0] = INDEX_NAME
        return end, names

    def _layout(self, delimiter: str, names: Row) -> Layout:
        key = (delimiter, *names)
        if key not in self._layouts:
            wants_all, hints = self.settings.columns is None, self.settings.hints
            keeps_empty_rows = self.empty_rows is EmptyRows.KEEP and delimiter != " "
            places = self._places(names)
            numbers = [place for place, each in zip(places, self.converters) if each.kind in (int, float, bool)]
            layout = Layout(
                Dialect(delimiter, hints.quote, keeps_empty_rows),
                names,
                places,
                unnamed=[place for place, name in enumerate(names) if place and not name and wants_all],
                has_row_numbers=wants_all and not names[0] and hints.names is None,
                is_all_text=not numbers,
                stray_quotes=StrayQuotes(delimiter, len(names), numbers) if self.settings.doubts_quotes else None,
            )
            self._layouts.setdefault(key, layout)
        return self._layouts[key]

    def _places(self, names: Row) -> list[int]:
        named = list(filter(None, names))
        if not set(self.columns) <= set(named) or (self.settings.columns is None and set(named) != set(self.columns)):
            raise Malformed(
                f"its columns are {named}, not {self.columns}. Choose some that every file has with columns=[...]; "
                "if lines come before the header, pass skip_lines; if there is no header, pass names=[...]."
            )
        if len(set(named)) < len(named) and (twice := [name for name in self.columns if named.count(name) > 1]):
            raise Malformed(f"it has several columns named {twice[0]!r}. Rename them with names=[...], skip_lines=1.")
        places = {name: place for place, name in enumerate(names)}
        return [places[name] for name in self.columns]

    def scan(self, window: Window, start: int, head: Layout) -> Iterator[Positions]:
        for ends in self.scan_lines(window, start, head.dialect):
            yield ends
            start = int(ends[-1])
        if self.empty_rows is EmptyRows.REFUSE and _has_empty_row(self.text(window.at(start, LARGE)), head):
            raise layouts.empty_row_error("last")

    def key_values(self) -> list[object]:
        settings, types = self.settings, [(each.name, each.kind, each.inferred) for each in self.converters]
        rules = [
            settings.skip_lines,
            settings.doubts_quotes,
            settings.decimal,
            self.empty_rows and self.empty_rows.name,
        ]
        return ["csv", types, settings.columns, *settings.hints, *rules, self.recode_from or self.encoding]

    def decoded_bytes(self, rows: Positions, text_bytes: Positions) -> Positions:
        has_text = any(each.kind is str for each in self.converters)
        return _CELL_BYTES * len(self.columns) * rows + text_bytes * has_text

    def parse(self, data: bytes, count: int, head: Layout) -> Struct | None:
        text = self.as_utf8(data)
        fields = text and arrow_csv.parse(text, count, head, self.converters, self._decimal(head))
        return Struct(fields, self.columns) if fields else None

    def decode(self, records: Sequence[Record], heads: Sequence[Layout]) -> Decoded:
        if len(records) >= _WORTH_ARROW and heads.count(heads[0]) == len(heads):
            parsed = self.parse(b"\n".join(records), len(records), heads[0])  # a file's last row may have no line end
            if parsed is not None:
                return dict(zip(self.columns, map(_made, parsed.fields)))
        if len(set(map(self._decimal, heads))) == 1:
            return dict(zip(self.columns, self._converted(records, heads)))
        rows = [self._converted([record], [head]) for record, head in zip(records, heads)]
        return dict(zip(self.columns, map(_made, map(concat, zip(*rows)))))

    def _converted(self, records: Sequence[Record], heads: Sequence[Layout]) -> list[Column]:
        cells, decimal = zip(*map(self._checked_row, records, heads)), self._decimal(heads[0])
        return [converter.convert(column, decimal) for converter, column in zip(self.converters, cells)]

    def _checked_row(self, record: Record, layout: Layout) -> Row:
        """As `_row`, but it refuses a row that can be read in two ways."""
        text = self.text(record)
        if (
            record[0] in layout.dialect.filler
            and self.empty_rows is not EmptyRows.SKIP
            and _has_empty_row(text, layout)
        ):
            raise layouts.empty_row_error("before it")
        row = self._row(text, layout)
        if layout.stray_quotes:
            layout.stray_quotes.check(text)
        return row

    def _row(self, text: str, layout: Layout) -> Row:
        cells, names = layout.dialect.cells(text), layout.names
        if len(cells) != len(names) and not layouts.fits(cells, names):
            raise Malformed(
                f"it has {len(cells)} cells, but there are {len(names)} columns, {names}: {excerpt(text.strip())}. "
                "If lines come before the header, pass skip_lines; if the delimiter is another, pass delimiter."
            )
        if cells == names and len(names) > 1:
            raise Malformed(
                "it repeats the names of the columns. If files were joined, read them apart; "
                "if you pass names for a file that has a header, also pass skip_lines=1."
            )
        if layout.unnamed and any(cells[place] for place in layout.unnamed if place < len(cells)):
            raise Malformed(
                f"it has a value in a column with no name: {excerpt(text.strip())}. If lines come before the header, "
                "pass skip_lines; to leave the column out, choose the others with columns=[...]."
            )
        if layout.has_row_numbers and not _is_row_number(cells[0]):
            raise Malformed(
                f"it has {excerpt(cells[0])} in the first column, which has no name and began as row numbers. Keep it "
                f"with types={{{INDEX_NAME!r}: str}}, or choose the others with columns=[...]."
            )
        return [cells[place] for place in layout.places]


def _made(column: Any) -> Column:
    """An array or a list, of what may be a lazy column."""
    return column if isinstance(column, np.ndarray) else list(column)


def _is_row_number(cell: str) -> bool:
    return not cell or cell.isdigit()


def _has_empty_row(text: str, layout: Layout) -> bool:
    """Whether the blank lines that the text begins with include one with an empty cell for each column."""
    delimiter, width = layout.dialect.delimiter, len(layout.names)
    lines = layout.dialect.blank_lines(text + "\n").splitlines()
    return width > 1 and delimiter != " " and any(line.count(delimiter) == width - 1 for line in lines)
