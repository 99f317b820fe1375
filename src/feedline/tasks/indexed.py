"""Indexed nodes: the part of a plan that runs inside a worker's task, and computes elements from their positions.

A node asks its child for the positions that it needs, down to a source. `fetch` does all that arithmetic at once, and
returns an iterator that then does the work, one sample at a time. So a task can be laid out without being run, which is
how a crash is traced to its sample.

This file has the nodes that read (`Source`, `Given`) and the bases of those that only move positions (`Moved`,
`Joined`). `stages.py` has the base of those that call a function, and each operator's own node is in `ops/`.
"""

import abc
import copy
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.columns import Column, concat, take, unpaired
from feedline.data.copying import copy_stored, copy_value
from feedline.data.failures import Failed
from feedline.data.memory import Allocate
from feedline.errors import DataError
from feedline.order.blocks import Blocks, find, grouped
from feedline.order.permutation import Positions, inverse
from feedline.tasks.context import MARK, Item, Name, TaskContext

if TYPE_CHECKING:
    from feedline.tasks.sequential import SequentialNode

ENDLESS = math.inf
Length = int | float | None  # exact, ENDLESS or unknown

_ANY_BLOCK = 4096


class Fetched(NamedTuple):
    elements: Iterable[Any]  # to be read once
    samples: Sequence[Name]  # of the sample at each position


class Selection(NamedTuple):
    """Some rows of tables, which have yet to be read."""

    samples: Any  # the name of each, as `fetch` would give it
    read: Callable[[Allocate], Column]
    together: bool = False  # they may be read at once even if they are of several batches
    read_samples: Callable[[], Column] | None = None  # as `Table.sample_column`, if all of the tables have that


class Table(abc.ABC):
    """A source that can make a whole batch without making its samples."""

    runs_user_code = True
    blocks: Blocks | None = None
    row_bytes: int | None = None  # if its rows are only copied
    reads_together = False  # its rows are small, and decoding them draws nothing. `row_bytes` implies it.
    has_sample_column = False

    @abc.abstractmethod
    def columns(self, rows: Positions, allocate: Allocate) -> Column:
        """These rows, as a column. It may be a view of memory that doesn't change while the view lives.

        The collator copies each of its arrays, unless that very array came from `allocate`.
        """

    def sample_column(self, rows: Positions) -> Column:
        """A column whose rows are just what these samples are, in their types too, and may be changed."""
        raise NotImplementedError

    def expect(self, rows: Positions) -> None:  # noqa: B027
        """These rows will be read soon, so it may fetch their blocks ahead, or read them all at once."""

    def check_batchable(self, start: int, stop: int) -> None:  # noqa: B027
        """Raises if these rows go straight into batches, and it can tell now that one of them won't fit there."""

    def check_splittable(self) -> None:  # noqa: B027
        """Raises if it is in doubt which rows the parts of a `.split` should get."""

    def with_arrays(self, replace: Callable[[NDArray[Any]], NDArray[Any]]) -> "Table":
        """This table, over `replace(array)` for each array of the user's that it reads in place."""
        return self


