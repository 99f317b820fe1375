"""Parquet files that are dear to read: remote ones, and very many local ones.

The wanted column chunks of a row group are fetched ahead, in a few large requests, and pyarrow then reads them from
memory. With an index no footer is read until its file is needed. The sizes that decide a shuffle's window are therefore
those of the first file's rows, whether there is an index or not.
"""

import functools
import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from feedline.data.columns import Column, take
from feedline.data.memory import Allocate
from feedline.errors import DataError
from feedline.ops.base import Context
from feedline.order.blocks import find
from feedline.order.permutation import Positions
from feedline.sources.block_table import BlockTable
from feedline.sources.fetcher import Fetcher
from feedline.sources.files import File, FileList, OncePerFile, RemoteFile, any_remote, each, unlike_index, with_version
from feedline.sources.index_file import LEAST_BLOCK_BYTES, Index
from feedline.sources.record_blocks import MOST_STAND_INS
from feedline.sources.records import Reading
from feedline.sources.row_groups import Catalogue, Group, RowGroups, decode_group
from feedline.sources.shard_cache import Parts
from feedline.tasks.timeout import TIMEOUT

Span = tuple[int, int]  # where some bytes start and stop
Spans = Callable[[Group, list[str]], list[Span]]  # of these columns' chunks

_FOOTERS = 512  # that one process remembers
_GAP_BYTES = 128 << 10  # between two chunks, which cost less to download than another request
_USUAL_ROW_BYTES = 1024  # if the first file has no rows

logger = logging.getLogger("feedline")


