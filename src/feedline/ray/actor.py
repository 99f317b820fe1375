"""The Ray actor on each node: it holds one session for each loader that has workers there.

The broker sends this module by value. It imports feedline only in `Actor.__init__`, once xxhash has been seen to.
"""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feedline.ipc.connection import Message


class Actor:
    """Ray runs its calls on several threads. A session has at most one `order` and one `reports` call under way."""

    def __init__(self, xxhash_was_sent: bool) -> None:
        if xxhash_was_sent:
            _prefer_installed("xxhash")
        from feedline.ray.session import Session

        self._session_type = Session
        self._sessions: dict[int, Session] = {}

    def open(self, session: int) -> None:
        self._sessions[session] = self._session_type()

    def order(self, session: int, orders: "list[Message]") -> None:
        self._sessions[session].order(orders)

    def reports(self, session: int) -> "list[Message]":
        return self._sessions[session].reports()

    def close(self, session: int) -> None:
        if session in self._sessions:
            self._sessions.pop(session).close()


def _prefer_installed(package: str) -> None:
    """Make the copy that Ray brought the last resort. It is compiled, and may not suit this node."""
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    folder = str(Path(spec.origin).parents[1])
    sys.path[:] = [entry for entry in sys.path if entry != folder] + [folder]
