"""`.pack(length)`: token sequences packed into rows of one length.

Packing is three steps, of which only the first and the last touch a token:

1. The workers check each sequence and make arrays of it. Many sequences arrive as one `Ragged` column, and those of a
   table never are anything else.
2. A sequential node decides from the lengths alone which stretches of those arrays make each row: `SequentialPack` in
order,
   or `SequentialPackWindows` by best fit. It gives `PackedRows`, a column whose rows have yet to be built.
3. A later `.batch` has the collator build them, with one copy into the batch.
"""

import bisect
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, Columnar, Integers, Ragged, Struct, as_ragged, concat, paired, unpaired
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.memory import Allocate
from feedline.data.stacking import Mismatch, common_dtype, exact_array, exact_pad
from feedline.errors import StructureError
from feedline.ops.base import Context, Demand, Node, Operator, as_indexed
from feedline.ops.map import ColumnMapNode
from feedline.tasks.bookmarks import Bookmark
from feedline.tasks.context import Item
from feedline.tasks.sequential import Chunks, Runner, SequentialNode, UnarySequential
from feedline.tasks.stages import Function

Sequences = dict[str, NDArray[Any]]  # equally long, by name

_ADDED = ("segment_ids", "positions")
_PACKED_TOGETHER = 64  # sequences in one task. Tasks are seeded by their bounds, so this may not change.
_MANY_ROWS = 16  # in one run, from which on they are planned together
_TOKEN_BYTES = 12  # about: the token, its segment and its position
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
        layout = _Layout(self.length, self.pad, context.demand.group > 1, bool(checked.child.row_bytes))
        sequences = context.sequential(checked)
        if self.window is None:
            return SequentialPack(sequences, layout, self.split_all)
        return SequentialPackWindows(sequences, layout, self.window)

    def key_values(self) -> list[object]:
        return [self.length, self.pad, self.split_all]  # its name has the window


def as_sequences(element: Any) -> Sequences:
    """Checks an element in its worker, where an error can name it."""
    if type(element) is np.ndarray and element.ndim == 1 and element.dtype.kind in "biuf":
        return {"tokens": element}
    if type(element) is list and (array := exact_array(element)).ndim == 1 and array.dtype.kind in "biuf":
        return {"tokens": array}  # as a tokenizer gives them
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
    is_batched: bool  # rows are wanted several at a time, so building them can wait
    is_of_table: bool


class _Run(NamedTuple):
    """Consecutive sequences that lie end to end in the same arrays: most often a whole chunk."""

    samples: Sequence[Any]  # the name of each
    arrays: Sequences | None  # None for one sample that has failed
    offsets: list[int]
    sizes: list[int]
    failures: Sequence[Failure] = ()


# Of one row: the length of each segment; and for each stretch of one or more segments its arrays, start and stop.
_Row = tuple[list[int], list[Sequences], list[int], list[int]]


