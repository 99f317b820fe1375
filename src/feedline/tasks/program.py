"""Tasks, and the program that gives them their meaning. Every kind of worker runs this code."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from feedline.data.columns import bytes_in, copied_at_once, joined, owned, stacked
from feedline.data.failures import NOTHING, Failure, copy_element, place
from feedline.data.stacking import Allocate
from feedline.data.structure import copy_value, size_of
from feedline.errors import DataError, ShippingError
from feedline.order.ranks import WHOLE, ShardSpec
from feedline.shortages import remedy
from feedline.tasks.batching import Batch
from feedline.tasks.context import MARK, ORIGIN, BeginCalls, Item, SkippedCall, TaskContext
from feedline.tasks.indexed import IndexedNode, Source

if TYPE_CHECKING:
    from feedline.tasks.brake import Brake


class Compute(NamedTuple):
    """The elements of one fused stage at positions `start` up to `stop`."""

    stage: int
    key: int
    start: int
    stop: int
    items: Sequence[Item] = ()
    merged: tuple[int, ...] = ()  # if it stands for several tasks that are run together: where each starts
    serial: bool = False  # a worker was lost on it, so its calls may not overlap, to show which one is to blame
    skipped_calls: tuple[SkippedCall, ...] = ()
    # For the worker's `Brake`. With 0, none of these applies.
    round: int = 0
    room: int = 0  # bytes for its result
    part: int = 0  # bytes after which it hands on what it has, and pauses
    done: int = 0  # elements that it has handed on already


def merge(tasks: Sequence[Compute]) -> Compute:
    first = tasks[0]
    items = joined(task.items for task in tasks) if first.items else ()
    return Compute(first.stage, first.key, first.start, tasks[-1].stop, items, tuple(task.start for task in tasks))


class Read(NamedTuple):
    """Elements `start` up to `stop` of one shard of a stream. `cursor` names its iterator within the reader."""

    stream: int
    key: int
    start: int
    stop: int
    epoch: int
    shard: int
    cursor: int
    round: int = 0  # as in `Compute`
    room: int = 0


Task = Compute | Read


Seed = Callable[..., Any]
Keep = Callable[[Any], Any]

_WORTH_STACKING = 32  # elements of one task; fewer wait for those of the tasks that it is merged with


class Computed(NamedTuple):
    """What a `Compute` made."""

    elements: Sequence[Any]
    names: list[Any]
    counts: list[int]  # if they are not aligned: how many each task gave
    size: int = 0  # in bytes, if the task had a limit
    left: int = 0  # how many of the tasks that it stands for were not begun, for lack of room
    paused: bool = False  # the last task that was begun has more to give


class Portion(NamedTuple):
    """What a `Read` found: fewer elements than it asked for at the end of the shard, or before a failure."""

    elements: Sequence[Any]
    failure: Failure | None
    size: int = 0  # as in `Computed`
    left: int = 0
    paused: bool = False


@dataclass
class FusedStage:
    """A tree of nodes that runs as one task."""

    node: IndexedNode
    size: int  # positions in a task
    named: bool  # its results say which samples they are, for a later fused stage to name in errors
    regrouped: bool  # its results are taken apart again, so small arrays may travel stacked
    shard_spec: ShardSpec = WHOLE  # so that ranks with one seed draw differently

    def can_merge(self, task: Compute, following: Compute) -> bool:
        if self.node.in_turn or (task.items and task.stop != following.start):
            return False
        if self.fetches_together:
            return task.stop - task.start == 1 == following.stop - following.start
        return task.stop - task.start == self.size

    @functools.cached_property
    def fetches_together(self) -> bool:
        """Whether merged tasks, of one position each, are laid out as one. Overlapping calls begin a task at a time."""
        node = self.node
        return node.separable and not node.leads and (self.size == 1 or (node.aligned and not node.single))

    @functools.cached_property
    def name(self) -> str:
        """Its named nodes, from the source up."""
        names = []
        node: Any = self.node
        while node is not None:
            names.append(getattr(node, "name", ""))
            node = getattr(node, "child", None) or getattr(node, "children", [None])[0]
        return ".".join(filter(None, reversed(names)))

    @property
    def makes_copies(self) -> bool:
        return isinstance(self.node, Batch) and self.node.collation.function is None

    def copies_at_once(self, task: Compute) -> bool:
        """Whether each element must be copied as it is made, because the user's code goes on to make another."""
        is_one = self.node.aligned and task.stop - task.start == 1 and not task.merged
        return not (is_one or self.node.stable or self.makes_copies)


