"""What a fork shares with the user's process and must not: positions in files, and connections to servers.

The user's process takes stock just before it forks, since it may read on afterwards. Each worker then swaps the
descriptors, under the same numbers, so that the objects that hold them need not know.

Other threads go on meanwhile. Any of them may close a descriptor, whose number then soon belongs to something else. So
a number is never trusted to be what it was a moment ago.
"""

import contextlib
import fcntl
import gc
import io
import os
import socket
import stat
from dataclasses import dataclass, field

from feedline import linux
from feedline.ipc.interrupts import uninterrupted

_STANDARD_STREAMS = (0, 1, 2)
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | getattr(os, "O_DIRECT", 0)


@dataclass
class Inherited:
    """The descriptors that need care, by their numbers."""

    statuses: dict[int, os.stat_result]  # of all that were open
    positions: dict[int, int] = field(default_factory=dict)  # of readable regular files
    servers: dict[int, str] = field(default_factory=dict)  # the address that each socket is connected to

    def _is_still_there(self, number: int) -> bool:
        """False if an after-fork hook has closed it, or another thread did before the fork."""
        try:
            return os.path.samestat(os.fstat(number), self.statuses[number])
        except OSError:
            return False

    def make_positions_private(self) -> None:
        """Open each file again, so that workers that seek and read don't move each other."""
        for number in filter(self._is_still_there, self.positions):
            with contextlib.suppress(OSError):  # this process may no longer have the right to open it
                own = os.open(f"/proc/self/fd/{number}", fcntl.fcntl(number, fcntl.F_GETFL) & _KEPT_FLAGS)
                os.lseek(own, self.positions[number], os.SEEK_SET)
                _replace(number, own)

    def cut_connections(self) -> None:
        """Put an unconnected socket in the place of each, on which reading and writing both raise.

        `shutdown` would cut the user's process off too, and an end of file would look like the end of the data.
        """
        for number in filter(self._is_still_there, self.servers):
            with contextlib.suppress(OSError):
                _replace(number, socket.socket().detach())


def _replace(number: int, replacement: int) -> None:
    os.dup2(replacement, number, os.get_inheritable(number))
    os.close(replacement)


def take_stock() -> Inherited:
    """For the user's process. The standard streams, and other descriptors of their files, are left alone."""
    statuses = {}
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):  # one of them was the listing's own
            statuses[int(name)] = os.fstat(int(name))
    standard = [statuses[number] for number in _STANDARD_STREAMS if number in statuses]
    found, maybe_logs = Inherited(statuses), set()
    for number, status in statuses.items():
        if any(os.path.samestat(status, stream) for stream in standard):
            continue
        with contextlib.suppress(OSError):  # another thread has closed it
            if stat.S_ISSOCK(status.st_mode) and (server := _server_of(number)):
                found.servers[number] = server
            elif stat.S_ISREG(status.st_mode) and status.st_size and linux.AVAILABLE:
                access = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                if access & os.O_ACCMODE != os.O_WRONLY:
                    found.positions[number] = os.lseek(number, 0, os.SEEK_CUR)
                if access == os.O_RDWR and found.positions[number] == status.st_size:
                    maybe_logs.add(number)
    # Only a shared position keeps the lines of a log that was opened with "w+" from overwriting each other.
    for number in maybe_logs and maybe_logs & _open_as_text():
        del found.positions[number]
    return found


def _server_of(number: int) -> str:
    """The far address of a connection. The ends of a `multiprocessing.Pipe` have none, and are meant to be shared."""
    with uninterrupted(), contextlib.ExitStack() as stack:
        stack.callback(os.close, copy := os.dup(number))
        blocks = os.get_blocking(copy)
        connection = socket.socket(fileno=copy)  # raises if it is no longer a socket
        stack.callback(connection.detach)
        if socket.getdefaulttimeout() is not None:  # which has just made it non-blocking, for its owner too
            os.set_blocking(copy, blocks)
        address = connection.getpeername() if connection.type == socket.SOCK_STREAM else ""
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else os.fsdecode(address)


def _open_as_text() -> set[int]:
    numbers = set()
    for file in gc.get_objects():
        if type(file) is io.TextIOWrapper:
            with contextlib.suppress(OSError, ValueError):  # closed, or in memory
                numbers.add(file.fileno())
    return numbers