class _Plan:
    """Rows that are being planned, of which the last is open.

    All rows share a few flat lists. With objects for each row, the garbage collector took a fifth of the time.
    """

    def __init__(self) -> None:
        self.failures: dict[int, list[Failure]] = {}  # by row: of the samples that would have been in it
        self._segments: tuple[list[Any], list[int]] = [], []  # the sample and the length of each
        self._stretches: tuple[list[Any], list[int], list[int]] = [], [], []
        self._segment_offsets, self._stretch_offsets = [0], [0]
        self.closed = 0  # rows

    def add(self, run: _Run, first: int, start: int, stop: int) -> None:
        """Gives the open row the run's tokens from `start`, which lies in sequence `first`, up to `stop`."""
        end = bisect.bisect_left(run.offsets, stop, first)
        own = run.sizes[first:end]
        own[0] -= start - run.offsets[first]
        own[-1] -= run.offsets[end] - stop
        (samples, sizes), (arrays, starts, stops) = self._segments, self._stretches
        samples += itertools.compress(run.samples[first:end], own)  # an empty sequence is no segment
        sizes += filter(None, own)
        arrays.append(run.arrays)
        starts.append(start)
        stops.append(stop)

    def add_rows(self, run: _Run, cuts: list[int]) -> None:
        """Adds and closes a row for the run's tokens from each cut to the next. The open row must be empty."""
        offsets = np.array(run.offsets)
        bounds = np.concatenate([cuts, offsets[(cuts[0] < offsets) & (offsets < cuts[-1])]])
        bounds.sort(kind="stable")  # which merges the two in one pass
        bounds = bounds[np.diff(bounds, prepend=-1) > 0]  # an empty sequence is no segment
        (samples, sizes), (arrays, starts, stops) = self._segments, self._stretches
        self._segment_offsets += (len(sizes) + bounds.searchsorted(cuts[1:])).tolist()
        self._stretch_offsets += range(len(starts) + 1, len(starts) + len(cuts))
        samples += map(run.samples.__getitem__, (offsets.searchsorted(bounds[:-1], "right") - 1).tolist())
        sizes += np.diff(bounds).tolist()
        arrays += [run.arrays] * (len(cuts) - 1)
        starts += cuts[:-1]
        stops += cuts[1:]
        self.closed += len(cuts) - 1

    def fail(self, failures: Sequence[Failure]) -> int:
        """Gives the open row these failures, and says how many it has."""
        if failures:
            self.failures.setdefault(self.closed, []).extend(failures)
        return len(self.failures.get(self.closed, ()))

    def close_row(self) -> None:
        self._segment_offsets.append(len(self._segments[0]))
        self._stretch_offsets.append(len(self._stretches[0]))
        self.closed += 1

    def take_closed(self, layout: _Layout) -> Sequence[Item]:
        """Takes the closed rows out, as the items of a chunk."""
        if not self.closed:
            return []
        names, sizes = (_cut_off(values, self._segment_offsets) for values in self._segments)
        stretches = [_cut_off(values, self._stretch_offsets) for values in self._stretches]
        rows, failures = PackedRows(Struct([sizes, *stretches]), layout), self.failures
        self.failures = {0: failures.pop(self.closed)} if self.closed in failures else {}
        self._segment_offsets, self._stretch_offsets, self.closed = [0], [0], 0
        if layout.is_batched and not failures:
            return paired(names, rows)
        values = list(rows)
        for row, own in failures.items():
            values[row] = Failed(values[row], own)
        return paired(names, values)


def _cut_off(values: list[Any], offsets: list[int]) -> Ragged:
    rows = Ragged(values[: offsets[-1]], np.array(offsets))
    del values[: offsets[-1]]
    return rows


class PackedRows(Columnar):
    """Rows that are planned, and are built when they are collated or looked at. `plans` is a column of `_Row`."""

    def __init__(self, plans: Sequence[_Row], layout: _Layout) -> None:
        self._plans, self._layout = plans, layout

    def __len__(self) -> int:
        return len(self._plans)

    def __iter__(self) -> Iterator[Any]:
        for row in self._plans:  # one without a segment holds nothing but failures
            yield _build([row], self._layout, np.empty, (self._layout.length,)) if row[0] else NOTHING

    def __reduce__(self) -> tuple[Any, ...]:
        """They travel without the tokens of other rows."""
        plans = []
        for sizes, sources, starts, stops in self._plans:
            own = [{name: array[a:b] for name, array in arrays.items()} for arrays, a, b in zip(sources, starts, stops)]
            plans.append((sizes, own, [0] * len(own), list(map(operator.sub, stops, starts))))
        return PackedRows, (plans, self._layout)

    @property
    def nbytes(self) -> int:
        return _TOKEN_BYTES * self._layout.length * len(self)

    def slice(self, start: int, stop: int) -> "PackedRows":
        return PackedRows(self._plans[start:stop], self._layout)

    def take(self, rows: Integers) -> Column:
        return [self[row] for row in rows.tolist()]

    def concat(self, parts: Sequence["PackedRows"]) -> "PackedRows | None":
        if any(part._layout is not self._layout for part in parts):
            return None
        return PackedRows(concat(part._plans for part in parts), self._layout)

    def built(self, allocate: Allocate) -> Column:
        rows = list(self._plans)
        sources = {id(arrays): arrays for row in rows for arrays in row[1]}.values()
        if len({tuple((name, array.dtype) for name, array in arrays.items()) for arrays in sources}) > 1:
            return list(self)  # each row has a dtype of its own, which the batch then promotes
        fields = _build(rows, self._layout, allocate, (len(rows), self._layout.length))
        return Struct(fields.values(), list(fields))


