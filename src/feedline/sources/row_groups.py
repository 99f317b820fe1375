"""The rows of Parquet files, decoded a row group at a time."""

import bisect
import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError, require
from feedline.order.blocks import Blocks, Windows, edges_of, find
from feedline.order.permutation import Positions
from feedline.sources import arrow
from feedline.sources.files import File, LocalFile, any_remote
from feedline.sources.partitions import PartitionValue
from feedline.sources.rows import Column, Decoded, FileTable, are_consecutive, joined, reordered, rising, runs

logger = logging.getLogger("feedline")

_FOOTER_BYTES = 4 << 20  # as stored; parsed, they take several times that
_NANOSECOND_RANGE = np.datetime64("1677-09-21T00:12:44"), np.datetime64("2262-04-11T23:47:15")


@contextlib.contextmanager
def reading(file: File, place: str, metadata: Any = None, **options: Any) -> Iterator[Any]:
    """The file as pyarrow reads it. No object of pyarrow's is ever sent to a worker: its import starts a thread."""
    library, reader = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet").ParquetFile
    local = isinstance(file, LocalFile)
    with library.OSFile(file.path) if local else library.PythonFile(_Ranges(file), "r") as opened:
        try:
            yield reader(opened, metadata=metadata, pre_buffer=False, page_checksum_verification=True, **options)
        except (library.ArrowException, OSError, UnicodeError, OverflowError) as error:
            if isinstance(error, (ConnectionError, TimeoutError, MemoryError)) or getattr(error, "errno", None):
                raise
            file.check_unchanged()
            raise DataError(f"{file.name}, {place}: it is truncated, corrupt or not Parquet ({error})") from error
    file.check_unchanged()


class _Ranges:
    """A remote file for pyarrow, which asks for just the ranges that it needs."""

    closed = False

    def __init__(self, file: File) -> None:
        if file.size is None:
            raise DataError(f'the size of {file.name} is unknown. Put "simplecache::" before its URL to download it.')
        self._file, self._size, self._position = file, file.size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        start, size = self._position, max(0, min(size, self._size - self._position))
        self._position += size
        return self._file.read([start], [size])[0] if size else b""

    def close(self) -> None:
        self.closed = True


class Group(NamedTuple):
    file: File
    number: int
    rows: int
    size: int  # about, of the wanted columns once decoded
    partitions: dict[str, PartitionValue]  # the wanted columns that the file's path gives


