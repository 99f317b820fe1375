"""Workers that are forks of the user's process. They see all of it, at no cost for its size.

Theory of operation

When a pass begins, the user's process forks once, on the thread that asked for the pass. That copy is the *fork server*
(`fork_server.py`). It is the pass's snapshot: it runs none of the user's code, so its objects stay as they were at that
moment. Each worker is a fork of the server, and so is each replacement for one that died. A pass therefore has workers
of its own, and they all start alike.

A fork copies memory faithfully, and three other things badly:

- Only the forking thread lives on. A lock that another thread held stays held, and a thread pool has no threads. A
  worker that needs one waits for ever, which `deadlocks.py` can see on Linux.
- Open files share one position with the user's process. Each worker opens them again (`descriptors.py`).
- Connections to servers are shared, so workers would read each other's replies. Each worker has them cut, unless it is
  the only one.

If a worker deadlocks, or a library refuses to run in a fork, before the loader's first batch, the loader turns to clean
workers for good. One more fork of the server then pickles the snapshot, so that they too see the moment at which the
pass began. After the first batch the way of starting never changes.

The server holds one end of a pipe to the user's process. When that closes, for whatever reason, it kills the workers
and exits (`supervisor.py`).
"""

import contextlib
import dataclasses
import functools
import os
import re
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

from feedline.errors import ShippingError, WorkerCrashError
from feedline.ipc.channel import keep_from_forks
from feedline.ipc.connection import Connection
from feedline.ipc.memory import Handle, SharedMemory, release
from feedline.pickling import pickler
from feedline.randomness import Generators, KeptGenerators
from feedline.snapshot.capture import survey
from feedline.tasks.program import Program
from feedline.tasks.task import Task
from feedline.workers import descriptors, fork_server, posix, supervisor
from feedline.workers.executor import Executor
from feedline.workers.fork_server import Inheritance, Request, Role
from feedline.workers.pool import DYING_SECONDS, READERS, Snapshot
from feedline.workers.processes import ProcessPool, ProcessWorker
from feedline.workers.snapshots import Part, PickledSnapshot

Buffers = dict[int, list[memoryview]]  # by slot

_PICKLING_SECONDS = 60.0
_REFUSAL = re.compile(r"\bforked\b|\bfork[- ](safe|based)|after (a )?fork|fork\(\)|CUDA error: initialization", re.I)
_CONNECTION_ERROR = re.compile(r"Connection|BrokenPipe|Operational|Interface|OSError|SSL")


class _Moment(Snapshot):
    """A snapshot that is a process: the fork server, as the user's process sees it. Making one forks."""

    def __init__(self, program: Program, buffers: Buffers) -> None:
        super().__init__(program)
        self.classes = pickler.known_tokens()
        self.inherited = descriptors.take_stock()
        generators = None
        if program.reseeds and program.runs_user_code:
            generators = Generators(survey(program, exact=True), kept=KeptGenerators(program))
        for stream in (sys.stdout, sys.stderr):  # or each worker would write what they hold once more
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._pid: int | None = None
        inheritance = Inheritance(Executor(program, generators), self.inherited, buffers)
        self._fork(functools.partial(fork_server.main, inheritance))

    def _fork(self, server: Callable[[socket.socket, int], NoReturn]) -> None:
        # Until the server has handlers of its own, a signal would run the script's, and raise into a copy of it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.LEFT_TO_THE_USER)
        try:
            with posix.supervision() as (self._control, self._lifeline, control, lifeline):
                keep_from_forks(self._control, self._lifeline)
                # Python warns that a fork of a process with threads may deadlock. That is what `deadlocks.py` is for.
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    pid = os.fork()
                if not pid:
                    server(control, lifeline)
                self._pid = pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def launch(self, request: Request) -> posix.Child:
        """Ask the server for a fork of itself."""
        if self._pid is None or posix.has_hung_up(self._control):
            raise WorkerCrashError(
                "the process that held this pass's copy of your objects was killed, so no worker can be replaced. "
                "If memory ran out, use fewer workers. The next pass starts with a new copy."
            )
        return posix.request_child(self._control, request, self.stop)

    def stop(self, wait: bool = True) -> None:
        """Let go of the server, which then ends its workers and itself."""
        pid, self._pid = self._pid, None
        if pid is not None:
            self._control.close()
            self._lifeline.close()
            # A large process takes milliseconds to go, which the next pass need not wait for.
            reaper = threading.Thread(target=_reap, args=[pid], name="feedline-reaper", daemon=True)
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting, and the server goes by itself
                reaper.start()
                reaper.join(DYING_SECONDS if wait else 0)


def _reap(pid: int) -> None:
    """Wait briefly for the server to exit, and kill it if it doesn't."""
    with contextlib.suppress(ChildProcessError):  # the script reaps its children itself
        for _ in range(20):  # time for it to reap its workers
            if os.waitpid(pid, os.WNOHANG)[0]:
                return
            time.sleep(0.005)
        supervisor.kill_group(pid)
        os.waitpid(pid, 0)


