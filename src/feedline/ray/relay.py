"""In the broker, carries one loader's orders to its sessions on the nodes, and their reports back.

The relay's thread reads the loader's socket, and only queues what it finds. Each session has two threads that call
Ray, one for orders and one for reports. Each makes one call at a time, which keeps the messages in order, and a call
takes all that has gathered since the last, which spreads its cost. Ray puts large arrays in its object store. The
relay copies them from there into shared memory, so a batch is writable, and keeping it takes no room from the store.
"""

import contextlib
import itertools
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import FeedlineError
from feedline.ipc.connection import Connection, Message, Payload, Tag
from feedline.ipc.memory import attach, release
from feedline.ray.reservations import Node, Reservations
from feedline.ray.session import PartTag, forward, gather
from feedline.snapshot.shared_arrays import PIECE

_POLL_SECONDS = 0.1  # between looks at the reservations
_RETRY_SECONDS = 1.0  # before a node whose session was lost gets another

_session_numbers = itertools.count(1)


class _Snapshot(NamedTuple):
    """The loader's snapshot, mapped from its shared memory."""

    header: tuple[Any, ...]  # the order that begins its upload
    parts: dict[PartTag, NDArray[np.uint8]]
    stamps: dict[PartTag, NDArray[np.int64]]  # for each piece, a number that changes with its bytes; 0 if it has none

    def upload(self, previous: "_Snapshot | None") -> Iterator[Message]:
        """The orders that turn a node's copy of `previous` into a copy of this one."""
        yield Message((*self.header, list(self.parts)), None, None)
        for tag, data in self.parts.items():
            had = previous.stamps.get(tag, 0) if previous else 0
            for index in np.flatnonzero(self.stamps[tag] != had).tolist():
                offset = index * PIECE
                yield Message(("piece", tag, offset), Payload(b"", [data[offset : offset + PIECE]]), None)
        yield Message(("snapshot complete",), None, None)


class Relay:
    """Opens a session on each node where the loader has room, and tells the loader which are open and which lost."""

    def __init__(self, connection: socket.socket, reservations: Reservations) -> None:
        connection.setblocking(True)
        self.reservations = reservations
        self.silence = 0.0  # the seconds that a call to a session may take
        self._link = Connection(connection)
        self._lock = threading.RLock()  # for the link and all that follows
        self._count = 0
        self._sessions: dict[int, _RemoteSession] = {}
        self._lost_at: dict[Node, float] = {}  # of the nodes whose last session was lost
        self._last_loss = ""
        self._announced: object = None
        self._snapshot: _Snapshot | None = None
        self._parts: dict[PartTag, NDArray[np.uint8]] = {}  # of the snapshot that is about to come

    def run(self) -> None:
        """Until the loader closes its end. Ours closes once the workers have ended, which the loader waits for."""
        channel = self._link.channel
        readable = select.poll()
        readable.register(channel.socket, select.POLLIN)
        try:
            while True:
                if readable.poll(1000 * _POLL_SECONDS):
                    channel.receive()
                with self._lock:
                    for message in self._link.messages():
                        self._take(message)
                    self.review()
        except EOFError:
            pass
        finally:
            self.reservations.release(self)
            with self._lock:
                self._count = 0
                sessions, self._sessions = list(self._sessions.values()), {}
            for session in sessions:
                session.close()
            for session in sessions:
                session.wait_until_closed()
            with self._lock:
                channel.close()

    def _take(self, message: Message) -> None:
        match message.tag:
            case "hello", count, silence:
                self._count, self.silence = count, silence
                self.reservations.want(self, count)
            case "part", tag:
                assert message.handle is not None
                self._parts[tag] = np.frombuffer(attach(message.handle, tag[1]), np.uint8)
                release(message.handle)
            case "snapshot", *_:
                assert message.payload is not None
                self._snapshot = _Snapshot(message.tag, self._parts, message.payload.open())
                self._parts = {}
            case "order", number, tag if number in self._sessions:  # or the report of its loss is on its way
                self._sessions[number].order(Message(tag, message.payload, None), self._snapshot)

    def review(self) -> None:
        """Open the sessions that are missing, and tell the loader of any change."""
        with self._lock:
            everyones = self.reservations.nodes
            ours = everyones[: self._count]
            has_own_room = any(node and node not in self._lost_at for node in ours)
            wanted = ours if has_own_room or not self._count else everyones  # it borrows a larger loader's
            for node in set(filter(None, wanted)) - {session.node for session in self._sessions.values()}:
                if node not in self._lost_at or time.monotonic() > self._lost_at[node] + _RETRY_SECONDS:
                    session = _RemoteSession(self, node)
                    self._sessions[session.number] = session

            numbers = {session.node: session.number for session in self._sessions.values() if session.is_open}
            hosts = {number: node.host for node, number in numbers.items()}
            places = [node and numbers.get(node) for node in ours]
            obstacle = self._last_loss if self._lost_at and any(everyones) else self.reservations.obstacle
            news = ("sessions", hosts, places, obstacle)
            if news != self._announced:
                self._announced = news
                self._send(news)

    def opened(self, session: "_RemoteSession") -> None:
        with self._lock:
            self._lost_at.pop(session.node, None)
            self.review()

    def lose(self, session: "_RemoteSession", why: str) -> None:
        with self._lock:
            if self._sessions.pop(session.number, None):
                self._lost_at[session.node] = time.monotonic()
                self._last_loss = f"the actor on the node at {session.node.host} failed: {why}"
                self._send(("lost", session.number, why))
                self.review()

    def report(self, session: "_RemoteSession", reports: list[Message]) -> None:
        with self._lock:
            for report in reports:
                if session.number in self._sessions:
                    self._send(("report", session.number, report.tag), report.payload)

    def _send(self, tag: Tag, payload: Payload | None = None) -> None:
        with contextlib.suppress(EOFError):  # `run` finds out too
            forward(self._link, tag, payload)
            self._link.flush()