class RowGroups(FileTable):
    """Each process holds the row groups that it read last. They go with this object, which lasts for one pass."""

    def __init__(self, groups: list[Group], columns: list[str], budget: int) -> None:
        self.groups, self.names, self.budget = groups, columns, budget
        self.files = list(dict.fromkeys(group.file for group in groups))
        sizes = [group.size for group in groups]
        window = len(groups) if sum(sizes) <= budget else max(2, budget // max(sizes))
        self._all = Windows(edges_of([group.rows for group in groups]), window)
        self._firsts: list[int] = self._all.edges.tolist()
        self.blocks = (
            Blocks(self._all.edges, max(sizes), sum(sizes), False, self._all) if window < len(groups) else None
        )
        # With no function of the user's either, this keeps the work on threads, which share what is decoded.
        self.runs_user_code = any_remote(group.file for group in groups)
        self._held: dict[int, _Slot] = {}  # the least recently used first
        self._lock = threading.Lock()
        self._decodes = 0
        self._footers: dict[File, Any] = {}  # or a shuffled pass would parse one for each of its row groups
        self._footer_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, (self.groups, self.names, self.budget)

    def __len__(self) -> int:
        return self._firsts[-1]

    def labels(self) -> list[Any]:
        return [group.partitions for group in self.groups if group.partitions]

    def decode(self, rows: Positions) -> Decoded:
        number = bisect.bisect_right(self._firsts, int(rows[0])) - 1
        if len(rows) > 1 and rows[-1] < self._firsts[number + 1] and are_consecutive(rows):
            inner = rows - self._firsts[number]
            takers = self._takers(number, room=2, instead=range(number + 1, min(number + 2, len(self.groups))))
            return {name: take(inner) for name, take in zip(self.names, takers)}
        rows, back = rising(rows)
        numbers = find(self._all.edges, rows)
        inner, spans = rows - self._all.edges[numbers], {number: slice(*span) for number, *span in runs(numbers)}
        parts: dict[int, list[Column]] = {}
        # Those that are held come first, so that making room for the others can't push them out.
        order = sorted(spans, key=lambda number: number not in self._held)
        for done, number in enumerate(order, 1):
            takers = self._takers(number, self._all.window, itertools.islice(order, done, None))
            parts[number] = [take(inner[spans[number]]) for take in takers]
        columns = zip(*map(parts.__getitem__, spans))
        return {name: reordered(joined(column), back) for name, column in zip(self.names, columns)}

    def _takers(self, number: int, room: int, instead: Iterable[int]) -> list[arrow.Take]:
        """While another thread decodes this row group, this one decodes the first free one of `instead`."""
        slot = self._slot(number, room)
        if slot.takers is None:
            for other in instead if slot.lock.locked() else ():
                if not (spare := self._slot(other, room)).lock.locked() and spare.takers is None:
                    self._fill(spare, other)
                    break
            self._fill(slot, number)
        if slot.takers is None:
            raise DataError(slot.damage)
        return slot.takers

    def _slot(self, number: int, room: int) -> "_Slot":
        with self._lock:
            slot = self._held.pop(number, None) or _Slot()
            while len(self._held) > room:  # one more than asked, for a thread that is a little behind
                del self._held[next(iter(self._held))]
            self._held[number] = slot
            return slot

    def _fill(self, slot: "_Slot", number: int) -> None:
        with slot.lock:
            if slot.takers is None and slot.damage is None:
                try:
                    slot.takers = self._read(self.groups[number])
                except DataError as error:  # kept, or each of its rows would be decoded to fail again
                    slot.damage = str(error)

    def _read(self, group: Group) -> list[arrow.Take]:
        self._decodes += 1
        if self._decodes == 100 * len(self.groups) and self.blocks:
            logger.warning(
                "each row group of %s is being decoded many times over. "
                "Put .shuffle() right after fl.parquet(...), or raise shuffle_bytes.",
                group.file.name,
            )
        file, place = group.file, f"row group {group.number}"
        with reading(file, place, self._footers.get(file)) as reader:
            self._keep_footer(file, reader.metadata)
            stored = [name for name in self.names if name not in group.partitions]
            table = reader.read_row_group(group.number, stored, use_threads=False)
            if table.num_rows != group.rows:
                raise DataError(f"{file.name}, {place}: it is corrupt, with {table.num_rows} rows of {group.rows}")
            table.validate(full=True)
            _check_old_timestamps(group, reader, table)
            return [_column_taker(group, table, name) for name in self.names]

    def _keep_footer(self, file: File, footer: Any) -> None:
        if file not in self._footers:
            if self._footer_bytes > _FOOTER_BYTES:
                self._footers, self._footer_bytes = {}, 0
            self._footers[file] = footer
            self._footer_bytes += footer.serialized_size


def _column_taker(group: Group, table: Any, name: str) -> arrow.Take:
    if name in group.partitions:
        return functools.partial(_repeated, group.partitions[name])
    place = f"{group.file.name}, row group {group.number}: column {name!r}"
    return functools.partial(_take_or_explain, arrow.taker(table.column(name), table.field(name)), place)


def _repeated(value: PartitionValue, rows: Positions) -> Column:
    if isinstance(value, int):
        return np.full(len(rows), value, np.int64)
    return [value] * len(rows)


def _take_or_explain(take: arrow.Take, place: str, rows: Positions) -> Column:
    try:
        return take(rows)
    except (OverflowError, ValueError, KeyError, NotImplementedError) as error:
        raise DataError(
            f"{place} has a value that Python can't hold, such as a date past the year 9999 ({error}). "
            "To leave the column out, choose the others with columns=[...]."
        ) from error


def _check_old_timestamps(group: Group, reader: Any, table: Any) -> None:
    """pyarrow reads Spark's INT96 times as nanoseconds, and wraps those that don't fit: the year 9999 becomes 1816."""
    suspects = {field.name for field in table.schema if str(field.type).startswith("timestamp[ns")}
    if not suspects:
        return
    names = [leaf.path for leaf in reader.schema if leaf.physical_type == "INT96" and leaf.path in suspects]
    if not names:
        return
    place = f"row group {group.number}"
    with reading(group.file, place, reader.metadata, coerce_int96_timestamp_unit="s") as coarse_reader:
        coarse = coarse_reader.read_row_group(group.number, names, use_threads=False)
    for name in names:
        seconds = coarse.column(name).to_numpy()
        wrapped = seconds[(seconds < _NANOSECOND_RANGE[0]) | (seconds > _NANOSECOND_RANGE[1])]
        if len(wrapped):
            raise DataError(
                f"{group.file.name}, {place}: column {name!r} has the time {wrapped[0]}, which doesn't fit the "
                "nanoseconds that its type, INT96, counts. Choose the other columns with columns=[...], or write "
                "microseconds, as Spark does with spark.sql.parquet.outputTimestampType=TIMESTAMP_MICROS."
            )


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.takers: list[arrow.Take] | None = None
        self.damage: str | None = None
