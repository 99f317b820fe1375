"""What the broker holds on the cluster: room for each worker, and an actor on each node where there is any.

Room for a worker is a placement group of one bundle. That costs no process, an autoscaler sees that it is wanted, and
Ray moves it if its node dies. Nothing runs inside the groups: the actor starts one worker process for each.
The consumer's own node is filled first, since a batch that is made there need not cross the network.
"""

import threading
import time
from typing import Any, NamedTuple, NoReturn

from feedline.errors import require
from feedline.ray import actor

_POLL_SECONDS = 0.1  # between looks at groups that aren't placed yet
_ACTOR_THREADS = 64  # a loader keeps up to two busy
# Up to this size, reports come in the reply to a call. Ray's own limit is 100 kB, but for a megabyte the object store
# still costs more than it saves.
_ACTOR_VARIABLES = {"RAY_max_direct_call_object_size": str(2 << 20)}


class Node(NamedTuple):
    id: str
    host: str


class Reservations:
    """The broker's main thread runs `maintain`. Any thread may use the rest."""

    def __init__(self, bundle: dict[str, float], sends_packages: bool) -> None:
        self.nodes: list[Node | None] = []  # where each worker's room is, once it has been granted; replaced whole
        self.obstacle = "Ray is still starting, or the cluster's address doesn't answer"  # why there may be none
        self._bundle, self._sends_packages = bundle, sends_packages
        self._wanted: dict[object, int] = {}  # by each loader
        self._placed: dict[object, Node] = {}  # by group
        self._actors: dict[Node, Any] = {}
        self._actors_lock = threading.Lock()

    def want(self, loader: object, count: int) -> None:
        """Loaders share the room, as local ones share the cores: there is as much as the largest wants."""
        self._wanted[loader] = count

    def release(self, loader: object) -> None:
        self._wanted.pop(loader, None)

    def maintain(self) -> NoReturn:
        ray = require("ray", "ray")
        home = ray.get_runtime_context().get_node_id()
        groups: list[Any] = []
        while True:
            wanted = max(self._wanted.copy().values(), default=0)
            while len(groups) < wanted:
                groups.append(ray.util.placement_group([self._bundle], "STRICT_PACK", _soft_target_node_id=home))
            while len(groups) > wanted:
                self._placed.pop(groups[-1], None)
                ray.util.remove_placement_group(groups.pop())
            self.nodes = [self._node_of(group) for group in groups]
            self.obstacle = "its actors are still starting" if any(self.nodes) else f"no node has {self._bundle} free"
            time.sleep(_POLL_SECONDS)

    def _node_of(self, group: Any) -> Node | None:
        ray = require("ray", "ray")
        if group not in self._placed:
            table = ray.util.placement_group_table(group)
            if table["state"] == "CREATED":
                node_id = table["bundles_to_node_id"][0]
                hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
                self._placed[group] = Node(node_id, hosts[node_id])
        return self._placed.get(group)

    def actor_on(self, node: Node) -> Any:
        """A handle to the node's actor, which is started if there is none."""
        ray = require("ray", "ray")
        with self._actors_lock:
            if node not in self._actors:
                ray.cloudpickle.register_pickle_by_value(actor)
                actor_class = ray.remote(
                    num_cpus=0,
                    max_concurrency=_ACTOR_THREADS,
                    scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, False),
                    runtime_env={"env_vars": _ACTOR_VARIABLES},
                    enable_task_events=False,  # or Ray would keep a record of every call
                )(actor.Actor)
                self._actors[node] = actor_class.remote(self._sends_packages)
            return self._actors[node]

    def suspect(self, node: Node, dead_actor: object) -> None:
        """A call to this node has failed. Ask again where its groups are, and forget its actor if that has died."""
        with self._actors_lock:
            if dead_actor is not None and self._actors.get(node) is dead_actor:
                del self._actors[node]
        for group, place in self._placed.copy().items():
            if place == node:
                self._placed.pop(group, None)
