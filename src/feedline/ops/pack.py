"""`.pack(length)`: token sequences packed into rows of one length.

Packing is three steps:

1. The workers check each sequence and make arrays of it. Many sequences arrive as one `Ragged` column, and those of a
   table never are anything else.
2. A sequential node decides from the lengths alone which segments make each row: `SequentialPack` in order, or
   `SequentialPackWindows` by best fit. It gives `PackedRows` (`data/packing.py`), whose rows have yet to be built.
3. A later `.batch` has the collator build them, with one copy into the batch.
"""

import bisect
import contextlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import (
    Column,
    Integers,
    Ragged,
    Struct,
    as_ragged,
    lengths,
    offsets_of,
    paired,
    take,
    unpaired,
)
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.packing import ADDED, NO_SEGMENTS, TOKEN_BYTES, PackedRows, RowShape, Segments, stacked
from feedline.data.stacking import FOR_NULLS, exact_array
from feedline.errors import StructureError
from feedline.ops.base import Context, Demand, Node, Operator, as_indexed
from feedline.ops.map import ColumnMapNode
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.context import Item
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, UnarySequential

_PACKED_TOGETHER = 64  # sequences in one task. Tasks are seeded by their bounds, so this may not change.


@dataclass(frozen=True, eq=False)
class Pack(Operator):
    length: int
    pad: object  # one value, or one for each name
    split_all: bool  # a sequence is split wherever a row ends
    window: int | None = None  # how many sequences at a time may change their order

    def demand(self, downstream: Demand) -> Demand:
        return Demand(_PACKED_TOGETHER, unbatches=downstream.unbatches, stacked=True)

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        checked = ColumnMapNode(as_indexed(inputs[0]), context.name, as_sequences, _column_as_sequences)
        packer = SequentialPack if self.window is None else SequentialPackWindows
        return packer(context.sequential(checked), self, context.demand.group > 1, bool(checked.child.row_bytes))

    def key_values(self) -> list[object]:
        return [self.length, self.pad, self.split_all]  # its name has the window