@dataclass
class Stream:
    name: str
    open: Callable[[int, int, int], Iterator[Any]]  # of the shard's number, the epoch and the key
    shard_count: int = 1
    repeatable: bool = False  # opening it again gives the same elements, so its reader may be replaced
    fresh: bool = False  # it never yields the same object twice, so its elements need no copy
    gives_keys: bool = False  # of a source, as a custom order does
    regrouped: bool = False

    def samples(self, shard: int, positions: Iterable[int]) -> list[Any]:
        return list(positions if self.shard_count == 1 else zip(itertools.repeat(shard), positions))

    def sample(self, shard: int, position: int) -> Any:
        return self.samples(shard, [position])[0]

    def read(self, elements: Iterator[Any], task: Read, progress: MutableSequence[int]) -> Portion:
        found: list[Any] = []
        failure = None
        progress[MARK] = 1
        try:
            for progress[MARK], element in enumerate(itertools.islice(elements, task.stop - task.start), 2):
                found.append(element if self.fresh else copy_value(element))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failure = Failure.of(error, self.name, self.sample(task.shard, task.start + len(found)), skippable=False)
        column = stacked(found) if self.regrouped else found
        return Portion(column, failure, bytes_in(column) if task.room else 0)


class History(Protocol):
    """For workers whose state runs on from task to task: what it takes to bring a replacement up to date."""

    def record(self, task: Compute, result: Computed) -> None:
        """Called for each result, in the order in which its worker made them."""

    def for_new_worker(self, task: Compute) -> Compute:
        """The task, for a worker that has run none of those before it."""


class _Part(NamedTuple):
    """Laid out, and yet to run."""

    starts: Sequence[int]
    elements: Iterable[Any]
    samples: Sequence[Any]
    starters: list[tuple[int, Callable[[], None]]]


@dataclass
class Program:
    """All that a worker needs to run the tasks of any epoch."""

    stages: list[FusedStage] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    roots: list[tuple[str, Any]] = field(default_factory=list)  # the user's objects, by the names that errors use
    sources: list[Source] = field(default_factory=list)
    overlapped: set[str] = field(default_factory=set)  # the stages with a `concurrency`
    stop_at_failure: bool = True
    skips_calls: bool = False  # a call that keeps crashing or stalling is one sample's failure, and the pass goes on
    setup: Callable[[int], None] | None = None  # run with the worker's number before its first task
    reseeds: bool = True  # random generators are seeded anew for each task
    history: History | None = None
    watches_draws: bool = False  # a task that draws from a random generator raises `seeds.Drew`

    @property
    def runs_user_code(self) -> bool:
        return bool(self.streams) or any(stage.node.runs_user_code for stage in self.stages)

    @property
    def starts_calls_ahead(self) -> bool:
        """It has a stage with `concurrency`, or an `async def` one."""
        return any(stage.node.leads for stage in self.stages)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "roots": [], "history": None}

    def _lay_out(self, task: Compute, progress: Any, allocate: Allocate) -> tuple[list[_Part], TaskContext]:
        stage = self.stages[task.stage]
        node, starts = stage.node, task.merged or (task.start,)
        context = TaskContext(progress, allocate, task.items, task.start * node.grain)
        context.output, context.stop_at_failure, context.skipped_calls = node, self.stop_at_failure, task.skipped_calls
        if task.merged and stage.fetches_together:
            return [_Part(starts, *node.fetch(np.array(starts, np.int64), task.key, context), [])], context
        parts = []
        for start, stop in zip(starts, [*(start + stage.size for start in starts[:-1]), task.stop]):
            context.starters = []
            fetched = node.fetch(np.arange(start, stop, dtype=np.int64), task.key, context)
            parts.append(_Part((start,), *fetched, context.starters))
        context.starters = []  # they hold the run, and a cycle would keep its buffers from being used again
        return parts, context

    def compute(
        self, task: Compute, progress: MutableSequence[int], allocate: Allocate, seed: Seed | None = None,
        begin_calls: BeginCalls | None = None, keep: Keep = copy_element, brake: "Brake | None" = None,
    ) -> Computed:  # fmt: skip
        """`seed(*parts)` is called as each task begins. `keep` copies an element that later calls might change.

        With a `brake`, which holds it in the meantime, a long task is answered in parts.
        """
        stage = self.stages[task.stage]
        if task.part and task.start == task.stop:  # nothing more is wanted of a task that may be paused here
            if brake is not None:
                brake.drop(task.stage)
            return Computed([], [], [])
        if brake is None and task.part:
            task = task._replace(part=0)

        def begin() -> Generator[Computed, None, None]:
            if task.done and task.merged:  # its line sends the one task of these that was paused
                raise DataError("the worker that held a paused task is gone")
            parts, context = self._lay_out(task, progress, allocate)
            context.begin_calls = begin_calls
            return _Making(stage, task, context, seed, keep).results(parts)

        if brake is None or not (task.part or task.done):
            return next(begin())
        return brake.next_part(task, begin)

    def locate(self, task: Task, mark: int, origin: int = 0) -> tuple[str, Any]:
        """The stage and the sample that a mark stands for; with mark 0, those of the task as a whole."""
        if isinstance(task, Read):
            stream = self.streams[task.stream]
            return stream.name, stream.sample(task.shard, task.start + max(mark, 1) - 1)
        try:
            parts, context = self._lay_out(task, None, np.empty)
        except Exception:  # laying it out is what failed
            return "the pipeline", NOTHING
        if mark and context.knows(mark):
            return context.locate(mark, origin)
        samples = [sample for part in parts for sample in part.samples]
        return "the pipeline", samples[0] if len(samples) == 1 else samples

    def place(self, task: Task, mark: int, origin: int = 0) -> str:
        return place(*self.locate(task, mark, origin))

    def blame(self, error: BaseException, task: Task, progress: Sequence[int]) -> BaseException:
        """An error that escaped from a task, made fit to end the pass with."""
        return Failure.of(error, self.place(task, progress[MARK], progress[ORIGIN]), NOTHING).surrender()

    def refuse_result(self, error: Exception, task: Task) -> BaseException:
        if error.__cause__ is not None and remedy(error.__cause__):  # the result is not at fault
            return self.blame(error.__cause__, task, (0, 0))
        if not isinstance(error, ShippingError):
            return self.blame(error, task, (0, 0))
        where = self.place(task, 0)
        if isinstance(task, Read) and task.stop > task.start + 1:
            where += f" or one of those after it: {list(range(task.start + 1, task.stop))[:1024]}"
        return ShippingError(
            f"the result of {where} can't be sent from its worker: {error}. Return arrays and plain data, "
            "or keep the work in this process with workers=fl.Threads(n) or workers=0 (in a DataLoader, num_workers=0)."
        )

    def detach(self, task: Task, result: Any) -> Any:
        """A result that shares no memory with the user's objects, as if it had come from another process."""
        if isinstance(task, Read):
            return result
        stage = self.stages[task.stage]
        if stage.makes_copies or stage.copies_at_once(task):
            return result
        return result._replace(elements=owned(result.elements))


