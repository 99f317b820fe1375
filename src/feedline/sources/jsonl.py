"""JSON Lines: a JSON value on each line."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.errors import require
from feedline.pipeline.description import Pipeline
from feedline.sources.files import Locations, Options, find_files
from feedline.sources.framing import MAX_RECORD_BYTES
from feedline.sources.records import records
from feedline.sources.rows import Decoded, Record, column_names
from feedline.sources.text import Lines, Text, excerpt
from feedline.sources.windows import Malformed, Window

_ARRAY_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")


def jsonl(
    files: Locations,
    columns: Sequence[str] | None = None,
    *,
    encoding: str = "utf-8",
    stream: bool = False,
    shuffle_files: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline:
    """The value on each line, as `json.loads` gives it, or with `columns`, only those keys of it."""
    _quick_loads()
    kind = JsonLines(column_names(columns), encoding, max_record_bytes)
    return records("jsonl", kind, find_files(files, storage_options), stream, shuffle_files)


@functools.cache
def _quick_loads() -> Callable[[Record], Any]:
    loads: Callable[[Record], Any] = require("msgspec.json", "jsonl").Decoder().decode
    return loads


class JsonLines(Text):
    mostly_copies = True

    def __init__(self, columns: list[str] | None, encoding: str, max_record_bytes: int) -> None:
        super().__init__(encoding, max_record_bytes)
        self.columns = columns

    def scan(self, window: Window, start: int, head: Any) -> Iterator[list[int]]:
        suspect = _ARRAY_OF_OBJECTS.match(window.at(start, 4096))
        for ends in filter(None, self.scan_lines(window, start, Lines())):
            if suspect and not window.at(ends[0], 4096).strip():
                raise Malformed("the file is one JSON array, not JSON Lines. Use fl.source(json.load(file)).")
            suspect = None
            yield ends

    def decode(self, records: Sequence[Record], heads: Sequence[Any]) -> Decoded:
        values = self._values(records)
        if self.columns is None:
            return values
        try:
            return {name: [value[name] for value in values] for name in self.columns}
        except (KeyError, TypeError):
            found = f"has the keys {list(values[0])}" if isinstance(values[0], dict) else "is not a JSON object"
            raise Malformed(f"it {found}, but columns={self.columns}") from None

    def _values(self, records: Sequence[Record]) -> list[Any]:
        if self.encoding == "utf-8":
            try:
                return list(map(_quick_loads(), records))
            except (ValueError, RecursionError):
                pass  # msgspec refuses NaN and lone surrogates, which Python's own json writes and reads
        return list(map(self._value, records))

    def _value(self, record: Record) -> Any:
        line = self.text(record).strip(" \t\r\n").removeprefix("\ufeff")  # joined files keep their byte-order marks
        try:
            return json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise Malformed(f"it is not one whole JSON value, as each line must be: {cause} in {excerpt(line)}")