def _build(rows: list[_Row], layout: _Layout, allocate: Allocate, shape: tuple[int, ...]) -> Sequences:
    """Each field of these rows as one array of this shape. If there are several rows, their dtypes are alike.

    The pieces are joined as bytes. NumPy would let go of the GIL for each one, and then wait to get it back.
    """
    rooms = [layout.length - sum(row[0]) for row in rows]
    built = {}
    for name in rows[0][1][0]:
        dtype = _dtype_of([arrays[name][start:stop] for arrays, start, stop in zip(*rows[0][1:])], name)
        pad = layout.pad.get(name, 0) if isinstance(layout.pad, Mapping) else layout.pad
        padding = exact_pad(pad, dtype, name).tobytes() if any(rooms) else b""
        pieces: list[Any] = []
        for (_, sources, starts, stops), room in zip(rows, rooms):
            for arrays, start, stop in zip(sources, starts, stops):
                pieces.append(np.ascontiguousarray(arrays[name][start:stop], dtype))
            pieces.append(padding * room)
        built[name] = _filled(allocate(shape, dtype), pieces)
    built["segment_ids"], built["positions"] = allocate(shape, _INT32), allocate(shape, _INT32)
    _number_segments(rows, rooms, built["segment_ids"].reshape(-1), built["positions"].reshape(-1))
    return built


def _number_segments(rows: list[_Row], rooms: list[int], ids: NDArray[Any], positions: NDArray[Any]) -> None:
    """Fills in the ids and the positions of all the rows, end to end. A row's padding is one more segment, of id 0."""
    numbers: list[int] = []
    all_sizes: list[int] = []
    for row, room in zip(rows, rooms):
        numbers += (*range(1, len(row[0]) + 1), 0)
        all_sizes += (*row[0], room)
    own_ids, sizes = np.array(numbers, _INT32), np.array(all_sizes)
    ids[:] = own_ids.repeat(sizes)
    starts = np.where(own_ids, sizes.cumsum() - sizes, len(ids)).astype(_INT32)
    np.subtract(np.arange(len(ids), dtype=_INT32), starts.repeat(sizes), out=positions)
    np.maximum(positions, 0, out=positions)


def _filled(array: NDArray[Any], pieces: list[Any]) -> NDArray[Any]:
    array.reshape(-1).view(np.uint8).data[:] = b"".join(pieces)
    return array


def _dtype_of(pieces: list[NDArray[Any]], name: str) -> np.dtype[Any]:
    try:
        return common_dtype(pieces, name)
    except Mismatch as mismatch:
        raise StructureError(
            f"a packed row has {mismatch.found} at {name!r}, beside {mismatch.expected}. Give them one dtype."
        ) from None


class _Packer(UnarySequential):
    """What the two ways of packing share: how sequences come in."""

    def __init__(self, child: SequentialNode, layout: _Layout) -> None:
        super().__init__(child, None)
        self.layout = layout
        if layout.is_of_table:
            self.row_bytes = _TOKEN_BYTES * layout.length

    def runs(self, chunks: Chunks, runner: Runner) -> Iterator[list[_Run]]:
        """Those of each chunk. They all have the same names."""
        names = None
        for chunk in chunks:
            runs = _runs_in(chunk)
            for number, run in enumerate(runs):
                if run.arrays is not None:
                    names = names or run.arrays.keys()
                    if run.arrays.keys() != names:
                        yield runs[:number]
                        raise StructureError(
                            f"sample {run.samples[0]!r} has keys {list(run.arrays)}, the first had {list(names)}"
                        )
            if runs and not self.finite:
                runner.note_output(f"pack({self.layout.length})", any(run.offsets[-1] or run.failures for run in runs))
            yield runs


def _runs_in(chunk: Sequence[Item]) -> list[_Run]:
    samples, column = unpaired(chunk)
    ragged = _column_as_sequences(column) if type(column) is Struct and len(column) else None
    if ragged is not None:
        fields: list[Any] = ragged.fields
        flat = {name: field.flat for name, field in zip(ragged.names, fields)}
        return [_Run(samples, flat, (fields[0].offsets - fields[0].offsets[0]).tolist(), fields[0].sizes.tolist())]
    runs = []
    for sample, arrays in zip(samples, column):
        failures = ()
        if type(arrays) is Failed:
            arrays, failures = arrays.value, arrays.failures
        if arrays is NOTHING:
            runs.append(_Run([sample], None, [0, 0], [0], failures))
        else:
            size = len(next(iter(arrays.values())))
            runs.append(_Run([sample], arrays, [0, size], [size], failures))
    return runs


