"""`.pack(length)`: token sequences packed into rows of one length.

Packing is three steps, of which only the first and the last touch a token:

1. The workers check each sequence and make arrays of it. Many sequences arrive as one `Ragged` column, and those of a
   table never are anything else.
2. A stream node decides from the lengths alone which stretches of those arrays make each row: `StreamPack` in order,
   or `StreamPackWindows` by best fit. It gives `PackedRows`, a column whose rows have yet to be built.
3. A later `.batch` has the collator build them, with one copy into the batch.
"""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Columnar, Integers, Ragged, Struct, as_ragged, paired, unpaired
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.memory import Allocate
from feedline.data.stacking import Mismatch, common_dtype, exact_array, exact_pad
from feedline.errors import StructureError
from feedline.ops.base import Context, Demand, Node, Operator, as_indexed
from feedline.ops.map import ColumnMapNode
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.context import Item
from feedline.tasks.streams import Chunks, Runner, StreamNode, UnaryStream

Sequences = dict[str, NDArray[Any]]  # equally long, by name

_ADDED = ("segment_ids", "positions")
_PACKED_TOGETHER = 64  # sequences in one task. Tasks are seeded by their bounds, so this may not change.
_INT32 = np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Pack(Operator):
    length: int
    pad: object  # one value, or one for each name
    split_all: bool  # a sequence is split wherever a row ends
    window: int | None = None  # how many sequences at a time may change their order

    def demand(self, downstream: Demand) -> Demand:
        return Demand(_PACKED_TOGETHER, unbatches=downstream.unbatches)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        checked = ColumnMapNode(as_indexed(inputs[0]), context.name, as_sequences, _column_as_sequences)
        sequences, layout = context.stream(checked), _Layout(self.length, self.pad)
        is_batched = context.demand.group > 1
        if self.window is None:
            return StreamPack(sequences, layout, is_batched, self.split_all)
        return StreamPackWindows(sequences, layout, is_batched, self.window)

    def key_values(self) -> list[object]:
        return [self.length, self.pad, self.split_all]  # its name has the window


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


def _column_as_sequences(column: Column) -> Struct | None:
    """`as_sequences` for all rows at once: a dict of `Ragged` numbers. None if the rows need a closer look."""
    if type(column) is not Struct:
        column = Struct([column], ["tokens"])
    if type(column.container(column.fields)) is not dict or set(column.names) & set(_ADDED):
        return None
    fields: list[Any] = list(map(as_ragged, column.fields))
    for field in fields:
        if type(field) is not Ragged or type(field.values) is not np.ndarray:
            return None
        if field.values.ndim != 1 or field.values.dtype.kind not in "biuf":
            return None
        if field is not fields[0] and not np.array_equal(field.sizes, fields[0].sizes):
            return None
    return Struct(fields, column.keys)


class _Layout(NamedTuple):
    length: int  # of a row
    pad: Any


class _Row:
    """Which stretches of which arrays make a row."""

    __slots__ = ("failures", "samples", "sizes", "stretches")

    def __init__(self) -> None:
        self.samples: list[Any] = []  # the name of each segment's sample
        self.sizes: list[int] = []  # and its length
        self.stretches: list[Any] = []  # each is [arrays, start, stop], for one segment or several neighbours
        self.failures: list[Failure] = []  # of the samples that would have been in it

    def add(self, sample: Any, arrays: Sequences, start: int, size: int) -> None:
        self.samples.append(sample)
        self.sizes.append(size)
        if self.stretches and (last := self.stretches[-1])[2] == start and last[0] is arrays:
            last[2] += size
        else:
            self.stretches.append([arrays, start, start + size])

    def pieces(self, name: str) -> list[NDArray[Any]]:
        return [arrays[name][start:stop] for arrays, start, stop in self.stretches]

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """It travels without the tokens of other rows."""
        stretches = [
            [{name: array[start:stop] for name, array in arrays.items()}, 0, stop - start]
            for arrays, start, stop in self.stretches
        ]
        return None, {"sizes": self.sizes, "stretches": stretches}


