"""`fl.lines`: plain text, with a sample on each line."""

from collections.abc import Iterator, Sequence
from typing import Any

from feedline.order.permutation import Positions
from feedline.plan.pipeline import Pipeline
from feedline.sources.byte_views import Window
from feedline.sources.files import Locations, Options, find_files
from feedline.sources.framing import MAX_RECORD_BYTES
from feedline.sources.records import records
from feedline.sources.rows import Decoded, Record
from feedline.sources.text import Lines, Text


def lines(
    files: Locations,
    *,
    skip_blank: bool = False,
    encoding: str = "utf-8",
    stream: bool = False,
    shuffle_files: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: Options = None,
) -> Pipeline:
    """Each line of text files as a string, without its line ending.

    Args:
        files: A path, a glob, a URL, or a list of these. They may be compressed.
        skip_blank: Leave out the lines that hold nothing but spaces and tabs.
        encoding: Of the files.
        stream: Read them from start to end, with no scan before the first batch, and no `len`.
        shuffle_files: Stream the files in a new order in each epoch.
        max_record_bytes: A longer line is an error.
        storage_options: For fsspec.
    """
    kind = PlainLines(bool(skip_blank), encoding, max_record_bytes)
    return records("lines", kind, find_files(files, storage_options), stream, shuffle_files)


class _EveryLine(Lines):
    filler = b""


class PlainLines(Text):
    mostly_copies = True

    def __init__(self, skips_blank: bool, encoding: str, max_record_bytes: int) -> None:
        super().__init__(encoding, max_record_bytes)
        self.skips_blank = skips_blank

    def key_values(self) -> list[object]:
        return ["lines", self.skips_blank, self.recode_from or self.encoding]

    def scan(self, window: Window, start: int, head: Any) -> Iterator[Positions]:
        return self.scan_lines(window, start, Lines() if self.skips_blank else _EveryLine())

    def decode(self, records: Sequence[Record], heads: Sequence[Any]) -> Decoded:
        texts = [text.rstrip("\r\n") for text in map(self.text, records)]
        if self.skips_blank:  # a record begins with the blank lines before it
            return [text[max(text.rfind("\n"), text.rfind("\r")) + 1 :] for text in texts]
        return texts
