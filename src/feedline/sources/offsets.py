"""Records that are read by their position, from where a scan of the files has found them."""

import bisect
import io
import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.order.blocks import find
from feedline.order.permutation import Positions
from feedline.sources.byte_views import Malformed, Seeking
from feedline.sources.files import File, RemoteFile, any_remote, each, nothing_in
from feedline.sources.framing import Format
from feedline.sources.rows import LARGE, Decoded, FileTable, Record, are_consecutive, reordered, rising, runs

_STRIDE = 32  # records from one stored offset to the next
_EARLIER = np.tri(_STRIDE, k=-1, dtype=np.int64)
_HELD_BYTES = 32 << 20  # of small records, each of which would cost a shuffled pass a system call
_LONG_DOWNLOAD = 1 << 30

logger = logging.getLogger("feedline")


class Scan(NamedTuple):
    start: int
    head: Any
    sizes: NDArray[Any]


def _scan(kind: Format, file: File) -> Scan:
    window = Seeking(file)
    start, head = kind.read_head(window, file)
    sizes = [_narrowed(np.diff(edges)) for edges in kind.edges(window, file, start, head)]
    return Scan(start, head, np.concatenate([np.empty(0, np.uint8), *sizes]))


def _narrowed(sizes: NDArray[Any]) -> NDArray[Any]:
    largest = int(sizes.max())
    return sizes.astype(np.min_scalar_type(largest) if largest < 1 << 32 else np.int64)


