"""Records that are read by their position, from where a scan of the files has found them."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.pipeline.permutation import Positions
from feedline.sources.files import File, RemoteFile, any_remote, each
from feedline.sources.framing import Format
from feedline.sources.rows import Decoded, FileTable, reordered, rising, runs
from feedline.sources.windows import Malformed, Seeking

_STRIDE = 32  # records from one stored offset to the next
_LARGE = 4096  # from this mean size on, a record is worth a read of its own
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

    def __getitem__(self, rows: Positions) -> Positions:
        strides, places = np.divmod(rows, _STRIDE)
        earlier = self.sizes.reshape(-1, _STRIDE)[strides] * (np.arange(_STRIDE) < places[:, None])
        offsets: Positions = self._starts[strides] + earlier.sum(axis=1, dtype=np.int64)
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
        self._firsts = np.cumsum([0, *map(len, sizes)], dtype=np.int64)
        if not len(self):
            raise DataError(f"there are no records in {files[0].name}{' or the other files' * (len(files) > 1)}")
        self._offsets, self._remote = Offsets(sizes), any_remote(files)
        laid_out = self._offsets[self._firsts]
        self._shifts = np.array(self._starts, np.int64) - laid_out[:-1]
        self._large = bool(laid_out[-1] >= _LARGE * len(self)) and not self._remote
        # With no function of the user's either, this keeps the work on threads.
        self.runs_user_code = not (self._large and kind.mostly_copies)

    def _scan_of(self, number: int) -> Scan:
        sizes = self._offsets.sizes[self._firsts[number] : self._firsts[number + 1]]
        return Scan(self._starts[number], self._heads[number], sizes)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def decode(self, rows: Positions) -> Decoded:
        rows, back = rising(rows)
        numbers = np.searchsorted(self._firsts, rows, side="right") - 1
        starts = self._offsets[rows] + self._shifts[numbers]
        records = self._read(numbers, starts.tolist(), self._offsets.sizes[rows].tolist())
        heads = list(map(self._heads.__getitem__, reordered(numbers, back).tolist()))
        try:
            return self.kind.decode(reordered(records, back), heads)
        except Malformed as cause:
            if len(rows) > 1:  # they will be read singly, to find which is at fault
                raise
            number = int(numbers[0])
            record = int(rows[0] - self._firsts[number])
            raise self.kind.error(self.files[number], record, int(starts[0]), cause) from cause.__cause__

    def _read(self, numbers: Positions, starts: list[int], sizes: list[int]) -> list[bytes]:
        def read_file(run: tuple[int, int, int]) -> list[bytes]:
            file, part = self.files[run[0]], slice(*run[1:])
            return _read_ranges(file, starts[part], sizes[part], may_join=not self._large)

        return [record for records in each(read_file, runs(numbers), self._remote) for record in records]


def _read_ranges(file: File, starts: list[int], sizes: list[int], may_join: bool) -> list[bytes]:
    """Ranges in rising order, with one read if that is cheaper than a read for each."""
    first, span = starts[0], starts[-1] + sizes[-1] - starts[0]
    spare = 64 << 10 if isinstance(file, RemoteFile) else 1 << 10  # bytes that cost as much as one more read
    if not may_join or span >= sum(sizes) + spare * (len(sizes) - 1) or span > _LONG_DOWNLOAD:
        return file.read(starts, sizes)
    [joined] = file.read([first], [span])
    return [joined[start - first : start - first + size] for start, size in zip(starts, sizes)]


def _warn_of_download(files: list[File]) -> None:
    size = sum(file.size or 0 for file in files if isinstance(file, RemoteFile))
    if size > _LONG_DOWNLOAD:
        logger.warning(
            "reading %.1f GB of remote files to find their records. With stream=True the pass begins at once.",
            size / 1e9,
        )
