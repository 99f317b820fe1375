"""A Ray node on this machine that listens on loopback alone, contacts nobody, and leaves nothing behind."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from feedline import linux
from feedline.errors import FeedlineError
from feedline.workers.environment import Environment

# For every process of Ray's that we start. They are read when Ray is imported.
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or, on any system, it finds its address by a socket aimed at 8.8.8.8
    "RAY_USAGE_STATS_ENABLED": "0",
}

_SYSTEM = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "process_group_cleanup_enabled": False,  # which leaves the whole node in one process group
    "worker_niceness": 0,
}
_LONGEST_FOLDER = 60  # the path of a socket has room for about 100 bytes


class LocalNode:
    """The head of a new cluster, or with `head` one more node of that. It ends with `close` or with this process.

    `variables` are what a process needs in its environment to join: the head's, with any that are given to it, such
    as those for TLS. `options` go to Ray's `RayParams`.
    """

    def __init__(self, head: "LocalNode | None" = None, variables: Mapping[str, str] = {}, **options: Any) -> None:
        security = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USE_TLS": "0"}
        self.variables: dict[str, str] = head.variables if head else {**QUIET, **security, **variables}
        self._address = ""
        if head is not None:
            options["gcs_address"] = head.address
        environment = Environment.current()
        search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        inherited = {name: value for name, value in environment.variables.items() if not name.startswith("RAY_")}
        self._keeper = subprocess.Popen(
            environment.command(__name__, "keep", options),
            env={**inherited, **self.variables, "PYTHONPATH": os.pathsep.join(search_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    @property
    def address(self) -> str:
        """That of the cluster, once this node is up."""
        assert self._keeper.stdout is not None
        if not self._address:
            with self._keeper.stdout as announcement:
                self._address = announcement.readline().decode().strip()
        if not self._address:
            raise FeedlineError("a local Ray node failed to start, and has printed why")
        return self._address

    def close(self) -> None:
        """Kills every process of the node at once."""
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        self._keeper.wait()


def keep(options: Mapping[str, Any]) -> None:
    """Runs the node in a child, and clears it away when this process's input closes."""
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="feedline-ray-", dir=parent if len(parent) <= _LONGEST_FOLDER else "/tmp")
    node = os.fork()
    os.setpgid(node, node)  # on both sides, so that it has happened whichever runs first
    if not node:
        _run(folder, options)
    os.close(sys.stdout.fileno())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.read()
    os.killpg(node, signal.SIGKILL)
    os.waitpid(node, 0)
    for _ in range(2):  # a process may have been making a file as it died
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _run(folder: str, options: Mapping[str, Any]) -> NoReturn:
    try:
        linux.die_with_parent()
        with open(os.dup(1), "w") as announcement:
            os.dup2(2, 1)
            node = _start(folder, options)
            print(node.gcs_address, file=announcement)
        while True:
            signal.pause()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _start(folder: str, options: Mapping[str, Any]) -> Any:
    """`ray.init` has no way to leave out the API server, so this goes one level below it."""
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutServer(Node):
        def start_api_server(self, **_: Any) -> None:
            """It asks three clouds' metadata services, even with the dashboard and usage statistics turned off."""

    is_head = "gcs_address" not in options
    no_accelerators = {name: 0 for name in get_all_accelerator_resource_names() if name != "GPU"}
    settings: dict[str, Any] = {
        "node_ip_address": "127.0.0.1",
        "temp_dir": folder,
        "raylet_socket_name": os.path.join(folder, "raylet"),
        "plasma_store_socket_name": os.path.join(folder, "store"),
        "dashboard_agent_listen_port": 0,
        "no_monitor": True,
        "num_gpus": 0,
        **options,
        "_system_config": {**_SYSTEM, **options.get("_system_config", {})} if is_head else None,
        "resources": {**no_accelerators, **options.get("resources", {})},  # of a TPU it would ask Google's metadata
    }
    return NodeWithoutServer(RayParams(**settings), head=is_head, shutdown_at_exit=False)
