"""Messages between the user's process and a relay: a tag and some buffers, over one TCP connection.

Ray's calls cost more than a small batch takes to make, and its object store is read-only. Here a large array goes from
the worker's buffer to the socket, and from the socket into the recycled array that the consumer gets.
"""

import contextlib
import hmac
import marshal
import queue
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from feedline.transport.buffers import SMALL, LocalBuffers
from feedline.transport.channel import keep_from_forks
from feedline.transport.memory import private_copy

SNAPSHOT, WRITE, WRITTEN, START, TASK, RECALL, STACK, KILL = range(8)  # to the relay, which repeats those it answers
ANSWER, DEATH, PULSE, FAILURE = range(8, 12)  # from it

SILENCE = 30  # seconds after which the other end counts as gone. A relay speaks every second.

_LENGTH = struct.Struct("<Q")
_NONCE = 32
_BYTE = np.dtype(np.uint8)

Piece = NDArray[np.uint8]


class Door(NamedTuple):
    """The way to a relay. The secret comes through Ray, so only the job that started the relay has it."""

    host: str
    port: int
    secret: bytes


def dial(door: Door) -> socket.socket:
    return _authenticated(socket.create_connection(door[:2], SILENCE), door.secret, b"loader", b"relay")


def admit(connection: socket.socket, secret: bytes) -> socket.socket:
    _limit_silence(_authenticated(connection, secret, b"relay", b"loader"), 0)  # a loader may be idle for days
    return connection


def _authenticated(connection: socket.socket, secret: bytes, us: bytes, them: bytes) -> socket.socket:
    """Each end proves that it has the secret, before either parses anything."""
    try:
        keep_from_forks(connection)
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _limit_silence(connection, SILENCE)
        connection.sendall(ours := secrets.token_bytes(_NONCE))
        theirs = bytes(_fill(connection, bytearray(_NONCE)))
        connection.sendall(hmac.digest(secret, us + theirs + ours, "sha256"))
        expected = hmac.digest(secret, them + ours + theirs, "sha256")
        if not hmac.compare_digest(_fill(connection, bytearray(len(expected))), expected):
            raise ConnectionError("the other end doesn't have the secret")
    except BaseException:
        connection.close()
        raise
    return connection


def _limit_silence(connection: socket.socket, seconds: int) -> None:
    """Not `settimeout`, under which each few kilobytes would have to win the interpreter lock from the trainer."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def _fill(connection: socket.socket, buffer: Any) -> Any:
    view = memoryview(buffer)
    while view:
        try:
            size = connection.recv_into(view, 0, socket.MSG_WAITALL)
        except BlockingIOError:
            raise TimeoutError(f"it was silent for {SILENCE} s") from None
        if not size:
            raise ConnectionError("the connection closed")
        view = view[size:]
    return buffer


class Wire:
    """No call waits: one thread reads and one writes. `wake` is called after each change of the public attributes."""

    def __init__(self, connect: Callable[[], socket.socket], wake: Callable[[], None]) -> None:
        self.inbox: deque[tuple[Any, list[Piece]]] = deque()
        self.connected = False
        self.ended: str | None = None  # why. Nothing is added to the inbox after this is set.
        self.packets_sent = self._packets_queued = 0  # by the writing thread, and for it
        self._wake = wake
        self._socket: socket.socket | None = None
        self._unsent: list[tuple[Any, list[bytes | int]]] = []
        self._outbox: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._run, args=(connect,), name="feedline-wire", daemon=True)
        self._reader.start()

    def put(self, tag: Any, arrays: Sequence[Any] = ()) -> None:
        """Queue a message for `flush`. The tag is anything that `marshal` takes. Large arrays are read later."""
        contents: list[bytes | int] = []
        large = []
        for array in arrays:
            if type(array) is not bytes and array.nbytes >= SMALL:
                large.append(np.ascontiguousarray(array).reshape(-1).view(_BYTE))
                contents.append(array.nbytes)
            else:
                contents.append(array if type(array) is bytes else array.tobytes())
        self._unsent.append((tag, contents))
        if large:
            self.flush(large)

    def flush(self, large: Sequence[Piece] = ()) -> None:
        if not self._unsent:
            return
        head, self._unsent = marshal.dumps(self._unsent), []
        head = _LENGTH.pack(len(head)) + head
        if self._socket is not None and self.packets_sent == self._packets_queued:  # waking the writer costs more
            with contextlib.suppress(OSError):
                head = head[self._socket.send(head, socket.MSG_DONTWAIT) :]
        if head or large:
            self._packets_queued += 1
            self._outbox.put([head, *large] if head else [*large])

    def finish(self) -> None:
        """Send what has been flushed, and then the end."""
        self._outbox.put(None)

    def close(self, patience: float = 0) -> None:
        """From any thread. Waits up to `patience` for the other end to finish first."""
        self.finish()
        self._reader.join(patience if self.connected else 0)
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self, connect: Callable[[], socket.socket]) -> None:
        with contextlib.ExitStack() as stack:
            try:
                self._socket = stack.enter_context(connect())
                writer = threading.Thread(target=self._write, args=(self._socket,), name="feedline-wire", daemon=True)
                writer.start()
                stack.callback(writer.join)  # the other end hears of the end only when our owner has finished
                self._read(self._socket)
            except Exception as error:
                self.ended = str(error) or repr(error)
                self._wake()

    def _read(self, connection: socket.socket) -> NoReturn:
        buffers, length = LocalBuffers(), bytearray(_LENGTH.size)

        def piece(content: bytes | int) -> Piece:
            if isinstance(content, bytes):
                return private_copy(content)
            filled: Piece = _fill(connection, buffers.allocate((content,), _BYTE))
            return filled

        self.connected = True
        while True:
            self._wake()
            head = _fill(connection, bytearray(*_LENGTH.unpack(_fill(connection, length))))
            for tag, contents in marshal.loads(head):
                self.inbox.append((tag, list(map(piece, contents))))

    def _write(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the reader finds out too
            while (packet := self._outbox.get()) is not None:
                while packet:
                    connection.sendall(packet.pop(0))  # no variable may keep a worker's buffer
                self.packets_sent += 1
            connection.shutdown(socket.SHUT_WR)
