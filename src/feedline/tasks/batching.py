"""The nodes that make batches.

`Batcher` has what `.batch`, `.bucket` and a custom order share: it turns a group of samples into a batch, and sees that
a failure among them keeps its place and its name. There are two routes to the collator:

- *By samples.* Each is made when the collator asks for it, and copied at once if the user's code could fill it again.
- *By columns.* Rows that are a column already, such as those of a table, are never made one by one. If anything goes
  wrong there, the batch is made again by samples, which finds the one at fault.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.collate import collate_column, collate_spans
from feedline.data.collecting import collect, has_large_leaves
from feedline.data.columns import Columnar
from feedline.data.copying import copy_value
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.data.memory import Allocate, BatchMemory
from feedline.data.padding import Padding
from feedline.data.stacking import Mismatch
from feedline.data.unbatching import with_field_lists
from feedline.errors import StructureError
from feedline.order.permutation import Positions
from feedline.tasks.context import MARK, Abandoned, TaskContext, Watcher
from feedline.tasks.indexed import ENDLESS, Fetched, IndexedNode, Length, Selection, Source, nodes_in
from feedline.tasks.observing import Tap
from feedline.tasks.stages import Function, Stage, made_ahead, settled

logger = logging.getLogger("feedline")

_TASK_BYTES = 1 << 20  # of a table's rows. Fewer cost less to gather than to schedule.
# A read from blocks makes some hundred calls whatever its size, and at each, threads hand over the interpreter lock.
_BLOCK_TASK_BYTES = 8 << 20
_BLOCK_TASK_ROWS = 1 << 17  # or the arithmetic on their positions would not stay in the processor's cache
_MOST_BATCHES = 256  # in one task


@dataclass(frozen=True)
class Collation:
    """How samples are joined: by the user's function, or by stacking with this pad."""

    function: Function | None = None
    pad: Any = None
    tap: Tap | None = None  # in an observed pass, which must make every sample

    def key_values(self) -> list[object]:
        return [self.function, self.pad]

    @property
    def pad_value(self) -> Any:
        """What `pad=` was given."""
        return self.pad.value if type(self.pad) is Padding else self.pad

    @property
    def takes_columns(self) -> bool:
        """Whether a batch may be made without its samples."""
        return self.function is None and self.tap is None

    def join(self, samples: Iterator[Any], capacity: int, allocate: Allocate, stable: bool) -> Any:
        """The batch of at least one and at most `capacity` samples. Unless `stable`, each is copied at once."""
        if self.function is not None:
            return self.function(list(samples if stable else map(copy_value, samples)))
        if stable:
            made = list(samples)
            if self.pad is not None or not has_large_leaves(made[0]):
                return collate_column(made, self.pad, allocate)
            samples = iter(made)
        memory = BatchMemory(allocate)
        return collate_column(collect(samples, capacity if self.pad is None else 0, memory), self.pad, memory)


