"""The interface between the engine and every kind of parallel worker."""

import abc
import contextlib
import selectors
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from feedline.ipc.channel import keep_from_forks
from feedline.tasks.program import Program
from feedline.tasks.task import Task
from feedline.workers.usage import Usage

READERS = 1 << 20  # the first slot of the workers that read streams


class Snapshot:
    """The program of a pass, in the form in which a pool's workers take it."""

    def __init__(self, program: Program) -> None:
        self.program = program


class Progress(NamedTuple):
    """Where a worker is. It changes whenever the worker gets anywhere."""

    started: int  # the number of tasks begun
    mark: int  # within the oldest unanswered task; 0 if that has not begun
    origin: int
    imports: int = 0
    patience: float = 0  # the least time to allow here, however short the timeout: start-up is slow


class Answer(NamedTuple):
    """A worker answers its tasks in the order in which it got them."""

    slot: int
    result: Any = None
    error: BaseException | None = None  # ends the pass, unlike a failed sample, which is part of a result
    size: int = 0
    usage: Usage = Usage()
    skipped: bool = False  # it had been recalled


class Death(NamedTuple):
    slot: int
    progress: Progress
    cause: str
    from_outside: bool
    stack: str
    how: str = "was lost"  # the cause, without the worker's name


class Recalled(NamedTuple):
    """From a worker too far away for `recall` to tell at once: it will skip its unanswered task with this index."""

    slot: int
    position: int


Event = Answer | Death | Recalled


class Worker(abc.ABC):
    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def send(self, task: Task, snapshot: Any) -> None: ...

    @abc.abstractmethod
    def recall(self, index: int) -> bool:
        """Ask it to skip the unanswered task with this index, and say whether it certainly will."""

    @abc.abstractmethod
    def progress(self) -> Progress: ...

    @abc.abstractmethod
    def stack(self) -> str: ...

    @abc.abstractmethod
    def kill(self, stalled: bool = False) -> None:
        """Nothing more is heard from it."""

    def memory(self) -> int | None:
        """The bytes of this machine's memory that it alone holds, if known. For any thread."""
        return None


class WorkerPool(abc.ABC):
    """`snapshot` is called by the consumer and `wake` by anybody; all else by the one thread that drives."""

    progress_is_current = True  # so that seeing one mark twice means a slow call
    serves_one_snapshot = False  # the next one takes a new pool
    notice = 0.25  # seconds that closing gives workers to finish their call and leave

    def __init__(self, size: int) -> None:
        self.size = size
        self.usable: Sequence[int] = range(size)  # the slots for tasks that any may run; replaced whole, never empty
        self.workers: dict[int, Worker] = {}
        # poll() keeps no state in the kernel, so a fork of the user's process can't disturb it.
        self.selector: selectors.BaseSelector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        keep_from_forks(self._bell, self._bell_pull)
        self.selector.register(self._bell, selectors.EVENT_READ)

    @abc.abstractmethod
    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        """`settle` returns when no task of an earlier snapshot is running any more."""

    @abc.abstractmethod
    def start(self, slot: int, snapshot: Any) -> Worker: ...

    @abc.abstractmethod
    def hear(self, ready: list[Any]) -> Sequence[Event]:
        """What has happened, given what `select` found."""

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

    def select(self, timeout: float | None) -> list[Any]:
        """The one wait for answers, deaths and `wake`. Gives the data of each ready socket of a subclass's."""
        ready = self.selector.select(timeout)
        if any(key.fileobj is self._bell for key, _ in ready):
            self._bell.recv(4096)
        return [key.data for key, _ in ready if key.fileobj is not self._bell]

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is ringing already, or closed
            self._bell_pull.send(b"!")

    def close(self, for_good: bool) -> None:
        """`for_good` is false if the loader was only dropped, so that another may be about to follow it."""
        for slot in list(self.workers):
            self.kill(slot)
        self.selector.close()
        self._bell.close()
        self._bell_pull.close()

    def abort(self) -> None:  # noqa: B027
        """From any thread, when the driving one is stuck."""
