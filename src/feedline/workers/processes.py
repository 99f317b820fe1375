"""Workers in processes, as the user's process sees them. They are clean, unless a subclass launches them otherwise.

Each has three things: a `Child`, which is the process as the system knows it (`posix.py`, `windows.py`); a connection,
for tasks and answers; and a progress page. No two workers share a queue or a lock, so the death of one can't hold up
another. Nothing here waits for a worker, except for bounded times while closing.
"""

import contextlib
import math
import selectors
import socket
import sys
import time
from collections.abc import Callable, Mapping

from feedline import linux
from feedline.ipc.connection import Connection
from feedline.ipc.memory import SharedMemory
from feedline.tasks.program import Program
from feedline.tasks.task import Task
from feedline.workers import deadlocks, progress_page, serve, stacks
from feedline.workers.pool import Answer, Death, ParallelPool, Progress, Snapshot, Worker
from feedline.workers.protocol import TaskProtocol
from feedline.workers.snapshots import PickledSnapshot, Snapshots

if sys.platform == "win32":
    from feedline.workers.windows import Child, Launcher
    from feedline.workers.windows import launcher as launcher
else:
    from feedline.workers.posix import Child, Launcher
    from feedline.workers.posix import launcher as launcher

_FINAL = 0.25  # seconds that closing gives killed workers to be gone
_NOTICE = 2.0  # seconds that a retired worker has to leave


class ProcessPool(ParallelPool):
    """Worker processes, each started when its slot is first sent a task.

    Args:
        size: How many there may be.
        clean: Start the spawner at once. A pool of forks does that only if it turns to clean workers.
    """

    protocol_type = TaskProtocol

    def __init__(self, size: int, clean: bool = True) -> None:
        super().__init__(size)
        self._snapshots = Snapshots()
        self._retired: dict[ProcessWorker, float] = {}  # and by when each must have left
        self._launcher: Launcher | None = None
        self._watch = deadlocks.Watch()
        if clean:
            self.use_spawner()  # it starts up while the first snapshot is taken

    def use_spawner(self) -> None:
        """Hold on to the program's spawner until `close`, and start it if need be."""
        spawner = launcher()
        spawner.acquire()
        self._launcher = spawner

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        return self._snapshots.take(program, settle)

    def launch(self, slot: int, snapshot: Snapshot) -> Child:
        """Start the process for a slot, without waiting for it."""
        assert self._launcher is not None and isinstance(snapshot, PickledSnapshot)
        return self._launcher.launch(snapshot.environment, snapshot.imports)

    def start(self, slot: int, snapshot: Snapshot) -> "ProcessWorker":
        return ProcessWorker(self.protocol_type(slot), self.launch(slot, snapshot), self.selector)

    def deadlocked(self, progress: Mapping[int, Progress]) -> list[int]:
        """If all wait for a lock that a dead worker may have held, that is released."""
        if not (deadlocks.has_suspects() or self.is_forked):
            return []
        now, stuck = time.monotonic(), {}
        for worker in self.processes():
            slot, pid = worker.slot, worker.pid
            if slot in progress and pid and (waits := self._watch.stuck_in(slot, pid, progress[slot], now)):
                stuck[slot] = waits
        if stuck and len(stuck) == len(progress) and not any(waits.are_private for waits in stuck.values()):
            deadlocks.release_orphaned_locks()
        return [slot for slot, waits in stuck.items() if waits.are_private and self.is_forked]

    def processes(self) -> list["ProcessWorker"]:
        return [worker for worker in list(self.workers.values()) if isinstance(worker, ProcessWorker)]

    def flush(self) -> None:
        for worker in self.processes():
            worker.flush()

    def retire(self, slot: int) -> None:
        """It leaves as at `close`, so that its exit handlers run."""
        worker = self.workers.pop(slot)
        assert isinstance(worker, ProcessWorker)
        self._retired[worker] = time.monotonic() + _NOTICE
        worker.ask_to_leave()
        self.selector.unregister(worker.child.channel)  # it is shut, and so for ever ready

    def _clear_away_retired(self, now: float) -> None:
        for worker, deadline in list(self._retired.items()):
            if now >= deadline or worker.child.poll():
                del self._retired[worker]
                worker.kill()

    def hear(self) -> list[Answer | Death]:
        if self._retired:
            self._clear_away_retired(time.monotonic())
        events: list[Answer | Death] = []
        ready: list[tuple[ProcessWorker, bool]] = [key.data for key in self.ready]
        self.ready = []  # or it would keep a dead worker's buffers
        # Without Linux, a socket may not report a death, so a quiet moment checks as well.
        for worker, watched in ready or [(worker, True) for worker in self.processes() if not linux.AVAILABLE]:
            if worker in self.workers.values() and not worker.hear(events, watched):
                events.append(worker.death())
                self.kill(worker.slot)
        return events

    def kill(self, slot: int, stalled: bool = False) -> None:
        worker = self.workers[slot]
        if isinstance(worker, ProcessWorker) and worker.progress().mark:
            deadlocks.note_killed_worker()
        super().kill(slot, stalled)

    def close(self, for_good: bool) -> None:
        workers = [*self.processes(), *self._retired]
        try:
            for worker in workers:
                worker.ask_to_leave()
            for patience in (self.notice, _FINAL):
                deadline = time.monotonic() + patience
                for worker in workers:
                    if worker.child.pid is not None and not worker.child.poll(max(0, deadline - time.monotonic())):
                        worker.child.kill()
            for worker in self.processes():
                if worker.child.poll():
                    self.has_left(worker)
            self._clear_away_retired(math.inf)
            super().close(for_good)
        finally:
            self._snapshots = Snapshots()
            if self._launcher is not None:
                self._launcher.release(for_good)

    def has_left(self, worker: "ProcessWorker") -> None:
        """At `close`: this one has certainly ended."""

    def abort(self) -> None:
        for worker in self.processes():
            with contextlib.suppress(OSError, ValueError):
                worker.child.kill()