class IndexedNode(abc.ABC):
    """Elements by position. Its attributes are facts that let the nodes above it, and the engine, take short cuts."""

    length: Length = None
    aligned = True  # one element for each position
    single = True  # its elements are single samples, so that many make a task
    separable = True  # fetching positions together makes the same calls as fetching them one by one
    in_turn = False  # each task goes on from the one before it on the worker that `worker_for` names
    stable = False  # an element stays as it is while later ones are made, so it can be kept without a copy
    expands = False  # one position may give any number of elements
    seeds_on_demand = False  # at the top of a fragment, it calls `TaskContext.seed` before anything that may draw
    batches_samples = False
    is_unbatched = False  # its batches are taken apart again further on
    tabular = False  # `select` gives its elements
    runs_user_code = False
    row_bytes: int | None = None  # of that table
    per_task = 1  # positions, if its elements are not single samples
    least_positions = 1  # in a task, for a function that takes many elements at once
    grain = 1  # behind `Given`: how many items one position uses up
    leads: tuple[int, ...] = ()  # for each stage whose calls overlap, from the source up: the tasks that fill it
    given: "Given | None" = None
    scatters = False  # it takes its child's elements from all over, so that neighbours no longer share a block
    blocks: Blocks | None = None  # where neighbours are decoded together, so that a shuffle must keep to a few

    @abc.abstractmethod
    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        """The elements at these positions, in the epoch and lap that `seed` stands for."""

    def select(self, positions: Positions, seed: int) -> Selection | None:
        """The elements at these positions as a column, if nothing but index arithmetic lies between it and tables."""
        return None

    def expect(self, positions: Positions, seed: int) -> None:
        """Passes on to the tables that the blocks at these positions will be read soon."""
        for part in getattr(self, "children", None) or ([self.child] if hasattr(self, "child") else []):
            part.expect(positions, seed)

    def in_blocks(self) -> "IndexedNode":
        """The same elements, in any order that has `blocks` if there is one. It is for a shuffle to read."""
        return self

    def homes(self, positions: Positions, seed: int) -> Iterator[tuple[Hashable, Positions]]:
        """A name for each block that these elements are read from, with the indices of those that are.

        By default they can be read anywhere, and any few thousand neighbours count as a block.
        """
        return grouped(positions // _ANY_BLOCK)

    def blocks_before(self, stop: int) -> Blocks | None:
        """Blocks that cover at least the positions before `stop`. An endless node may have these too."""
        return self.blocks

    def worker_for(self, position: int, items: Sequence[Item]) -> int:
        """With `in_turn`: which worker must run the task at this position, modulo their number."""
        return position


class Source(IndexedNode):
    """Reads the user's data. With `lent`, its elements will only be read, so they need not be copies."""

    def __init__(self, name: str, data: Any, length: Length, lent: bool = False) -> None:
        self.name, self.length = name, length
        self._lent = lent
        self.data, self.tabular = data, isinstance(data, Table)
        self.runs_user_code, self.blocks = (data.runs_user_code, data.blocks) if self.tabular else (True, None)
        self.row_bytes = data.row_bytes if self.tabular else None
        self.separable = not (getattr(type(data), "__getitems__", None) and getattr(data, "__getitems__", None))
        self._stores = self.separable and isinstance(data, (list, tuple, dict, np.ndarray))
        # A subclass may make its samples in any way.
        self.stable = self.tabular or type(data) in (list, tuple, dict, range, np.ndarray, np.memmap)

    def reading(self, data: object, is_fresh: bool = False) -> "Source":
        """A copy that reads another form of the same data. With `is_fresh`, that form makes each sample anew."""
        twin = copy.copy(self)
        twin.data, twin._lent = data, self._lent or is_fresh
        return twin

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        return self.read(positions.tolist(), context)

    def select(self, positions: Positions, seed: int) -> Selection | None:
        if not self.tabular:
            return None
        together = bool(self.data.reads_together or self.row_bytes)
        read_samples = functools.partial(self.data.sample_column, positions) if self.data.has_sample_column else None
        return Selection(positions, functools.partial(self.data.columns, positions), together, read_samples)

    def expect(self, positions: Positions, seed: int) -> None:
        if self.tabular:
            self.data.expect(positions)

    def homes(self, positions: Positions, seed: int) -> Iterator[tuple[Hashable, Positions]]:
        if self.blocks is None:
            return super().homes(positions, seed)
        return grouped(find(self.blocks.edges, positions))

    def read(self, keys: list[Any], context: TaskContext) -> Fetched:
        marks = context.marks(self.name, keys)
        if not self._lent and self._stores:
            # These hand out what they hold, which a map that edits its sample in place would change for good.
            return Fetched(map(_copy_stored, self._read_each(keys, marks, context)), keys)
        if self.separable:
            return Fetched(self._read_each(keys, marks, context), keys)
        return Fetched(self._read_together(keys, marks, context.marks(self.name, [keys])[0], context), keys)

    def _read_each(self, keys: list[Any], marks: range, context: TaskContext) -> Iterator[Any]:
        data, progress = self.data, context.progress
        guarded = context.skipped_calls and context.guarded(data.__getitem__)
        for key, mark in zip(keys, marks):
            progress[MARK] = mark
            try:
                sample = guarded(key) if guarded else data[key]
            except BaseException as error:
                sample = context.failed(error)
            yield sample

    def _read_together(self, keys: list[Any], marks: range, mark: int, context: TaskContext) -> Iterator[Any]:
        context.progress[MARK] = mark
        try:
            samples = list(context.guarded(self.data.__getitems__)(list(keys)))
            if len(samples) != len(keys):
                raise DataError(f"__getitems__ gave {len(samples)} samples for {len(keys)} keys")
        except BaseException as error:
            failure = context.failure(error)
        else:
            yield from samples
            return
        # Read them singly to find out which is at fault. If none is, the failure stands for the first.
        samples = []
        for key, own_mark in zip(keys, marks):
            context.progress[MARK] = own_mark
            try:
                [sample] = copy_value(context.guarded(self.data.__getitems__)([key]))
            except BaseException as error:
                if not self.tabular:
                    error.add_note(f"feedline: it was read again alone, after its batch had raised {failure.error!r}")
                sample = context.failed(error)
            samples.append(sample)
        if Failed not in map(type, samples):
            failure.traceback += "\nEach of these samples could then be read alone."
            samples[0] = context.settle(Failed(samples[0], [failure]))
        yield from samples


def _copy_stored(sample: Any) -> Any:
    return sample if type(sample) is Failed else copy_stored(sample)


class Given(IndexedNode):
    """Elements that come with the task, because an sequential node had to produce them."""

    stable = True

    def __init__(self, upstream: "SequentialNode") -> None:
        self.upstream = upstream
        self.length, self.row_bytes = upstream.length, upstream.row_bytes
        self.given = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "upstream": None}  # the sequential node stays with the consumer

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        start = int(positions[0]) - context.first_item if len(positions) else 0
        samples, values = unpaired(context.items[start : start + len(positions)])
        return Fetched(values, list(samples))


