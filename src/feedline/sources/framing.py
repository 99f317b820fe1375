"""What a format must say for its files to be read as records: one by one, by blocks, or as streams.

A `Format` finds where records end (`scan`), and turns records into samples (`decode`). It reads through a view from
`byte_views.py`, and raises `Malformed`, to which this module adds the file and the place.
"""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.arguments import whole_number
from feedline.errors import DataError
from feedline.order.permutation import Positions
from feedline.sources.byte_views import Malformed, Window, compression_by_name, streaming
from feedline.sources.files import File
from feedline.sources.rows import Decoded, FileTable, Record
from feedline.sources.shard_cache import ShardCache

MAX_RECORD_BYTES = 128 << 20


class Format(abc.ABC):
    """Its methods raise `Malformed`. It travels to the workers, so it holds only plain data."""

    name: str | None = None  # in an index. A format that has one can be read by blocks.
    trailer = b""  # what a whole file has after its last record
    recode_from: str | None = None  # an encoding in which the ends of records can't be found byte by byte
    mostly_copies = False  # decoding a large record takes less time than sending it to another process
    may_draw = False  # decoding calls the user's code, which must run under the seed of its own batch
    shuffle_bytes = 0  # for a format that is decoded in blocks: how much of them a process may hold

    def __init__(self, max_record_bytes: int) -> None:
        self.limit = whole_number("max_record_bytes", max_record_bytes, least=1)

    def compression(self, file: File) -> str | None:
        return compression_by_name(file)

    def head(self, window: Window, file: File) -> tuple[int, Any]:
        """Where the first record begins, and what `scan` and `decode` need to know of this file."""
        return 0, None

    def block_head(self, file: File) -> Any:
        """The head for a block of a file that has been scanned whole before."""
        return None

    @abc.abstractmethod
    def scan(self, window: Window, start: int, head: Any) -> Iterator[list[int] | Positions]:
        """Where each record ends and the next begins, a block's worth at a time. All of it has been seen to exist."""

    @abc.abstractmethod
    def decode(self, records: Sequence[Record], heads: Sequence[Any]) -> Decoded:
        """The samples in these records, each of which comes with the head of its file."""

    def table(self, index: Any) -> FileTable:
        """What a pass reads, given the table of the files' records."""
        table: FileTable = index
        return table

    def place(self, file: File, number: int, offset: int) -> str:
        inflated = " once decompressed" if self.compression(file) else ""
        return f"{file.name}, record {number} (at byte {offset}{inflated})"

    def error(self, file: File, number: int, offset: int, cause: Malformed) -> DataError:
        error = DataError(f"{self.place(file, number, offset)}: {cause}")
        error.__cause__ = cause.__cause__
        return error

    def too_large(self) -> Malformed:
        return Malformed(f"it is over the limit of {self.limit:,} bytes. If it is sound, raise max_record_bytes.")

    def read_head(self, window: Window, file: File) -> tuple[int, Any]:
        with naming(file):
            return self.head(window, file)

    def edges(self, window: Window, file: File, start: int, head: Any) -> Iterator[Positions]:
        """As `scan`, but each array opens with where its first record begins, and errors say where they are."""
        count = 0
        try:
            for ends in filter(len, self.scan(window, start, head)):
                yield np.concatenate([[start], ends], dtype=np.int64)
                count, start = count + len(ends), int(ends[-1])
        except Malformed as cause:
            raise self.error(file, count, start, cause) from cause.__cause__

    def streamed(self, file: File, cache: ShardCache | None = None) -> Iterator[tuple[Any, list[int], list[bytes]]]:
        """The file's head, with the edges and the records of each block in turn."""
        stored = file.pieces() if cache is None else cache.pieces(file)
        with streaming(stored, self.compression(file), self.recode_from) as window:
            start, head = self.read_head(window, file)
            for edges in map(np.ndarray.tolist, self.edges(window, file, start, head)):
                yield head, edges, window.take(edges)


@contextlib.contextmanager
def naming(file: File) -> Iterator[None]:
    try:
        yield
    except Malformed as cause:
        raise DataError(f"{file.name}: {cause}") from cause.__cause__