class ProcessWorker(Worker):
    """One worker process. It is sent a snapshot just before the first task that needs it."""

    def __init__(self, protocol: TaskProtocol, child: Child, selector: selectors.BaseSelector) -> None:
        self.slot, self.protocol, self.child, self._selector = protocol.slot, protocol, child, selector
        child.channel.setblocking(False)
        self.connection = Connection(child.channel)
        page = SharedMemory(progress_page.SIZE)
        self._page = progress_page.ProgressPage(page.view)
        self.connection.share((serve.PROGRESS_PAGE, page.size, self.slot), page)
        self._snapshot: PickledSnapshot | None = None
        self._pid: int | None = None  # asking the child is for the driving thread alone
        self._interest = selectors.EVENT_READ
        selector.register(child.channel, self._interest, (self, False))
        for watched in child.watched:
            selector.register(watched, selectors.EVENT_READ, (self, True))

    @property
    def name(self) -> str:
        return f"worker process {self.child.pid or '(starting)'}"

    @property
    def pid(self) -> int | None:
        """For the driving thread."""
        self._pid = self._pid or self.child.pid
        return self._pid

    def send(self, task: Task, snapshot: Snapshot) -> None:
        if isinstance(snapshot, PickledSnapshot) and snapshot is not self._snapshot:  # a fork has its snapshot already
            self._snapshot = snapshot
            with contextlib.suppress(EOFError):  # its death is the next thing to be heard
                self.connection.send((serve.ENTER,), snapshot.environment)
            for part in snapshot.parts:
                self.connection.share(part.tag, part.memory)
        with contextlib.suppress(EOFError):
            self.protocol.send(self.connection, task, snapshot)

    def flush(self) -> None:
        """Send what the socket takes, and have the pool's wait wake for the rest."""
        channel = self.connection.channel
        if channel.backed_up:
            with contextlib.suppress(EOFError):
                channel.flush()
        interest = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backed_up else 0)
        if interest != self._interest:
            self._interest = interest
            self._selector.modify(channel.socket, interest, (self, False))

    def hear(self, events: list[Answer | Death], watched: bool) -> bool:
        """Add its answers to `events`, and say whether it is still alive."""
        ended = watched and self.child.poll()
        try:
            while self.connection.channel.receive():
                self._pid = self._pid or self.child.pid
                events += map(self.protocol.answer, self.connection.messages())
                if not (ended or self.connection.channel.may_have_more):
                    break
        except EOFError:
            return False
        return not ended

    def death(self) -> Death:
        """How it ended and where it was, once `hear` has said that it is dead."""
        cause, from_outside = self.child.fate()
        stack = stacks.from_fault_log(self.child.log())
        return Death(self.slot, self.progress(), f"{self.name} {cause}", from_outside, stack, cause)

    def recall(self, index: int) -> bool:
        return self._page.recall(self.protocol.answered + index + 1)

    def progress(self) -> Progress:
        return self._page.progress(self.protocol.answered)

    def stack(self) -> str:
        return self._page.note() or stacks.from_fault_log(self.child.dump_stack())

    def memory(self) -> int | None:
        return linux.private_memory(self._pid)

    def ask_to_leave(self) -> None:
        """It may finish a short task, and close its streams and files. One that is starting up has none."""
        for index in range(len(self.protocol.unanswered)):
            self.recall(index)
        with contextlib.suppress(OSError):
            self.child.channel.shutdown(socket.SHUT_RDWR)
        if self.progress().patience:
            self.child.kill()

    def kill(self, stalled: bool = False) -> None:
        self.child.kill(stalled)
        for watched in (self.child.channel, *self.child.watched):
            with contextlib.suppress(KeyError):  # it had retired
                self._selector.unregister(watched)
        self.connection.channel.close()
        self.child.close()
