"""The user's process's side of the broker: which cluster is meant, the broker's process, and a connection to it."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline import linux
from feedline.errors import UsageError
from feedline.ipc.channel import keep_from_forks
from feedline.ipc.connection import Connection
from feedline.ipc.memory import anonymous_file
from feedline.ray import broker
from feedline.ray.local import QUIET
from feedline.workers.environment import Environment

_EXIT_SECONDS = 0.35  # that the last loader waits for the broker to be gone
_DRIVER_SETTINGS = {
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # the broker's runtime_env includes a submitted job's
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # or Ray prints the failure of each last call to a session that has ended
}


class Cluster(NamedTuple):
    """What a broker is started with."""

    address: str | None  # None: start a local one
    runtime_env: dict[str, Any]
    bundle: dict[str, float]  # the resources that each worker reserves


def find_cluster(address: str | None, runtime_env: Mapping[str, Any], bundle: dict[str, float]) -> Cluster:
    """Fills in the address and the runtime_env from the Ray job that this program is part of, if there is one."""
    ray = sys.modules.get("ray")
    if address is None and ray is not None and ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise UsageError("Ray workers can't be reached through Ray Client (ray://): run this program on a node")
        context = ray.get_runtime_context()
        address, of_the_job = context.gcs_address, dict(context.runtime_env)
    else:
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))  # by `ray job submit`
        of_the_job = submitted.get("runtime_env") or {}
    merged = {**of_the_job, **runtime_env}
    if of_the_job.get("env_vars") and "env_vars" in runtime_env:  # as Ray merges a job's and an actor's
        merged["env_vars"] = {**of_the_job["env_vars"], **runtime_env["env_vars"]}
    return Cluster(None if address == "local" else address, merged, bundle)


class _Broker:
    """A broker's process, and the connections that keep it running."""

    def __init__(self, options: str) -> None:
        self.connections: set[ClusterConnection] = set()
        self.control, far = socket.socketpair()
        keep_from_forks(self.control)
        environment = Environment.current()
        with far, open(anonymous_file(), "w+") as standard_input:
            standard_input.write(options)
            standard_input.seek(0)
            self.process = subprocess.Popen(
                environment.command(broker.__name__, "main", far.fileno()),
                env={**environment.variables, **QUIET, **_DRIVER_SETTINGS},
                stdin=standard_input,
                pass_fds=[far.fileno()],
                start_new_session=True,  # out of reach of the terminal's signals
            )

    def last_words(self) -> str | None:
        """Why it has ended, or None if it hasn't. It writes to its control socket only as it ends."""
        try:
            words = self.control.recv(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError:
            words = b""
        return words.decode(errors="replace") or "the connection to the cluster was lost"

    def stop(self) -> None:
        self.control.close()
        try:
            self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=self.process.wait, name="feedline-reaper", daemon=True).start()


_brokers: dict[tuple[int, str], _Broker] = {}  # by process id, as a fork gets its own, and by options
_locks: dict[int, "threading.RLock"] = {}


def _brokers_lock() -> "threading.RLock":
    """This process's own: another thread may have held the parent's at a fork."""
    return _locks.setdefault(os.getpid(), threading.RLock())


class ClusterConnection:
    """One loader's link to its relay. The first connection starts the broker, and it ends with the last."""

    def __init__(self, cluster: Cluster) -> None:
        options = json.dumps(cluster, sort_keys=True, default=os.fspath)
        self._key = os.getpid(), options
        near, self._far = socket.socketpair()
        near.setblocking(False)
        self.link = Connection(near)
        with _brokers_lock():
            if self._key not in _brokers or _brokers[self._key].last_words() is not None:
                _brokers[self._key] = _Broker(options)
            self._broker = _brokers[self._key]
            self._broker.connections.add(self)
            with contextlib.suppress(ConnectionError):  # its end is the first thing that the link will show
                socket.send_fds(self._broker.control, [b"!"], [self._far.fileno()])
        if linux.AVAILABLE:  # macOS empties a socket whose only references are in flight
            self._far.close()

    def receive(self, timeout: float = 0) -> None:
        """Send what is queued, and read what has come, for `link.messages`. An EOFError says why the link has ended."""
        channel = self.link.channel
        try:
            with contextlib.suppress(EOFError):  # there may be something left to read
                channel.flush()
            if timeout:
                readable = select.poll()
                readable.register(channel.socket, select.POLLIN)
                readable.poll(1000 * timeout)
            if channel.receive():
                self._far.close()
        except EOFError:
            raise EOFError(self._broker.last_words() or "the connection to the cluster was lost") from None

    def close(self, patience: float = 0) -> None:
        """Gives the nodes `patience` seconds to end the workers gently, before the broker may end."""
        deadline = time.monotonic() + patience
        with contextlib.suppress(OSError, EOFError):
            self.link.channel.socket.shutdown(socket.SHUT_WR)
            while (left := deadline - time.monotonic()) > 0:
                self.receive(left)
        self.link.channel.close()
        self._far.close()
        self.leave()

    def leave(self) -> None:
        """Stop keeping the broker running. For any thread."""
        with _brokers_lock():
            if self not in self._broker.connections:
                return
            self._broker.connections.remove(self)
            if self._broker.connections:
                return
            if _brokers.get(self._key) is self._broker:
                del _brokers[self._key]
        self._broker.stop()

    def abort(self) -> None:
        """From any thread: the relay ends the workers, with no help from the thread that reads the link."""
        with contextlib.suppress(OSError):
            self.link.channel.socket.shutdown(socket.SHUT_RDWR)
        self.leave()