class PackedRows(Columnar):
    """Rows that are planned, and are built when they are collated or looked at."""

    def __init__(self, rows: list[_Row], layout: _Layout) -> None:
        self._rows, self._layout = rows, layout

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return (_build([row], self._layout, np.empty, (self._layout.length,)) for row in self._rows)

    @property
    def nbytes(self) -> int:
        if not self._rows:
            return 0
        token_bytes = sum(array.itemsize for array in self._rows[0].stretches[0][0].values())
        return int(token_bytes * self._layout.length * len(self))

    def slice(self, start: int, stop: int) -> "PackedRows":
        return PackedRows(self._rows[start:stop], self._layout)

    def take(self, rows: Integers) -> Column:
        return [self[row] for row in rows.tolist()]

    def concat(self, parts: Sequence["PackedRows"]) -> "PackedRows | None":
        if any(part._layout is not self._layout for part in parts):
            return None
        return PackedRows([row for part in parts for row in part._rows], self._layout)

    def built(self, allocate: Allocate) -> Column:
        sources = {id(arrays): arrays for row in self._rows for arrays, _, _ in row.stretches}.values()
        if len({tuple((name, array.dtype) for name, array in arrays.items()) for arrays in sources}) > 1:
            return list(self)  # each row has a dtype of its own, which the batch then promotes
        fields = _build(self._rows, self._layout, allocate, (len(self), self._layout.length))
        return Struct(fields.values(), list(fields))


def _build(rows: list[_Row], layout: _Layout, allocate: Allocate, shape: tuple[int, ...]) -> Sequences:
    """Each field of these rows as one array of this shape."""
    rooms = [layout.length - sum(row.sizes) for row in rows]
    built = {}
    for name in rows[0].stretches[0][0]:
        pieces = [row.pieces(name) for row in rows]
        dtype = _dtype_of(pieces[0], name)
        if any(rooms):
            pad = layout.pad.get(name, 0) if isinstance(layout.pad, Mapping) else layout.pad
            padding = np.full(max(rooms), exact_pad(pad, dtype, name))
            for own, room in zip(pieces, rooms):
                own.append(padding[:room])
        built[name] = _joined(itertools.chain.from_iterable(pieces), allocate(shape, dtype))
    # Each segment is a slice of one of a few constant arrays. Padding is a last segment, of zeros.
    ids: list[int] = []
    sizes: list[int] = []
    positions: list[NDArray[Any]] = []
    counting, zeros = _counting(layout.length)
    for row, room in zip(rows, rooms):
        ids += [*range(1, len(row.sizes) + 1), 0]
        sizes += [*row.sizes, room]
        positions += [counting[:size] for size in row.sizes]
        positions.append(zeros[:room])
    built["segment_ids"] = _joined([np.array(ids, _INT32).repeat(sizes)], allocate(shape, _INT32))
    built["positions"] = _joined(positions, allocate(shape, _INT32))
    return built


