"""Files of records as a pipeline. They are read in one of three ways:

- Record by record (`offsets.py`): local files that aren't compressed. A shuffle is a full permutation.
- By blocks (`record_blocks.py`): remote files, very large local sets, and compressed files that are shuffled in full.
- As streams, a file to a shard (here): other compressed files, and any with `stream=True`.
"""

import functools
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.arguments import whole_number
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.errors import DataError
from feedline.ops.base import Context, Node, Opened, Operator, SourceOperator
from feedline.ops.source import IndexedSource
from feedline.ops.stream import Interleave
from feedline.order.permutation import permute
from feedline.order.seeds import derive
from feedline.plan.pipeline import Pipeline, Traits
from feedline.sources.byte_views import Malformed
from feedline.sources.catalog import Catalog
from feedline.sources.files import File, FileList, RemoteFile, any_remote, as_of_now, each, with_version
from feedline.sources.framing import Format
from feedline.sources.index_file import FORMAT, Entry
from feedline.sources.offsets import Index
from feedline.sources.record_blocks import RecordBlocks, count_records
from feedline.sources.rows import FileTable, recycle_freed_pages, samples_of
from feedline.sources.shard_cache import ShardCache
from feedline.tasks.block_cache import BlockCache
from feedline.tasks.indexed import Source
from feedline.tasks.program import Stream
from feedline.tasks.provenance import DataFiles

# Above either, local files are read by blocks too. The order of a shuffle follows from these.
MOST_LOCAL_FILES, MOST_LOCAL_BYTES = 10_000, 16 << 30

logger = logging.getLogger("feedline")


def label_of(source: str, files: list[File]) -> str:
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return f"{source}({os.path.basename(files[0].name)!r}{more})"


def indexed(
    source: str, files: list[File], current: Callable[[], FileTable], shuffle_bytes: int = 0, portable: str = ""
) -> Pipeline:
    """`current()` gives the table of the files as they are when a pass begins."""
    return Pipeline(IndexedFiles(label_of(source, files), current, portable=portable or source, budget=shuffle_bytes))


@dataclass(frozen=True, eq=False)
class IndexedFiles(IndexedSource):
    """Its `data` is a function that gives the table."""

    budget: int = 0

    def shuffle_bytes(self) -> int:
        return self.budget

    def open(self, context: Context) -> Opened:
        table = self.table_for(context)
        node = Source(context.name, table, len(table), lent=context.demand.read_only)
        return Opened(node, node, [len(table)], self.files_of(table))

    def table_for(self, context: Context) -> FileTable:
        return self.current().opened(context)

    def current(self) -> FileTable:
        table: FileTable = self.data()
        return table

    def files_of(self, data: FileTable) -> DataFiles:
        return DataFiles(indexed=list(data.files))


@dataclass(frozen=True)
class Reading:
    """How the user wants the files read. The fields are arguments of the sources."""

    cache: ShardCache | None = None
    skip_damaged: bool = False
    shuffle_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.cache is not None and not isinstance(self.cache, ShardCache):
            raise TypeError(f"cache takes a fl.ShardCache(folder, max_bytes), not {self.cache!r}")
        if self.shuffle_bytes is not None:
            whole_number("shuffle_bytes", self.shuffle_bytes, least=1)


_PLAINLY = Reading()


def records(
    source: str,
    kind: Format,
    found: list[File] | Catalog,
    stream: bool,
    shuffle_files: bool,
    reading: Reading = _PLAINLY,
) -> Pipeline:
    """The pipeline of the source named `source`, over the files that it has `found`."""
    catalog = found if isinstance(found, Catalog) else Catalog(found)
    files, label = catalog.files, label_of(source, catalog.files)
    counted = None
    if not (stream or shuffle_files or kind.recode_from or any(file.size is None for file in files)):
        is_compressed = any(catalog.compressions(kind.compression))
        counted = _CountedFiles(
            label,
            _Indexer(kind, files).current,
            portable=source,
            budget=reading.shuffle_bytes or kind.shuffle_bytes,
            kind=kind,
            catalog=catalog,
            reading=reading,
            is_compressed=is_compressed,
        )
        if not is_compressed:
            return Pipeline(counted)
    streamed = _StreamedFiles(label, kind, files, shuffle_files, reading, counted, portable=source)
    return Pipeline(streamed, _traits=Traits(indexed=False, shuffled=shuffle_files, random=shuffle_files))


