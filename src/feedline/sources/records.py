"""Files of records as a pipeline: indexed if they can be read anywhere, else streamed, a file to a shard."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.data.failures import NOTHING, Failed, Failure
from feedline.ops.base import Context, Node, Opened, SourceOperator
from feedline.ops.source import IndexedSource
from feedline.ops.stream import Interleave
from feedline.order.permutation import permute
from feedline.order.seeds import derive
from feedline.plan.pipeline import Pipeline, Traits
from feedline.sources.byte_views import Malformed
from feedline.sources.files import File, any_remote, as_of_now, each
from feedline.sources.framing import Format
from feedline.sources.offsets import Index
from feedline.sources.rows import FileTable, recycle_freed_pages, samples_of
from feedline.tasks.indexed import Source
from feedline.tasks.program import Stream
from feedline.tasks.provenance import DataFiles


def _label(source: str, files: list[File]) -> str:
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return f"{source}({os.path.basename(files[0].name)!r}{more})"


def indexed(
    source: str, files: list[File], current: Callable[[], FileTable], shuffle_bytes: int = 0, portable: str = ""
) -> Pipeline:
    """`current()` gives the table of the files as they are when a pass begins."""
    return Pipeline(_IndexedFiles(_label(source, files), current, portable=portable or source, budget=shuffle_bytes))


@dataclass(frozen=True, eq=False)
class _IndexedFiles(IndexedSource):
    """Its `data` is a function that gives the table."""

    budget: int = 0

    def shuffle_bytes(self) -> int:
        return self.budget

    def open(self, context: Context) -> Opened:
        table = self.current().opened(context)
        node = Source(context.name, table, len(table), lent=context.demand.read_only)
        return Opened(node, node, [len(table)], self.files_of(table))

    def current(self) -> FileTable:
        table: FileTable = self.data()
        return table

    def files_of(self, data: FileTable) -> DataFiles:
        return DataFiles(indexed=list(data.files))


def records(source: str, kind: Format, files: list[File], stream: bool, shuffle_files: bool) -> Pipeline:
    stream = stream or shuffle_files or kind.recode_from is not None or any(file.size is None for file in files)
    if stream or any(each(kind.compression, files, any_remote(files))):
        name, traits = _label(source, files), Traits(indexed=False, shuffled=shuffle_files, random=shuffle_files)
        return Pipeline(_StreamedFiles(name, kind, files, shuffle_files, portable=source), _traits=traits)
    return indexed(source, files, _Indexer(kind, files).current, kind.shuffle_bytes)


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

    def series(self, inputs: Sequence[Node]) -> str | None:
        return "shuffle_files" if self.shuffle else None

    def open(self, context: Context) -> Opened:
        files = as_of_now(self.files)
        opener = functools.partial(_open_shard, self.label, self.kind, files, context.number if self.shuffle else None)
        stream = Stream(self.label, opener, len(files), repeatable=True, fresh=True, regrouped=context.group > 1)
        interleave = Interleave(context.first_stream, stream, context.group, None)
        return Opened(interleave, lengths=[len(files), None], files=DataFiles(streamed=files))


def _open_shard(
    name: str, kind: Format, files: list[File], shuffle: int | None, shard: int, epoch: int, key: int
) -> Iterator[Any]:
    file = files[shard]
    if shuffle is not None:
        file = files[permute(np.array([shard]), len(files), derive(key, "files", shuffle))[0]]
    for position, sample in enumerate(_samples(kind, file)):
        if type(sample) is _Bad:
            error = kind.error(file, position, sample.offset, sample.cause)
            sample = Failed(NOTHING, [Failure.of(error, name, position if len(files) == 1 else (shard, position))])
        yield sample


class _Bad(NamedTuple):
    offset: int
    cause: Malformed


def _samples(kind: Format, file: File) -> Iterator[Any]:
    recycle_freed_pages()
    for head, edges, found in kind.streamed(file):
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