def as_sequences(element: Any) -> dict[str, NDArray[Any]]:
    """Checks an element in its worker, where an error can name it."""
    if type(element) is np.ndarray and element.ndim == 1 and element.dtype.kind in "biuf":
        return {"tokens": element}
    if type(element) is list and element and type(element[0]) is int:  # as a tokenizer gives them
        with contextlib.suppress(struct.error, TypeError):  # it takes only integers, in a third of NumPy's time
            return {"tokens": np.frombuffer(struct.Struct(f"{len(element)}q").pack(*element), np.int64)}
    named = element if isinstance(element, Mapping) else {"tokens": element}
    sequences = {name: exact_array(sequence) for name, sequence in named.items()}
    shapes = {array.shape for array in sequences.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1 or any(a.dtype.kind not in "biuf" for a in sequences.values()):
        for name, array in sequences.items():
            if array.dtype.hasobject and any(value is None for value in array.flat):
                raise StructureError(f"pack takes numbers, but {name!r} is or holds None. {FOR_NULLS}")
        found = {name: f"{array.dtype} of shape {array.shape}" for name, array in sequences.items()}
        raise StructureError(f"pack takes a sequence of numbers, or a dict of equally long ones, but got {found}")
    if clash := sequences.keys() & ADDED:
        raise StructureError(f"pack adds {sorted(clash)} itself: remove or rename yours")
    return sequences


def _column_as_sequences(column: Column) -> Struct | None:
    """`as_sequences` for all rows at once: a dict of `Ragged` numbers. None if the rows need a closer look."""
    if type(column) is not Struct:
        column = Struct([column], ["tokens"])
    if type(column.container(column.fields)) is not dict or set(column.names) & set(ADDED):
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


class _Fault(NamedTuple):
    """A sample that has failed."""

    place: int  # in the input
    failures: list[Failure]
    is_lost: bool  # it has no sequence


class _Backlog:
    """The sequences that have come in and are in no row yet. They all have the same names.

    Args:
        place: The position in the input of the first to come.
    """

    def __init__(self, place: int) -> None:
        self.place = place  # of the next
        self.faults: list[_Fault] = []
        self.tokens = 0
        self._parts: list[Segments] = []
        self._names: list[str] = []

    def add(self, chunk: Sequence[Item]) -> None:
        """If it raises, it has taken in those before the one at fault."""
        samples, column = unpaired(chunk)
        columns: Any = _column_as_sequences(column) if type(column) is Struct else None
        if columns is None or columns.names != (self._names or columns.names):
            self._add_singly(samples, column)
            return
        self._names, sizes = columns.names, columns.fields[0].sizes
        rows = np.flatnonzero(sizes)
        if len(rows) < len(sizes):  # an empty sequence is no segment
            samples, sizes, columns = take(samples, rows), sizes[rows], columns.take(rows)
        self._append(Segments(samples, self.place + rows, np.zeros_like(rows), sizes, columns))
        self.place += len(chunk)

    def _add_singly(self, samples: Sequence[Any], column: Column) -> None:
        kept = []
        try:
            for sample, named in zip(samples, column):
                if type(named) is Failed:
                    self.faults.append(_Fault(self.place, named.failures, named.value is NOTHING))
                    named = named.value
                if named is not NOTHING:
                    self._names = self._names or list(named)
                    if named.keys() != set(self._names):
                        raise StructureError(f"sample {sample!r} has keys {list(named)}, the first had {self._names}")
                    if len(named[self._names[0]]):
                        kept.append((sample, self.place, *map(named.get, self._names)))
                self.place += 1
        finally:
            if kept:
                names, places, *fields = map(list, zip(*kept))
                starts, tokens = np.zeros(len(kept), np.int64), stacked(Struct(fields, self._names))
                self._append(Segments(names, np.array(places, np.int64), starts, lengths(fields[0]), tokens))

    def _append(self, segments: Segments) -> None:
        self._parts.append(segments)
        self.tokens += int(segments.sizes.sum())

    def segments(self) -> Segments:
        return Segments.joined(self._parts)

    def keep_only(self, rest: Segments, faults: list[_Fault]) -> None:
        self._parts, self.tokens, self.faults = [], 0, faults
        if len(rest.sizes):  # a list would turn all that is joined to it into a list
            self._append(rest._replace(tokens=stacked(rest.tokens)))


class _Packer(UnarySequential):
    """What the two ways of packing share: how sequences come in, and how rows go out.

    Args:
        child: The checked sequences.
        options: Those of `.pack`.
        is_batched: Rows are wanted several at a time, so building them can wait.
        is_of_table: They come as quickly as a table's rows.
    """

    def __init__(self, child: SequentialNode, options: Pack, is_batched: bool, is_of_table: bool) -> None:
        super().__init__(child, None)
        self.options, self.is_batched = options, is_batched
        self.shape = RowShape(options.length, options.pad)
        if is_of_table:
            self.row_bytes = TOKEN_BYTES * options.length

    def fill(self, backlog: _Backlog, chunks: Chunks, runner: Runner) -> Iterator[bool]:
        """Adds one chunk at each step, and says whether the sequences have ended."""
        for chunk in chunks:
            before = backlog.tokens, len(backlog.faults)
            try:
                if chunk:
                    backlog.add(chunk)
            except StructureError:
                yield False  # the rows before it come first
                raise
            if chunk and not self.finite:
                runner.note_output(f"pack({self.shape.length})", before != (backlog.tokens, len(backlog.faults)))
            yield False
        yield True

    def items(self, segments: Segments, offsets: Integers, failures: dict[int, list[Failure]]) -> Sequence[Item]:
        """A row for the segments from each offset to the next. `failures` are by row."""
        names = Ragged(list(segments.samples), offsets)
        rows = PackedRows([Ragged(segments.tokens, offsets)], self.shape)
        if self.is_batched and not failures:
            return paired(names, rows)
        values = list(rows)
        for row, own in failures.items():
            values[row] = Failed(values[row], own)
        return paired(names, values)


class SequentialPack(_Packer):
    """Keeps the order. With `split_all` every row but the last is full; otherwise only overlong sequences are split.

    A failure goes with the row that is open when its sample comes. A resume point is the sequence, and the token in it,
    with which a row begins. There is none where a resume would lose a failure, or give one again.
    """

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        length, made = self.shape.length, at.start
        place, unwanted = at.point or (0, 0)
        backlog, last_failed = _Backlog(place), -1
        for has_ended in self.fill(backlog, chunks, runner):
            if unwanted and backlog.tokens:  # earlier rows have the start of the first sequence
                segments, [first] = backlog.segments().cut([min(unwanted, backlog.tokens)])
                backlog.keep_only(segments.between(first), backlog.faults)
                unwanted = 0
            if not (has_ended or backlog.tokens >= length or backlog.faults):
                yield []
                continue
            segments, faults = backlog.segments(), backlog.faults
            cuts, faults_by_row = self._plan(segments, faults, has_ended)
            segments, offsets = segments.cut(cuts)
            firsts = offsets[:-1][offsets[:-1] < len(segments.sizes)]
            for row, point in enumerate(zip(segments.places[firsts].tolist(), segments.starts[firsts].tolist())):
                own = faults_by_row.get(row)
                if point[0] != last_failed and not (own and own[0].place <= point[0]):
                    runner.resume_log.record(self, seed, made + row, *point)
                if own:
                    last_failed = own[-1].place
            made += len(cuts) - 1
            backlog.keep_only(segments.between(offsets[-1]), faults[sum(map(len, faults_by_row.values())) :])
            yield self.items(segments, offsets, {row: _failures(own) for row, own in faults_by_row.items()})

    def _plan(
        self, segments: Segments, faults: list[_Fault], has_ended: bool
    ) -> tuple[list[int], dict[int, list[_Fault]]]:
        """The offsets, in tokens, between the rows that can be closed. And by row, the faults that go with it."""
        length, split_all = self.shape.length, self.options.split_all
        edges = offsets_of(segments.sizes).tolist()
        ends = (segments.starts + segments.sizes).tolist()  # where each ends in its sequence
        fault_offsets = [edges[segments.places.searchsorted(fault.place)] for fault in faults]
        cuts, by_row, taken = [0], dict[int, list[_Fault]](), 0
        while (start := cuts[-1]) < edges[-1] or taken < len(faults):
            stop, is_closed = start + length, True
            if stop >= edges[-1]:
                stop, is_closed = edges[-1], has_ended or stop == edges[-1]
            elif not split_all and ends[last := bisect.bisect_right(edges, stop) - 1] <= length:
                stop = edges[last]
            end, count = taken, 0
            while end < len(faults) and fault_offsets[end] <= min(stop, start + length - 1):
                end, count = end + 1, count + len(faults[end].failures)
                if count >= length and faults[end - 1].is_lost:  # or an endless run of them would never surface
                    stop, is_closed = fault_offsets[end - 1], True
                    break
            if not is_closed:
                break
            if end > taken:
                by_row[len(cuts) - 1], taken = faults[taken:end], end
            cuts.append(stop)
        return cuts, by_row


def _failures(faults: list[_Fault]) -> list[Failure]:
    return [failure for fault in faults for failure in fault.failures]


class SequentialPackWindows(_Packer):
    """Packs `window` sequences at a time, each window by itself. A resume point is where a window begins."""

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        [place], made, window = at.point or [0], at.start, self.options.window or 1
        backlog = _Backlog(place)
        for has_ended in self.fill(backlog, chunks, runner):
            if not has_ended and backlog.place < place + window:
                yield []
                continue
            rest, faults = backlog.segments(), backlog.faults
            while backlog.place >= place + (1 if has_ended else window):
                place += window
                count, own = rest.places.searchsorted(place), [fault for fault in faults if fault.place < place]
                rows = self._rows(rest.between(0, count), _failures(own))
                rest, faults, made = rest.between(count), faults[len(own) :], made + len(rows)
                if place <= backlog.place:
                    runner.resume_log.record(self, seed, made, place)
                yield rows
            backlog.keep_only(rest, faults)

    def _rows(self, segments: Segments, failures: list[Failure]) -> Sequence[Item]:
        """Those of one window. An overlong sequence is cut first, and the failures go with the first row."""
        if not len(segments.sizes):
            return self.items(NO_SEGMENTS, np.zeros(2, np.int64), {0: failures}) if failures else []
        length, edges = self.shape.length, offsets_of(segments.sizes)
        overlong = np.flatnonzero(segments.sizes > length)
        segments, _ = segments.cut([cut for each in overlong for cut in range(edges[each], edges[each + 1], length)])
        rows = _best_fit(segments.sizes.tolist(), length)
        order = np.array([segment for row in rows for segment in row])
        return self.items(segments.taken(order), offsets_of(list(map(len, rows))), {0: failures} if failures else {})


def _best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The segments of each row. From the longest down, each goes into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # rising, of the rows that have any
    open_rows: list[list[int]] = []  # in the same order
    for segment in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        index = bisect.bisect_left(rooms, sizes[segment])
        if index < len(rooms):
            row, room = open_rows.pop(index), rooms.pop(index) - sizes[segment]
        else:
            row, room = [], length - sizes[segment]
            rows.append(row)
        row.append(segment)
        if room:
            index = bisect.bisect_right(rooms, room)
            rooms.insert(index, room)
            open_rows.insert(index, row)
    return sorted(rows)  # in the order in which they were made, a model would see all the long sequences first
