"""The actor on each node. It runs ordinary worker processes for each loader that calls, and passes their messages on.

It never unpickles a task or a result, and none of the user's code runs in it, so it can always report on a worker.
"""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline.errors import require
from feedline.ray import surroundings, wire
from feedline.ray.wire import Door, Piece, Wire
from feedline.transport.link import Link, Message
from feedline.transport.memory import Segment
from feedline.workers.conversation import Conversation
from feedline.workers.crew import Answer, Death, Progress
from feedline.workers.environment import Environment
from feedline.workers.processes import ProcessCrew
from feedline.workers.snapshots import Part

_LOOK, _PULSE = 0.04, 1.0  # seconds between looks at the workers' progress, and between signs of life
_TO_A_WORKER = (wire.TASK, wire.RECALL, wire.STACK, wire.KILL)


class Relay:
    def open(self) -> Door:
        host = require("ray", "ray").util.get_node_ip_address()  # in an actor, that which its node was started with
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._secret = secrets.token_bytes(32)
        return Door(host, self._listener.getsockname()[1], self._secret)

    def serve(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._attend, args=(connection,), daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        try:
            wire.admit(connection, self._secret)
        except OSError:
            return
        _Session(connection).run()


@dataclass
class _Mirror:
    """This node's copy of a snapshot, which all its workers map."""

    environment: Environment
    imports: list[str]
    parts: list[Part]


class _Unopened(Conversation):
    """Its tasks are messages, and so are the results of its answers."""

    def send(self, link: Any, task: Any, snapshot: Any) -> None:
        assert isinstance(link, Link)
        tag, pieces = task
        self.unanswered.append(tag)
        link.forward(tag, pieces[0] if pieces else None, pieces[1:])

    def answer(self, message: Message) -> Answer:
        self.unanswered.popleft()
        self.answered += 1
        return Answer(self.slot, message)


class _Session(ProcessCrew):
    """One loader's workers on this node. Each has a number, so that nothing it says is taken for its successor's."""

    conversation_type = _Unopened

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(0)
        self._wire = Wire(lambda: connection, self.wake)
        self._mirror: Any = None
        self._segments: dict[Any, Segment] = {}
        self._numbers: dict[int, int] = {}
        self._reported: dict[int, Progress] = {}
        self._looked = self._pulsed = 0.0
        self._orders: dict[int, Callable[..., None]] = {
            wire.SNAPSHOT: self._begin_snapshot,
            wire.WRITE: self._write,
            wire.WRITTEN: lambda _: self._wire.put((wire.WRITTEN, None)),
            wire.START: self._start,
            wire.TASK: self._task,
            wire.RECALL: self._recall,
            wire.STACK: self._stack,
            wire.KILL: lambda _, slot, stalled: self.kill(slot, stalled),
        }

    def run(self) -> None:
        try:
            while self._wire.ended is None:
                self._turn()
        except Exception as error:
            self._wire.put((wire.FAILURE, None, repr(error)))
            self._wire.flush()
        finally:
            self.close(True)
            self._wire.finish()

    def _turn(self) -> None:
        while self._wire.inbox:
            (kind, *details), pieces = self._wire.inbox.popleft()
            if kind not in _TO_A_WORKER or details[0] in self.workers:  # or the news of its death is on the way
                self._orders[kind](pieces, *details)
        self.flush()
        self._report()
        self._wire.flush()
        busy = any(worker.conversation.unanswered for worker in self.processes())
        for event in self.hear(self.select(_LOOK if busy else _PULSE)):
            self._pass_on(event)

    def _pass_on(self, event: Any) -> None:
        number = self._numbers[event.slot]
        self._reported.pop(event.slot, None)
        if isinstance(event, Death):
            return self._wire.put((wire.DEATH, number, tuple(event.progress), *event[2:]))
        tag, parcel, _ = event.result
        return self._wire.put((wire.ANSWER, number, tag), [parcel.pickled, *parcel.arrays] if parcel else ())

    def _report(self) -> None:
        now = time.monotonic()
        if now < self._looked + _LOOK / 2:
            return
        self._looked = now
        for slot, worker in self.workers.items():
            if (progress := worker.progress()) != self._reported.get(slot):
                self._reported[slot] = progress
                self._wire.put((wire.PULSE, self._numbers[slot], tuple(progress)))
        if now >= self._pulsed + _PULSE:
            self._pulsed = now
            self._wire.put((wire.PULSE, None))

    def _begin_snapshot(self, _: object, environment: Any, imports: list[str], tags: list[Any]) -> None:
        self._segments = {tag: self._segments.get(tag) or Segment(tag[1]) for tag in tags}
        parts = [Part(tag, segment) for tag, segment in self._segments.items()]
        imports = [surroundings.__name__, *imports]  # every worker needs it, so the template imports it once
        self._mirror = _Mirror(surroundings.on_this_node(Environment(*environment)), imports, parts)

    def _write(self, pieces: list[Piece], tag: Any, offset: int) -> None:
        self._segments[tag].view[offset : offset + len(pieces[0])] = pieces[0].data

    def _start(self, _: object, slot: int, number: int) -> None:
        self._numbers[slot], self.workers[slot] = number, self.start(slot, self._mirror)
        self._reported.pop(slot, None)

    def _task(self, pieces: list[Piece], slot: int, tag: Any) -> None:
        message: Any = tag, pieces
        self.send(slot, message, self._mirror)

    def _recall(self, _: object, slot: int, serial: int) -> None:
        worker: Any = self.workers[slot]
        index = serial - worker.conversation.answered
        if index >= 0 and worker.recall(index):
            self._wire.put((wire.RECALL, self._numbers[slot], serial))

    def _stack(self, _: object, slot: int) -> None:
        self._wire.put((wire.STACK, self._numbers[slot], self.workers[slot].stack()))