class _RemoteSession:
    """The broker's end of a `Session`."""

    def __init__(self, relay: Relay, node: Node) -> None:
        self.node, self.number, self.is_open = node, next(_session_numbers), False
        self._relay = relay
        self._actor: Any = None
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._uploaded: _Snapshot | None = None
        self._is_closing = False
        self._sender = self._start_thread(self._send_orders)

    def order(self, order: Message, snapshot: _Snapshot | None) -> None:
        """Queue an order, behind the snapshot if it needs that and the node lacks it."""
        if order.tag[0] in ("start", "task") and snapshot is not self._uploaded:
            assert snapshot is not None
            for step in snapshot.upload(self._uploaded):
                self._orders.put(step)
            self._uploaded = snapshot
        self._orders.put(order)

    def close(self) -> None:
        self._is_closing = True
        self._orders.put(Message(("wake up",), None, None))  # only the sending thread sees it

    def wait_until_closed(self) -> None:
        if self.is_open:  # or it has no workers, and its actor may be far from starting
            self._sender.join()

    def _start_thread(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self._until_failure, args=(work,), daemon=True)
        thread.start()
        return thread

    def _until_failure(self, work: Callable[[], None]) -> None:
        from ray.exceptions import ActorDiedError, ActorUnschedulableError, GetTimeoutError, RuntimeEnvSetupError

        try:
            work()
        except Exception as error:
            why = str(error) or repr(error)
            if isinstance(error, GetTimeoutError):
                why = f"it was silent for {self._relay.silence:g} s"
            is_dead = isinstance(error, ActorDiedError | ActorUnschedulableError | RuntimeEnvSetupError)
            if not self._is_closing:
                self._relay.reservations.suspect(self.node, self._actor if is_dead else None)
            self._relay.lose(self, why)
            self.close()

    def _send_orders(self) -> None:
        import ray

        self._actor = self._relay.reservations.actor_on(self.node)
        ray.get(self._actor.open.remote(self.number))  # with no timeout, as a runtime_env may take minutes to install
        try:
            self.is_open = True
            self._relay.opened(self)
            self._start_thread(self._receive_reports)
            while (orders := gather(self._orders)) and not self._is_closing:
                ray.get(self._actor.order.remote(self.number, orders), timeout=self._relay.silence)
                del orders  # they hold buffers, which the loader wants back
        except Exception:
            self._actor.close.remote(self.number)  # in case it is only slow
            raise
        ray.get(self._actor.close.remote(self.number), timeout=self._relay.silence)

    def _receive_reports(self) -> None:
        import ray

        call = self._actor.reports.remote(self.number)
        while not self._is_closing:
            reports = ray.get(call, timeout=self._relay.silence)
            call = self._actor.reports.remote(self.number)  # the node works on it while these are copied
            for report in reports:
                if report.tag[0] == "failure":
                    raise FeedlineError(f"its session failed with {report.tag[1]}")
            self._relay.report(self, reports)
            del reports  # which lets go of their room in the object store