@dataclass(frozen=True, eq=False, kw_only=True)
class _CountedFiles(IndexedFiles):
    kind: Format
    catalog: Catalog
    reading: Reading
    is_compressed: bool

    def table_for(self, context: Context) -> FileTable:
        kind, catalog, reading = self.kind, self.catalog, self.reading
        dear = is_dear(catalog.files) or self.is_compressed if context.dear is None else context.dear
        if kind.name is None or not (dear or self.is_compressed or reading.skip_damaged):
            return super().table_for(context)
        files = catalog.refresh()
        index = catalog.counted(functools.partial(_count, kind, reading.cache), reading.skip_damaged)
        held = context.block_cache or BlockCache(0)
        return RecordBlocks(kind, files, index, context.order, held, reading.cache, dear, reading.skip_damaged)


def is_dear(files: list[File]) -> bool:
    """Whether these files are read by blocks. Else every rank would scan all of them, and read a record at a time."""
    return (
        any_remote(files) or len(files) > MOST_LOCAL_FILES or sum(file.size or 0 for file in files) > MOST_LOCAL_BYTES
    )


def _count(kind: Format, cache: ShardCache | None, file: File) -> Entry:
    """With a cache, the ranks of a machine count each file once between them, and later jobs not at all."""
    if cache is None or not isinstance(file, RemoteFile) or file.version is None:
        return count_records(kind, file)
    key = "entry", FORMAT, kind.name, *file.identity()
    [text] = cache.get(key, lambda: [json.dumps(count_records(kind, file)).encode()], file.store.timeout)
    return Entry(*json.loads(bytes(text)))


class _Indexer:
    """Keeps the index from pass to pass, for as long as the files stay the same."""

    def __init__(self, kind: Format, files: list[File]) -> None:
        self.kind, self.files = kind, files
        self._index: Index | None = None
        self._table: FileTable | None = None

    def current(self) -> FileTable:
        files, index = as_of_now(self.files), self._index
        if index is None or self._table is None or index.files != files:
            self._index = Index(self.kind, files, index)
            self._table = self.kind.table(self._index)
        return self._table


@dataclass(frozen=True, eq=False)
class _StreamedFiles(SourceOperator):
    kind: Format
    files: list[File]
    shuffle: bool  # the files come in a new order in each epoch
    reading: Reading
    counted: _CountedFiles | None  # the same files, if they are streamed only because they are compressed

    def with_index(self) -> Operator | None:
        return self.counted if self.kind.name else None

    def series(self, inputs: Sequence[Node]) -> str | None:
        return "shuffle_files" if self.shuffle else None

    def open(self, context: Context) -> Opened:
        files, shuffle = as_of_now(self.files), context.number if self.shuffle else None
        opener = _ShardOpener(self.label, self.kind, FileList(files), shuffle, self.reading)
        stream = Stream(
            self.label,
            opener,
            len(files),
            repeatable=True,
            fresh=True,
            regrouped=context.group > 1,
            longest_read=context.demand.outputs,
        )
        interleave = Interleave(context.first_stream, stream, context.group, None)
        return Opened(interleave, lengths=[len(files), None], files=DataFiles(streamed=files))


@dataclass(frozen=True)
class _ShardOpener:
    """The `open` of a stream of files."""

    name: str
    kind: Format
    files: Sequence[File]
    shuffle: int | None  # its number among the pipeline's sources that shuffle their files
    reading: Reading

    def key_values(self) -> list[object]:
        """A file that only an index has told of is asked for its version here, as a cache must see any change."""
        files = each(with_version, self.files, any_remote(self.files))
        return [self.kind, [(file.path, file.size, file.version) for file in files], self.reading.skip_damaged]

    def __call__(self, shard: int, epoch: int, seed: int) -> Iterator[Any]:
        kind, files, file = self.kind, self.files, self.files[shard]
        if self.shuffle is not None:
            file = files[permute(np.array([shard]), len(files), derive(seed, "files", self.shuffle))[0]]
        try:
            for position, sample in enumerate(_samples(kind, file, self.reading.cache)):
                if type(sample) is _Bad:
                    error = kind.error(file, position, sample.offset, sample.cause)
                    place = position if len(files) == 1 else (shard, position)
                    sample = Failed(NOTHING, [Failure.of(error, self.name, place)])
                yield sample
        except DataError as error:
            if not self.reading.skip_damaged:
                raise
            logger.warning("leaving out the rest of %s, which is damaged: %s", file.name, error)


class _Bad(NamedTuple):
    offset: int
    cause: Malformed


def _samples(kind: Format, file: File, cache: ShardCache | None) -> Iterator[Any]:
    recycle_freed_pages()
    for head, edges, found in kind.streamed(file, cache):
        try:
            samples = samples_of(kind.decode(found, [head] * len(found)))
        except Malformed:
            samples = [_sample(kind, record, head, offset) for record, offset in zip(found, edges)]
        yield from samples


def _sample(kind: Format, record: bytes, head: Any, offset: int) -> Any:
    try:
        return samples_of(kind.decode([record], [head]))[0]
    except Malformed as cause:
        return _Bad(offset, cause)
