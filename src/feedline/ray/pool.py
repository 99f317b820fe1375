"""Ray workers as the engine sees them: it turns the scheduler's commands into orders, and reports into events.

A slot's worker starts on the node where that slot's room is. Slots become usable as their nodes' sessions open, so a
pass begins with the first, and goes on with those that are left when one is lost.
"""

import contextlib
import itertools
import logging
import selectors
import time
from collections import Counter, deque
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from feedline.errors import FeedlineError
from feedline.introspection import modules
from feedline.ipc.connection import Connection, Message, Payload
from feedline.ray.client import Cluster, ClusterConnection
from feedline.ray.own_code import OwnCode
from feedline.snapshot.shared_arrays import PIECE
from feedline.tasks.program import Program
from feedline.tasks.task import Compute, Read, Task
from feedline.workers import progress_page, stacks
from feedline.workers.pool import Answer, Death, Event, ParallelPool, Progress, Recalled, Snapshot, Worker
from feedline.workers.protocol import TaskProtocol
from feedline.workers.snapshots import PickledSnapshot, Snapshots

logger = logging.getLogger("feedline")

SILENCE_SECONDS = 30.0  # after which a node counts as lost. A session answers at least once a second.
_SHORTAGE_SECONDS = 20.0  # after which workers without room are worth a warning
_STACK_SECONDS = 3.0  # that a node has to send a stuck worker's stack
_CLOSE_SECONDS = 0.5  # that closing gives the nodes to end their workers


