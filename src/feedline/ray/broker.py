"""The broker process: Ray's driver for all of a program's loaders that have the same options.

The user's process hands it a socket for each loader, over a control socket, and each gets a `Relay`. When the control
socket closes, however the user's process has ended, the broker ends, and Ray takes back its actors and reservations.
"""

import contextlib
import json
import logging
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import xxhash

from feedline.ray.local import LocalNode
from feedline.ray.relay import Relay
from feedline.ray.reservations import Reservations


def main(descriptor: int) -> NoReturn:
    """Its options come on standard input, and not on a command line for all to read: a runtime_env may hold secrets."""
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    local = None
    try:
        address, runtime_env, bundle = json.load(sys.stdin)
        if address is None:
            local = LocalNode()
            os.environ.update(local.variables)  # before Ray is imported
        reservations = Reservations(bundle, sends_packages=local is None)
        threading.Thread(target=_accept_loaders, args=(control, reservations, local), daemon=True).start()
        _join_cluster(address, runtime_env, local)
        reservations.maintain()
    except BaseException as error:
        with contextlib.suppress(OSError):
            control.sendall(f"{type(error).__name__}: {error}".encode(errors="replace"))
    _end(local)


def _join_cluster(address: str | None, runtime_env: dict[str, Any], local: LocalNode | None) -> None:
    import ray

    if local is None:  # the nodes may lack these, or have other versions
        packages = [Path(__file__).parents[1], Path(cloudpickle.__file__).parent, Path(xxhash.__file__).parent]
        runtime_env["py_modules"] = [*map(str, packages), *runtime_env.get("py_modules", ())]
    else:
        address = local.address
    ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR, _skip_env_hook=local is not None)


def _accept_loaders(control: socket.socket, reservations: Reservations, local: LocalNode | None) -> None:
    """This thread never calls Ray, where a call may never return, so it always sees the control socket close."""
    with contextlib.suppress(OSError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            relay = Relay(socket.socket(fileno=descriptors[0]), reservations)
            threading.Thread(target=relay.run, daemon=True).start()
    _end(local)


def _end(local: LocalNode | None) -> NoReturn:
    if local is not None:
        local.close()
    os._exit(0)
