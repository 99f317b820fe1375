"""Tables of delimited text, with the names of the columns in the first row."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.pipeline.arguments import whole_number
from feedline.pipeline.description import Pipeline
from feedline.sources.cells import Converter, converter, infer
from feedline.sources.dialects import ROW_END, Dialect, likeliest_delimiter
from feedline.sources.files import File, Locations, Options, find_files
from feedline.sources.framing import MAX_RECORD_BYTES, naming
from feedline.sources.records import records
from feedline.sources.rows import LARGE, Decoded, Record, column_names
from feedline.sources.text import Lines, Text, excerpt
from feedline.sources.windows import Malformed, Window

_SAMPLE_ROWS, _SAMPLE_BYTES = 10_000, 8 << 20
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?(?:\r\n?|\n)')
_NUMBER = re.compile(r"[-+]?\d*\.?\d+")


def csv(
    files: Locations,
    columns: Sequence[str] | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    names: Sequence[str] | None = None,
    skip_lines: int = 0,
    delimiter: str | None = None,
    quote: str | None = '"',
    decimal: str = ".",
    encoding: str = "utf-8",
    stream: bool = False,
    shuffle_files: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline:
    """Each row as a dict of all its columns, or of those in `columns`.

    types: `int`, `float`, `bool`, `str` or a function of the text, by column. Others are told from the first rows.
    names: the names of the columns, for files with no header.
    skip_lines: how many lines come before the table.
    delimiter: None finds a comma, semicolon, tab or bar.
    """
    for option, mark in (("delimiter", delimiter), ("quote", quote)):
        if mark is not None and not (len(mark) == 1 and mark.isascii() and mark not in "\r\n"):
            raise ValueError(f"{option} must be one ASCII character, not {mark!r}")
    if decimal not in (".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    if not isinstance(types or {}, Mapping) or not all(map(callable, (types or {}).values())):
        raise TypeError(f'types must be a dict such as {{"price": float, "zip": str}}, not {types!r}')
    shape = Shape(column_names(names), whole_number("skip_lines", skip_lines), delimiter, quote)
    kind, found = Csv(column_names(columns), shape, encoding, max_record_bytes), find_files(files, storage_options)
    kind.choose_types(found, types or {}, decimal)
    return records("csv", kind, found, stream, shuffle_files)


class Shape(NamedTuple):
    names: list[str] | None
    skip_lines: int
    delimiter: str | None
    quote: str | None


@dataclass(frozen=True)
class Layout:
    """Of a file."""

    dialect: Dialect
    names: list[str]  # a column with no name has ""
    places: list[int]  # of the wanted columns
    unnamed: list[int]  # must be empty. Not the first column, which is where pandas writes its index


class Csv(Text):
    def __init__(self, columns: list[str] | None, shape: Shape, encoding: str, max_record_bytes: int) -> None:
        super().__init__(encoding, max_record_bytes)
        self.columns, self.wants_all, self.shape = columns or [], columns is None, shape
        self.converters: list[Converter] = []
        self._layouts: dict[tuple[str, ...], Layout] = {}  # files that are alike share one

    def choose_types(self, files: list[File], types: Mapping[str, Any], decimal: str) -> None:
        """Once for all passes and files, so that a column never changes its type."""
        rows = list(itertools.islice(self._first_rows(files), _SAMPLE_ROWS))
        if unknown := types.keys() - self.columns:
            raise ValueError(f"types names {sorted(unknown, key=str)}, but the columns are {self.columns}")
        self.may_draw = any(kind not in (int, float, bool, str) for kind in types.values())
        with naming(files[0]):
            for place, name in enumerate(self.columns):
                kind = types.get(name) or infer(name, [row[place] for row in rows], decimal)
                self.converters.append(converter(name, kind, decimal))

    def _first_rows(self, files: list[File]) -> Iterator[list[str]]:
        seen = 0
        for layout, edges, found in itertools.chain.from_iterable(map(self.streamed, files)):
            for record in found:
                with contextlib.suppress(Malformed):  # it fails in its turn, where it can be skipped
                    yield self._row(record, layout)
            if (seen := seen + edges[-1] - edges[0]) > _SAMPLE_BYTES:
                return

    def head(self, window: Window, file: File) -> tuple[int, Layout]:
        start, _ = super().head(window, file)
        for _ in range(self.shape.skip_lines):
            start += len(self.record_at(window, start, Lines()))
        delimiter = self.shape.delimiter
        if hint := _EXCEL_HINT.match(window.at(start, 16)):
            start, delimiter = start + hint.end(), delimiter or self.text(hint[1])
        delimiter = delimiter or likeliest_delimiter(window.at(start, 64 << 10), self.shape.quote)
        dialect, names = Dialect(delimiter, self.shape.quote), self.shape.names
        if names is None:
            end = next(itertools.chain.from_iterable(self.scan_lines(window, start, dialect)), None)
            if end is None:
                raise Malformed("it is empty, with not even a header")
            start, names = end, self._header(window.at(start, end - start), dialect)
        unnamed = [place for place, name in enumerate(names) if place and not name and self.wants_all]
        layout = Layout(dialect, names, self._places(names), unnamed)
        return start, self._layouts.setdefault((delimiter, *names), layout)

    def _header(self, record: bytes, dialect: Dialect) -> list[str]:
        names = [name.strip() for name in dialect.cells(self.text(record))]
        numbers = [name for name in names if _NUMBER.fullmatch(name)]
        counts_up = all(name.isdigit() for name in numbers) and len(numbers) > 1
        if numbers and not (counts_up and sorted(set(numbers), key=int) == numbers) and not self.columns:
            raise Malformed(
                f"its first row, {excerpt(dialect.delimiter.join(names))}, looks like data. If there is no header, "
                "pass names=[...]. If this is the header, choose from it with columns=[...]."
            )
        return names

    def _places(self, names: list[str]) -> list[int]:
        named = list(filter(None, names))
        self.columns = self.columns or named
        if not set(self.columns) <= set(named) or (self.wants_all and set(named) != set(self.columns)):
            raise Malformed(
                f"its columns are {named}, not {self.columns}. Choose some that every file has with columns=[...]; "
                "if lines come before the header, pass skip_lines."
            )
        if len(set(named)) < len(named) and (twice := [name for name in self.columns if named.count(name) > 1]):
            raise Malformed(f"it has several columns named {twice[0]!r}. Rename them with names=[...], skip_lines=1.")
        places = {name: place for place, name in enumerate(names)}
        return [places[name] for name in self.columns]

    def scan(self, window: Window, start: int, head: Layout) -> Iterator[list[int]]:
        return self.scan_lines(window, start, head.dialect)

    def decode(self, records: Sequence[Record], heads: Sequence[Layout]) -> Decoded:
        cells = self._columns(records, heads) or zip(*map(self._row, records, heads))
        return {name: convert(column) for name, convert, column in zip(self.columns, self.converters, cells)}

    def _columns(self, records: Sequence[Record], heads: Sequence[Layout]) -> list[list[str]] | None:
        """None if the rows are better read one by one, which also says what is wrong with one."""
        layout = heads[0]
        if len(records) == 1 or len(records[0]) > LARGE or heads.count(layout) < len(heads):
            return None
        text = self.text(ROW_END.encode().join([*records, b""]))
        columns = layout.dialect.columns(text, len(records), len(layout.names))
        if columns is None or any(any(columns[place]) for place in layout.unnamed):
            return None
        return [columns[place] for place in layout.places]

    def _row(self, record: Record, layout: Layout) -> list[str]:
        text = self.text(record)
        cells, count = layout.dialect.cells(text), len(layout.names)
        if len(cells) != count and (any(cells[count:]) or any(layout.names[len(cells) :])):
            raise Malformed(
                f"it has {len(cells)} cells, but there are {count} columns, {layout.names}: {excerpt(text.strip())}. "
                "If lines come before the header, pass skip_lines; if the delimiter is another, pass delimiter."
            )
        if layout.unnamed and any(cells[place] for place in layout.unnamed if place < len(cells)):
            raise Malformed(
                f"it has a value in a column with no name: {excerpt(text.strip())}. If lines come before the header, "
                "pass skip_lines; to leave the column out, choose the others with columns=[...]."
            )
        return [cells[place] for place in layout.places]
