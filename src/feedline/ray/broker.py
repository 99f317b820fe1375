"""Ray's driver: it reserves a seat for each worker, and keeps a relay running on every node that has a seat.

It has a process of its own, because Ray takes over a driver's signals, and ends the process when the cluster goes away.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from feedline.ray.local import LocalNode
from feedline.ray.relay import Relay
from feedline.ray.wire import Door

_POLL = 0.1  # seconds between looks at seats that are not yet to be had
_RETRY = 1.0  # seconds before a node whose relay has died gets another


class News(NamedTuple):
    seats: Sequence[Door | None] = ()  # where each is, if it has been granted and that node's relay is up
    obstacle: str = ""  # why some are not
    final: bool = False


def main(descriptor: int) -> NoReturn:
    broker = _Broker(Connection(descriptor))
    try:
        broker.run()
    except BaseException as error:
        with contextlib.suppress(OSError):
            broker.line.send(News(obstacle=f"{type(error).__name__}: {error}", final=True))
    broker.end()


class _Broker:
    def __init__(self, line: Connection) -> None:
        self.line, self._wanted = line, 0
        self._local: LocalNode | None = None
        os.set_inheritable(line.fileno(), False)

    def run(self) -> None:
        address, runtime_env, bundle = self.line.recv()
        if address is None:
            self._local = LocalNode()
            os.environ.update(self._local.variables)
        threading.Thread(target=self._listen, daemon=True).start()
        import ray

        if self._local is None:  # the nodes may lack these, or have other versions
            ours = [str(Path(__file__).parents[1]), str(Path(cloudpickle.__file__).parent)]
            runtime_env["py_modules"] = [*ours, *runtime_env.get("py_modules", ())]
        ray.init(
            self._local.address if self._local else address,
            runtime_env=runtime_env,
            logging_level=logging.ERROR,
            _skip_env_hook=self._local is not None,
        )
        seats, last = _Seats(ray, bundle), None
        while True:
            if (news := seats.update(self._wanted)) != last:
                self.line.send(last := news)
            seats.wait(_POLL)

    def _listen(self) -> None:
        """On a thread, as a call into Ray may never return."""
        with contextlib.suppress(EOFError, OSError):
            while wanted := self.line.recv():
                self._wanted = wanted
        self.end()

    def end(self) -> NoReturn:
        """The cluster takes back the actors and reservations of a driver that has gone."""
        if self._local is not None:
            self._local.close()
        os._exit(0)


class _Post:
    """A relay, from its start to its death."""

    def __init__(self, ray: Any, actor_class: Any, node: str) -> None:
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        self.actor = actor_class.options(scheduling_strategy=on_node).remote()
        self.door: Door | None = None
        self.call = self.actor.open.remote()  # later `serve`, which ends only with the actor


class _Seats:
    """A seat is a placement group of one bundle: it costs no process, and an autoscaler sees that it is wanted."""

    def __init__(self, ray: Any, bundle: dict[str, float]) -> None:
        self._ray, self._bundle = ray, bundle
        self._actor_class = ray.remote(num_cpus=0)(Relay)
        self._groups: list[Any] = []
        self._nodes: dict[Any, str] = {}  # of the groups that are known to be placed
        self._posts: dict[str, _Post] = {}
        self._failed_at: dict[str, float] = {}
        self._failure = ""

    def update(self, wanted: int) -> News:
        self._resize(wanted)
        for group in self._groups:
            if (
                group not in self._nodes
                and (table := self._ray.util.placement_group_table(group))["state"] == "CREATED"
            ):
                self._nodes[group] = table["bundles_to_node_id"][0]
        for node in set(self._nodes.values()) - self._posts.keys():
            if time.monotonic() >= self._failed_at.get(node, -_RETRY) + _RETRY:
                self._posts[node] = _Post(self._ray, self._actor_class, node)
        posts = (self._posts.get(self._nodes.get(group, "")) for group in self._groups)
        obstacle = self._failure or (
            "its actors are still starting" if self._nodes else f"no node has {self._bundle} free"
        )
        return News([post.door if post else None for post in posts], obstacle)

    def _resize(self, wanted: int) -> None:
        while len(self._groups) < wanted:
            self._groups.append(self._ray.util.placement_group([self._bundle]))
        while len(self._groups) > wanted:
            self._nodes.pop(self._groups[-1], None)
            self._ray.util.remove_placement_group(self._groups.pop())

    def wait(self, seconds: float) -> None:
        """For a relay to come up or to die."""
        nodes = {post.call: node for node, post in self._posts.items()}
        if not nodes:
            time.sleep(seconds)
            return
        for call in self._ray.wait(list(nodes), timeout=seconds)[0]:
            post = self._posts[nodes[call]]
            try:
                post.door = self._ray.get(call)
                post.call, self._failure = post.actor.serve.remote(), ""
            except self._ray.exceptions.RayError as error:
                self._lose(nodes[call], error)

    def _lose(self, node: str, error: Exception) -> None:
        """If the whole node has gone, Ray moves its seats."""
        self._ray.kill(self._posts.pop(node).actor)
        self._failed_at[node], self._failure = time.monotonic(), f"an actor died or failed to start: {error}"
        self._nodes = {group: place for group, place in self._nodes.items() if place != node}
