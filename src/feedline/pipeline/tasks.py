"""Tasks, and the program that gives them their meaning. Every kind of worker runs this code."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.errors import ShippingError
from feedline.pipeline.batching import Batch
from feedline.pipeline.columns import joined, owned, stacked
from feedline.pipeline.failures import NOTHING, Failure, own_element, place
from feedline.pipeline.ranks import WHOLE, Deal
from feedline.pipeline.run import MARK, ORIGIN, BeginCalls, Item, Run, Shunned
from feedline.pipeline.shortages import remedy
from feedline.pipeline.stacking import Allocate
from feedline.pipeline.steps import Source, Step
from feedline.pipeline.structure import own, size_of, steady


class Compute(NamedTuple):
    """The elements of one segment at positions `start` up to `stop`."""

    segment: int
    key: int
    start: int
    stop: int
    items: Sequence[Item] = ()
    merged: tuple[int, ...] = ()  # if it stands for several tasks that are run together: where each starts
    careful: bool = False  # a worker was lost on it, so its calls may not overlap, to show which one is to blame
    shunned: tuple[Shunned, ...] = ()


def merge(tasks: Sequence[Compute]) -> Compute:
    first = tasks[0]
    items = joined(task.items for task in tasks) if first.items else ()
    return Compute(first.segment, first.key, first.start, tasks[-1].stop, items, tuple(task.start for task in tasks))


class Read(NamedTuple):
    """Elements `start` up to `stop` of one shard of a stream. `cursor` names its iterator within the reader."""

    stream: int
    key: int
    start: int
    stop: int
    epoch: int
    shard: int
    cursor: int


Task = Compute | Read


Seed = Callable[..., Any]
Keep = Callable[[Any], Any]

_WORTH_STACKING = 32  # elements of one task; fewer wait for those of the tasks that it is merged with


class Computed(NamedTuple):
    """What a `Compute` made."""

    elements: Sequence[Any]
    names: list[Any]
    counts: list[int]  # if they are not aligned: how many each task gave


class Portion(NamedTuple):
    """What a `Read` found: fewer elements than it asked for at the end of the shard, or before a failure."""

    elements: Sequence[Any]
    failure: Failure | None


@dataclass
class Segment:
    """A tree of steps that runs as one task."""

    step: Step
    size: int  # positions in a task
    named: bool  # its results say which samples they are, for a later segment to name in errors
    regrouped: bool  # its results are taken apart again, so small arrays may travel stacked
    deal: Deal = WHOLE  # so that ranks with one seed draw differently

    def can_merge(self, task: Compute, following: Compute) -> bool:
        if self.step.in_turn or (task.items and task.stop != following.start):
            return False
        if self.fetches_together:
            return task.stop - task.start == 1 == following.stop - following.start
        return task.stop - task.start == self.size

    @functools.cached_property
    def fetches_together(self) -> bool:
        """Whether merged tasks, of one position each, are laid out as one. Overlapping calls begin a task at a time."""
        step = self.step
        return step.separable and not step.leads and (self.size == 1 or (step.aligned and not step.single))

    @functools.cached_property
    def name(self) -> str:
        """Its named steps, from the source up."""
        names = []
        step: Any = self.step
        while step is not None:
            names.append(getattr(step, "name", ""))
            step = getattr(step, "child", None) or getattr(step, "children", [None])[0]
        return ".".join(filter(None, reversed(names)))

    @property
    def makes_copies(self) -> bool:
        return isinstance(self.step, Batch) and self.step.collation.function is None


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
                found.append(element if self.fresh else own(element))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failure = Failure.of(error, self.name, self.sample(task.shard, task.start + len(found)), skippable=False)
        return Portion(stacked(found) if self.regrouped else found, failure)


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

    segments: list[Segment] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    roots: list[tuple[str, Any]] = field(default_factory=list)  # the user's objects, by the names that errors use
    sources: list[Source] = field(default_factory=list)
    overlapped: set[str] = field(default_factory=set)  # the stages with a `concurrency`
    stop_at_failure: bool = True
    shuns: bool = False  # a call that keeps crashing or stalling is one sample's failure, and the pass goes on
    setup: Callable[[int], None] | None = None  # run with the worker's number before its first task
    reseeds: bool = True  # random generators are seeded anew for each task
    history: History | None = None
    watches_draws: bool = False  # a task that draws from a random generator raises `seeds.Drew`

    @property
    def runs_user_code(self) -> bool:
        return bool(self.streams) or any(segment.step.runs_user_code for segment in self.segments)

    @property
    def starts_calls_ahead(self) -> bool:
        """It has a stage with `concurrency`, or an `async def` one."""
        return any(segment.step.leads for segment in self.segments)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "roots": [], "history": None}

    def _lay_out(self, task: Compute, progress: Any, allocate: Allocate) -> tuple[list[_Part], Run]:
        segment = self.segments[task.segment]
        step, starts = segment.step, task.merged or (task.start,)
        run = Run(progress, allocate, task.items, task.start * step.grain)
        run.output, run.stop_at_failure, run.shunned = step, self.stop_at_failure, task.shunned
        if task.merged and segment.fetches_together:
            return [_Part(starts, *step.fetch(np.array(starts, np.int64), task.key, run), [])], run
        parts = []
        for start, stop in zip(starts, [*(start + segment.size for start in starts[:-1]), task.stop]):
            run.starters = []
            fetched = step.fetch(np.arange(start, stop, dtype=np.int64), task.key, run)
            parts.append(_Part((start,), *fetched, run.starters))
        run.starters = []  # they hold the run, and a cycle would keep its buffers from being used again
        return parts, run

    def compute(
        self, task: Compute, progress: MutableSequence[int], allocate: Allocate, seed: Seed | None = None,
        begin_calls: BeginCalls | None = None, keep: Keep = own_element,
    ) -> Computed:  # fmt: skip
        """`seed(*parts)` is called as each task begins. `keep` copies an element that a later task might change."""
        segment = self.segments[task.segment]
        parts, run = self._lay_out(task, progress, allocate)
        run.begin_calls, leads = begin_calls, segment.step.leads

        def seed_at(start: int, *more: int) -> None:
            if seed is not None:
                seed(task.key, task.segment, segment.deal.position(start), *more)

        ordered = _started_ahead(parts, leads, seed_at) if leads else parts
        kept = keep if task.merged and not segment.makes_copies else None
        columns, names, counts = zip(*(_make(segment, part, run, seed_at, kept) for part in ordered))
        elements = stacked(joined(columns), allocate) if segment.regrouped else joined(columns)
        return Computed(elements, joined(names) if segment.named else [None] * len(elements), joined(counts))

    def locate(self, task: Task, mark: int, origin: int = 0) -> tuple[str, Any]:
        """The stage and the sample that a mark stands for; with mark 0, those of the task as a whole."""
        if isinstance(task, Read):
            stream = self.streams[task.stream]
            return stream.name, stream.sample(task.shard, task.start + max(mark, 1) - 1)
        try:
            parts, run = self._lay_out(task, None, np.empty)
        except Exception:  # laying it out is what failed
            return "the pipeline", NOTHING
        if mark and run.knows(mark):
            return run.locate(mark, origin)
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
            "or keep the work in this process with workers=fl.Threads(n) or workers=0."
        )

    def detach(self, task: Task, result: Any) -> Any:
        """A result that shares no memory with the user's objects, as if it had come from another process."""
        if isinstance(task, Read) or task.merged or self.segments[task.segment].makes_copies:
            return result
        return result._replace(elements=owned(result.elements))