class ForkedPool(ProcessPool):
    """One pass's forked workers.

    Args:
        size: How many there are.
        turn_clean: Is told when clean workers take over, and gives the snapshot as they are to get it.
        spares: Where each pool of a loader leaves its shared buffers for the next, by process id. A fork has them
            mapped already, and fresh pages would cost a large batch more than making it does.
    """

    serves_one_snapshot = True

    def __init__(
        self, size: int, turn_clean: Callable[[PickledSnapshot], PickledSnapshot], spares: dict[int, Buffers]
    ) -> None:
        super().__init__(size, clean=False)
        self._turn_clean, self._spares = turn_clean, spares
        self._spare: Buffers = {}  # not yet taken over by a worker
        self._moment: _Moment | None = None
        self._clean: PickledSnapshot | None = None  # once clean workers have taken over
        self._pickler: posix.Child | None = None
        self._launches = 0

    @property
    def is_forked(self) -> bool:
        return self._clean is None

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        self._spare = self._spares.pop(os.getpid(), {})  # those of a process that this one is a fork of are its own
        self._moment = _Moment(program, self._spare)
        return self._moment

    def launch(self, slot: int, snapshot: Snapshot) -> posix.Child:
        if self._clean is not None:
            return super().launch(slot, self._clean)
        assert isinstance(snapshot, _Moment)
        self._launches += 1
        # A replacement could read the reply to what the dead worker had asked.
        is_sole = self.size == self._launches == 1 and slot < READERS
        return snapshot.launch(
            Request(Role.SOLE_WORKER if is_sole else Role.WORKER, slot if slot in self._spare else None)
        )

    def start(self, slot: int, snapshot: Snapshot) -> ProcessWorker:
        worker = super().start(slot, snapshot)
        spare = self._spare.pop(slot, ())
        worker.connection.incoming.adopt(spare if self.is_forked else ())
        return worker

    def send(self, slot: int, task: Task, snapshot: Snapshot) -> None:
        super().send(slot, task, self._clean or snapshot)

    def refuses_forks(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and _REFUSAL.search(str(error)) is not None

    def explain(self, error: BaseException) -> None:
        servers = self._moment.inherited.servers if self._moment and self.is_forked else {}
        if servers and any(_CONNECTION_ERROR.search(kind.__name__) for kind in type(error).__mro__):
            error.add_note(
                f"feedline: connections that were open when the workers were forked (to {', '.join(servers.values())}) "
                "can't be used in them, as the workers would read each other's replies. If this error is of one of "
                "them, have each worker connect for itself, with fl.per_worker(lambda: connect(...))."
            )

    def start_clean(self) -> None:
        assert self._moment is not None
        self._pickler = self._moment.launch(Request(Role.PICKLER))
        shipped = dataclasses.replace(_receive_snapshot(self._pickler), program=self._moment.program)
        self._clean = self._turn_clean(shipped)
        self.use_spawner()

    def has_left(self, worker: ProcessWorker) -> None:
        if self.is_forked:
            self._spares.setdefault(os.getpid(), {})[worker.slot] = worker.connection.incoming.surrender()

    def close(self, for_good: bool) -> None:
        try:
            super().close(for_good)
        finally:
            if self._pickler is not None:
                with contextlib.suppress(OSError):
                    self._pickler.channel.shutdown(socket.SHUT_RDWR)
                self._pickler.poll(0.25)
                self._pickler.close()
            if self._moment is not None:
                self._moment.stop(wait=for_good)
            self._moment = self._clean = self._pickler = None
            self._spare = {}
            if for_good:
                self._spares.clear()

    def abort(self) -> None:
        super().abort()
        if (moment := self._moment) is not None:
            moment.stop()


class _Received(SharedMemory):
    """Shared memory that another process made, held only to be handed on."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle

    def __del__(self) -> None:
        release(self.handle)


def _receive_snapshot(pickler: posix.Child) -> PickledSnapshot:
    """Wait for what a `Role.PICKLER` sends. Any way in which that fails is a `ShippingError`."""
    connection, parts = Connection(pickler.channel), []
    pickler.channel.settimeout(_PICKLING_SECONDS)  # pickling may deadlock as the worker did
    try:
        while connection.channel.receive():
            for message in connection.messages():
                if message.handle is not None:
                    parts.append(Part(message.tag, _Received(message.handle)))
                elif message.payload is not None:
                    shipped: PickledSnapshot = message.payload.open()
                    return dataclasses.replace(shipped, parts=parts)
                else:
                    raise ShippingError(message.tag[1])
    except TimeoutError:
        raise ShippingError(f"pickling your objects took over {_PICKLING_SECONDS:g} s") from None
    except EOFError:
        pass
    raise ShippingError(f"the process that was pickling your objects {pickler.fate()[0]}")