@dataclass(frozen=True)
class Fetched(File):
    """A Parquet file, some of whose bytes are in memory."""

    whole: File = field(compare=False)
    footer: bytes = field(compare=False, repr=False)  # with the eight bytes after it
    held: Sequence[tuple[int, bytes | memoryview]] = field(default=(), compare=False, repr=False)  # each with its start

    request_bytes = 0

    @classmethod
    def of(cls, file: File, footer: bytes | None = None) -> Self:
        """Without a `footer`, that is read: in one request, unless it is unusually long."""
        if footer is None:
            size = file.size or 0
            guess = min(size, max(1 << 10, min(size // 64, 64 << 10)))
            [footer] = file.read([size - guess], [guess]) if size else [b""]
            wanted = min(size, 8 + int.from_bytes(footer[-8:-4], "little")) if footer.endswith(b"PAR1") else 8
            if wanted > guess > 0:
                footer = file.read([size - wanted], [wanted - guess])[0] + footer
            footer = footer[-wanted:]
        return cls(file.name, file.path, file.size, file.version, file, footer)

    def now(self) -> Self:
        return self  # what is held was checked as it came

    def pieces(self) -> Generator[bytes, None, None]:
        return self.whole.pieces()

    def beginning(self, size: int) -> bytes:
        return self.whole.beginning(size)

    def _fetch(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        return list(map(self._range, starts, sizes))

    def _range(self, start: int, size: int) -> Any:
        if start + size == self.size:  # pyarrow reads 64 kB from the end, and uses only the footer
            return self.footer[-size:].rjust(size, b"\0")
        for first, data in self.held:
            if first <= start and start + size <= first + len(data):
                return memoryview(data)[start - first : start - first + size]
        return self.whole.read([start], [size])[0]


class _Loader:
    """The `BlockLoader` of row groups. A block is its file's footer, the starts of some spans, and their bytes.

    Args:
        catalogue: Lists the groups of a file.
        spans: The format's.
        files: As they are now.
        homes: For each block, the number of its file.
        counts: And its number of rows.
        known: And the group itself, if the footers have been read.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        spans: Spans,
        files: Sequence[File],
        homes: Positions,
        counts: Positions,
        known: list[Group] | None,
    ) -> None:
        self.catalogue, self.spans, self.files = catalogue.without_files(), spans, FileList(files)
        self.homes, self.counts, self.known = homes, counts, known
        self.count, self.largest_bytes, self.timeout = len(homes), LEAST_BLOCK_BYTES, TIMEOUT.get()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._versioned, self._footer = OncePerFile(with_version), OncePerFile(Fetched.of)
        self._groups = functools.lru_cache(_FOOTERS)(self.catalogue.read_groups)

    def name(self) -> str:
        return f"{self.files[0].name} {self.files[-1].name} {self.count} {self.catalogue.columns}"

    def file(self, number: int) -> File:
        home = int(self.homes[number])
        return self._versioned(home, self.files[home])

    def group(self, number: int, file: Fetched) -> Group:
        """The block's row group, which will read from `file`."""
        if self.known is not None:
            return self.known[number]._replace(file=file)
        first, stop = self.homes.searchsorted([self.homes[number], self.homes[number] + 1]).tolist()
        groups: list[Group] = self._groups(replace(file, held=()))
        if [group.rows for group in groups] != self.counts[first:stop].tolist():
            raise unlike_index(file, "its row groups differ")
        return groups[number - int(first)]._replace(file=file)

    def key(self, number: int) -> Sequence[object] | None:
        file = self.file(number)
        if not isinstance(file, RemoteFile) or file.version is None:
            return None
        if self.known is not None:
            return *file.identity(), "stored", self.known[number].number, *self._columns(self.known[number].tested)
        return *file.identity(), "filled", number - int(self.homes.searchsorted(self.homes[number])), *self._columns(())

    def _columns(self, tested: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*self.catalogue.columns, *tested]))

    def load(self, number: int) -> Parts:
        file = self.file(number)
        fetched = self._footer(int(self.homes[number]), file)
        group = self.group(number, fetched)
        merged: list[list[int]] = []
        for start, stop in sorted(self.spans(group, self._columns(group.tested))):
            if not 0 <= start <= stop <= (file.size or 0):
                raise DataError(f"{file.name}, footer: it is corrupt, as a column chunk lies outside the file")
            if merged and start - merged[-1][1] <= _GAP_BYTES:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        starts = [start for start, _ in merged]
        pieces = file.read(starts, [stop - start for start, stop in merged]) if merged else []
        return [fetched.footer, np.array(starts, np.int64).tobytes(), *pieces]


class FetchedGroups(BlockTable):
    """The table of one plan. `of_footers` and `of_index` make one."""

    runs_user_code = False  # so with no function of the user's, threads do the work, and share what is decoded

    def __init__(self, loader: _Loader, context: Context, reading: Reading, sizes: Positions, dear: bool) -> None:
        # Small groups count as larger, or a window would be thousands of requests.
        super().__init__(loader.counts, np.maximum(sizes, LEAST_BLOCK_BYTES) if dear else sizes, dear)
        self.row_bytes = 1 + int(sizes.sum()) // len(self)
        loader.largest_bytes = max(loader.largest_bytes, self.blocks.largest_bytes)
        self._loader, self._skip_damaged = loader, reading.skip_damaged
        self._fetcher = Fetcher(loader, self.blocks.window(context.order) or loader.count, reading.cache)
        self._listed: RowGroups | None = None
        self._suspects: list[int] = []  # the files in which an index tells of nulls that no batch can hold

    @classmethod
    def of_footers(cls, catalogue: Catalogue, spans: Spans, context: Context, reading: Reading, dear: bool) -> Self:
        listed = catalogue.current()
        numbers = {file: number for number, file in enumerate(listed.files)}
        homes, counts = np.array([numbers[group.file] for group in listed.groups]), np.diff(listed.blocks.edges)
        sizes = counts * _row_bytes(catalogue) if dear and catalogue.request.filters is None else listed.sizes
        loader = _Loader(catalogue, spans, listed.files, homes, counts, listed.groups)
        table = cls(loader, context, reading, sizes, dear)
        table.blocks, table._listed = replace(table.blocks, format_1=listed.blocks.format_1), listed
        return table.opened(context)

    @classmethod
    def of_index(
        cls, catalogue: Catalogue, spans: Spans, context: Context, reading: Reading, files: list[File], index: Index
    ) -> Self:
        is_filled = index.counts > 0
        homes = np.repeat(np.arange(len(files)), index.block_counts)[is_filled]
        counts = index.counts[is_filled].astype(np.int64)
        loader = _Loader(catalogue, spans, files, homes, counts, None)
        table = cls(loader, context, reading, counts * _row_bytes(catalogue), dear=True)
        table._suspects = index.files_with_nulls(catalogue.columns_that_refuse_nulls())
        return table.opened(context)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_listed": None, "_suspects": []}

    def __copy__(self) -> Self:
        """The checks are made on the copy from `opened`, so it keeps what only the workers go without."""
        twin = object.__new__(type(self))
        vars(twin).update(super().__getstate__())
        return twin

    @property
    def files(self) -> Sequence[File]:  # type: ignore[override]
        """As for local files: each once, and only those that have rows."""
        homes, files = self._loader.homes, list(self._loader.files)
        return list(
            {files[home].path: files[home] for home in homes[np.diff(homes, prepend=-1) != 0].tolist()}.values()
        )

    def key_values(self) -> list[object]:
        loader, request = self._loader, self._loader.catalogue.request
        files = each(with_version, loader.files, any_remote(loader.files))
        return [
            [(file.path, file.size, file.version) for file in files],
            request.columns,
            request.fill,
            request.filters,
        ]

    def labels(self) -> list[Any]:
        loader = self._loader
        shown = list(map(loader.catalogue.labels_of, loader.files))
        return list(filter(None, map(shown.__getitem__, loader.homes.tolist()))) if any(shown) else []

    def check_batchable(self, start: int, stop: int) -> None:
        if self.is_batched and self._listed is not None:
            self._listed.check_nulls(start, stop)
        elif self.is_batched:
            for home in dict.fromkeys([0, *self._suspects]):  # the first file's footer has been read anyway
                begin, end = self.blocks.edges[self._loader.homes.searchsorted([home, home + 1])].tolist()
                if max(start, begin) < min(stop, end):
                    self._check_nulls_of(home, max(start, begin) - begin, min(stop, end) - begin)

    def _check_nulls_of(self, home: int, start: int, stop: int) -> None:
        """Names a null in these rows of one file, as if there were no index."""
        catalogue = self._loader.catalogue
        try:
            groups = catalogue.read_groups(self._loader.files[home]) if home else catalogue.first_groups
        except DataError:  # its rows will say so, and may be skipped
            return
        if groups:
            rows = RowGroups(catalogue.kind, groups, catalogue.request)
            rows.check_nulls(start, min(stop, len(rows)))

    def check_splittable(self) -> None:
        if self._listed is not None:
            self._listed.check_splittable()

    def expect(self, rows: Positions) -> None:
        numbers = list(dict.fromkeys(find(self.blocks.edges, rows).tolist()))
        bundles = self.cache.bundles_for(self._owner, numbers, lambda missing: [])
        held = {number for bundle in bundles for number in bundle.numbers}
        self._fetcher.expect(number for number in numbers if number not in held)

    def may_decode(self, missing: list[int]) -> bool:
        self._fetcher.start(missing)
        return True

    def gather(self, rows: Positions, allocate: Allocate) -> Column:
        column = super().gather(rows, allocate)
        self._fetcher.start()
        return column

    def decode_block(self, number: int) -> Column:
        try:
            return self._decoded(number)
        except DataError as error:
            if not self._skip_damaged:
                raise
            return self._stand_in(number, error)

    def _decoded(self, number: int) -> Column:
        footer, starts, *pieces = self._fetcher.take(number)
        loader, held = self._loader, list(zip(np.frombuffer(starts, np.int64).tolist(), pieces))
        file = replace(Fetched.of(loader.file(number), bytes(footer)), held=held)
        return decode_group(loader.catalogue.kind, loader.group(number, file), loader.catalogue.request)

    def _stand_in(self, number: int, damage: DataError) -> Column:
        """Rows of a later file, which are given again so that this rank takes all its steps."""
        loader, other = self._loader, number
        for _ in range(MOST_STAND_INS):
            other = int(loader.homes.searchsorted(loader.homes[other], side="right")) % loader.count
            try:
                column = self._decoded(other)
            except DataError:
                continue
            count, name = int(loader.counts[number]), loader.files[loader.homes[other]].name
            logger.warning("%s Samples of %s take the place of %d of its own.", damage, name, count)
            return take(column, np.arange(count) % len(column))
        raise damage


def _row_bytes(catalogue: Catalogue) -> int:
    groups = catalogue.first_groups
    return (
        1 + sum(group.size for group in groups) // sum(group.rows for group in groups) if groups else _USUAL_ROW_BYTES
    )
