"""A job: a task on its way through the engine, from the pass that wants it to a worker and back.

A reorder buffer makes each job and reads how it ended. Only the scheduler changes its state in between, and
`scheduler.py` draws the transitions.
"""

import enum
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from feedline.tasks.task import Compute, Read, Task
from feedline.workers.pool import HERE, Answer, Snapshot

_NO_ANSWER = Answer(HERE)


class State(enum.Enum):
    """A job is *open* in the first two. It never leaves any of the others."""

    WAITING = enum.auto()  # in the scheduler, for a worker
    SENT = enum.auto()  # in the queue of exactly one worker
    DONE = enum.auto()  # `answer` has its result
    FAILED = enum.auto()  # `answer` has the error that ends the pass at this place
    SPLIT = enum.auto()  # it was merged and has failed, and `pieces` take its place
    DECLINED = enum.auto()  # none of it has run, for lack of room: its reorder buffer will make new jobs of it
    CANCELLED = enum.auto()  # nobody wants it any more


_OPEN = State.WAITING, State.SENT


@dataclass(eq=False, slots=True)
class Job:
    """One message for a worker, and all that is known of it."""

    task: Task  # as it is sent
    snapshot: Snapshot
    parts: Sequence[Task]  # the tasks that it stands for: several if it is merged
    rank: tuple[int, ...] = ()  # lower goes first; it begins with the serial number of its pass
    pin: int | None = None  # the only slot that may run it
    state: State = State.WAITING
    answer: Answer = _NO_ANSWER
    pieces: Sequence["Job"] = ()
    carried: int = 0  # bytes of the items in its tasks
    # Its record, for `retries.py`:
    stalled: bool = False
    blame: Counter[tuple[int, int]] | None = None  # for deaths, by the mark and origin of the call under way
    doubted_at: int = 0  # the size of the grown pool in which it failed, unless it then failed in a smaller one too

    @property
    def is_open(self) -> bool:
        return self.state in _OPEN

    @property
    def kind(self) -> Hashable:
        """Jobs of one kind take about equally long."""
        task = self.task
        return ("stream", task.stream) if isinstance(task, Read) else task.fragment

    @property
    def is_merged(self) -> bool:
        return isinstance(self.task, Compute) and bool(self.task.merged)

    @property
    def may_pause(self) -> bool:
        return isinstance(self.task, Compute) and self.task.part > 0

    @property
    def is_paused(self) -> bool:
        return self.state is State.DONE and self.answer.result.paused

    @property
    def holder(self) -> int | None:
        """The slot of the worker that has paused this job, or that was chosen for it because it may pause."""
        if self.is_open and self.may_pause:
            return self.pin
        return self.answer.slot if self.is_paused else None
