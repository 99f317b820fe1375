"""The user's side of one node: the connection to its relay, and the workers there."""

import functools
import itertools
import time
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from feedline.pipeline.tasks import Compute, Read, Task
from feedline.ray import wire
from feedline.ray.surroundings import for_the_cluster
from feedline.ray.wire import Door, Piece, Wire
from feedline.transport import codec
from feedline.transport.link import Message, Parcel
from feedline.transport.shelf import PIECE
from feedline.workers import board, stacks
from feedline.workers.conversation import Conversation
from feedline.workers.crew import Death, Event, Progress, Recalled, Worker
from feedline.workers.snapshots import Part, Shipped

_STACK_SECONDS = 3.0


class Node:
    def __init__(self, door: Door, wake: Callable[[], None]) -> None:
        self.name, self.dialled = f"the Ray node at {door.host}", time.monotonic()
        self.wire = Wire(functools.partial(wire.dial, door), wake)
        self.workers: dict[int, RemoteWorker] = {}  # by their numbers
        self.numbers = itertools.count()
        self.uploads = 0  # of snapshots that it has yet to acknowledge
        self.failure: str | None = None
        self._snapshot: Shipped | None = None
        self._stamps: dict[Any, Any] = {}  # of the parts that it has

    def provide(self, snapshot: Shipped) -> None:
        """Send what the node lacks of it: once, however many workers are there."""
        if snapshot is self._snapshot:
            return
        tags = [part.tag for part in snapshot.parts]
        self.wire.put((wire.SNAPSHOT, tuple(for_the_cluster(snapshot.environment)), snapshot.imports, tags))
        had, self._stamps, self._snapshot = self._stamps, {}, snapshot
        for part in snapshot.parts:
            self._upload(part, had.get(part.tag, 0))
        self.wire.put((wire.WRITTEN,))
        self.uploads += 1

    def _upload(self, part: Part, had: Any) -> None:
        data = np.frombuffer(part.segment.view, np.uint8)
        stamps = self._stamps[part.tag] = np.ones(-(-len(data) // PIECE)) if part.stamps is None else part.stamps
        for offset in (np.flatnonzero(stamps != had) * PIECE).tolist():
            self.wire.put((wire.WRITE, part.tag, offset), [data[offset : offset + PIECE]])

    def hear(self) -> Iterator[Event]:
        """When the connection has ended, that is the death of every worker, and `failure` says how."""
        ended, inbox = self.wire.ended, self.wire.inbox
        for _ in range(len(inbox)):
            (kind, number, *details), pieces = inbox.popleft()
            if kind == wire.WRITTEN:
                self.uploads -= 1
            elif kind == wire.FAILURE:
                ended = f"its relay failed with {details[0]}"
            elif number in self.workers and (event := self.workers[number].hear(kind, pieces, *details)):
                yield event
        if ended is not None:
            self.failure = ended
            yield from [worker.loss(ended) for worker in self.workers.values()]


class _Sender:
    def __init__(self, connection: Wire, slot: int) -> None:
        self._wire, self._slot = connection, slot

    def send(self, tag: Any, value: Any = None, known_classes: Container[int] = ()) -> None:
        if value is None:
            return self._wire.put((wire.TASK, self._slot, tag))
        pickled, arrays = codec.encode(value, known_classes)
        return self._wire.put((wire.TASK, self._slot, tag), [pickled, *arrays])


class RemoteWorker(Worker):
    def __init__(self, slot: int, node: Node, snapshot: Shipped) -> None:
        self.node, self._slot, self._number = node, slot, next(node.numbers)
        self._conversation, self._sender = Conversation(slot), _Sender(node.wire, slot)
        self._progress = Progress(0, 0, 0, 0, board.LAUNCH_PATIENCE)
        self._snapshot = snapshot
        node.workers[self._number] = self
        node.provide(snapshot)
        node.wire.put((wire.START, slot, self._number))

    @property
    def name(self) -> str:
        return f"worker {self._slot} on {self.node.name}"

    def should_move(self, seat: Node | None, task: Task, snapshot: Shipped) -> bool:
        """Whether its seat is elsewhere, and a process there could take its place now with nothing lost."""
        is_between_passes = snapshot is not self._snapshot and not self._conversation.unanswered
        return is_between_passes and seat not in (None, self.node) and isinstance(task, Compute)

    def send(self, task: Task, snapshot: Shipped) -> None:
        self._snapshot = snapshot
        self.node.provide(snapshot)
        self._conversation.send(self._sender, task, snapshot)

    def hear(self, kind: int, pieces: list[Piece], *details: Any) -> Event | None:
        if kind == wire.ANSWER:
            self._progress = Progress(self._conversation.answered + 1, 0, 0, self._progress.imports)
            return self._conversation.answer(
                Message(details[0], Parcel(pieces[0], pieces[1:]) if pieces else None, None)
            )
        if kind == wire.PULSE:
            self._progress = Progress(*details[0])
        elif kind == wire.RECALL:
            return Recalled(self._slot, details[0] - self._conversation.answered)
        elif kind == wire.DEATH:
            progress, cause, from_outside, stack, how = details
            del self.node.workers[self._number]
            cause = f"on {self.node.name}, {cause}"
            return Death(self._slot, Progress(*progress), cause, from_outside, stacks.with_source(stack), how)
        return None

    def loss(self, why: str) -> Death:
        progress = self._progress
        if self._conversation.unanswered and isinstance(self._conversation.unanswered[0][0], Read):
            progress = progress._replace(mark=max(progress.mark, 1))  # it may have begun since its last report
        return Death(self._slot, progress, f"{self.name} was lost with its actor or its node ({why})", True, "")

    def recall(self, index: int) -> bool:
        """If it is in time, the relay will say so."""
        self.node.wire.put((wire.RECALL, self._slot, self._conversation.answered + index))
        return False

    def progress(self) -> Progress:
        if self.node.uploads and self._progress.started <= self._conversation.answered:
            return Progress(self._conversation.answered, 0, 0, self.node.wire.packets_sent, board.LAUNCH_PATIENCE)
        return self._progress

    def stack(self) -> str:
        connection, deadline = self.node.wire, time.monotonic() + _STACK_SECONDS
        earlier = len(connection.inbox)
        connection.put((wire.STACK, self._slot))
        connection.flush()
        while time.monotonic() < deadline and connection.ended is None:
            time.sleep(0.01)
            for tag, _ in itertools.islice(connection.inbox.copy(), earlier, None):
                if tag[:2] == (wire.STACK, self._number):
                    return stacks.with_source(tag[2])
        return ""

    def kill(self, stalled: bool = False) -> None:
        if self.node.workers.pop(self._number, None):
            self.node.wire.put((wire.KILL, self._slot, stalled))
