"""The user's side of the broker. The loaders of a program share its reservations, as local ones share the cores."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from feedline.errors import UsageError
from feedline.ray import broker
from feedline.ray.broker import News
from feedline.ray.local import QUIET
from feedline.transport.channel import keep_from_forks
from feedline.workers.environment import Environment

_EXIT = 0.35  # seconds that closing waits for the broker to be gone


class Cluster(NamedTuple):
    address: str | None  # None: start a local one
    runtime_env: dict[str, Any]


def find_cluster(address: str | None) -> Cluster:
    ray = sys.modules.get("ray")
    if address is None and ray is not None and ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise UsageError("Ray workers can't be reached through Ray Client (ray://): run this program on a node")
        context = ray.get_runtime_context()
        return Cluster(context.gcs_address, dict(context.runtime_env))
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))  # by `ray job submit`
    return Cluster(None if address == "local" else address, submitted.get("runtime_env") or {})


class Pool:
    """Reserves as many seats as its largest member wants. `news` is replaced as they come and go."""

    _open: ClassVar[dict[str, "Pool"]] = {}

    def __init__(self, cluster: Cluster, bundle: dict[str, float]) -> None:
        self.cluster, self.bundle = cluster, bundle
        self.news, self._lock = News(), threading.RLock()
        self._members: dict[Callable[[], None], int] = {}
        self._broker: subprocess.Popen[bytes] | None = None

    @classmethod
    def shared(cls, cluster: Cluster, bundle: dict[str, float]) -> "Pool":
        """A fork of this process gets its own."""
        key = json.dumps([os.getpid(), cluster, bundle], sort_keys=True, default=repr)
        return cls._open.setdefault(key, cls(cluster, bundle))

    def join(self, wake: Callable[[], None], seats: int) -> None:
        """`wake` is called when there is news."""
        with self._lock:
            self._members[wake] = seats
            if self._broker is None:
                self._start()
            self._ask()

    def revive(self) -> None:
        """A broker that has lost its cluster is replaced for the next pass."""
        with self._lock:
            if self.news.final:
                self._start()
                self._ask()

    def leave(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._members.pop(wake, None)
            self._ask()
            if not self._members and self._broker is not None:
                process, self._broker, self.news = self._broker, None, News()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT)

    def _ask(self) -> None:
        with contextlib.suppress(OSError):  # its end is the next news
            self._line.send(max(self._members.values(), default=0))

    def _start(self) -> None:
        environment = Environment.current()
        self._line, far = multiprocessing.Pipe()
        keep_from_forks(self._line)
        with far:
            self._broker = subprocess.Popen(
                environment.command(broker.__name__, "main", far.fileno()),
                env={**environment.variables, **QUIET, "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                start_new_session=True,  # out of reach of the terminal's signals
            )
        self.news = News(obstacle="Ray is still starting, or the cluster's address doesn't answer")
        self._line.send((*self.cluster, self.bundle))
        threading.Thread(
            target=self._listen, args=(self._broker, self._line), name="feedline-pool", daemon=True
        ).start()

    def _listen(self, process: "subprocess.Popen[bytes]", line: Any) -> None:
        news = News()
        while not news.final:
            try:
                news = line.recv()
            except (EOFError, OSError):
                news = News(obstacle="the connection to the cluster was lost", final=True)
            with self._lock:
                if process is self._broker:
                    self.news = news
                    for wake in list(self._members):
                        wake()
                if news.final:
                    line.close()
        process.wait()