def call_setup(setup: Callable[[], object], worker: int) -> None:
    """The user's `setup=`, which isn't told the worker's number, as a `Program.setup`."""
    setup()


def weigh(result: Computed | Portion) -> int:
    """About how many bytes it holds."""
    return len(result.elements) and len(result.elements) * size_of(result.elements[0])


def _make(segment: Segment, part: _Part, run: Run, seed_at: Seed, keep: Keep | None) -> Computed:
    (starts, elements, samples, _), aligned = part, segment.step.aligned
    origins: list[int] = []
    if not aligned:
        elements = _noting(elements, origins, run.progress)
    if len(starts) > 1:
        run.pace = functools.partial(_seeding, starts, seed_at)
        elements = run.pace(elements) if aligned else elements
        made = list(map(keep, elements) if keep else elements)
    else:
        seed_at(starts[0])
        made = list(elements if aligned and len(samples) == 1 else steady(elements))
    column = stacked(made, run.allocate) if segment.regrouped and len(made) >= _WORTH_STACKING else made
    column = owned(column, keep) if keep and len(starts) == 1 else column
    if aligned:
        return Computed(column, list(samples), [])
    counts = np.bincount(origins, minlength=len(starts)).tolist() if len(starts) > 1 else [len(origins)]
    return Computed(column, [samples[origin] for origin in origins], counts)


def _started_ahead(parts: list[_Part], leads: Sequence[int], seed_at: Seed) -> Iterable[_Part]:
    """Each part in its turn, with the overlapping calls of the next ones begun. Lower stages are further ahead."""
    distances = [2 * sum(leads[level:]) for level in range(len(leads))]
    for turn in range(-distances[0], len(parts)):
        for level, distance in enumerate(distances):
            if 0 <= turn + distance < len(parts):
                part = parts[turn + distance]
                seed_at(part.starts[0], level)  # so that how tasks were merged can't change a draw
                for start in (start for own_level, start in part.starters if own_level == level):
                    start()
        if turn >= 0:
            yield parts[turn]


def _seeding(starts: Sequence[int], seed_at: Seed, elements: Iterable[Any]) -> Iterator[Any]:
    """Each task is seeded just before its one element is made."""
    return map(operator.itemgetter(1), zip(map(seed_at, starts), elements))


def _noting(elements: Iterable[Any], origins: list[int], progress: MutableSequence[int]) -> Iterator[Any]:
    for element in elements:
        origins.append(progress[ORIGIN])
        yield element
