"""The steps that make batches."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.errors import StructureError
from feedline.pipeline.collate import collate, collate_at_once, with_field_lists
from feedline.pipeline.columns import collated, is_stacked
from feedline.pipeline.failures import NOTHING, Failure, Flawed
from feedline.pipeline.fresh import own_each
from feedline.pipeline.permutation import Positions
from feedline.pipeline.run import MARK, Abandoned, Run, Watcher
from feedline.pipeline.stacking import Allocate, Mismatch
from feedline.pipeline.stages import Function, Stage
from feedline.pipeline.steps import ENDLESS, Fetched, Length, Source, Step, Table

logger = logging.getLogger("feedline")


@dataclass(frozen=True)
class Collation:
    """How samples are joined: by the user's function, or by stacking."""

    function: Function | None = None
    pad: Any = None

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

    def __init__(self, child: Step, name: str, collation: Collation) -> None:
        super().__init__(child, name, collation.function is not None)
        self.collation, self.single = collation, False
        self.steady = type(collation) is Collation and collation.function is None  # stacking makes copies
        self._copies_samples = not child.steady

    def allocator(self, run: Run) -> Allocate:
        return run.allocate if run.output is self else np.empty

    def batches(self, groups: Sequence[Fetched], run: Run) -> Fetched:
        samples = [group.samples for group in groups]
        marks = run.marks(self.name, samples)
        return Fetched((self._batch(group, mark, run) for group, mark in zip(groups, marks)), samples)

    def _batch(self, group: Fetched, mark: int, run: Run) -> Any:
        if is_stacked(group.elements) and self.collation.is_default and not self.is_unbatched:
            with contextlib.suppress(Exception):  # the route by samples finds out which one is at fault
                run.progress[MARK] = mark
                return collated(group.elements, self.allocator(run))
        failures: list[Failure] = []
        lost: set[int] = set()
        elements, outer = group.elements, run.abandoning
        if self._copies_samples and len(group.samples) > 1 and not self.collation.is_default:
            elements = own_each(elements)
        if self.given is not None or not run.stop_at_failure:  # otherwise a failure comes as `Abandoned`
            elements = _sound(elements, failures, lost, run)
        if run.watcher is not None:
            elements = _lapping(elements, mark, run.watcher)
        run.abandoning = run.stop_at_failure
        try:
            # The mark moves on to this step when the last sample has been made.
            values = itertools.chain(elements, _marking(mark, run))
            batch = self._join(values, len(group.samples), run)
        except Abandoned as abandoned:
            batch, failures = NOTHING, abandoned.flaw.failures
        except BaseException as error:
            if isinstance(error, Mismatch):
                error = StructureError(error.describe([s for row, s in enumerate(group.samples) if row not in lost]))
            run.progress[MARK] = mark
            # Which sample is wrong is a guess, so `max_errors` may not act on it.
            batch, failures = NOTHING, [*failures, run.failure(error, skippable=False)]
        run.abandoning = outer
        return run.settle(Flawed(batch, failures)) if failures else batch

    def _join(self, values: Iterator[Any], capacity: int, run: Run) -> Any:
        for first in values:
            samples: Iterator[Any] = itertools.chain((first,), values)
            join: Function = self.collation.join
            if self.is_unbatched and self.collation.function is None:
                samples = with_field_lists(samples)
            if self._copies_samples and capacity > 1 and self.collation.is_default:
                join = collate_at_once
            return run.guarded(join)(samples, capacity, self.allocator(run))
        return NOTHING


def _marking(mark: int, run: Run) -> Iterator[Any]:
    run.progress[MARK] = mark
    yield from ()


def _lapping(elements: Iterable[Any], mark: int, watcher: Watcher) -> Iterator[Any]:
    for element in elements:
        watcher.lap(mark)  # copying it into the batch is no part of making it
        yield element


def _sound(elements: Iterable[Any], failures: list[Failure], lost: set[int], run: Run) -> Iterator[Any]:
    for row, element in enumerate(elements):
        if type(element) is Flawed:
            failures += run.settle(element).failures
            if (element := element.value) is NOTHING:
                lost.add(row)
                continue
        yield element


def batch_count(length: Length, size: int, drop_last: bool) -> Length:
    if length is None or length == ENDLESS:
        return length
    return length // size if drop_last else -(-length // size)


class Batch(Batcher):
    def __init__(self, child: Step, name: str, collation: Collation, size: int, drop_last: bool) -> None:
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

    def fetch(self, positions: Positions, key: int, run: Run) -> Fetched:
        numbers: list[int] = positions.tolist()
        if self.may_gather:
            if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
                found, sizes = self.child.rows(self._members(numbers[0], len(numbers)), key), [self.size] * len(numbers)
            else:
                members = [self._members(number, 1) for number in numbers]
                found, sizes = self.child.rows(np.concatenate(members), key), list(map(len, members))
            if found:
                return self._gathered(*found, sizes, numbers, key, run)
        least = self.size if self.drop_last else 1
        groups = [self.child.fetch(self._members(number, 1), key, run) for number in numbers]
        return self.batches([group for group in groups if len(group.samples) >= least], run)

    def _gathered(
        self, table: Table, rows: Positions, sizes: list[int], numbers: list[int], key: int, run: Run
    ) -> Fetched:
        spans = list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
        groups = [rows[span] for span in spans]
        marks, allocate = run.marks(self.name, groups), self.allocator(run)

        def gather() -> Iterator[Any]:
            run.progress[MARK] = marks.start
            try:
                batches = table.gather_many(rows, spans, allocate) if len(spans) > 1 else None
            except Exception as error:
                logger.warning("reading %d batches together raised %r, so each is read again alone", len(spans), error)
                batches = None
            if batches is not None:
                yield from batches
                return
            for group, number, run.progress[MARK] in zip(groups, numbers, marks):
                try:
                    batch = table.gather(group, allocate)
                except Exception as error:
                    batch = self._by_samples(number, key, error, run)
                yield batch

        return Fetched(gather(), groups)

    def _by_samples(self, number: int, key: int, error: Exception, run: Run) -> Any:
        """A batch whose gathering failed, made again to find the sample at fault. If none is, that failure stands."""
        failure = run.failure(error)
        batch = self._batch(self.child.fetch(self._members(number, 1), key, run), run.progress[MARK], run)
        if type(batch) is Flawed:
            return batch
        failure.traceback += "\nThese samples could then be read one by one."
        return run.settle(Flawed(batch, [failure]))


class Lookup(Batcher):
    """Reads the keys that a custom order gives. A list or array of keys is a batch."""

    def __init__(self, keys: Step, source: Source, collation: Collation) -> None:
        super().__init__(keys, f"the batch of {source.name}", collation)
        self.source = source
        self.single, self.runs_user_code, self.separable = True, True, source.separable
        self.steady, self._copies_samples = source.steady, not source.steady

    def fetch(self, positions: Positions, key: int, run: Run) -> Fetched:
        keys: list[Any] = [
            key.tolist() if isinstance(key, (np.ndarray, np.integer)) else key for key in self._keys(positions, run)
        ]
        if not any(type(key) is list for key in keys):
            return self.source.read(keys, run)
        if not all(type(key) is list and key for key in keys):
            raise StructureError(f"an order must give only keys, or only non-empty lists of keys, but gave {keys!r}")
        return self.batches([self.source.read(group, run) for group in keys], run)

    def _keys(self, positions: Positions, run: Run) -> Iterable[Any]:
        return self.child.fetch(positions, 0, run).elements