def nodes_in(node: IndexedNode) -> Iterator[IndexedNode]:
    """The node and all that it reads in the same task."""
    yield node
    for child in [node.child] if hasattr(node, "child") else getattr(node, "children", ()):
        yield from nodes_in(child)


class Route(NamedTuple):
    node: IndexedNode
    positions: Positions
    seed: int


class Moved(IndexedNode):
    """The child's elements in another order."""

    def __init__(self, child: IndexedNode, length: Length) -> None:
        self.child, self.length = child, length
        self.single, self.runs_user_code = child.single, child.runs_user_code
        self.least_positions = child.least_positions
        self.separable, self.tabular, self.leads = child.separable, child.tabular, child.leads
        self.row_bytes, self.stable = child.row_bytes, child.stable

    @abc.abstractmethod
    def move(self, positions: Positions, seed: int) -> Positions:
        """The child's position for each of these."""

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        return self.child.fetch(self.move(positions, seed), seed, context)

    def select(self, positions: Positions, seed: int) -> Selection | None:
        return self.child.select(self.move(positions, seed), seed)

    def expect(self, positions: Positions, seed: int) -> None:
        self.child.expect(self.move(positions, seed), seed)

    def homes(self, positions: Positions, seed: int) -> Iterator[tuple[Hashable, Positions]]:
        return self.child.homes(self.move(positions, seed), seed)


class Slice(Moved):
    """`length` elements of the child, from `start` on."""

    def __init__(self, child: IndexedNode, start: int, length: Length) -> None:
        super().__init__(child, length)
        self.start = start
        if isinstance(length, int) and length and (blocks := child.blocks_before(start + length)):
            self.blocks = blocks.sliced(start, start + length)

    def in_blocks(self) -> IndexedNode:
        return self.child.in_blocks() if self.length == self.child.length and not self.start else self

    def move(self, positions: Positions, seed: int) -> Positions:
        return positions + self.start


