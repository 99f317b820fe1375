"""Tasks, and the program that gives them their meaning. Every kind of worker runs this code."""

import itertools
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ShippingError
from feedline.pipeline.batching import Batch
from feedline.pipeline.columns import Columns
from feedline.pipeline.failures import NOTHING, Failure, own_element, place
from feedline.pipeline.ranks import WHOLE, Deal
from feedline.pipeline.run import MARK, ORIGIN, Item, Run
from feedline.pipeline.stacking import Allocate
from feedline.pipeline.steps import Fetched, Source, Step
from feedline.pipeline.structure import own, size_of, steady


class Compute(NamedTuple):
    """The elements of one segment at positions `start` up to `stop`."""

    segment: int
    key: int
    start: int
    stop: int
    items: Sequence[Item] = ()
    merged: int = 0  # if it stands for several tasks that are run together: the positions of each
    careful: bool = False  # a worker was lost on it, so its calls may not overlap, to show which one is to blame


def merge(tasks: Sequence[Compute]) -> Compute:
    first = tasks[0]
    items = Columns(item for task in tasks for item in task.items) if first.items else ()
    return Compute(first.segment, first.key, first.start, tasks[-1].stop, items, first.stop - first.start)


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


class Portion(NamedTuple):
    """What a `Read` found: fewer elements than it asked for at the end of the shard, or before a failure."""

    elements: list[Any]
    failure: Failure | None


@dataclass
class Segment:
    """A tree of steps that runs as one task."""

    step: Step
    named: bool  # its results say which samples they are, for a later segment to name in errors
    regrouped: bool  # its results are taken apart again, so small arrays may travel stacked
    deal: Deal = WHOLE  # so that ranks with one seed draw differently

    def can_merge(self, task: Compute, following: Compute) -> bool:
        adjacent = task.start + 1 == task.stop == following.start == following.stop - 1
        return adjacent and self.step.aligned and self.step.separable and not self.step.in_turn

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
    regrouped: bool = False

    def sample(self, shard: int, position: int) -> Any:
        return position if self.shard_count == 1 else (shard, position)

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
        return Portion(Columns(found) if self.regrouped else found, failure)


@dataclass
class Program:
    """All that a worker needs to run the tasks of any epoch."""

    segments: list[Segment] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    roots: list[tuple[str, Any]] = field(default_factory=list)  # the user's objects, by the names that errors use
    sources: list[Source] = field(default_factory=list)
    stop_at_failure: bool = True
    setup: Callable[[int], None] | None = None  # run with the worker's number before its first task

    @property
    def runs_user_code(self) -> bool:
        return bool(self.streams) or any(segment.step.runs_user_code for segment in self.segments)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "roots": []}

    def _lay_out(self, task: Compute, progress: MutableSequence[int] | None, allocate: Allocate) -> tuple[Fetched, Run]:
        step = self.segments[task.segment].step
        run = Run(progress, allocate, task.items, task.start * step.grain)
        run.output, run.stop_at_failure = step, self.stop_at_failure
        return step.fetch(np.arange(task.start, task.stop, dtype=np.int64), task.key, run), run

    def compute(
        self, task: Compute, progress: MutableSequence[int], allocate: Allocate, seed: Callable[..., Any] | None = None
    ) -> tuple[list[Any], list[Any]]:
        """The names of the resulting elements, and the elements. `seed(*parts)` is called as each task begins."""
        segment = self.segments[task.segment]
        (elements, samples), _ = self._lay_out(task, progress, allocate)
        if seed is not None:
            starts = range(task.start, task.stop if task.merged else task.start + 1)
            elements = _seeding(elements, [(task.key, task.segment, segment.deal.position(at)) for at in starts], seed)
        if not segment.step.aligned:
            origins: list[int] = []
            values = list(steady(_noting(elements, origins, progress)))
            samples = [samples[origin] for origin in origins]
        elif task.merged:
            values = list(elements if segment.makes_copies else map(own_element, elements))
        else:
            values = list(steady(elements) if len(samples) > 1 else elements)
        names = list(samples) if segment.named else [None] * len(values)
        return names, Columns(values) if segment.regrouped else values

    def place(self, task: Task, mark: int, origin: int = 0) -> str:
        """Words for the call that a mark stands for; with mark 0, for the task as a whole."""
        if isinstance(task, Read):
            stream = self.streams[task.stream]
            return place(stream.name, stream.sample(task.shard, task.start + max(mark, 1) - 1))
        try:
            (_, samples), run = self._lay_out(task, None, np.empty)
        except Exception:  # laying it out is what failed
            return "the pipeline"
        if mark and run.knows(mark):
            return place(*run.locate(mark, origin))
        return place("the pipeline", samples[0] if len(samples) == 1 else list(samples))

    def blame(self, error: BaseException, task: Task, progress: Sequence[int]) -> BaseException:
        """An error that escaped from a task, made fit to end the pass with."""
        return Failure.of(error, self.place(task, progress[MARK], progress[ORIGIN]), NOTHING).surrender()

    def refuse_result(self, error: Exception, task: Task) -> BaseException:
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
        return result[0], list(map(own_element, result[1]))

    @staticmethod
    def weigh(task: Task, result: Any) -> int:
        """About how many bytes a result holds."""
        elements = result.elements if isinstance(task, Read) else result[1]
        return len(elements) and len(elements) * size_of(elements[0])


def _seeding(elements: Iterator[Any], keys: list[tuple[int, ...]], seed: Callable[..., Any]) -> Iterator[Any]:
    for parts in keys:
        seed(*parts)
        yield from itertools.islice(elements, 1)
    yield from elements


def _noting(elements: Iterator[Any], origins: list[int], progress: MutableSequence[int]) -> Iterator[Any]:
    for element in elements:
        origins.append(progress[ORIGIN])
        yield element
