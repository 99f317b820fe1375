"""The template process, which starts, reaps and outlives the workers on POSIX systems.

It imports installed modules and runs nothing else, so on Linux a fork of it is a clean worker in a few milliseconds.
Where forking isn't safe it starts new interpreters. When the user's process ends, however it ends, it kills them all.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import struct
import traceback
from typing import Any, NoReturn

from feedline import linux
from feedline.workers.environment import Environment
from feedline.workers.serve import serve

REPORT = struct.Struct("i")  # on a worker's report socket: its process id, and later its exit code
STACK_SIGNAL = signal.SIGUSR1

# Schedulers send these to every process of a job. What to do about them is for the user's script to decide.
_LEFT_TO_THE_USER = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _ignore(*_: Any) -> None:
    """A handler and not SIG_IGN, which the programs that the user's code starts would inherit."""


def _handle_signals(handler: Any) -> None:
    for number in _LEFT_TO_THE_USER:
        signal.signal(number, handler)


def main(control: int, lifeline: int) -> NoReturn:
    _handle_signals(_ignore)
    template = _Template(socket.socket(fileno=control), lifeline)
    try:
        template.run()
    except (EOFError, ConnectionError):
        pass
    finally:
        template.kill_all()
    os._exit(0)


def work(channel: int, log: int, parent: int, environment: Environment | None = None) -> NoReturn:
    code = 1
    try:
        _handle_signals(_ignore)
        linux.die_with_parent()
        if os.getppid() == parent:
            for descriptor in (channel, log):
                os.set_inheritable(descriptor, False)
            os.register_at_fork(after_in_child=lambda: _handle_signals(signal.SIG_DFL))
            faulthandler.enable(log)
            faulthandler.register(STACK_SIGNAL, log)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _LEFT_TO_THE_USER)
            serve(socket.socket(fileno=channel), environment)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


class _Template:
    def __init__(self, control: socket.socket, lifeline: int) -> None:
        self._control, self._lifeline = control, lifeline
        self._reports: dict[int, socket.socket] = {}  # by process id
        self._environment: Environment | None = None
        self._tried: set[str] = set()
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        control.set_inheritable(False)
        os.set_inheritable(lifeline, False)
        signal.signal(signal.SIGCHLD, _ignore)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)

    def run(self) -> None:
        while True:
            poll = select.poll()
            for watched in (self._control, self._signals, *self._reports.values()):
                poll.register(watched, select.POLLIN)
            poll.register(self._lifeline, select.POLLIN)
            ready = {descriptor for descriptor, _ in poll.poll()}
            if self._lifeline in ready:
                return
            if self._signals.fileno() in ready:
                self._signals.recv(4096)
            for pid, report in list(self._reports.items()):
                if report.fileno() in ready:  # the loader has let go of this worker
                    self._reports.pop(pid).close()
                    kill_group(pid)
            self._reap()
            if self._control.fileno() in ready:
                self._launch()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (report := self._reports.pop(ended[0], None)) is not None:
                    kill_group(ended[0])  # whatever it had started
                    with report, contextlib.suppress(OSError):
                        report.send(REPORT.pack(os.waitstatus_to_exitcode(ended[1])))

    def kill_all(self) -> None:
        for pid in self._reports:
            kill_group(pid)
        for pid in self._reports:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def _launch(self) -> None:
        _, descriptors, _, _ = socket.recv_fds(self._control, 1, 3)
        if len(descriptors) != 3:
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        channel, log, report = descriptors[0], descriptors[1], socket.socket(fileno=descriptors[2])
        environment, imports = pickle.loads(os.pread(log, os.fstat(log).st_size, 0))
        environment.enter(self._environment)
        self._environment = environment
        if linux.safe_to_fork():
            self._import(imports)
        pid = self._fork(channel, log, report) if linux.safe_to_fork() else self._spawn(channel, log, environment)
        os.close(channel)
        os.close(log)
        self._reports[pid] = report
        with contextlib.suppress(OSError):
            report.send(REPORT.pack(pid))

    def _import(self, names: list[str]) -> None:
        if fresh := [name for name in names if name not in self._tried]:
            self._tried.update(fresh)
            with linux.dying_on_hangup(self._lifeline):
                if select.select([self._lifeline], [], [], 0)[0]:
                    raise EOFError
                gc.disable()
                for name in fresh:
                    with contextlib.suppress(BaseException):  # the worker that needs it will say what is wrong
                        importlib.import_module(name)
            _handle_signals(_ignore)
        gc.freeze()  # so that a worker's collector doesn't copy the pages that it shares with this process
        gc.enable()

    def _fork(self, channel: int, log: int, report: socket.socket) -> int:
        parent = os.getpid()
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
        work(channel, log, parent, self._environment)

    def _spawn(self, channel: int, log: int, environment: Environment) -> int:
        for descriptor in (channel, log):
            os.set_inheritable(descriptor, True)
        command = environment.command(__name__, "work", channel, log, os.getpid())
        # Until it has handlers, these would kill it, and one of them is how its stack is asked for.
        return os.posix_spawn(command[0], command, environment.variables, setpgroup=0, setsigmask=_LEFT_TO_THE_USER)


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # the second, in case the user's code has left the group
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
            return
