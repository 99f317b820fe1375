"""The program of a plan: all that a worker needs to run its tasks.

A task (`task.py`) is only a few numbers. The `Program` gives them their meaning: it holds the fragments that
`Compute` tasks name, and the streams that `Read` tasks name, with the user's functions and data inside them. It goes to
each worker once for a pass, in the snapshot. The user's process keeps a copy too, with which it turns the place where a
worker failed into the name of a stage and a sample.
"""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import numpy as np

from feedline.data.columns import copied, from_samples, nbytes
from feedline.data.copying import copy_value
from feedline.data.failures import NOTHING, Failure, place
from feedline.data.memory import Allocate
from feedline.errors import DataError, ShippingError
from feedline.shortages import remedy
from feedline.tasks.brake import Brake
from feedline.tasks.computation import Computation, Reseed
from feedline.tasks.context import MARK, ORIGIN, BeginCalls, Name
from feedline.tasks.fragment import Fragment
from feedline.tasks.indexed import Source
from feedline.tasks.task import Compute, Computed, Portion, Read, Result, Task
from feedline.tasks.timeout import TIMEOUT

_LIGHT_BYTES, _LIGHT_SECONDS = 32 << 10, 0.001  # of one read


@dataclass
class Stream:
    """Data that can only be read in order. Each of its shards is one iterator, which lives in one worker."""

    name: str
    open: Callable[[int, int, int], Iterator[Any]]  # of the shard's number, the epoch and the seed
    shard_count: int = 1
    repeatable: bool = False  # opening it again gives the same elements, so its reader may be replaced
    fresh: bool = False  # it never yields the same object twice, so its elements need no copy
    gives_keys: bool = False  # of a source, as a custom order does
    regrouped: bool = False
    longest_read: int = 0  # if reads may grow while their elements prove light: up to how many

    def samples(self, shard: int, positions: Iterable[int]) -> list[Name]:
        """The names by which errors know these elements: their positions, with the shard if there are several."""
        return list(positions if self.shard_count == 1 else zip(itertools.repeat(shard), positions))

    def sample(self, shard: int, position: int) -> Name:
        return self.samples(shard, [position])[0]

    def read(self, elements: Iterator[Any], task: Read, progress: MutableSequence[int]) -> Portion:
        """The task's elements, taken from its shard's iterator. An error of the iterator ends the portion."""
        found: list[Any] = []
        failure = None
        progress[MARK], began = 1, time.perf_counter()
        try:
            for element in itertools.islice(elements, task.stop - task.start):
                progress[MARK] = len(found) + 2  # mark n is the making of the nth element, and the next is due
                found.append(element if self.fresh else copy_value(element))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failure = Failure.of(error, self.name, self.sample(task.shard, task.start + len(found)), skippable=False)
        column = from_samples(found) if self.regrouped else found
        size = nbytes(column) if task.room or self.longest_read else 0
        is_light = size < _LIGHT_BYTES and time.perf_counter() - began < _LIGHT_SECONDS
        return Portion(column, failure, size if task.room else 0, is_light=is_light)


class History(Protocol):
    """For workers whose state runs on from task to task: what it takes to bring a replacement up to date."""

    def record(self, task: Compute, result: Computed) -> None:
        """Called for each result, in the order in which its worker made them."""

    def for_new_worker(self, task: Compute) -> Compute:
        """The task, for a worker that has run none of those before it."""


