"""The nodes that make batches."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.collate import collate, collate_at_once, with_field_lists
from feedline.data.columns import collated, is_stacked
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.fresh import copy_each
from feedline.data.stacking import Allocate, Mismatch
from feedline.errors import StructureError
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, Abandoned, TaskContext, Watcher
from feedline.tasks.indexed import ENDLESS, Fetched, IndexedNode, Length, Source, Table
from feedline.tasks.stages import Function, Stage

logger = logging.getLogger("feedline")


@dataclass(frozen=True)
class Collation:
    """How samples are joined: by the user's function, or by stacking."""

    function: Function | None = None
    pad: Any = None

    def key_values(self) -> list[object]:
        return [self.function, self.pad]

    @property
    def is_default(self) -> bool:
        """A subclass joins in its own way, which no short cut may pass over."""
        return type(self) is Collation and self.function is None and self.pad is None

    def join(self, samples: Iterator[Any], capacity: int, allocate: Allocate) -> Any:
        if self.function is not None:
            return self.function(list(samples))
        return collate(samples, capacity, self.pad, allocate)


class Batcher(Stage):
    batches_samples = True

    def __init__(self, child: IndexedNode, name: str, collation: Collation) -> None:
        super().__init__(child, name, collation.function is not None)
        self.collation, self.single = collation, False
        self.stable = type(collation) is Collation and collation.function is None  # stacking makes copies
        self._copies_samples = not child.stable

    def allocator(self, context: TaskContext) -> Allocate:
        return context.allocate if context.output is self else np.empty

    def batches(self, groups: Sequence[Fetched], context: TaskContext) -> Fetched:
        samples = [group.samples for group in groups]
        marks = context.marks(self.name, samples)
        return Fetched((self._batch(group, mark, context) for group, mark in zip(groups, marks)), samples)

    def _batch(self, group: Fetched, mark: int, context: TaskContext) -> Any:
        if is_stacked(group.elements) and self.collation.is_default and not self.is_unbatched:
            with contextlib.suppress(Exception):  # the route by samples finds out which one is at fault
                context.progress[MARK] = mark
                return collated(group.elements, self.allocator(context))
        failures: list[Failure] = []
        lost: set[int] = set()
        elements, outer = group.elements, context.abandoning
        if self._copies_samples and len(group.samples) > 1 and not self.collation.is_default:
            elements = copy_each(elements)
        if self.given is not None or not context.stop_at_failure:  # otherwise a failure comes as `Abandoned`
            elements = _sound(elements, failures, lost, context)
        if context.watcher is not None:
            elements = _lapping(elements, mark, context.watcher)
        context.abandoning = context.stop_at_failure
        try:
            # The mark moves on to this node when the last sample has been made.
            values = itertools.chain(elements, _marking(mark, context))
            batch = self._join(values, len(group.samples), context)
        except Abandoned as abandoned:
            batch, failures = NOTHING, abandoned.failed.failures
        except BaseException as error:
            if isinstance(error, Mismatch):
                error = StructureError(error.describe([s for row, s in enumerate(group.samples) if row not in lost]))
            context.progress[MARK] = mark
            # Which sample is wrong is a guess, so `max_errors` may not act on it.
            batch, failures = NOTHING, [*failures, context.failure(error, skippable=False)]
        context.abandoning = outer
        return context.settle(Failed(batch, failures)) if failures else batch

    def _join(self, values: Iterator[Any], capacity: int, context: TaskContext) -> Any:
        for first in values:
            samples: Iterator[Any] = itertools.chain((first,), values)
            join: Function = self.collation.join
            if self.is_unbatched and self.collation.function is None:
                samples = with_field_lists(samples)
            if self._copies_samples and capacity > 1 and self.collation.is_default:
                join = collate_at_once
            return context.guarded(join)(samples, capacity, self.allocator(context))
        return NOTHING


def _marking(mark: int, context: TaskContext) -> Iterator[Any]:
    context.progress[MARK] = mark
    yield from ()


def _lapping(elements: Iterable[Any], mark: int, watcher: Watcher) -> Iterator[Any]:
    for element in elements:
        watcher.lap(mark)  # copying it into the batch is no part of making it
        yield element