class SequentialPack(_Packer):
    """Keeps the order. With `split_all` every row but the last is full; otherwise only overlong sequences are split.

    A resume point is the sequence, and the token in it, with which a row begins.
    """

    def __init__(self, child: SequentialNode, layout: _Layout, split_all: bool) -> None:
        super().__init__(child, layout)
        self.split_all = split_all

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        length, made = self.layout.length, at.start
        position, offset = at.point or (0, 0)
        plan, room = _Plan(), length
        record = functools.partial(runner.resume_log.record, self, seed)
        for runs in self.runs(chunks, runner):
            for run in runs:
                failures = plan.fail(run.failures)
                start, offset, offsets = offset, 0, run.offsets
                while start < offsets[-1]:
                    first = bisect.bisect_right(offsets, start) - 1
                    if room == length and not (run.failures or plan.closed in plan.failures):
                        point = position + first, start - offsets[first]
                        record(made + plan.closed, *point)
                        if offsets[-1] - start > _MANY_ROWS * length:
                            start = self._add_rows(plan, run, start, position, made, record)
                            continue
                    stop = self._stop(run, start + room)
                    if stop > start:
                        plan.add(run, first, start, stop)
                    room, start = room - (stop - start), stop
                    if not room or stop < offsets[-1]:
                        plan.close_row()
                        room = length
                if run.arrays is None and failures >= length:  # or an endless run of them would never surface
                    plan.close_row()
                    room = length
                position += len(run.sizes)
            made += plan.closed
            yield plan.take_closed(self.layout)
        if room < length or plan.failures:
            plan.close_row()
            yield plan.take_closed(self.layout)

    def _add_rows(self, plan: _Plan, run: _Run, start: int, position: int, made: int, record: Function) -> int:
        """Plans at once the rows that lie within a run, and says where the next begins. Each ends as in `_stop`."""
        length, offsets, sizes, cuts = self.layout.length, run.offsets, run.sizes, [start]
        made += plan.closed
        first = -1
        while (limit := start + length) < offsets[-1]:
            if first >= 0:
                record(made, position + first, start - offsets[first])
            first = bisect.bisect_right(offsets, limit) - 1
            start = limit if self.split_all or sizes[first] > length else offsets[first]
            cuts.append(start)
            made += 1
        plan.add_rows(run, cuts)
        return start

    def _stop(self, run: _Run, limit: int) -> int:
        """Where in the run a row ends that has room up to `limit`: there, unless it would split what needs no split."""
        if limit >= run.offsets[-1]:
            return run.offsets[-1]
        last = bisect.bisect_right(run.offsets, limit) - 1
        if self.split_all or run.sizes[last] > self.layout.length:
            return limit
        return run.offsets[last]


class SequentialPackWindows(_Packer):
    """Packs `window` sequences at a time, each window by itself. A resume point is where a window begins."""

    def __init__(self, child: SequentialNode, layout: _Layout, window: int) -> None:
        super().__init__(child, layout)
        self.window = window

    def transform(self, chunks: Chunks, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        [position], made, plan = at.point or [0], at.start, _Plan()
        held: list[tuple[_Run, int]] = []  # each sequence by its run, and its number in that
        for runs in self.runs(chunks, runner):
            for run in runs:
                held += zip(itertools.repeat(run), range(len(run.sizes)))
            while len(held) >= self.window:
                _best_fit(held[: self.window], self.layout.length, plan)
                del held[: self.window]
                position += self.window
                runner.resume_log.record(self, seed, made + plan.closed, position)
            made += plan.closed
            yield plan.take_closed(self.layout)
        _best_fit(held, self.layout.length, plan)
        yield plan.take_closed(self.layout)


def _best_fit(sequences: list[tuple[_Run, int]], length: int, plan: _Plan) -> None:
    """From the longest down, each goes into the fullest row that has room for it. An overlong one is cut first."""
    segments = []  # the size of each, the place of its sequence, and its start
    for place, (run, number) in enumerate(sequences):
        start, stop = run.offsets[number : number + 2]
        for cut in range(start, stop, length):
            segments.append((min(length, stop - cut), place, cut))
    segments.sort(key=operator.itemgetter(0), reverse=True)
    rows: list[list[tuple[int, int, int]]] = []
    rooms: list[int] = []  # rising, of the rows that have any
    open_rows: list[list[tuple[int, int, int]]] = []  # in the same order
    for segment in segments:
        index = bisect.bisect_left(rooms, segment[0])
        if index < len(rooms):
            row, room = open_rows.pop(index), rooms.pop(index) - segment[0]
        else:
            row, room = [], length - segment[0]
            rows.append(row)
        row.append(segment)
        if room:
            index = bisect.bisect_right(rooms, room)
            rooms.insert(index, room)
            open_rows.insert(index, row)
    # In the order in which they were made, a model would see all the long sequences first.
    rows.sort(key=lambda row: row[0][1])
    if plan.fail([failure for run, _ in sequences for failure in run.failures]):
        rows = rows or [[]]
    for row in rows:
        for size, place, start in row:
            plan.add(*sequences[place], start, start + size)
        plan.close_row()
