"""The user's side of starting and ending worker processes on POSIX systems, through a supervisor.

`supervisor.py` is the other side, and describes the exchange. `Launcher` owns the supervisor of clean workers, the
spawner. `Child` is one worker of any supervisor. `windows.py` has the same two classes.
"""

import contextlib
import functools
import os
import pickle
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

from feedline import frameworks, linux
from feedline.ipc.channel import keep_from_forks
from feedline.ipc.memory import anonymous_file
from feedline.workers import spawner, supervisor
from feedline.workers.environment import Environment
from feedline.workers.pool import DYING_SECONDS

_SLOW_IMPORTS = {*frameworks.ADAPTERS, "transformers"}
_LINGER = 1.0  # seconds for which a spawner with slow imports waits for the successor of a dropped loader


class Launcher:
    """One spawner serves all the loaders of a program, so each import is paid for once. It goes with the last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = self._releases = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._worth_keeping = False

    def acquire(self) -> None:
        """Count one more user, and start the spawner if it isn't running."""
        with self._lock:
            self._ensure_running()
            self._users += 1

    def release(self, for_good: bool) -> None:
        """Count one user less. Without `for_good`, a spawner with a framework waits a moment for the next."""
        with self._lock:
            self._users -= 1
            self._releases += 1
            if for_good or not self._worth_keeping:
                return self._stop_if_unused(self._releases)
            timer = threading.Timer(_LINGER, self._stop_if_unused, [self._releases])
            timer.daemon = True
            try:
                timer.start()
            except RuntimeError:  # the interpreter is exiting
                self._stop_if_unused(self._releases)

    def _stop_if_unused(self, releases: int) -> None:
        with self._lock:
            if not self._users and releases == self._releases:
                self.stop()

    def stop(self, only: object = None) -> None:
        """With `only`, unless that spawner has been replaced already."""
        with self._lock:
            if only not in (None, self._process):
                return
            process, self._process, self._worth_keeping = self._process, None, False
            if process is not None:
                self._control.close()
                self._lifeline.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)  # for it to reap its workers
                if process.returncode is None:
                    supervisor.kill_group(process.pid)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(DYING_SECONDS)

    def _ensure_running(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        environment = Environment.current()
        with supervision() as (self._control, self._lifeline, control, lifeline):
            keep_from_forks(self._control, self._lifeline)
            descriptors = control.fileno(), lifeline
            self._process = subprocess.Popen(
                environment.command(spawner.__name__, "main", *descriptors),
                env=environment.variables,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # out of reach of the terminal's signals
            )

    def launch(self, environment: Environment, imports: list[str]) -> "Child":
        """Ask for a clean worker in this environment, with these modules imported beforehand."""
        with self._lock:
            self._ensure_running()
            self._worth_keeping |= any(name.partition(".")[0] in _SLOW_IMPORTS for name in imports)
            return request_child(self._control, (environment, imports), functools.partial(self.stop, self._process))


@contextlib.contextmanager
def supervision() -> Iterator[tuple[socket.socket, IO[bytes], socket.socket, int]]:
    """For starting a supervisor: our control socket and lifeline, then their far ends, which are closed afterwards."""
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        control, far_control = socket.socketpair()
        ours.enter_context(control)
        theirs.enter_context(far_control)
        far_lifeline, held = os.pipe()
        theirs.callback(os.close, far_lifeline)
        yield control, ours.enter_context(open(held, "wb", buffering=0)), far_control, far_lifeline
        ours.pop_all()


def request_child(control: socket.socket, request: object, stop_supervisor: Callable[[], None]) -> "Child":
    """Returns at once: the worker finds its first messages waiting for it."""
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        (channel, far_channel), (report, far_report) = pairs = socket.socketpair(), socket.socketpair()
        for near, far in pairs:
            ours.enter_context(near)
            theirs.enter_context(far)
            keep_from_forks(near, far)
        log = anonymous_file()
        ours.callback(os.close, log)
        os.write(log, pickle.dumps(request))
        with contextlib.suppress(ConnectionError):  # a dead supervisor shows as a dead worker
            socket.send_fds(control, [b"!"], [far_channel.fileno(), log, far_report.fileno()])
        ours.pop_all()
        child = Child(stop_supervisor, channel, report, log)
        if not linux.AVAILABLE:  # macOS empties a socket whose only references are in flight
            child.keep_until_started(theirs.pop_all(), control)
        return child


class Child:
    """A worker process. It has ended if `channel` closes, or if `poll` says so when one of `watched` is readable."""

    def __init__(
        self, stop_supervisor: Callable[[], None], channel: socket.socket, report: socket.socket, log: int
    ) -> None:
        self.channel, self.watched = channel, [report]
        self._stop_supervisor, self._report, self._log = stop_supervisor, report, log
        self._log_read = os.fstat(log).st_size
        self._reported: list[int] = []
        self._ended = False
        self._far_ends = contextlib.ExitStack()
        self._supervisor: socket.socket | None = None
        report.setblocking(False)

    def keep_until_started(self, far_ends: contextlib.ExitStack, control: socket.socket) -> None:
        """While the far ends are held here, only `control` can tell that the supervisor has died."""
        self._far_ends, self._supervisor = far_ends, control

    @property
    def pid(self) -> int | None:
        """None until the supervisor has reported it."""
        self.poll()
        return self._reported[0] if self._reported else None

    def poll(self, timeout: float = 0) -> bool:
        """Whether it has ended, or has lost the supervisor that would say so."""
        deadline = time.monotonic() + timeout
        readable = select.poll()
        readable.register(self._report, select.POLLIN)
        if self._supervisor is not None and (readable.poll(0) or has_hung_up(self._supervisor)):
            self._supervisor = None
            self._far_ends.close()
        while not self._ended and readable.poll(max(0, deadline - time.monotonic()) * 1000):
            data = b""
            with contextlib.suppress(ConnectionError):
                data = self._report.recv(2 * supervisor.REPORT.size)
            self._reported += (number for [number] in supervisor.REPORT.iter_unpack(data))
            self._ended = not data or len(self._reported) == 2
        return self._ended

    def fate(self) -> tuple[str, bool]:
        """How it ended, and whether that came from outside."""
        self.poll(0.5)
        if len(self._reported) < 2:
            return "ended", True
        code = self._reported[1]
        if code >= 0:
            return f"exited with code {code}", False
        name = next((known.name for known in signal.Signals if known == -code), "a signal")
        if -code == signal.SIGKILL:
            return f"was killed by {name} (signal {-code}), as happens when memory runs out", True
        return f"was killed by {name} (signal {-code})", False

    def log(self) -> str:
        """What faulthandler has written since the last call."""
        data = os.pread(self._log, 1 << 20, self._log_read)
        self._log_read += len(data)
        return data.decode(errors="replace")

    def dump_stack(self) -> str:
        """Have faulthandler write the worker's stacks, which works even while it holds the interpreter lock."""
        self.log()
        if (pid := self.pid) is None or self._ended:
            return ""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, supervisor.STACK_SIGNAL)
        text = ""
        for _ in range(25):
            time.sleep(0.02)
            if not (more := self.log()) and text:
                break
            text += more
        return text

    def kill(self, stalled: bool = False) -> None:
        """Kill it with all that it started. With `stalled`, a supervisor that never started it is stopped too."""
        if (pid := self.pid) is not None and len(self._reported) < 2:
            supervisor.kill_group(pid)
        elif pid is None and (stalled or self._ended):  # it never came to be, so the supervisor is stuck or dying
            self._stop_supervisor()

    def close(self) -> None:
        """Let go of its descriptors. If it is still alive, the supervisor then kills it."""
        self._far_ends.close()
        self.channel.close()
        self._report.close()
        os.close(self._log)


def has_hung_up(control: socket.socket) -> bool:
    """A supervisor never writes to its control socket, so that is readable only once it has gone."""
    if control.fileno() < 0:
        return True
    readable = select.poll()
    readable.register(control, select.POLLIN)
    return bool(readable.poll(0))


_launchers: dict[int, Launcher] = {}


def launcher() -> Launcher:
    """This process's own: a fork of it leaves the parent's alone."""
    return _launchers.setdefault(os.getpid(), Launcher())