class Combined(IndexedNode):
    """The base of the nodes over several children. It has the facts that hold of all of them."""

    def __init__(self, children: Sequence[IndexedNode], length: Length) -> None:
        self.children, self.length = children, length
        self.single = all(child.single for child in children)
        self.least_positions = max((child.least_positions for child in children), default=1)
        self.separable = all(child.separable for child in children)
        self.stable = all(child.stable for child in children)
        self.leads = tuple(map(max, itertools.zip_longest(*(child.leads for child in children), fillvalue=0)))
        self.runs_user_code = any(child.runs_user_code for child in children)


class Joined(Combined):
    """Elements drawn from several parts: laps, or pipelines."""

    def __init__(self, children: Sequence[IndexedNode], length: Length) -> None:
        super().__init__(children, length)
        self.tabular = all(child.tabular for child in children)
        if all(child.row_bytes for child in children):
            self.row_bytes = max(child.row_bytes or 0 for child in children)

    @abc.abstractmethod
    def split(self, positions: Positions, seed: int) -> tuple[Positions, Positions]:
        """For each position, its part and its position in that part."""

    def part(self, number: int, seed: int) -> tuple[IndexedNode, int]:
        """A part's node, and the seed to fetch it with."""
        return self.children[number], seed

    def expect(self, positions: Positions, seed: int) -> None:
        for node, inner, part_seed in self._routes(positions, seed)[1].values():
            node.expect(inner, part_seed)

    def homes(self, positions: Positions, seed: int) -> Iterator[tuple[Hashable, Positions]]:
        numbers, inner = self.split(positions, seed)
        for number, own in grouped(numbers):
            node, part_seed = self.part(number, seed)
            for home, places in node.homes(inner[own], part_seed):
                yield (number, home), own[places]

    def _routes(self, positions: Positions, seed: int) -> tuple[list[int], dict[int, Route]]:
        parts, inner = self.split(positions, seed)
        order: list[int] = parts.tolist()
        routes = {}
        for number in dict.fromkeys(order):
            node, part_seed = self.part(number, seed)
            routes[number] = Route(node, inner[parts == number], part_seed)
        return order, routes

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        order, routes = self._routes(positions, seed)
        parts = {number: node.fetch(inner, part_seed, context) for number, (node, inner, part_seed) in routes.items()}
        if len(parts) == 1:
            return parts[order[0]]
        samples = {number: iter(part.samples) for number, part in parts.items()}
        elements = {number: iter(part.elements) for number, part in parts.items()}
        return Fetched((next(elements[number]) for number in order), [next(samples[number]) for number in order])

    def select(self, positions: Positions, seed: int) -> Selection | None:
        numbers, inner = self.split(positions, seed)
        parts, places = [], []
        for number, own in grouped(numbers):
            node, part_seed = self.part(number, seed)
            if (part := node.select(inner[own], part_seed)) is None:
                return None
            parts.append(part)
            places.append(own)
        return joined_selections(parts, inverse(np.concatenate(places)))


def joined_selections(parts: Sequence[Selection], back: Positions | None = None) -> Selection:
    """The parts are read one after another. Their rows come in that order, or in the one that `back` gives."""
    if len(parts) == 1:
        return parts[0]

    readers = [part.read_samples for part in parts if part.read_samples is not None]

    def joined(columns: list[Column], allocate: Allocate) -> Column:
        return concat(columns, allocate) if back is None else take(concat(columns), back, allocate)

    def read(allocate: Allocate) -> Column:
        return joined([part.read(np.empty) for part in parts], allocate)

    def read_samples() -> Column:
        return joined([reader() for reader in readers], np.empty)

    samples = np.concatenate([part.samples for part in parts])
    selection = Selection(samples if back is None else samples[back], read, all(part.together for part in parts))
    return selection._replace(read_samples=read_samples) if len(readers) == len(parts) else selection