def call_setup(setup: Callable[[], object], worker: int) -> None:
    """The user's `setup=`, which isn't told the worker's number, as a `Program.setup`."""
    setup()


def weigh(result: Computed | Portion) -> int:
    """About how many bytes it holds."""
    return result.size or (len(result.elements) and len(result.elements) * size_of(result.elements[0]))


class _Making:
    """Runs the tasks of one `Compute`, for as long as their results have room."""

    def __init__(self, stage: FusedStage, task: Compute, context: TaskContext, seed: Seed | None, keep: Keep) -> None:
        self._stage, self._task, self._context, self._seed = stage, task, context, seed
        self._keep = keep if stage.copies_at_once(task) else None
        self._left = len(task.merged) or 1  # tasks that have not begun
        self._given_back = 0  # how many of those an earlier result has told of
        self._is_full = False  # so no other task may begin
        # Of the result under way:
        self._columns: list[Any] = []
        self._names: list[Any] = []
        self._counts: list[int] = []
        self._size = 0

    def results(self, parts: list[_Part]) -> Generator[Computed, None, None]:
        """One result, unless it pauses."""
        node = self._stage.node
        for part in self._started_ahead(parts, node.leads) if node.leads else parts:
            if len(part.starts) == 1:
                self._begin(part.starts[0])
            else:
                self._context.pace = functools.partial(self._paced, part.starts)
            if node.aligned:
                self._make_aligned(part)
            else:
                yield from self._make_unaligned(part)
            if self._is_full and not node.leads:
                break
        self._context.pace = iter  # a cycle would keep the run's buffers from being used again
        yield self._result(paused=False)

    def _seed_at(self, start: int, *more: int) -> None:
        if self._seed is not None:
            self._seed(self._task.key, self._task.stage, self._stage.shard_spec.position(start), *more)

    def _begin(self, start: int) -> None:
        self._left -= 1
        self._seed_at(start)

    def _paced(self, starts: Sequence[int], elements: Iterable[Any]) -> Iterator[Any]:
        """Each task is seeded just before its one element is made."""
        remaining = iter(elements)
        for start in starts:
            if self._is_full:
                return
            self._begin(start)
            yield from itertools.islice(remaining, 1)

    def _add_size(self, size: int) -> None:
        self._size += size
        if 0 < self._task.room < self._size:
            self._is_full = True

    def _make_aligned(self, part: _Part) -> None:
        is_merged = len(part.starts) > 1
        elements = self._context.pace(part.elements) if is_merged else part.elements
        weighs_each = is_merged and self._task.room > 0
        if weighs_each:
            made = []
            for element in elements if self._keep is None else map(self._keep, elements):
                made.append(element)
                self._add_size(size_of(element))
        else:
            made = self._all_of(elements)
        self._add_column(made, list(part.samples)[: len(made)], is_weighed=weighs_each)

    def _all_of(self, elements: Iterable[Any]) -> Any:
        if self._keep is None:
            return list(elements)
        if self._stage.regrouped and self._stage.size >= _WORTH_STACKING:
            return copied_at_once(iter(elements))
        return list(map(self._keep, elements))

    def _make_unaligned(self, part: _Part) -> Iterator[Computed]:
        """Yields a result at each pause."""
        task, progress, keep = self._task, self._context.progress, self._keep
        elements = iter(part.elements)
        if task.done and sum(1 for _ in itertools.islice(elements, task.done)) < task.done:
            raise DataError(
                "a flat_map that was run again, after its worker was lost, gave fewer elements than before. "
                "Make it give the same ones each time, or use fl.stream(fn, shards=...)."
            )
        weighs_each = task.part > 0 or (len(part.starts) > 1 and task.room > 0)
        made: list[Any] = []
        origins: list[int] = []
        counted = 0  # tasks of this part that earlier results have ended
        left_before = self._left if len(part.starts) > 1 else self._left + 1
        size_before = self._size  # only a task that is long by itself pauses
        if not weighs_each:
            made = self._all_of(_noting(elements, origins, progress))
            self._add_outputs(part, made, origins, range(left_before - self._left), is_weighed=False)
            return
        for element in elements:
            if keep is not None:
                element = keep(element)
            made.append(element)
            origins.append(progress[ORIGIN])
            self._add_size(size_of(element))
            if 0 < task.part <= self._size - size_before:
                self._is_full, mark = True, progress[MARK]
                begun = left_before - self._left
                self._add_outputs(part, made, origins, range(counted, begun), is_weighed=True)
                origin, made, origins, counted, size_before = origins[-1], [], [], begun - 1, 0
                del element
                yield self._result(paused=True)
                progress[MARK], progress[ORIGIN] = mark, origin
        self._add_outputs(part, made, origins, range(counted, left_before - self._left), is_weighed=True)

    def _add_outputs(self, part: _Part, made: list[Any], origins: list[int], tasks: range, is_weighed: bool) -> None:
        if len(part.starts) > 1:
            self._counts += np.bincount(origins, minlength=tasks.stop).tolist()[tasks.start :]
        else:
            self._counts.append(len(made))
        self._add_column(made, [part.samples[origin] for origin in origins], is_weighed)

    def _add_column(self, made: list[Any], names: list[Any], is_weighed: bool) -> None:
        column = made
        if self._stage.regrouped and len(made) >= _WORTH_STACKING:
            column = stacked(made, self._context.allocate)
        if self._task.room and not is_weighed:
            self._add_size(bytes_in(column))
        self._columns.append(column)
        self._names += names

    def _result(self, paused: bool) -> Computed:
        elements = joined(self._columns)
        if self._stage.regrouped:
            elements = stacked(elements, self._context.allocate)
        names = self._names if self._stage.named else [None] * len(elements)
        result = Computed(elements, names, self._counts, self._size, self._left - self._given_back, paused)
        self._columns, self._names, self._counts, self._size = [], [], [], 0
        self._given_back = self._left
        return result

    def _started_ahead(self, parts: list[_Part], leads: Sequence[int]) -> Iterator[_Part]:
        """Each part in its turn, with the overlapping calls of the next ones begun. Lower stages are further ahead."""
        distances = [2 * sum(leads[level:]) for level in range(len(leads))]
        turn = -distances[0]
        while turn < len(parts):
            if self._is_full:  # those whose calls have begun are finished, and no others
                del parts[turn + distances[0] :]
            for level, distance in enumerate(distances):
                if 0 <= turn + distance < len(parts):
                    part = parts[turn + distance]
                    self._seed_at(part.starts[0], level)  # so that how tasks were merged can't change a draw
                    for start in (start for own_level, start in part.starters if own_level == level):
                        start()
            if turn >= 0:
                yield parts[turn]
            turn += 1


def _noting(elements: Iterable[Any], origins: list[int], progress: MutableSequence[int]) -> Iterator[Any]:
    for element in elements:
        origins.append(progress[ORIGIN])
        yield element
