"""The process that starts, reaps and outlives workers on POSIX systems.

The user's process never is a worker's parent. It asks a supervisor over a control socket, and hands it three
descriptors: the worker's channel, a file for its crash log, and a socket on which to report its process id and, later,
its exit code. The supervisor also holds one end of a pipe, the lifeline. When the user's process ends, however it ends,
the lifeline closes and the supervisor kills every worker.

There are two kinds: the spawner, which makes clean workers, and the fork server, a fork of the user's process.
"""

import abc
import contextlib
import faulthandler
import os
import pickle
import select
import signal
import socket
import struct
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from feedline import linux

REPORT = struct.Struct("i")  # on a worker's report socket: its process id, and later its exit code
STACK_SIGNAL = signal.SIGUSR1

# Schedulers send these to every process of a job. What to do about them is for the user's script to decide.
LEFT_TO_THE_USER = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _ignore(*_: Any) -> None:
    """A handler and not SIG_IGN, which the programs that the user's code starts would inherit."""


def leave_signals_to_the_user() -> None:
    """Have this process outlive the signals that a terminal or a scheduler sends to a whole job."""
    for number in LEFT_TO_THE_USER:
        signal.signal(number, _ignore)


def _restore_signals() -> None:
    for number in LEFT_TO_THE_USER:
        signal.signal(number, signal.SIG_DFL)


def run_worker(channel: int, log: int, parent: int, work: Callable[[socket.socket], object]) -> NoReturn:
    """The whole life of a worker process. It never returns into the frames that a fork has copied."""
    code = 1
    try:
        leave_signals_to_the_user()
        linux.die_with_parent()
        if os.getppid() == parent:
            for descriptor in (channel, log):
                os.set_inheritable(descriptor, False)
            os.register_at_fork(after_in_child=_restore_signals)
            faulthandler.enable(log)
            faulthandler.register(STACK_SIGNAL, log)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, LEFT_TO_THE_USER)
            connection = socket.socket(fileno=channel)
            connection.settimeout(None)  # a fork has the script's `setdefaulttimeout`
            work(connection)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


class Supervisor(abc.ABC):
    """The loop of a supervising process, which has one thread. A subclass says how a worker is started.

    Args:
        control: The socket on which requests arrive.
        lifeline: The reading end of a pipe to which nothing is ever written.
    """

    def __init__(self, control: socket.socket, lifeline: int) -> None:
        leave_signals_to_the_user()
        self._control, self._lifeline = control, lifeline
        self._reports: dict[int, socket.socket] = {}  # by process id
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        control.set_inheritable(False)
        os.set_inheritable(lifeline, False)
        signal.signal(signal.SIGCHLD, _ignore)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)

    @abc.abstractmethod
    def start(self, request: Any, channel: int, log: int, report: socket.socket) -> int:
        """Start the process that the user's side has asked for, and give its id."""

    def run(self) -> NoReturn:
        """Serve until the user's process lets go, then kill every worker and exit."""
        try:
            while self._handle_events():
                pass
        except (EOFError, ConnectionError):
            pass
        finally:
            self._kill_all()
        os._exit(0)

    def _handle_events(self) -> bool:
        """Wait for something to happen and deal with it. False once the user's process has let go."""
        poll = select.poll()
        for watched in (self._control, self._signals, *self._reports.values()):
            poll.register(watched, select.POLLIN)
        poll.register(self._lifeline, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll()}
        if self._lifeline in ready:
            return False
        if self._signals.fileno() in ready:
            self._signals.recv(4096)
        for pid, report in list(self._reports.items()):
            if report.fileno() in ready:  # the loader has let go of this worker
                self._reports.pop(pid).close()
                kill_group(pid)
        self._reap()
        if self._control.fileno() in ready:
            self._launch()
        return True

    def _reap(self) -> None:
        """Report the exit code of each worker that has ended."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (report := self._reports.pop(ended[0], None)) is not None:
                    kill_group(ended[0])  # whatever it had started
                    with report, contextlib.suppress(OSError):
                        report.send(REPORT.pack(os.waitstatus_to_exitcode(ended[1])))

    def _kill_all(self) -> None:
        for pid in self._reports:
            kill_group(pid)
        with contextlib.suppress(ChildProcessError):
            for pid in self._reports:
                os.waitpid(pid, 0)

    def _launch(self) -> None:
        """Take one request, start its worker, and report that one's id."""
        _, descriptors, _, _ = socket.recv_fds(self._control, 1, 3)
        if len(descriptors) != 3:
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        channel, log, report = descriptors[0], descriptors[1], socket.socket(fileno=descriptors[2])
        request = pickle.loads(os.pread(log, os.fstat(log).st_size, 0))  # too long for the socket, so it heads the log
        pid = self.start(request, channel, log, report)
        os.close(channel)
        os.close(log)
        self._reports[pid] = report
        with contextlib.suppress(OSError):
            report.send(REPORT.pack(pid))

    def fork(self, channel: int, log: int, report: socket.socket, work: Callable[[socket.socket], object]) -> int:
        """Start a worker, in a process group of its own, as a copy of this process."""
        parent = os.getpid()
        with warnings.catch_warnings(action="ignore"):  # those against forking are about threads, and here are none
            pid = os.fork()
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # on both sides, so that it has happened whichever runs first
        if pid:
            return pid
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._lifeline)
        for other in (self._control, self._signals, self._signal_writer, report, *self._reports.values()):
            other.close()
        run_worker(channel, log, parent, work)


def kill_group(pid: int) -> None:
    """Kill a worker, and the programs that it has started."""
    for kill in (os.killpg, os.kill):  # the second, in case the user's code has left the group
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
            return
