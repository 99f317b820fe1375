"""The spawner: the supervisor of clean workers on POSIX systems.

It is a new interpreter that imports installed modules and runs nothing else. So on Linux a fork of it is a clean worker
in a few milliseconds, and a framework is imported once and not by each worker. Unlike the fork server, it holds nothing
of the user's.

Before each fork it checks that it has one thread and no open file, since an import may have left either. If it has, and
on macOS always, it starts a new interpreter for the worker.
"""

import contextlib
import functools
import gc
import importlib
import os
import select
import socket
from typing import NoReturn

from feedline import frameworks, linux
from feedline.workers import supervisor
from feedline.workers.environment import Environment
from feedline.workers.serve import serve


def main(control: int, lifeline: int) -> NoReturn:
    """Where the spawner's interpreter begins, with the descriptors that it has inherited."""
    _Spawner(socket.socket(fileno=control), lifeline).run()


def work(channel: int, log: int, parent: int) -> NoReturn:
    """Where a new interpreter begins."""
    supervisor.run_worker(channel, log, parent, functools.partial(serve, environment=None))


class _Spawner(supervisor.Supervisor):
    def __init__(self, control: socket.socket, lifeline: int) -> None:
        super().__init__(control, lifeline)
        self._environment: Environment | None = None
        self._tried: set[str] = set()

    def start(self, request: tuple[Environment, list[str]], channel: int, log: int, report: socket.socket) -> int:
        environment, imports = request
        environment.enter(self._environment)
        self._environment = environment
        if linux.safe_to_fork():
            self._import(imports)
        if linux.safe_to_fork():  # an import may have started a thread
            return self.fork(channel, log, report, functools.partial(serve, environment=environment))
        return self._spawn(channel, log, environment)

    def _import(self, names: list[str]) -> None:
        """Import what workers will need. It can't watch the lifeline meanwhile, so the kernel does."""
        if fresh := [name for name in names if name not in self._tried]:
            self._tried.update(fresh)
            with linux.dying_on_hangup(self._lifeline):
                if select.select([self._lifeline], [], [], 0)[0]:
                    raise EOFError
                gc.disable()
                for name in fresh:
                    with contextlib.suppress(BaseException):  # the worker that needs it will say what is wrong
                        importlib.import_module(name)
                frameworks.imported()  # so that each worker need not load their special cases
            supervisor.leave_signals_to_the_user()
        gc.freeze()  # so that a worker's collector doesn't copy the pages that it shares with this process
        gc.enable()

    def _spawn(self, channel: int, log: int, environment: Environment) -> int:
        for descriptor in (channel, log):
            os.set_inheritable(descriptor, True)
        command = environment.command(__name__, "work", channel, log, os.getpid())
        # Until it has handlers, these would kill it, and one of them is how its stack is asked for.
        blocked = supervisor.LEFT_TO_THE_USER
        return os.posix_spawn(command[0], command, environment.variables, setpgroup=0, setsigmask=blocked)
