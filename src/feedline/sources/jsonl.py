"""`fl.jsonl`: a JSON value on each line.

Lines are decoded by msgspec, and by `json` where that refuses one. With named columns, pyarrow decodes whole blocks of
them (`arrow_json.py`).
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.arguments import whole_number
from feedline.data.columns import Column, Struct
from feedline.errors import require
from feedline.order.blocks import SHUFFLE_BYTES
from feedline.order.permutation import Positions
from feedline.plan.pipeline import Pipeline
from feedline.sources import arrow_json
from feedline.sources.byte_views import Malformed, Window
from feedline.sources.catalog import find_catalog
from feedline.sources.files import File, Location, Locations, Options
from feedline.sources.framing import MAX_RECORD_BYTES
from feedline.sources.records import Reading, records
from feedline.sources.rows import Decoded, Record, column_names
from feedline.sources.shard_cache import ShardCache
from feedline.sources.text import Lines, excerpt
from feedline.sources.text_blocks import TextTable

# How a JSON document begins. Read by lines, it would be one sample, or a few stray ones among errors.
_INDENTED = re.compile(rb"\s*(?:[\[{][ \t\[{]*|\[[^\r\n]*,[ \t]*)[\r\n]")
_ARRAY = re.compile(rb"\s*\[")
_ARRAY_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")
_OBJECT_OF_CONTAINERS = re.compile(rb'\s*\{.*":\s*[\[{]')
_NAMED_AS_LINES = re.compile(r"\.(?:jsonl|ndjson|jsonlines)(?:\.\w+)?$", re.IGNORECASE)
_NAMED_AS_DOCUMENT = re.compile(r"\.(?:geo)?json(?:\.\w+)?$", re.IGNORECASE)
_LOAD_IT = "not JSON Lines. Load it with json.load, and give its list of samples to fl.source."


def jsonl(
    files: Locations,
    columns: Sequence[str] | None = None,
    *,
    encoding: str = "utf-8",
    shuffle_bytes: int = SHUFFLE_BYTES,
    stream: bool = False,
    shuffle_files: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
    index: Location | None = None,
    cache: ShardCache | None = None,
    skip_damaged: bool = False,
) -> Pipeline:
    """The value on each line, as `json.loads` gives it.

    Args:
        files: A path, a glob, a URL, or a list of these. They may be compressed.
        columns: The keys to read, which every line must have. Batches of numbers are much quicker with them.
        encoding: Of the files.
        shuffle_bytes: With `columns`, or of remote or compressed files: how much a shuffle mixes at a time.
        stream: Read the files from start to end, with no scan before the first batch, and no `len`.
        shuffle_files: Stream the files in a new order in each epoch.
        max_record_bytes: A longer line is an error.
        storage_options: For fsspec.
        index: The file that `feedline index` wrote, if it doesn't lie beside these.
        cache: Keeps what is downloaded, for later epochs.
        skip_damaged: Go on past a damaged shard, with a warning.
    """
    _quick_loads()
    names, catalog = column_names(columns), find_catalog(JsonLines.name, files, storage_options, index)
    budget = max(1, whole_number("shuffle_bytes", shuffle_bytes))
    kind = JsonLines(names, encoding, max_record_bytes, is_one_file=len(catalog.files) == 1)
    if names is not None:
        require("pyarrow.json", "jsonl")
        kind.shuffle_bytes = budget
    reading = Reading(cache, skip_damaged, None if budget == SHUFFLE_BYTES else budget)
    return records("jsonl", kind, catalog, stream, shuffle_files, reading)


@functools.cache
def _quick_loads() -> Callable[[Record], Any]:
    loads: Callable[[Record], Any] = require("msgspec.json", "jsonl").Decoder().decode
    return loads


class JsonLines(TextTable):
    name = "jsonl"
    mostly_copies = True

    def __init__(self, columns: list[str] | None, encoding: str, max_record_bytes: int, is_one_file: bool) -> None:
        super().__init__(encoding, max_record_bytes)
        self.columns, self.is_one_file = columns, is_one_file

    def head(self, window: Window, file: File) -> tuple[int, str | None]:
        """With the start comes what the file is if its first line proves to be its only one, unless it is a sample."""
        start, _ = super().head(window, file)
        beginning = window.at(start, 4096)
        if _INDENTED.match(beginning):
            raise Malformed(f"the file is one JSON array or object over several lines, {_LOAD_IT}")
        # One of several shards may hold a single sample, and so may each file of a folder of documents.
        may_be_short_shard = not self.is_one_file and _NAMED_AS_LINES.search(file.name)
        if _ARRAY_OF_OBJECTS.match(beginning) or (_ARRAY.match(beginning) and not may_be_short_shard):
            return start, "one JSON array"
        if self.is_one_file and _NAMED_AS_DOCUMENT.search(file.name) and _OBJECT_OF_CONTAINERS.match(beginning):
            return start, "one JSON object"
        return start, None

    def scan(self, window: Window, start: int, head: str | None) -> Iterator[Positions]:
        document = head
        for ends in self.scan_lines(window, start, Lines()):
            if document and not window.at(int(ends[0]), 4096).strip():
                raise Malformed(f"the file is {document}, {_LOAD_IT}")
            document = None
            yield ends

    def key_values(self) -> list[object]:
        return ["jsonl", self.columns, self.recode_from or self.encoding]

    def decoded_bytes(self, rows: Positions, text_bytes: Positions) -> Positions:
        return 2 * text_bytes  # a token is written in about four bytes, and held in eight

    def parse(self, data: bytes, count: int, head: Any) -> Struct | None:
        text = self.as_utf8(data)
        return arrow_json.parse(text, count, self.columns) if text and self.columns else None

    def as_samples(self, column: Column) -> Column:
        return arrow_json.as_python(column)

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
