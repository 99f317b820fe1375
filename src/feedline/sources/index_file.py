"""The index that lies beside a set of shards: how many records each has, in which blocks of bytes.

A block is a stretch of whole records of a few megabytes, a compressed file, or a Parquet row group. Where the blocks of
a file end follows from the file alone, so a pass has the same order whether they were read from an index or counted.

The file is a NumPy `.npz` archive with an array for each field of `Entry`, which loads quickly however many shards it
tells of. docs/formats.md has the format.
"""

import io
import itertools
import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.order.blocks import edges_of
from feedline.order.permutation import Positions
from feedline.sources.byte_views import DECOMPRESSORS
from feedline.sources.files import INDEX_NAME as INDEX_NAME
from feedline.sources.files import Location, Options, is_url, read_bytes, url_within, without_secrets
from feedline.sources.stores import open_store

FORMAT = 1

# A block ends with the record that brings it to half of all before it in its file, within these bounds. The order of
# every shuffle follows from them, so they may change only with its version.
LEAST_BLOCK_BYTES, MOST_BLOCK_BYTES = 2 << 20, 8 << 20
_MOST_ROWS_A_BYTE = 1 << 14  # of a Parquet file. With pyarrow's defaults, even one of nothing but nulls has fewer.

logger = logging.getLogger("feedline")


class Entry(NamedTuple):
    """What an index says of one file. The three lists have a number for each block."""

    name: str  # within the folder of the files
    kind: str  # "tar", "tfrecord", "jsonl" or "parquet"
    size: int
    counts: Sequence[int]  # of records
    sizes: Sequence[int]  # once decompressed. These and the checksums are 0 for Parquet.
    checksums: Sequence[int]
    start: int = 0  # of the first block
    compression: str = ""
    damage: str = ""  # why it has no blocks, if it could not be read
    nulls: str = ""  # of Parquet: its columns of integers, flags or no type that have nulls, as a JSON list


def checksum(data: bytes | memoryview) -> int:
    """Of a block, as an index has it."""
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF


class RecordCounter:
    """Is shown the records of one file in order, and gives its entry.

    Args:
        compression: That of the file, if any. It is then one block, as it can be read only from its start.
    """

    def __init__(self, compression: str = "") -> None:
        self._compression = compression
        self._counts: list[int] = []
        self._sizes: list[int] = []
        self._hashes: list[xxhash.xxh3_64] = []
        self._total = self._block_end = 0

    def add(self, record: bytes | memoryview) -> None:
        """One record, with all of its framing, as it lies in the file."""
        if not self._counts or (self._total >= self._block_end and not self._compression):
            self._block_end = self._total + min(max(self._total // 2, LEAST_BLOCK_BYTES), MOST_BLOCK_BYTES)
            self._counts.append(0)
            self._sizes.append(0)
            self._hashes.append(xxhash.xxh3_64())
        self._counts[-1] += 1
        self._sizes[-1] += len(record)
        self._hashes[-1].update(record)
        self._total += len(record)

    def entry(self, name: str, kind: str, size: int, start: int = 0) -> Entry:
        """Of the finished file, which has `size` bytes and its first record at `start`."""
        checksums = [each.intdigest() & 0xFFFFFFFF for each in self._hashes]
        return Entry(name, kind, size, list(self._counts), list(self._sizes), checksums, start, self._compression)


def parquet_entry(name: str, size: int, rows: Sequence[int], nulls: Sequence[str]) -> Entry:
    """Of a Parquet file of `size` bytes, with so many `rows` in each row group, and `nulls` in these columns."""
    zeros = [0] * len(rows)
    return Entry(name, "parquet", size, list(rows), zeros, zeros, nulls=json.dumps(nulls) if nulls else "")


_TEXTS = ("names", "kinds", "compressions", "damages", "nulls")
_OF_BLOCKS = ("counts", "sizes", "checksums")


@dataclass(frozen=True, eq=False)
class Index:
    """Entries, held by field. The first fields have a value for each file, and the last three one for each block."""

    names: list[str]
    kinds: list[str]
    compressions: list[str]
    damages: list[str]
    nulls: list[str]
    file_sizes: NDArray[Any]
    starts: NDArray[Any]
    block_counts: NDArray[Any]
    counts: NDArray[Any]
    sizes: NDArray[Any]
    checksums: NDArray[Any]

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> Self:
        return cls(
            [entry.name for entry in entries],
            [entry.kind for entry in entries],
            [entry.compression for entry in entries],
            [entry.damage for entry in entries],
            [entry.nulls for entry in entries],
            _narrowed(entry.size for entry in entries),
            _narrowed(entry.start for entry in entries),
            _narrowed(len(entry.counts) for entry in entries),
            *(_narrowed(number for entry in entries for number in getattr(entry, name)) for name in _OF_BLOCKS),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        columns: dict[str, Any] = {}
        for field in fields(cls):
            values = [getattr(part, field.name) for part in parts]
            columns[field.name] = (
                [text for each in values for text in each] if field.name in _TEXTS else np.hstack(values)
            )
        return cls(**columns)

    def take(self, numbers: Positions) -> Self:
        """The index of these files, in this order."""
        if np.array_equal(numbers, np.arange(len(self.names))):
            return self
        taken = self.block_counts[numbers].astype(np.int64)
        blocks = np.repeat(edges_of(self.block_counts)[numbers] - edges_of(taken)[:-1], taken) + np.arange(taken.sum())
        columns: dict[str, Any] = {}
        for name, values in vars(self).items():
            if name in _TEXTS:
                columns[name] = list(map(values.__getitem__, numbers.tolist()))
            else:
                columns[name] = values[blocks if name in _OF_BLOCKS else numbers]
        return type(self)(**columns)

    def entries(self) -> list[Entry]:
        firsts, entries = edges_of(self.block_counts).tolist(), []
        for number, (size, start) in enumerate(zip(self.file_sizes.tolist(), self.starts.tolist())):
            name, kind, *texts = (getattr(self, field)[number] for field in _TEXTS)
            counts, sizes, sums = (getattr(self, field)[firsts[number] : firsts[number + 1]] for field in _OF_BLOCKS)
            entries.append(Entry(name, kind, size, counts.tolist(), sizes.tolist(), sums.tolist(), start, *texts))
        return entries

    def files_with_nulls(self, columns: set[str]) -> list[int]:
        """The numbers of those that have nulls among the integers or flags of these columns."""
        wanted = {text for text in set(self.nulls) if text and not columns.isdisjoint(json.loads(text))}
        return [number for number, text in enumerate(self.nulls) if text in wanted]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_arrays, (self.arrays(),)  # which the workers share

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Its fields, with the texts of each laid end to end."""
        arrays = dict(vars(self))
        for name in _TEXTS:
            arrays[name] = np.frombuffer("\0".join([*arrays[name], ""]).encode("utf-8", "surrogatepass"), np.uint8)
        return arrays


def _narrowed(numbers: Iterable[int]) -> NDArray[Any]:
    array = np.fromiter(numbers, np.int64)
    return array.astype(np.uint32) if array.max(initial=0) < 1 << 32 else array


def _from_arrays(arrays: Any) -> Index:
    arrays = {"nulls": np.zeros(len(arrays["file_sizes"]), np.uint8), **arrays}  # an index needn't tell of them
    columns: dict[str, Any] = {field.name: arrays[field.name] for field in fields(Index)}
    for name in _TEXTS:
        columns[name] = columns[name].tobytes().decode("utf-8", "surrogatepass").split("\0")[:-1]
    return Index(**columns)


def load_index(location: str, options: Options) -> Index:
    """The index in this file. It raises `DataError` if the file is none, or is of a newer format."""
    content, name = read_bytes(location, options), without_secrets(location)
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as arrays:
            if (found := int(arrays["format"])) == FORMAT:
                return _checked(_from_arrays(arrays))
    except Exception as error:  # zipfile and NumPy raise nearly every type for damaged bytes
        raise DataError(f"{name} is damaged, or is no index ({error}). Run `feedline index` again.") from None
    raise DataError(f"{name} has format {found}, and this feedline reads format {FORMAT}: upgrade feedline")


def _checked(index: Index) -> Index:
    """Raises `ValueError` unless files could be as it says. Memory is set aside by its numbers before any is read."""
    for field, values in vars(index).items():
        if field not in _TEXTS and (values.ndim != 1 or values.dtype.kind not in "iu" or values.min(initial=0) < 0):
            raise ValueError(f"its {field} are no list of whole numbers")
        if len(values) != (index.block_counts.sum() if field in _OF_BLOCKS else len(index.names)):
            raise ValueError(f"its {field} don't add up")
    if not set(index.compressions) <= {"", *DECOMPRESSORS}:
        raise ValueError("it names an unknown compression")
    index.files_with_nulls(set())  # which parses them
    has_records = np.repeat(np.array([kind != "parquet" for kind in index.kinds], np.bool_), index.block_counts)
    if (has_records & ((index.counts < 1) | (index.counts > index.sizes))).any():
        raise ValueError("a block's records can't be in its bytes")
    most_rows = np.repeat(index.file_sizes * float(_MOST_ROWS_A_BYTE), index.block_counts)
    if (~has_records & (index.counts > most_rows)).any():
        raise ValueError(f"a row group has over {_MOST_ROWS_A_BYTE:,} rows for each byte of its file")
    ends = index.starts + np.diff(edges_of(index.sizes)[edges_of(index.block_counts)])
    if not all(itertools.compress(index.compressions, (ends > index.file_sizes).tolist())):
        raise ValueError("a block ends after its file")
    return index


def save_index(location: str, entries: Sequence[Entry], options: Options) -> None:
    """Writes an index to this file. A reader sees either all of it or what was there before."""
    content = io.BytesIO()
    arrays: dict[str, Any] = {"format": np.array(FORMAT), **Index.of(entries).arrays()}
    np.savez_compressed(content, **arrays)
    if is_url(location):
        store, path = open_store(location, options)
        store.call(path, lambda system: system.pipe_file(path, content.getvalue()))
        return
    path = os.path.expanduser(location)
    # Named as a write's other drafts are, so that its next run removes one that a kill has left.
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.{os.urandom(4).hex()}.partial")
    try:
        with open(draft, "wb") as opened:
            opened.write(content.getbuffer())
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def index_in(folder: Location) -> str:
    """Where the index of a folder lies. The folder may be a URL, or a link of a chain of them."""
    folder = os.fspath(folder)
    return url_within(folder, INDEX_NAME) if is_url(folder) else os.path.join(folder, INDEX_NAME)


def write_index(folder: Location, entries: Sequence[Entry], storage_options: Options = None) -> None:
    """Replaces the index of a folder.

    Args:
        folder: A path or a URL.
        entries: One for each shard in it.
        storage_options: For fsspec, if it is a URL.
    """
    save_index(index_in(folder), entries, storage_options)


def read_index(folder: Location, storage_options: Options = None) -> list[Entry] | None:
    """The entries of a folder's index, in the order in which they were written, or None if it has no index.

    Args:
        folder: A path or a URL.
        storage_options: For fsspec, if it is a URL.
    """
    try:
        return load_index(index_in(folder), storage_options).entries()
    except FileNotFoundError:
        return None
