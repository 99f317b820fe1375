"""The fork server: a copy of the user's process, made when a pass begins, that holds that moment.

It runs none of the user's code. Each worker is a fork of it, so a replacement made an hour later sees the objects that
the first worker saw, and the user's process forks only once, on the thread that asked for the pass.
"""

import contextlib
import dataclasses
import enum
import functools
import gc
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from feedline import frameworks
from feedline.errors import private
from feedline.ipc.connection import Connection
from feedline.pickling import pickler
from feedline.snapshot import synchronization
from feedline.tasks.program import Program
from feedline.workers import supervisor
from feedline.workers.descriptors import Inherited
from feedline.workers.executor import Executor
from feedline.workers.serve import serve
from feedline.workers.snapshots import Snapshots

PICKLED, FAILED = "pickled", "failed"  # the tags of the last message from a `Role.PICKLER`
_QUEUE_SECONDS = 0.2  # for it to pass on what clean workers have put on queues


class Role(enum.Enum):
    """What a fork of the server is for."""

    WORKER = enum.auto()
    SOLE_WORKER = enum.auto()  # nobody shares the connections with it, so it keeps them, as in torch
    PICKLER = enum.auto()  # makes the snapshot for clean workers, if the forked ones turn out not to work


class Request(NamedTuple):
    """What the user's process asks the server to fork."""

    role: Role
    buffers_of: int | None = None  # the slot whose spare buffers it takes over


class Inheritance(NamedTuple):
    """What the user's process has made ready for its forks."""

    executor: Executor
    descriptors: Inherited
    buffers: Mapping[int, Sequence[memoryview]]  # by slot: shared ones that the last pass's worker filled


def main(inheritance: Inheritance, control: socket.socket, lifeline: int) -> NoReturn:
    """Called in the new fork, with the script's signals blocked. It never returns into the script."""
    try:
        # The collector would run the `__del__` of the script's garbage, and copy every page that it looks at.
        gc.freeze()
        os.setsid()  # out of reach of the terminal's signals, also of those that stop a job in the background
        _ForkServer(control, lifeline, inheritance).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _ForkServer(supervisor.Supervisor):
    def __init__(self, control: socket.socket, lifeline: int, inheritance: Inheritance) -> None:
        super().__init__(control, lifeline)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._executor, self._inherited, self._buffers = inheritance

    def start(self, request: Request, channel: int, log: int, report: socket.socket) -> int:
        process = multiprocessing.get_context("fork").Process(daemon=False)  # made here, so that each has its number
        return self.fork(channel, log, report, functools.partial(self._live, request, process))

    def _live(self, request: Request, process: multiprocessing.process.BaseProcess, channel: socket.socket) -> None:
        """The life of one fork: it stops sharing what it must not, and then does its job."""
        self._inherited.make_positions_private()
        if request.role is not Role.SOLE_WORKER:
            self._inherited.cut_connections()
        for framework in frameworks.imported():
            framework.after_fork()
        if request.role is Role.PICKLER:
            _as_child_of_multiprocessing(process, lambda: self._pickle(channel))
        else:
            _as_child_of_multiprocessing(process, lambda: self._serve(channel, request.buffers_of))

    def _serve(self, channel: socket.socket, buffers_of: int | None) -> None:
        pickler.RULES.append(_reduce_inherited_class)
        serve(channel, None, self._executor, () if buffers_of is None else self._buffers[buffers_of])

    def _pickle(self, channel: socket.socket) -> None:
        """Take a snapshot for clean workers, and hand its shared memory to the user's process."""
        connection, snapshots = Connection(channel), Snapshots()
        try:
            shipped = snapshots.take(self._executor.program, lambda: None)
        except Exception as error:
            connection.send((FAILED, str(error)))
        else:
            for part in shipped.parts:
                connection.share(part.tag, part.memory)
            pickler.RULES.append(_reduce_inherited_class)
            connection.send((PICKLED,), dataclasses.replace(shipped, program=Program(), parts=[]))
        with contextlib.suppress(EOFError):
            connection.flush()
            connection.channel.receive()  # until the pass ends, as it may be serving the objects that workers share
        synchronization.wait_for_queues(_QUEUE_SECONDS)


def _as_child_of_multiprocessing(process: multiprocessing.process.BaseProcess, work: Callable[[], None]) -> None:
    """With its after-fork hooks, which give managers' proxies new connections, and its exit, which flushes queues."""
    vars(process)["run"] = work
    if code := private(process, "_bootstrap", "multiprocessing")():
        os._exit(code)


def _reduce_inherited_class(obj: object) -> pickler.Reduced:
    """A class of the script is named by its address, which it also has in the user's process."""
    if isinstance(obj, type) and _is_inherited_and_unnamed(obj):
        return pickler.by_token(obj)
    return NotImplemented


@functools.cache
def _is_inherited_and_unnamed(cls: type) -> bool:
    """Whether the class existed before the fork, and no import would give it."""
    module = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    if not gc.is_tracked(cls) or getattr(module, cls.__qualname__, None) is cls:
        return False
    return not any(each is cls for each in gc.get_objects())  # which leaves out all that was frozen at the fork
