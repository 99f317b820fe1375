"""The interface between the engine and every kind of worker: inline, threads, clean or forked processes, and Ray.

A pool has numbered *slots*, with at most one worker in each. The engine sends a task to a slot, and the pool starts a
worker there if it has none. What comes back are events: an `Answer` for each task, in the order in which the worker got
them, or its `Death`. A pool decides nothing. Which task goes where, and what follows a death, is the scheduler's affair
(`engine/scheduler.py`).
"""

import abc
import contextlib
import selectors
import socket
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from feedline.ipc.channel import keep_from_forks
from feedline.tasks.program import Program
from feedline.tasks.task import Computed, Result, Task
from feedline.workers.usage import Usage

HERE = -1  # the slot of work that is done in the user's process, by the thread that drives
READERS = 1 << 20  # the first slot of the workers that read streams

# How long closing waits for a child that it has killed. That usually takes milliseconds, but on a busy machine a
# process may first have to finish a read from disk. One that isn't waited for would stay behind as a zombie.
DYING_SECONDS = 5.0


class Snapshot:
    """The program of a pass, in the form in which a pool's workers take it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.classes: Container[int] = ()  # the tokens of the script's classes that its workers have


class Progress(NamedTuple):
    """Where a worker is. It changes whenever the worker gets anywhere."""

    started: int  # the number of tasks begun
    mark: int  # within the oldest unanswered task; 0 if that has not begun
    origin: int
    imports: int = 0  # modules that it has imported, which is progress too
    patience: float = 0  # the least time to allow here, however short the timeout: start-up is slow


class Answer(NamedTuple):
    """A worker answers its tasks in the order in which it got them."""

    slot: int
    result: Result = Computed([], [], [])  # which is empty after an error
    error: BaseException | None = None  # ends the pass, unlike a failed sample, which is part of a result
    size: int = 0  # bytes of the result
    usage: Usage = Usage()
    skipped: bool = False  # it had been recalled


class Stall(NamedTuple):
    """The engine has killed a worker that was stuck."""

    slot: int
    progress: Progress
    name: str = ""
    stack: str = ""
    deadlocked: bool = False  # it was seen to be so, and not just too slow


class Death(NamedTuple):
    """A worker has ended by itself, or by another's hand. The pool has removed it."""

    slot: int
    progress: Progress
    cause: str
    from_outside: bool  # as by SIGKILL, so that its task may be innocent
    stack: str
    how: str = "was lost"  # the cause, without the worker's name


class Recalled(NamedTuple):
    """From a worker too far away for `recall` to tell at once: it will skip its unanswered task with this index."""

    slot: int
    position: int


Event = Answer | Death | Recalled


class Worker(abc.ABC):
    """The engine's end of one worker."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """For messages to the user."""

    @abc.abstractmethod
    def send(self, task: Task, snapshot: Snapshot) -> None:
        """Add a task to its queue, without blocking. `snapshot` is of the kind that its own pool takes."""

    @abc.abstractmethod
    def recall(self, index: int) -> bool:
        """Ask it to skip the unanswered task with this index, and say whether it certainly will."""

    @abc.abstractmethod
    def progress(self) -> Progress: ...

    @abc.abstractmethod
    def stack(self) -> str:
        """Where in the user's code it is now, or "" if that can't be found out."""

    @abc.abstractmethod
    def kill(self, stalled: bool = False) -> None:
        """Nothing more is heard from it. `stalled` says that it has made no progress for the timeout."""

    def memory(self) -> int | None:
        """The bytes of this machine's memory that it alone holds, if known. For any thread."""
        return None


class WorkerPool(abc.ABC):
    """`snapshot` is called by the consumer and `wake` by anybody; all else by the one thread that drives."""

    depth = 64  # the most tasks that one worker may have unanswered
    progress_is_current = True  # so that seeing one mark twice means a slow call
    serves_one_snapshot = False  # the next one takes a new pool
    notice = 0.25  # seconds that closing gives workers to finish their call and leave

    def __init__(self, size: int) -> None:
        self.size = size
        self.usable: Sequence[int] = range(size)  # the slots for tasks that any may run; replaced whole, never empty
        self.workers: dict[int, Worker] = {}

    @abc.abstractmethod
    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        """Fix the program as the user's objects now are. `settle` returns when no earlier task is running."""

    @abc.abstractmethod
    def start(self, slot: int, snapshot: Snapshot) -> Worker:
        """A new worker, which need not be up yet."""

    @abc.abstractmethod
    def wait(self, timeout: float | None) -> None:
        """The one wait for answers, deaths and `wake`. `hear` must follow it."""

    @abc.abstractmethod
    def wake(self) -> None:
        """End this `wait`, or else the next one."""

    @abc.abstractmethod
    def hear(self) -> Sequence[Event]:
        """What has happened. It is apart from `wait` since it unpickles results, which may get stuck."""

    def send(self, slot: int, task: Task, snapshot: Snapshot) -> None:
        if slot not in self.workers:
            self.workers[slot] = self.start(slot, snapshot)
        self.workers[slot].send(task, snapshot)

    @property
    def is_forked(self) -> bool:
        """Whether the workers are forks of the user's process. The next four methods are for those."""
        return False

    def deadlocked(self, progress: Mapping[int, Progress]) -> list[int]:
        """Those of the busy workers that can never go on. Called at each tick."""
        return []

    def refuses_forks(self, error: BaseException) -> bool:
        """Whether an error of the user's code is a library's way of saying that it can't run in a fork."""
        return False

    def explain(self, error: BaseException) -> None:  # noqa: B027
        """Add a note to an error of the user's code that the fork may have caused."""

    def start_clean(self) -> None:
        """Make later workers clean ones. A `ShippingError` says why that can't be done."""
        raise NotImplementedError

    def flush(self) -> None:  # noqa: B027
        """Called after a round of sends."""

    def kill(self, slot: int, stalled: bool = False) -> None:
        self.workers.pop(slot).kill(stalled)

    def retire(self, slot: int) -> None:
        """An idle worker is no longer needed."""
        self.kill(slot)

    def close(self, for_good: bool) -> None:
        """`for_good` is false if the loader was only dropped, so that another may be about to follow it."""
        for slot in list(self.workers):
            self.kill(slot)

    def abort(self) -> None:  # noqa: B027
        """From any thread, when the driving one is stuck."""


class ParallelPool(WorkerPool):
    """Its workers run beside the thread that drives, which waits for them on the sockets in `selector`."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        # poll() keeps no state in the kernel, so a fork of the user's process can't disturb it.
        self.selector: selectors.BaseSelector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self.ready: list[selectors.SelectorKey] = []  # the subclass's sockets, as the last `wait` found them
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        keep_from_forks(self._bell, self._bell_pull)
        self.selector.register(self._bell, selectors.EVENT_READ)

    def wait(self, timeout: float | None) -> None:
        ready = self.selector.select(timeout)
        self.ready = [key for key, _ in ready if key.fileobj is not self._bell]
        if len(self.ready) < len(ready):
            self._bell.recv(4096)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is ringing already, or closed
            self._bell_pull.send(b"!")

    def close(self, for_good: bool) -> None:
        super().close(for_good)
        self.ready = []
        self.selector.close()
        self._bell.close()
        self._bell_pull.close()