class Batcher(Stage):
    """The base of the nodes that collate. A subclass's `fetch` decides the groups, and passes them to `batches`."""

    batches_samples = True

    def __init__(self, child: IndexedNode, name: str, collation: Collation) -> None:
        super().__init__(child, name, collation.function is not None or collation.tap is not None)
        self.collation, self.single = collation, False
        self.stable = collation.takes_columns  # stacking makes copies
        self._has_stable_samples = child.stable

    def allocator(self, context: TaskContext) -> Allocate:
        """Only batches that leave the task are worth a shared buffer."""
        return context.allocate if context.output is self else np.empty

    def batches(self, groups: Sequence[Fetched], context: TaskContext, collations: Iterable[Collation] = ()) -> Fetched:
        """A batch for each group, which is known by the list of its samples. Each may have a collation of its own."""
        samples = [group.samples for group in groups]
        marks, collations = context.marks(self.name, samples), collations or itertools.repeat(self.collation)
        return Fetched(map(self._batch, collations, groups, marks, itertools.repeat(context)), samples)

    def _batch(self, collation: Collation, group: Fetched, mark: int, context: TaskContext) -> Any:
        if (tap := collation.tap) is None:
            return self._collate(collation, group, mark, context)

        def join(values: list[Any], names: list[Any]) -> Any:
            return self._collate(collation, Fetched(values, names), mark, context)

        is_stacked = collation.function is None
        return tap.batch(self.name, group.samples, group.elements, is_stacked, collation.pad_value, join)

    def _collate(self, collation: Collation, group: Fetched, mark: int, context: TaskContext) -> Any:
        elements = group.elements
        if isinstance(elements, (Columnar, np.ndarray)) and collation.takes_columns and not self.is_unbatched:
            with contextlib.suppress(Exception):  # the route by samples finds out which one is at fault
                context.progress[MARK] = mark
                return collate_column(elements, collation.pad, self.allocator(context))
        failures: list[Failure] = []
        lost: set[int] = set()  # the rows whose samples failed
        if self.given is not None or not context.stop_at_failure:  # otherwise a failure comes as `Abandoned`
            elements = _sound(elements, failures, lost, context)
        if context.watcher is not None:
            elements = _lapping(elements, mark, context.watcher)
        outer, context.abandoning = context.abandoning, context.stop_at_failure
        try:
            # The mark moves on to this node when the last sample has been made.
            values = itertools.chain(elements, _marking(mark, context))
            batch = self._join(collation, values, len(group.samples), context)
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

    def _join(self, collation: Collation, values: Iterator[Any], capacity: int, context: TaskContext) -> Any:
        """NOTHING if every sample has failed."""
        for first in values:
            samples: Iterator[Any] = itertools.chain((first,), values)
            if self.is_unbatched and collation.function is None:
                samples = with_field_lists(samples)
            stable = self._has_stable_samples or capacity == 1
            return context.guarded(collation.join)(samples, capacity, self.allocator(context), stable)
        return NOTHING


def _marking(mark: int, context: TaskContext) -> Iterator[Any]:
    context.progress[MARK] = mark
    yield from ()


def _lapping(elements: Iterable[Any], mark: int, watcher: Watcher) -> Iterator[Any]:
    for element in elements:
        watcher.lap(mark)  # copying it into the batch is no part of making it
        yield element


def _sound(elements: Iterable[Any], failures: list[Failure], lost: set[int], context: TaskContext) -> Iterator[Any]:
    """The values of the elements. Their failures, and the rows of those that have no value, are noted on the side."""
    for row, element in enumerate(elements):
        if type(element) is Failed:
            failures += context.settle(element).failures
            if (element := element.value) is NOTHING:
                lost.add(row)
                continue
        yield element


def batch_count(length: Length, size: int, drop_last: bool) -> Length:
    """How many batches this many samples make."""
    if length is None or length == ENDLESS:
        return length
    return length // size if drop_last else -(-length // size)