class RayPool(ParallelPool):
    """One loader's workers, on whichever nodes have room for them."""

    progress_is_current = False

    def __init__(self, size: int, cluster: Cluster, wait: float) -> None:
        super().__init__(size)
        self.usable = [0]
        self._cluster, self._wait = cluster, wait
        self._snapshots, self._code = Snapshots(remote=True), OwnCode()
        self._worker_numbers = itertools.count()
        self._inbox: deque[Message] = deque()
        self._hosts: dict[int, str] = {}  # of the open sessions, by their numbers
        self._places: dict[int, int] = {}  # the session where each slot has room
        self._full_at: float | None = time.monotonic()  # when no slot last lacked room; None once that has been said
        self._connect()

    def _connect(self) -> None:
        self._connection = ClusterConnection(self._cluster)
        self._obstacle = "Ray is still starting, or the cluster's address doesn't answer"  # why no session is open
        self._has_ended = self._may_reconnect = False
        self._shared: PickledSnapshot | None = None
        self.link.send(("hello", self.size, SILENCE_SECONDS))
        self.selector.register(self.link.channel.socket, selectors.EVENT_READ)

    @property
    def link(self) -> Connection:
        return self._connection.link

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        self._may_reconnect = self._has_ended  # each new pass may try a new broker
        self._code.refresh()
        return self._snapshots.take(program, settle, self._code)

    def start(self, slot: int, snapshot: Snapshot) -> Worker:
        """A slot without room, as a stream's reader is, goes where there are the fewest workers."""
        if self._may_reconnect:
            self._connection.close()
            self._connect()
        if not self._hosts:
            return _Waiting()
        load = Counter(worker.session for worker in self._remote_workers())
        session = self._places.get(slot) or min(self._hosts, key=load.__getitem__)
        self._share(snapshot)
        return _RemoteWorker(self, slot, next(self._worker_numbers), session, self._hosts[session])

    def send(self, slot: int, task: Task, snapshot: Snapshot) -> None:
        worker = self.workers.get(slot)
        if isinstance(worker, _RemoteWorker):
            self._share(snapshot)
            is_misplaced = self._places.get(slot, worker.session) != worker.session
            if is_misplaced and worker.can_be_replaced(task, snapshot):
                self.kill(slot)
        super().send(slot, task, snapshot)

    def _share(self, snapshot: Snapshot) -> None:
        """Let the relay map the snapshot. It uploads that to each node before the next task that goes there."""
        if snapshot is self._shared:
            return
        assert isinstance(snapshot, PickledSnapshot)
        self._shared = snapshot
        stamps = {}
        for part in snapshot.parts:
            self.link.share(("part", part.tag), part.memory)
            stamps[part.tag] = part.stamps
            if part.stamps is None:  # it never changes
                stamps[part.tag] = np.ones(len(range(0, part.memory.size, PIECE)), np.int64)
        # The environment's variables stay here, and so do the folders of installed packages: a node has its own.
        environment = snapshot.environment
        path = [folder for folder in environment.path if modules.is_own_path(folder)]
        self.link.send(("snapshot", environment.folder, path, environment.argv, snapshot.imports), stamps)

    def flush(self) -> None:
        if self._has_ended:
            return
        channel = self.link.channel
        with contextlib.suppress(EOFError):  # `hear` finds out too
            channel.flush()
        interest = selectors.EVENT_READ
        if channel.backed_up:
            interest |= selectors.EVENT_WRITE
        self.selector.modify(channel.socket, interest)

    def hear(self) -> list[Event]:
        events: list[Event] = []
        ending = None
        try:
            if self.ready:
                self._connection.receive()
                self._inbox.extend(self.link.messages())
        except EOFError as error:
            ending = str(error)
        by_number = {worker.number: worker for worker in self._remote_workers()}
        while self._inbox:
            events += self._take(self._inbox.popleft(), by_number)
        if ending is not None:
            events += self._end(ending)
        self._mention_shortage()
        return events + self._stop_waiting()

    def _take(self, message: Message, by_number: dict[int, "_RemoteWorker"]) -> list[Event]:
        match message.tag:
            case "sessions", hosts, places, obstacle:
                self._hosts, self._obstacle = hosts, obstacle
                self._places = {slot: session for slot, session in enumerate(places) if session}
                self.usable = list(self._places) or [0]
            case "lost", session, why:
                return self._lose(session, why)
            case "report", session, ("uploading", pieces):
                for worker in self._remote_workers():
                    if worker.session == session:
                        worker.wait_for_upload(pieces)
            case "report", _, (kind, number, *details) if number in by_number:  # or it has been killed since
                event = by_number[number].hear(kind, details, message.payload)
                if isinstance(event, Death):
                    del self.workers[event.slot]
                if event is not None:
                    return [event]
        return []

    def _lose(self, session: int, why: str) -> list[Event]:
        """The session's workers are dead, and no new one may start there."""
        self._hosts.pop(session, None)  # it may never have opened
        self._places = {slot: place for slot, place in self._places.items() if place != session}
        self.usable = list(self._places) or [0]
        deaths: list[Event] = []
        for worker in self._remote_workers():
            if worker.session == session:
                del self.workers[worker.slot]
                deaths.append(worker.loss(why))
        return deaths

    def _end(self, why: str) -> list[Event]:
        """The broker has gone, and every session with it."""
        self._has_ended, self._obstacle = True, why
        self.selector.unregister(self.link.channel.socket)
        return [death for session in list(self._hosts) for death in self._lose(session, why)]

    def _remote_workers(self) -> list["_RemoteWorker"]:
        return [worker for worker in self.workers.values() if isinstance(worker, _RemoteWorker)]

    def wait_for_stack(self, number: int) -> str:
        """The answer to a "stack" order, or "" if none comes in time. Other messages are kept for `hear`."""
        deadline = time.monotonic() + _STACK_SECONDS
        self.wake()
        with contextlib.suppress(EOFError):
            while (left := deadline - time.monotonic()) > 0:
                self._connection.receive(left)
                messages = list(self.link.messages())
                self._inbox.extend(messages)
                for message in messages:
                    match message.tag:
                        case "report", _, ("stack", sender, str(stack)) if sender == number:
                            return stack
        return ""

    def _mention_shortage(self) -> None:
        if self._full_at is None:
            return
        if len(self._places) == self.size or not self.workers:
            self._full_at = time.monotonic()
        elif time.monotonic() > self._full_at + _SHORTAGE_SECONDS:
            self._full_at = None
            text = "only %d of %d Ray workers have a place so far. The others join as the cluster finds room."
            logger.warning(text, len(self._places), self.size)

    def _stop_waiting(self) -> list[Event]:
        """Hand the tasks that wait for a node back to the scheduler once there is one, or fail them."""
        answers: list[Event] = []
        for slot, worker in list(self.workers.items()):
            if not isinstance(worker, _Waiting):
                continue
            if self._hosts:
                answers += [Answer(slot, skipped=True)] * worker.tasks
                self.kill(slot)
            elif self._has_ended or time.monotonic() > worker.since + self._wait:
                answers += [Answer(slot, error=self._refusal()) for _ in range(worker.tasks)]
                self.kill(slot)
        return answers

    def _refusal(self) -> FeedlineError:
        address = self._cluster.address
        cluster = f"the Ray cluster at {address}" if address else "the local Ray cluster"
        if self._has_ended:
            return FeedlineError(f"{cluster} can't be used: {self._obstacle}")
        return FeedlineError(
            f"{cluster} has had no place for a worker for {self._wait:g} s: {self._obstacle}. "
            "Check `ray status`. If the cluster is only slow to grow, raise Workers(wait=...)."
        )

    def close(self, for_good: bool) -> None:
        self.workers.clear()  # their sessions end them, and more gently than `kill`
        self._inbox.clear()
        self._snapshots, self._shared = Snapshots(remote=True), None
        try:
            super().close(for_good)
        finally:
            self._connection.close(_CLOSE_SECONDS)

    def abort(self) -> None:
        self._connection.abort()