def _sound(elements: Iterable[Any], failures: list[Failure], lost: set[int], context: TaskContext) -> Iterator[Any]:
    for row, element in enumerate(elements):
        if type(element) is Failed:
            failures += context.settle(element).failures
            if (element := element.value) is NOTHING:
                lost.add(row)
                continue
        yield element


def batch_count(length: Length, size: int, drop_last: bool) -> Length:
    if length is None or length == ENDLESS:
        return length
    return length // size if drop_last else -(-length // size)


class Batch(Batcher):
    def __init__(self, child: IndexedNode, name: str, collation: Collation, size: int, drop_last: bool) -> None:
        super().__init__(child, name, collation)
        self.size, self.drop_last = size, drop_last
        self.length = batch_count(child.length, size, drop_last)
        self.grain = child.grain * size
        self.separable = True
        self.may_gather = child.tabular and collation.is_default
        if self.may_gather and child.row_bytes:  # a small batch costs less to gather than to schedule
            self.per_task = max(1, min(256, (1 << 20) // (size * child.row_bytes)))

    def _members(self, first: int, count: int) -> Positions:
        """Of `count` batches in a row."""
        end = ENDLESS if self.child.length is None else self.child.length
        return np.arange(first * self.size, min((first + count) * self.size, end), dtype=np.int64)

    def fetch(self, positions: Positions, key: int, context: TaskContext) -> Fetched:
        numbers: list[int] = positions.tolist()
        if self.may_gather:
            if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
                found, sizes = self.child.rows(self._members(numbers[0], len(numbers)), key), [self.size] * len(numbers)
            else:
                members = [self._members(number, 1) for number in numbers]
                found, sizes = self.child.rows(np.concatenate(members), key), list(map(len, members))
            if found:
                return self._gathered(*found, sizes, numbers, key, context)
        least = self.size if self.drop_last else 1
        groups = [self.child.fetch(self._members(number, 1), key, context) for number in numbers]
        return self.batches([group for group in groups if len(group.samples) >= least], context)

    def _gathered(
        self, table: Table, rows: Positions, sizes: list[int], numbers: list[int], key: int, context: TaskContext
    ) -> Fetched:
        spans = list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
        groups = [rows[span] for span in spans]
        marks, allocate = context.marks(self.name, groups), self.allocator(context)

        def gather() -> Iterator[Any]:
            context.progress[MARK] = marks.start
            try:
                batches = table.gather_many(rows, spans, allocate) if len(spans) > 1 else None
            except Exception as error:
                logger.warning("reading %d batches together raised %r, so each is read again alone", len(spans), error)
                batches = None
            if batches is not None:
                yield from batches
                return
            for group, number, context.progress[MARK] in zip(groups, numbers, marks):
                try:
                    batch = table.gather(group, allocate)
                except Exception as error:
                    batch = self._by_samples(number, key, error, context)
                yield batch

        return Fetched(gather(), groups)

    def _by_samples(self, number: int, key: int, error: Exception, context: TaskContext) -> Any:
        """A batch whose gathering failed, made again to find the sample at fault. If none is, that failure stands."""
        failure = context.failure(error)
        batch = self._batch(self.child.fetch(self._members(number, 1), key, context), context.progress[MARK], context)
        if type(batch) is Failed:
            return batch
        failure.traceback += "\nThese samples could then be read one by one."
        return context.settle(Failed(batch, [failure]))


class Lookup(Batcher):
    """Reads the keys that a custom order gives. A list or array of keys is a batch."""

    def __init__(self, keys: IndexedNode, source: Source, collation: Collation) -> None:
        super().__init__(keys, f"the batch of {source.name}", collation)
        self.source = source
        self.single, self.runs_user_code, self.separable = True, True, source.separable
        self.stable, self._copies_samples = source.stable, not source.stable

    def fetch(self, positions: Positions, key: int, context: TaskContext) -> Fetched:
        keys: list[Any] = [
            key.tolist() if isinstance(key, (np.ndarray, np.integer)) else key for key in self._keys(positions, context)
        ]
        if not any(type(key) is list for key in keys):
            return self.source.read(keys, context)
        if not all(type(key) is list and key for key in keys):
            raise StructureError(f"an order must give only keys, or only non-empty lists of keys, but gave {keys!r}")
        return self.batches([self.source.read(group, context) for group in keys], context)

    def _keys(self, positions: Positions, context: TaskContext) -> Iterable[Any]:
        return self.child.fetch(positions, 0, context).elements
