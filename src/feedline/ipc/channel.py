"""Frames of bytes over a socket, each of which may carry the handle of some shared memory.

A frame is a header with two lengths, the handle's name, and the bytes. On Windows the name is that of a mapping.
Elsewhere it is one byte that stands for a descriptor, which travels beside the stream with the frame's first byte. So a
descriptor has always arrived when its frame is whole, and descriptors and frames pair up in order.

Sending is in two steps, `put` and `flush`, and so is receiving, `receive` and `frames`. The user's process uses a
non-blocking socket, and calls the second step when its one wait says that the socket is ready.
"""

import array  # noqa: F401  # `send_fds` imports it, which would fail once descriptors have run out
import contextlib
import errno
import os
import socket
import struct
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from feedline.ipc.memory import Handle, SharedMemory, release

_HEADER = struct.Struct("<IB")  # the payload's length; the length of the memory's name, or 1 for a descriptor
_READ_SIZE = 1 << 18
_SOCKET_BUFFER = 192 << 10  # about what Linux gives. macOS gives 8 kB, on which a worker would wait with most messages.

# A send may fail in these ways only because the peer has yet to read: Linux limits the descriptors under way, and
# macOS refuses a descriptor for which a nearly full socket has no room.
_NO_ROOM = (errno.ETOOMANYREFS, errno.EMSGSIZE, errno.ENOBUFS)

# A forked child must not hold these open, or the far end would never see them close.
_private: weakref.WeakSet[Any] = weakref.WeakSet()


def keep_from_forks(*closeables: object) -> None:
    """Have each of these closed in every fork of this process, be it feedline's or the user's."""
    _private.update(closeables)


def _close_in_child() -> None:
    for closeable in list(_private):
        closeable.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


def _enlarge_buffers(connection: socket.socket) -> None:
    if sys.platform == "win32":  # its sockets are TCP's, whose buffers grow by themselves until they are set
        return
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        with contextlib.suppress(OSError):  # as when the peer has gone already, which the first read will tell
            if connection.getsockopt(socket.SOL_SOCKET, option) < _SOCKET_BUFFER:
                connection.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BUFFER)


class Channel:
    """One end of a socket. On a non-blocking one no call ever waits, so a stuck peer can't hold up this end.

    Args:
        connection: A connected stream socket, which `close` closes.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        keep_from_forks(connection)
        _enlarge_buffers(connection)
        self._unsent: deque[tuple[bytearray, SharedMemory | None]] = deque()
        self._received = bytearray()
        self._scratch = memoryview(bytearray(_READ_SIZE))
        self._descriptors: deque[int] = deque()
        self.may_have_more = False

    @property
    def backed_up(self) -> bool:
        """Whether something waits for `flush`."""
        return bool(self._unsent)

    def put(self, payload: bytes, memory: SharedMemory | None = None) -> None:
        """Queue a frame for `flush`."""
        if memory is not None or not self._unsent:
            self._unsent.append((bytearray(), memory))
        name = b"" if memory is None else memory.handle.encode() if isinstance(memory.handle, str) else b"#"
        self._unsent[-1][0].extend(_HEADER.pack(len(payload), len(name)) + name + payload)

    def flush(self) -> None:
        """Send what the socket will take. Raises EOFError if the peer has gone."""
        while self._unsent:
            data, memory = self._unsent[0]
            try:
                if sys.platform != "win32" and memory is not None:
                    sent = socket.send_fds(self.socket, [data], [int(memory.handle)])
                else:
                    sent = self.socket.send(data)
            except ConnectionError:
                raise EOFError from None
            except OSError as error:
                if isinstance(error, BlockingIOError) or error.errno in _NO_ROOM:
                    return
                raise
            del data[:sent]
            if data:
                self._unsent[0] = data, None
            else:
                self._unsent.popleft()

    def receive(self) -> bool:
        """Read once, and say if anything came. Raises EOFError if the peer has gone."""
        try:
            size = self._read()
        except BlockingIOError:
            return False
        except ConnectionError:
            raise EOFError from None
        if not size:
            raise EOFError
        self._received += self._scratch[:size]
        self.may_have_more = size == _READ_SIZE or bool(self._descriptors)  # a descriptor cuts a read short
        return True

    def _read(self) -> int:
        if sys.platform == "win32":
            return self.socket.recv_into(self._scratch)
        size, extras, flags, _ = self.socket.recvmsg_into([self._scratch], 256)
        for _, _, data in extras:
            for descriptor in memoryview(data).cast("i"):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        if flags and flags & int(socket.MSG_CTRUNC):
            raise OSError(errno.EMFILE, "too many open files to receive a buffer: close some, or raise `ulimit -n`")
        return size

    def frames(self) -> Iterator[tuple[bytearray, Handle | None]]:
        """The whole frames that have arrived. The caller releases each handle."""
        received = self._received
        while len(received) >= _HEADER.size:
            length, name_length = _HEADER.unpack_from(received)
            start = _HEADER.size + name_length
            if len(received) < start + length:
                return
            handle: Handle | None = None
            if name_length:
                handle = self._descriptors.popleft() if name_length == 1 else received[_HEADER.size : start].decode()
            payload = received[start : start + length]
            del received[: start + length]
            yield payload, handle

    def close(self) -> None:
        """Drop what was not sent, and release the descriptors that were never read."""
        self.socket.close()
        self._unsent.clear()
        while self._descriptors:
            release(self._descriptors.popleft())