@dataclass
class Program:
    """All that a worker needs to run the tasks of any epoch."""

    fragments: list[Fragment] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    roots: list[tuple[str, object]] = field(default_factory=list)  # the user's objects, by the names that errors use
    sources: list[Source] = field(default_factory=list)
    overlapped: set[str] = field(default_factory=set)  # the stages with a `concurrency`
    stop_at_failure: bool = True
    skips_calls: bool = False  # a call that keeps crashing or stalling is one sample's failure, and the pass goes on
    setup: Callable[[int], None] | None = None  # run with the worker's number before its first task
    reseeds: bool = True  # random generators are seeded anew for each task
    history: History | None = None
    timeout: float = field(default_factory=TIMEOUT.get)  # the loader's, for the URLs that a task reads
    watches_draws: bool = False  # a task that draws from a random generator raises `seeds.Drew`

    @property
    def runs_user_code(self) -> bool:
        """If not, it only gathers from arrays and tables, which threads can do."""
        return bool(self.streams) or any(fragment.node.runs_user_code for fragment in self.fragments)

    @property
    def starts_calls_ahead(self) -> bool:
        """It has a stage with `concurrency`, or an `async def` one."""
        return any(fragment.node.leads for fragment in self.fragments)

    def __getstate__(self) -> dict[str, Any]:
        """Workers get neither of the two fields that are only for the user's process."""
        return {**vars(self), "roots": [], "history": None}

    def compute(
        self, task: Compute, progress: MutableSequence[int], allocate: Allocate, reseed: Reseed | None = None,
        begin_calls: BeginCalls | None = None, brake: Brake | None = None,
    ) -> Computed:  # fmt: skip
        """Run a task.

        Args:
            task: what to compute.
            progress: where the mark of each call is written before the call is made.
            allocate: gives the arrays that will leave with the result.
            reseed: is called as each task begins, with the numbers that decide its draws.
            begin_calls: runs the calls of stages with a `concurrency`.
            brake: holds a long task between its parts. Without one, the task runs to its end.
        """
        if task.part and task.start == task.stop:  # nothing more is wanted of a task that may be paused here
            if brake is not None:
                brake.drop(task.fragment)
            return Computed([], [], [])
        if brake is None and task.part:
            task = task._replace(part=0)

        def begin() -> Generator[Computed, None, None]:
            if task.done and task.merged:  # the scheduler then runs the one task of these that was paused
                raise DataError("the worker that held a paused task is gone")
            fragment = self.fragments[task.fragment]
            layouts, context = fragment.lay_out(task, progress, allocate)
            context.stop_at_failure, context.begin_calls = self.stop_at_failure, begin_calls
            return Computation(fragment, task, context, reseed).results(layouts)

        if brake is None or not (task.part or task.done):
            return next(begin())
        return brake.next_part(task, begin)

    def locate(self, task: Task, mark: int, origin: int = 0) -> tuple[str, Name]:
        """The stage and the sample that a mark stands for; with mark 0, those of the task as a whole."""
        if isinstance(task, Read):
            stream = self.streams[task.stream]
            return stream.name, stream.sample(task.shard, task.start + max(mark, 1) - 1)
        try:
            layouts, context = self.fragments[task.fragment].lay_out(task, None, np.empty)
        except Exception:  # laying it out is what failed
            return "the pipeline", NOTHING
        if mark and context.knows(mark):
            return context.locate(mark, origin)
        samples = [sample for layout in layouts for sample in layout.samples]
        return "the pipeline", samples[0] if len(samples) == 1 else samples

    def place(self, task: Task, mark: int, origin: int = 0) -> str:
        """What `locate` finds, in words."""
        return place(*self.locate(task, mark, origin))

    def blame(self, error: BaseException, task: Task, progress: Sequence[int]) -> BaseException:
        """An error that escaped from a task, made fit to end the pass with."""
        return Failure.of(error, self.place(task, progress[MARK], progress[ORIGIN]), NOTHING).surrender()

    def refuse_result(self, error: Exception, task: Task) -> BaseException:
        """The error to end the pass with, given the one that kept a task's result from leaving its worker."""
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

    def detach(self, task: Task, result: Result) -> Result:
        """A result that shares no memory with the user's objects, as if it had come from another process."""
        if isinstance(task, Read):
            return result
        fragment = self.fragments[task.fragment]
        if fragment.makes_copies or fragment.copies_at_once(task):
            return result
        return result._replace(elements=cast("Sequence[Any]", copied(result.elements, arrays=False)))


def call_setup(setup: Callable[[], object], worker: int) -> None:
    """The user's `setup=`, which isn't told the worker's number, as a `Program.setup`."""
    setup()