class Batch(Batcher):
    """Batch `i` is the child's positions from `i * size` on."""

    def __init__(self, child: IndexedNode, name: str, collation: Collation, size: int, drop_last: bool) -> None:
        super().__init__(child, name, collation)
        self.size, self.drop_last = size, drop_last
        self.length = batch_count(child.length, size, drop_last)
        self.grain = child.grain * size
        self.least_positions = -(-child.least_positions // size)
        self.separable = self.least_positions == 1
        self.may_gather = child.tabular and collation.takes_columns
        if collation.takes_columns and child.row_bytes:
            reads_blocks = self.may_gather and any(node.blocks for node in nodes_in(child))
            rows = _TASK_BYTES // child.row_bytes
            if reads_blocks:
                rows = min(_BLOCK_TASK_ROWS, _BLOCK_TASK_BYTES // child.row_bytes)
            self.per_task = max(1, min(_MOST_BATCHES, rows // size))

    def _members(self, first: int, count: int = 1) -> Positions:
        """The child's positions, for `count` batches in a row."""
        end = ENDLESS if self.child.length is None else self.child.length
        return np.arange(first * self.size, min((first + count) * self.size, end), dtype=np.int64)

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        numbers: list[int] = positions.tolist()
        selection = self._select(numbers, seed, context)
        if selection is not None:
            spans = self._spans(numbers)
            samples: list[Any] = [selection.samples[span] for span in spans]
            marks = context.marks(self.name, samples)
            if selection.together or len(numbers) == 1:
                return Fetched(self._gathered(selection, spans, numbers, marks, seed, context), samples)
            return Fetched(self._gathered_singly(numbers, marks, seed, context), samples)
        least = self.size if self.drop_last else 1
        if self.separable:
            groups = [self.child.fetch(self._members(number), seed, context) for number in numbers]
        else:
            groups = self._fetched_together(numbers, seed, context)
        return self.batches([group for group in groups if len(group.samples) >= least], context)

    def _select(self, numbers: list[int], seed: int, context: TaskContext) -> Selection | None:
        """The members of these batches as one column: rows of a table, or rows that were packed from one."""
        if self.may_gather:
            return self.child.select(self._members_of(numbers), seed)
        if self.per_task == 1 or self.is_unbatched:
            return None
        elements, samples = self.child.fetch(self._members_of(numbers), seed, context)  # they came with the task
        if not isinstance(elements, Columnar) or len(samples) < len(numbers) * self.size:
            return None
        return Selection(samples, elements.built, together=True)

    def _fetched_together(self, numbers: list[int], seed: int, context: TaskContext) -> list[Fetched]:
        """For a function below that takes more elements at once than one batch has."""
        elements, samples = self.child.fetch(self._members_of(numbers), seed, context)
        made = functools.cache(lambda: made_ahead(elements, self.child.stable, context))

        def members(span: slice) -> Iterator[Any]:
            yield from settled(made()[span], context)

        return [Fetched(members(span), samples[span]) for span in self._spans(numbers)]

    def _members_of(self, numbers: list[int]) -> Positions:
        if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
            return self._members(numbers[0], len(numbers))
        return np.concatenate(list(map(self._members, numbers)))

    def _spans(self, numbers: list[int]) -> list[slice]:
        """Where the members of each batch lie among those of all. Only the child's last batch may be short."""
        end = ENDLESS if self.child.length is None else self.child.length
        sizes = [self.size] * len(numbers)
        if (max(numbers) + 1) * self.size > end:
            sizes = [int(min(self.size, end - number * self.size)) for number in numbers]
        return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))

    def _gathered(
        self,
        selection: Selection,
        spans: list[slice],
        numbers: list[int],
        marks: range,
        seed: int,
        context: TaskContext,
    ) -> Iterator[Any]:
        """A failure is narrowed down: first to one batch, and then to one sample."""
        context.progress[MARK] = marks.start
        memory = BatchMemory(self.allocator(context))
        batches: Iterable[Any]
        try:
            batches = collate_spans(selection.read(memory), spans, self.collation.pad, memory)
        except Exception as error:
            if len(numbers) == 1:
                batches = [self._by_samples(numbers[0], seed, error, context)]
            else:
                logger.warning("reading %d batches together raised %r, so each is read again alone", len(spans), error)
                batches = self._gathered_singly(numbers, marks, seed, context)
        yield from batches

    def _gathered_singly(self, numbers: list[int], marks: range, seed: int, context: TaskContext) -> Iterator[Any]:
        for index, number in enumerate(numbers):
            selection = self._select([number], seed, context)
            assert selection is not None
            yield from self._gathered(selection, self._spans([number]), [number], marks[index:], seed, context)

    def _by_samples(self, number: int, seed: int, error: Exception, context: TaskContext) -> Any:
        """A batch whose gathering failed, made again to find the sample at fault. If none is, that failure stands."""
        failure = context.failure(error)
        group = self.child.fetch(self._members(number), seed, context)
        batch = self._batch(self.collation, group, context.progress[MARK], context)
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
        self.stable = self._has_stable_samples = source.stable

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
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