@functools.lru_cache(maxsize=4)
def _counting(length: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return np.arange(length, dtype=np.int32), np.zeros(length, np.int32)


def _joined(pieces: Iterable[NDArray[Any]], array: NDArray[Any]) -> NDArray[Any]:
    np.concatenate(list(pieces), out=array.reshape(-1), casting="unsafe")  # `common_dtype` has looked at the values
    return array


def _dtype_of(pieces: list[NDArray[Any]], name: str) -> np.dtype[Any]:
    try:
        return common_dtype(pieces, name)
    except Mismatch as mismatch:
        raise StructureError(
            f"a packed row has {mismatch.found} at {name!r}, beside {mismatch.expected}. Give them one dtype."
        ) from None


# A sample's name; the arrays that hold its sequence, or None; where it lies in them; and its failures.
_Sequence = tuple[Any, Sequences | None, int, int, Sequence[Failure]]


class _Packer(UnaryStream):
    """What the two ways of packing share: how sequences come in, and how rows go out."""

    def __init__(self, child: StreamNode, layout: _Layout, is_batched: bool) -> None:
        super().__init__(child, None)
        self.layout, self.is_batched = layout, is_batched

    def sequences(self, chunks: Chunks, runner: Runner) -> Iterator[list[_Sequence]]:
        """Those of each chunk. They all have the same names."""
        names = None
        for chunk in chunks:
            sequences = _sequences_in(chunk)
            for row, (sample, arrays, _, _, _) in enumerate(sequences):
                if arrays is not None:
                    names = names or arrays.keys()
                    if arrays.keys() != names:
                        yield sequences[:row]
                        raise StructureError(f"sample {sample!r} has keys {list(arrays)}, the first had {list(names)}")
                if type(chunk) is Struct:  # its rows are all alike
                    break
            if sequences and not self.finite:
                has_any = any(size or failures for _, _, _, size, failures in sequences)
                runner.note_output(f"pack({self.layout.length})", has_any)
            yield sequences

    def items(self, rows: list[_Row]) -> Sequence[Item]:
        names = [row.samples for row in rows]
        if self.is_batched and rows and not any(row.failures for row in rows):
            return paired(names, PackedRows(rows, self.layout))
        values = [PackedRows([row], self.layout)[0] if row.sizes else NOTHING for row in rows]
        return paired(names, [Failed(v, row.failures) if row.failures else v for v, row in zip(values, rows)])


def _sequences_in(chunk: Sequence[Item]) -> list[_Sequence]:
    samples, column = unpaired(chunk)
    ragged = _column_as_sequences(column) if type(column) is Struct else None
    if ragged is not None:
        fields: list[Any] = ragged.fields
        flat = {name: field.flat for name, field in zip(ragged.names, fields)}
        starts, sizes = (fields[0].offsets - fields[0].offsets[0]).tolist(), fields[0].sizes.tolist()
        return list(zip(samples, itertools.repeat(flat), starts, sizes, itertools.repeat(())))
    sequences: list[_Sequence] = []
    for sample, arrays in zip(samples, column):
        failures = ()
        if type(arrays) is Failed:
            arrays, failures = arrays.value, arrays.failures
        if arrays is NOTHING:
            sequences.append((sample, None, 0, 0, failures))
        else:
            sequences.append((sample, arrays, 0, len(next(iter(arrays.values()))), failures))
    return sequences


class StreamPack(_Packer):
    """Keeps the order. With `split_all` every row but the last is full; otherwise only overlong sequences are split.

    A resume point is the sequence, and the token in it, with which a row begins.
    """

    def __init__(self, child: StreamNode, layout: _Layout, is_batched: bool, split_all: bool) -> None:
        super().__init__(child, layout, is_batched)
        self.split_all = split_all

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        length, made = self.layout.length, at.start
        position, offset = at.mark or (0, 0)
        row, room = _Row(), length
        for sequences in self.sequences(chunks, runner):
            rows: list[_Row] = []
            for sample, arrays, start, size, failures in sequences:
                position += 1
                row.failures += failures
                if arrays is None:
                    if len(row.failures) >= length:  # or an endless run of failures would never surface
                        rows.append(row)
                        row, room = _Row(), length
                    continue
                if room < size <= length and not self.split_all:
                    rows.append(row)
                    row, room = _Row(), length
                done, offset = offset, 0
                while done < size:
                    if room == length and not (row.failures or failures):
                        runner.resume_log.record(self, key, made + len(rows), position - 1, done)
                    part = min(room, size - done)
                    row.add(sample, arrays, start + done, part)
                    done += part
                    room -= part
                    if not room:
                        rows.append(row)
                        row, room = _Row(), length
            made += len(rows)
            yield self.items(rows)
        if row.sizes or row.failures:
            yield self.items([row])


class StreamPackWindows(_Packer):
    """Packs `window` sequences at a time, each window by itself. A resume point is where a window begins."""

    def __init__(self, child: StreamNode, layout: _Layout, is_batched: bool, window: int) -> None:
        super().__init__(child, layout, is_batched)
        self.window = window

    def transform(self, chunks: Chunks, runner: Runner, key: int, at: Bookmark) -> Chunks:
        [position], made = at.mark or [0], at.start
        held: list[_Sequence] = []
        for sequences in self.sequences(chunks, runner):
            held += sequences
            rows: list[_Row] = []
            while len(held) >= self.window:
                rows += _best_fit(held[: self.window], self.layout.length)
                del held[: self.window]
                position += self.window
                runner.resume_log.record(self, key, made + len(rows), position)
            made += len(rows)
            yield self.items(rows)
        yield self.items(_best_fit(held, self.layout.length))


def _best_fit(sequences: list[_Sequence], length: int) -> list[_Row]:
    """From the longest down, each goes into the fullest row that has room for it. An overlong one is cut first."""
    segments = []
    for place, (sample, arrays, start, size, _) in enumerate(sequences):
        for done in range(0, size, length):
            segments.append((min(length, size - done), place, sample, arrays, start + done))
    segments.sort(key=operator.itemgetter(0), reverse=True)
    placed: list[tuple[int, _Row]] = []  # each row with the place of its longest segment
    rooms: list[int] = []  # rising, of the rows that have any
    open_rows: list[_Row] = []  # in the same order
    for size, place, sample, arrays, start in segments:
        index = bisect.bisect_left(rooms, size)
        if index < len(rooms):
            row, room = open_rows.pop(index), rooms.pop(index) - size
        else:
            row, room = _Row(), length - size
            placed.append((place, row))
        assert arrays is not None
        row.add(sample, arrays, start, size)
        if room:
            index = bisect.bisect_right(rooms, room)
            rooms.insert(index, room)
            open_rows.insert(index, row)
    # In the order in which they were made, a model would see all the long sequences first.
    rows = [row for _, row in sorted(placed, key=operator.itemgetter(0))]
    if failures := [failure for sequence in sequences for failure in sequence[4]]:
        rows = rows or [_Row()]
        rows[0].failures = failures
    return rows
