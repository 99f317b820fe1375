"""Records that are read a block at a time: those of remote files, of compressed ones, and of very many local ones.

A block is fetched in one request and checked against its entry in the index. Whoever fetches it also finds where its
records end. It is then held as it is, and only the records that a task asks for are decoded.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline.order.blocks import Blocks, Order, edges_of, find
from feedline.order.permutation import Positions
from feedline.sources.byte_views import Held, Malformed, decompressed
from feedline.sources.fetcher import Fetcher
from feedline.sources.files import (
    File,
    FileList,
    OncePerFile,
    RemoteFile,
    any_remote,
    each,
    nothing_in,
    unlike_index,
    with_version,
)
from feedline.sources.framing import Format, naming
from feedline.sources.index_file import LEAST_BLOCK_BYTES, Entry, Index, RecordCounter, checksum
from feedline.sources.rows import LARGE, Decoded, FileTable, Record
from feedline.sources.shard_cache import Parts, ShardCache
from feedline.tasks.block_cache import BlockCache, Bundle
from feedline.tasks.timeout import TIMEOUT

MOST_COMPRESSED_BYTES = 2 << 30  # of one file, once decompressed

MOST_STAND_INS = 8  # files that are tried in place of a damaged one

logger = logging.getLogger("feedline")


def count_records(kind: Format, file: File) -> Entry:
    """Reads a file from end to end, for its entry in an index. The entry has no name."""
    counter, start = RecordCounter(kind.compression(file) or ""), None
    for _, edges, found in kind.streamed(file):
        start = edges[0] if start is None else start
        for record in found:
            counter.add(record)
    return counter.entry("", kind.name or "", file.size or 0, start or 0)


class _Place(NamedTuple):
    """Of a block."""

    file: File
    compression: str
    offset: int  # in its file, once decompressed
    first: int  # the number of its first record in that file
    home: int  # the number of that file


class _Block(NamedTuple):
    data: memoryview
    edges: Sequence[int]  # of its records
    head: Any


class _Loader:
    """The `BlockLoader` of some files, which `index` tells of in the same order.

    With `is_kept`, blocks go to a cache that outlasts the run, in which time a file may change and its index not.
    """

    def __init__(self, kind: Format, files: Sequence[File], index: Index, is_kept: bool) -> None:
        self._is_kept, self._versioned = is_kept, OncePerFile(with_version)
        self.kind, self.files, self.index = kind, FileList(files), index
        self.firsts = edges_of(index.block_counts)  # the number of each file's first block
        self.count, self.timeout = len(index.counts), TIMEOUT.get()
        # Small files count as larger, or a window would be thousands of requests.
        self.largest_bytes = max(int(index.sizes.max(initial=0)), LEAST_BLOCK_BYTES)

    def name(self) -> str:
        return f"{self.files[0].name} {self.files[-1].name} {self.count}"

    def place(self, number: int) -> _Place:
        file = int(self.firsts.searchsorted(number, side="right")) - 1
        index, before = self.index, slice(self.firsts[file], number)
        offset = int(index.starts[file]) + int(index.sizes[before].sum())
        return _Place(self.files[file], index.compressions[file], offset, int(index.counts[before].sum()), file)

    def key(self, number: int) -> Sequence[object] | None:
        place, index = self.place(number), self.index
        if not (isinstance(place.file, RemoteFile) or place.compression):
            return None
        version = str(self._versioned(place.home, place.file).version) if self._is_kept else None
        size, digest = int(index.sizes[number]), int(index.checksums[number])
        return place.file.name, version, place.offset, size, digest, self.kind.limit

    def load(self, number: int) -> Parts:
        """The bytes of the block's records, and their edges."""
        place, index = self.place(number), self.index
        file, size = place.file, int(index.sizes[number])
        # The checksum tells of a change more surely than a version does, which may differ between mirrors.
        stored = replace(file, version=None) if isinstance(file, RemoteFile) else file
        if place.compression:
            data = _inflated(stored, place.compression, place.offset, size)
        else:
            [data] = stored.read([place.offset], [size])
        if checksum(data) != index.checksums[number]:
            file.check_unchanged()
            raise unlike_index(file, f"the {size:,} bytes from byte {place.offset:,} on differ")
        with naming(file):
            scanned = self.kind.scan(Held(data, self.kind.trailer), 0, self.kind.block_head(file))
            edges = np.concatenate([[0], *filter(len, scanned)], dtype=np.int64)
        if len(edges) - 1 != index.counts[number]:
            raise unlike_index(file, "it has another number of records")
        return [data, edges.tobytes()]


def _inflated(file: File, compression: str, start: int, size: int) -> bytes:
    """These bytes of a compressed file. All of it is read, as its own checksum comes last."""
    kept, at = [], 0
    with naming(file), contextlib.closing(file.pieces()) as stored:
        for piece in decompressed(stored, compression):
            kept.append(piece[max(0, start - at) : max(0, start + size - at)])
            at += len(piece)
    return b"".join(kept)


