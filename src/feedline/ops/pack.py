"""`.pack(length)`: token sequences packed into rows of one length.

A map in the workers checks each sequence and makes arrays of it. A stream node then fills the rows, in order.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.stacking import Mismatch, common_dtype, exact_array, exact_pad
from feedline.errors import StructureError
from feedline.ops.base import Context, Demand, Node, Operator, as_indexed
from feedline.ops.map import MapNode
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.context import Item
from feedline.tasks.streams import Chunks, Runner, StreamNode, UnaryStream

Sequences = dict[str, NDArray[Any]]
_ADDED = ("segment_ids", "positions")
_PACKED_TOGETHER = 64  # sequences in one task


@dataclass(frozen=True, eq=False)
class Pack(Operator):
    length: int
    pad: object  # one value, or one for each name
    split_all: bool  # a sequence is split wherever a row ends

    def demand(self, downstream: Demand) -> Demand:
        return Demand(_PACKED_TOGETHER, unbatches=downstream.unbatches)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        checked = MapNode(as_indexed(inputs[0]), context.name, as_sequences, runs_user_code=False)
        return StreamPack(context.stream(checked), self.length, self.pad, self.split_all)


def as_sequences(element: Any) -> Sequences:
    """Checks an element in its worker, where an error can name it."""
    if type(element) is np.ndarray and element.ndim == 1 and element.dtype.kind in "biuf":
        return {"tokens": element}
    named = element if isinstance(element, Mapping) else {"tokens": element}
    sequences = {name: exact_array(sequence) for name, sequence in named.items()}
    shapes = {array.shape for array in sequences.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1 or any(a.dtype.kind not in "biuf" for a in sequences.values()):
        found = {name: f"{array.dtype} of shape {array.shape}" for name, array in sequences.items()}
        raise StructureError(f"pack takes a sequence of numbers, or a dict of equally long ones, but got {found}")
    if clash := sequences.keys() & _ADDED:
        raise StructureError(f"pack adds {sorted(clash)} itself: remove or rename yours")
    return sequences


class StreamPack(UnaryStream):
    """Keeps the order. With `split_all` every row but the last is full; otherwise only overlong sequences are split.

    A resume point is the sequence, and the token in it, with which a row begins.
    """

    def __init__(self, child: StreamNode, length: int, pad: Any, split_all: bool) -> None:
        super().__init__(child, None)
        self.row_length, self.pad, self.split_all = length, pad, split_all

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        row, names, made = _Row(self.row_length), None, at.start
        padding = _Padding(self.row_length, self.pad)
        position, offset = at.mark or (0, 0)
        failures: list[Failure] = []

        def close_row() -> Iterator[Item]:
            nonlocal row, failures, made
            if row.sizes or failures:
                made += 1
                samples, packed = row.finish(padding) if row.sizes else ([], NOTHING)
                yield samples, Failed(packed, failures) if failures else packed
            row, failures = _Row(self.row_length), []

        for chunk in chunks:
            rows: list[Item] = []
            room = row.room
            for sample, sequences in chunk:
                position += 1
                if is_failed := type(sequences) is Failed:
                    failures += sequences.failures
                    if (sequences := sequences.value) is NOTHING:
                        if len(failures) >= self.row_length:  # or an endless run of failures would never surface
                            rows += close_row()
                        continue
                names = names or sequences.keys()
                if sequences.keys() != names:
                    yield rows
                    raise StructureError(f"sample {sample!r} has keys {list(sequences)}, the first had {list(names)}")
                start, stop, offset = offset, len(next(iter(sequences.values()))), 0
                if row.room < stop <= self.row_length and not self.split_all:
                    rows += close_row()
                while start < stop:
                    if not (row.sizes or failures or is_failed):
                        runner.resume_log.record(self, key, made, position - 1, start)
                    size = min(row.room, stop - start)
                    piece = sequences if size == stop else {n: a[start : start + size] for n, a in sequences.items()}
                    row.add(sample, piece, size)
                    start += size
                    if not row.room:
                        rows += close_row()
            if chunk and not self.finite:
                runner.note_output(f"pack({self.row_length})", bool(rows) or room != row.room)
            yield rows
        yield list(close_row())


class _Row:
    """A row that is being filled."""

    def __init__(self, length: int) -> None:
        self.room = length
        self.samples: list[Any] = []
        self.pieces: list[Sequences] = []
        self.sizes: list[int] = []

    def add(self, sample: Any, piece: Sequences, size: int) -> None:
        self.samples.append(sample)
        self.pieces.append(piece)
        self.sizes.append(size)
        self.room -= size

    def finish(self, padding: "_Padding") -> Item:
        row = {name: padding.join([piece[name] for piece in self.pieces], self.room, name) for name in self.pieces[0]}
        row["segment_ids"] = np.array([*range(1, len(self.sizes) + 1), 0], np.int32).repeat([*self.sizes, self.room])
        row["positions"] = np.concatenate([*map(padding.nodes, self.sizes), np.zeros(self.room, np.int32)])
        return self.samples, row


class _Padding:
    """What every row takes slices of."""

    def __init__(self, length: int, pad: Any) -> None:
        nodes = np.arange(length, dtype=np.int32)
        self.nodes = functools.lru_cache(4096)(lambda size: nodes[:size])
        self._length, self._pad = length, pad
        self._fills: dict[tuple[str, Any], NDArray[Any]] = {}

    def join(self, pieces: list[NDArray[Any]], room: int, name: str) -> NDArray[Any]:
        try:
            dtype = common_dtype(pieces, name)
        except Mismatch as mismatch:
            raise StructureError(
                f"a packed row has {mismatch.found} at {name!r}, beside {mismatch.expected}. Give them one dtype."
            ) from None
        if room:
            if (name, dtype) not in self._fills:
                pad = self._pad.get(name, 0) if isinstance(self._pad, Mapping) else self._pad
                self._fills[name, dtype] = np.full(self._length, exact_pad(pad, dtype, name))
            pieces.append(self._fills[name, dtype][:room])
        return np.concatenate(pieces, dtype=dtype, casting="unsafe")