class _RemoteWorker(Worker):
    """Stands for a worker process on a node. Its progress is what the node last reported."""

    def __init__(self, pool: RayPool, slot: int, number: int, session: int, host: str) -> None:
        self.slot, self.number, self.session = slot, number, session
        self._pool, self._host = pool, host
        self._protocol = TaskProtocol(slot)
        self._progress = Progress(0, 0, 0, 0, progress_page.LAUNCH_PATIENCE)
        self._snapshot: Snapshot | None = None
        self._order("start", slot, number)

    @property
    def name(self) -> str:
        return f"worker {self.slot} on the Ray node at {self._host}"

    def _order(self, *tag: object) -> None:
        self._pool.link.send(("order", self.session, tag))

    def send(self, task: Task, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._protocol.send(_TaskSender(self._pool.link, self.session, self.slot), task, snapshot)

    def can_be_replaced(self, task: Task, snapshot: Snapshot) -> bool:
        """Whether a new process could take this task with nothing lost: only at the start of a pass."""
        return snapshot is not self._snapshot and not self._protocol.unanswered and isinstance(task, Compute)

    def hear(self, kind: str, details: list[Any], payload: Payload | None) -> Event | None:
        answered = self._protocol.answered
        if kind == "answer":
            self._progress = Progress(answered + 1, 0, 0, self._progress.imports)
            return self._protocol.answer(Message(details[0], payload, None))
        if kind == "progress":
            self._progress = Progress(*details[0])
        elif kind == "recalled":
            return Recalled(self.slot, details[0] - answered)
        elif kind == "death":
            progress, cause, from_outside, stack, how = details
            cause = f"on the Ray node at {self._host}, {cause}"
            return Death(self.slot, Progress(*progress), cause, from_outside, stacks.with_source(stack), how)
        return None

    def wait_for_upload(self, pieces: int) -> None:
        """While its task waits behind a snapshot, each piece that arrives counts as progress."""
        if self._progress.started <= self._protocol.answered:
            self._progress = Progress(self._protocol.answered, 0, 0, pieces, progress_page.LAUNCH_PATIENCE)

    def loss(self, why: str) -> Death:
        progress, unanswered = self._progress, self._protocol.unanswered
        if unanswered and isinstance(unanswered[0][0], Read):
            progress = progress._replace(mark=max(progress.mark, 1))  # it may have begun since the last report
        return Death(self.slot, progress, f"{self.name} was lost with its actor or its node ({why})", True, "")

    def recall(self, index: int) -> bool:
        """If the order is in time, the node will report so."""
        self._order("recall", self.slot, self._protocol.answered + index)
        return False

    def progress(self) -> Progress:
        return self._progress

    def stack(self) -> str:
        self._order("stack", self.slot)
        return stacks.with_source(self._pool.wait_for_stack(self.number))

    def kill(self, stalled: bool = False) -> None:
        self._order("kill", self.slot, stalled)


class _TaskSender:
    """Wraps the message for a worker in an order to its session."""

    def __init__(self, link: Connection, session: int, slot: int) -> None:
        self._link, self._session, self._slot = link, session, slot

    def send(self, tag: Any, value: Any = None, known_classes: Container[int] = ()) -> None:
        self._link.send(("order", self._session, ("task", self._slot, tag)), value, known_classes)


class _Waiting(Worker):
    """Holds a slot's tasks while no session is open. Its progress always changes, as that wait is nobody's stall."""

    name = "a worker that waits for a Ray node"

    def __init__(self) -> None:
        self.tasks, self.since = 0, time.monotonic()

    def send(self, task: Task, snapshot: Snapshot) -> None:
        self.tasks += 1

    def recall(self, index: int) -> bool:
        return False

    def progress(self) -> Progress:
        return Progress(0, 0, 0, time.monotonic_ns())

    def stack(self) -> str:
        return ""

    def kill(self, stalled: bool = False) -> None:
        """There is no process."""