class RecordBlocks(FileTable):
    """The table of one plan.

    Args:
        kind: The format.
        files: As they are now.
        index: An entry for each of them.
        order: The plan's.
        held: The plan's.
        cache: The user's.
        dear: As in `Blocks`.
        skip_damaged: The rows of a block that proves damaged are made up for by those of another.
    """

    def __init__(
        self,
        kind: Format,
        files: list[File],
        index: Index,
        order: Order,
        held: BlockCache,
        cache: ShardCache | None,
        dear: bool,
        skip_damaged: bool,
    ) -> None:
        loader = self._loader = _Loader(kind, files, index, is_kept=cache is not None)
        if not loader.count:
            raise nothing_in(files, "records")
        if (
            loader.largest_bytes > MOST_COMPRESSED_BYTES
            and (place := loader.place(int(index.sizes.argmax()))).compression
        ):
            raise DataError(
                f"{place.file.name} holds {loader.largest_bytes:,} bytes, and a full shuffle takes compressed files of "
                f"up to {MOST_COMPRESSED_BYTES:,}. Write smaller files, or stream them through .shuffle(buffer=n)."
            )
        total = int(index.sizes.sum())
        self.blocks: Blocks = Blocks.of(index.counts, loader.largest_bytes, total, dear)
        self._is_large = total >= LARGE * len(self)
        self.reads_together = not self._is_large
        self.runs_user_code = not (self._is_large and kind.mostly_copies)
        self._held, self._skip_damaged = held, skip_damaged
        held.expect(loader.largest_bytes, total)
        self._fetcher = Fetcher(loader, self.blocks.window(order) or loader.count, cache)
        self._reported: set[int] = set()

    @property
    def files(self) -> Sequence[File]:  # type: ignore[override]
        return self._loader.files

    def key_values(self) -> list[object]:
        """The store is asked, since a file may have changed and its index not."""
        index, files = self._loader.index, each(with_version, self.files, any_remote(self.files))
        return [self._loader.kind, [(file.name, file.version) for file in files], index.sizes, index.checksums]

    def __len__(self) -> int:
        return int(self.blocks.edges[-1])

    def expect(self, rows: Positions) -> None:
        numbers = list(dict.fromkeys(find(self.blocks.edges, rows).tolist()))
        held = {bundle.numbers[0] for bundle in self._held.bundles_for(self._loader, numbers, lambda missing: [])}
        self._fetcher.expect(number for number in numbers if number not in held)

    def decode(self, rows: Positions) -> Decoded:
        found = find(self.blocks.edges, rows)
        numbers, inner = found.tolist(), (rows - self.blocks.edges[found]).tolist()
        blocks = self._blocks(numbers)
        for number, block in list(blocks.items()):
            if isinstance(block, str):
                other, blocks[other] = self._stand_in(number, block)
                count = int(self._loader.index.counts[other])
                inner = [row % count if each == number else row for each, row in zip(numbers, inner)]
                numbers = [other if each == number else each for each in numbers]
        records: list[Record] = []
        heads = []
        for number, row in zip(numbers, inner):
            data, edges, head = blocks[number]
            records.append(data[edges[row] : edges[row + 1]])
            heads.append(head)
        try:
            return self._loader.kind.decode(records if self._is_large else list(map(bytes, records)), heads)
        except Malformed as cause:
            if len(rows) > 1:  # they will be read singly, to find which is at fault
                raise
            file, _, offset, first, _ = self._loader.place(numbers[0])
            raise self._loader.kind.error(file, first + row, offset + edges[row], cause) from cause.__cause__

    def _blocks(self, numbers: list[int]) -> dict[int, Any]:
        """Each as a `_Block`, or as words for its damage."""
        wanted: list[int] = []

        def plan(missing: list[int]) -> list[Bundle]:
            wanted.extend(missing)
            sizes = np.maximum(self._loader.index.sizes[missing], LEAST_BLOCK_BYTES).tolist()
            return [Bundle(self._loader, [number], size) for number, size in zip(missing, sizes)]

        bundles = self._held.bundles_for(self._loader, dict.fromkeys(numbers), plan)
        self._fetcher.start(wanted)
        return {bundle.numbers[0]: bundle.content for bundle in self._held.decoded(bundles, self._take)}

    def _take(self, numbers: Sequence[int]) -> _Block | str:
        try:
            data, edges = self._fetcher.take(numbers[0])
        except DataError as error:  # kept, or it would be downloaded to fail again for each of its rows
            return str(error)
        head = self._loader.kind.block_head(self._loader.place(numbers[0]).file)
        return _Block(memoryview(data), memoryview(edges).cast("q"), head)

    def _stand_in(self, number: int, damage: str) -> tuple[int, _Block]:
        """The first block of a later file, whose rows are given again so that this rank takes all its steps."""
        firsts, other = self._loader.firsts, number
        for _ in range(MOST_STAND_INS if self._skip_damaged else 0):
            other = int(firsts[np.searchsorted(firsts, other, side="right")]) % self._loader.count
            if isinstance(block := self._blocks([other])[other], _Block):
                if number not in self._reported:
                    self._reported.add(number)
                    count, name = self._loader.index.counts[number], self._loader.place(other).file.name
                    logger.warning("%s Samples of %s take the place of %d of its own.", damage, name, count)
                return other, block
        raise DataError(damage)