class Offsets:
    """Where records lie when laid end to end, in little more than a byte for each small one."""

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        padding = np.zeros(_STRIDE - sum(map(len, parts)) % _STRIDE, np.uint8)
        self.sizes = np.concatenate([*parts, padding])
        totals = self.sizes.reshape(-1, _STRIDE).sum(axis=1, dtype=np.int64)
        self._starts = totals.cumsum() - totals

    def rows_every(self, size: int) -> Positions:
        """A row soon after each multiple of `size` bytes."""
        return (np.flatnonzero(np.diff(self._starts // size)) + 1) * _STRIDE

    def __getitem__(self, rows: Positions) -> Positions:
        strides, places = np.divmod(rows, _STRIDE)
        earlier = np.einsum("ij,ij->i", self.sizes.reshape(-1, _STRIDE).take(strides, 0), _EARLIER.take(places, 0))
        offsets: Positions = self._starts[strides] + earlier
        return offsets


class Index(FileTable):
    def __init__(self, kind: Format, files: list[File], earlier: "Index | None") -> None:
        """Scans the files, but for those that are as `earlier` found them."""
        self.kind, self.files = kind, files
        known = {} if earlier is None else {file: earlier._scan_of(number) for number, file in enumerate(earlier.files)}
        unknown = [file for file in dict.fromkeys(files) if file not in known]
        _warn_of_download(unknown)
        known.update(zip(unknown, each(lambda file: _scan(kind, file), unknown, any_remote(unknown))))
        self._starts, self._heads, sizes = zip(*map(known.__getitem__, files))
        self._firsts = list(itertools.accumulate(map(len, sizes), initial=0))
        self.edges = np.array(self._firsts, np.int64)
        if not len(self):
            raise nothing_in(files, "records")
        self._offsets, self.is_remote = Offsets(sizes), any_remote(files)
        laid_out = self._offsets[self.edges]
        self._shifts = np.array(self._starts, np.int64) - laid_out[:-1]
        self._large = bool(laid_out[-1] >= LARGE * len(self)) and not self.is_remote
        # With no function of the user's either, this keeps the work on threads.
        self.runs_user_code = not (self._large and kind.mostly_copies)
        self.reads_together = not (self._large or kind.may_draw)
        is_small = laid_out[-1] <= _HELD_BYTES and not (self._large or self.is_remote)
        self._held = self._read_all(np.diff(laid_out).tolist()) if is_small else None

    def _read_all(self, sizes: list[int]) -> NDArray[np.uint8]:
        """In an array, which the workers share."""
        parts = [file.read([start], [size])[0] for file, start, size in zip(self.files, self._starts, sizes)]
        return np.frombuffer(b"".join(parts), np.uint8)

    def _scan_of(self, number: int) -> Scan:
        sizes = self._offsets.sizes[self._firsts[number] : self._firsts[number + 1]]
        return Scan(self._starts[number], self._heads[number], sizes)

    def __len__(self) -> int:
        return self._firsts[-1]

    def key_values(self) -> list[object]:
        return [self.kind, [(file.path, file.size, file.version) for file in self.files]]

    def stretches(self, size: int) -> tuple[Positions, Positions]:
        """The edges of runs of records that are about `size` bytes long and lie in one file, and their bytes."""
        edges = np.union1d(self.edges, np.minimum(self._offsets.rows_every(size), len(self)))
        return edges, np.diff(self._offsets[edges])

    def read_stretch(self, start: int, stop: int) -> tuple[bytes, Any]:
        """The bytes of these neighbouring records of one file, and its head."""
        number = bisect.bisect_right(self._firsts, start) - 1
        begin, end = (self._offsets[np.array([start, stop])] + self._shifts[number]).tolist()
        return self.files[number].read([begin], [end - begin])[0], self._heads[number]

    def decode(self, rows: Positions) -> Decoded:
        first, last = int(rows[0]), int(rows[-1])
        number = bisect.bisect_right(self._firsts, first) - 1
        if last >= self._firsts[number + 1] or not are_consecutive(rows):
            return self._decode_scattered(rows)
        file, sizes = self.files[number], self._offsets.sizes[first : last + 1].tolist()
        start = int(self._offsets[rows[:1]][0] + self._shifts[number])
        records = self._read_neighbours(file, start, sizes)
        try:
            return self.kind.decode(records, [self._heads[number]] * len(rows))
        except Malformed as cause:
            if len(rows) > 1:  # they will be read singly, to find which is at fault
                raise
            raise self.kind.error(file, first - self._firsts[number], start, cause) from cause.__cause__

    def _read_neighbours(self, file: File, start: int, sizes: list[int]) -> Sequence[Record]:
        """In one read, during which other threads can run: after each of many, this one would wait for them."""
        [joined] = file.read([start], [sum(sizes)])
        if not self._large:
            return list(map(io.BytesIO(joined).read, sizes))
        view, edges = memoryview(joined), itertools.accumulate(sizes, initial=0)
        return [view[begin:end] for begin, end in itertools.pairwise(edges)]

    def _decode_scattered(self, rows: Positions) -> Decoded:
        numbers: list[int] = find(self.edges, rows).tolist()
        if self._held is None:
            records = self._read_scattered(rows)
        else:
            for number in set(numbers):
                self.files[number].check_unchanged()
            held, starts = self._held.data, self._offsets[rows]
            spans = zip(starts.tolist(), (starts + self._offsets.sizes[rows]).tolist())
            records = [held[start:stop].tobytes() for start, stop in spans]
        return self.kind.decode(records, list(map(self._heads.__getitem__, numbers)))

    def _read_scattered(self, rows: Positions) -> list[bytes]:
        rows, back = rising(rows)
        numbers = find(self.edges, rows)
        starts, sizes = (self._offsets[rows] + self._shifts[numbers]).tolist(), self._offsets.sizes[rows].tolist()

        def read_file(run: tuple[int, int, int]) -> list[bytes]:
            number, begin, end = run
            return self.files[number].read(starts[begin:end], sizes[begin:end])

        return reordered(list(itertools.chain.from_iterable(each(read_file, runs(numbers), self.is_remote))), back)


def _warn_of_download(files: list[File]) -> None:
    size = sum(file.size or 0 for file in files if isinstance(file, RemoteFile))
    if size > _LONG_DOWNLOAD:
        logger.warning(
            "reading %.1f GB of remote files to find their records. With stream=True the pass begins at once.",
            size / 1e9,
        )
