"""One execution of one task: what its nodes share, and the record of where it has got to.

When a task is laid out, each node that will call the user's code reserves a range of numbers, one *mark* for each call.
Before a call, the node stores its mark in `progress`, which for a worker process is shared memory. The layout is the
same wherever it is made, so a mark is enough to name the stage and the sample: for an error here, and for a crash or a
stall in the user's process.
"""

import bisect
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from feedline.data.failures import NOTHING, Failed, Failure, Incomplete
from feedline.data.memory import Allocate
from feedline.errors import StallError, StoreError, WorkerCrashError

if TYPE_CHECKING:
    from feedline.tasks.overlapping import OverlappedMap

# Two integers tell where a task is, and cost one store for each call of the user's code. Another process can read
# them after a crash, and turn them into a stage and a sample by laying out the same task without running it.
MARK = 0  # which call is under way; 0 before the first
ORIGIN = 1  # behind a filter or flat_map: which of the task's inputs it came from

_UNCOUNTED = 1 << 40

Name = object  # by which errors know a sample: its index or key, or a list of them for a batch
Item = tuple[Name, Any]  # with its value, which is whatever the user's code made
# A call that must fail and not run: mark, is a stall, message, how, stack.
SkippedCall = tuple[int, bool, str, str, str]
Call = Callable[[], Any]  # waits for the result of a call that has begun
BeginCalls = Callable[["OverlappedMap", Sequence[Any]], Sequence[Call]]  # of a stage, on these arguments


class Abandoned(Exception):
    """A sample failed and none may be skipped, so the rest of its batch is not worth making."""

    def __init__(self, failed: Failed) -> None:
        self.failed = failed


class Span(NamedTuple):
    """The marks of one stage's calls on some samples."""

    first: int
    stage: str
    samples: Sequence[Name]
    aligned: bool


class Watcher:
    """Stands in for a task's progress, to see each mark as it is made."""

    context: "TaskContext | None" = None

    def lap(self, mark: int) -> None:
        """What comes next is this call's work, though the last call is still the one to blame for a crash."""


class TaskContext:
    """What every node's `fetch` is given.

    Args:
        progress: two integers, at `MARK` and `ORIGIN`. Without it, nobody else sees the marks.
        allocate: gives the arrays that will leave with the result.
        items: the task's input, if its fragment reads a sequential node.
        first_item: the position of the first of those in that node.
    """

    def __init__(
        self,
        progress: MutableSequence[int] | None = None,
        allocate: Allocate = np.empty,
        items: Sequence[Item] = (),
        first_item: int = 0,
    ) -> None:
        self.progress = [0, 0] if progress is None else progress
        self.allocate = allocate
        self.items, self.first_item = items, first_item
        self.output: object = None  # the node whose batches leave the task, and so are worth a shared buffer
        self.stop_at_failure = False
        self.abandoning = False  # a batch is being filled that one failure would end
        self.skipped_calls: Sequence[SkippedCall] = ()
        self.begin_calls: BeginCalls | None = None
        self.starters: list[tuple[int, Callable[[], None]]] = []  # of overlapping stages, by how many such lie below
        self.pace: Callable[[Iterable[Any]], Iterator[Any]] = iter  # seeds merged tasks as each one's input is drawn
        self.seed: Callable[[], None] | None = None  # seeds the task under way, if that was left to its top node
        self.spans: list[Span] = []
        self._next_mark = 1
        self.watcher = progress if isinstance(progress, Watcher) else None
        if self.watcher is not None:
            self.watcher.context = self

    def marks(self, stage: str, samples: Sequence[Name], aligned: bool = True) -> range:
        """Reserve a mark for each call that a stage will make on these samples."""
        first = self._next_mark
        self._next_mark += len(samples) if aligned else _UNCOUNTED
        self.spans.append(Span(first, stage, samples, aligned))
        return range(first, self._next_mark)

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, raising in place of each call that is known to cost the worker."""

        def call(*arguments: Any) -> Any:
            for mark, is_stall, message, how, stack in self.skipped_calls:
                if mark == self.progress[MARK]:
                    error = (StallError if is_stall else WorkerCrashError)(message)
                    error.how, error.stack = how, stack
                    raise error
            return function(*arguments)

        return call if self.skipped_calls else function

    def knows(self, mark: int) -> bool:
        return mark < self._next_mark

    def locate(self, mark: int, origin: int) -> tuple[str, Name]:
        """The stage and the sample that a mark stands for."""
        span = bisect.bisect_right(self.spans, mark, key=operator.itemgetter(0)) - 1
        first, stage, samples, aligned = self.spans[span]
        return stage, samples[mark - first if aligned else origin]

    def failure(self, error: BaseException, skippable: bool = True) -> Failure:
        """Of the call under way."""
        if isinstance(error, (KeyboardInterrupt, StoreError)):  # these are no sample's fault
            raise error
        return Failure.of(error, *self.locate(self.progress[MARK], self.progress[ORIGIN]), skippable)

    def failed(self, error: BaseException, skippable: bool = True) -> Failed:
        """What takes the place of the result of the call under way."""
        rest = vars(error).pop("rest", NOTHING) if isinstance(error, Incomplete) else NOTHING
        return self.settle(Failed(rest, [self.failure(error, skippable)]))

    @contextlib.contextmanager
    def going_on(self) -> Iterator[None]:
        """Within it a failure is an element like any other, even while a batch is being filled."""
        outer, self.abandoning = self.abandoning, False
        try:
            yield
        finally:
            self.abandoning = outer

    def settle(self, failed: Failed) -> Failed:
        """Gives the failure back, to take its sample's place, unless it ends the batch that is being filled."""
        if self.abandoning:
            raise Abandoned(failed)
        return failed
