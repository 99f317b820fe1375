"""Gives each slot a worker on the node where its seat is, as seats and nodes come and go."""

import logging
import time
from collections.abc import Callable
from typing import Any

from feedline.errors import FeedlineError
from feedline.pipeline.tasks import Program, Task
from feedline.ray.node import Node, RemoteWorker
from feedline.ray.pool import Pool
from feedline.ray.surroundings import OwnCode
from feedline.ray.wire import Door
from feedline.workers.crew import Answer, Crew, Death, Event, Progress, Snapshot, Worker
from feedline.workers.snapshots import Snapshots

logger = logging.getLogger("feedline")

_REDIAL = 1.0  # seconds between attempts to reach a relay
_NOTICE = 20.0  # seconds after which missing seats are worth a warning
_GOODBYE = 0.5  # seconds that closing gives the nodes to end their workers


class _Waiting(Worker):
    """Holds a slot's tasks while there is no node at all. That is nobody's stall."""

    name = "a worker that waits for a Ray node"

    def __init__(self) -> None:
        self.tasks, self.since = 0, time.monotonic()

    def send(self, task: Task, snapshot: Any) -> None:
        self.tasks += 1

    def recall(self, index: int) -> bool:
        return False

    def progress(self) -> Progress:
        return Progress(0, 0, 0, time.monotonic_ns())

    def stack(self) -> str:
        return ""

    def kill(self, stalled: bool = False) -> None:
        """There is no process."""


class RayCrew(Crew):
    progress_is_current = False

    def __init__(self, size: int, pool: Pool, wait: float) -> None:
        super().__init__(size)
        self.usable = [0]
        self._pool, self._wait = pool, wait
        self._snapshots, self._code = Snapshots(remote=True), OwnCode()
        self._nodes: dict[Door, Node] = {}
        self._connected: list[Node] = []  # as of the last survey: one that answers later has no seats yet
        self._seated: dict[int, Node] = {}
        self._surveyed: object = None
        self._unreachable = ""
        self._full_at: float | None = time.monotonic()  # when no seat was last missing; None once that has been said
        pool.join(self.wake, size)

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        self._pool.revive()
        self._code.refresh()
        return self._snapshots.take(program, settle, self._code)

    def start(self, slot: int, snapshot: Any) -> Worker:
        """A slot without a seat, as a stream's reader is, goes where there are the fewest workers."""
        node = self._seated.get(slot) or min(self._connected, key=lambda node: len(node.workers), default=None)
        return _Waiting() if node is None else RemoteWorker(slot, node, snapshot)

    def send(self, slot: int, task: Task, snapshot: Any) -> None:
        worker = self.workers.get(slot)
        if isinstance(worker, RemoteWorker) and worker.should_move(self._seated.get(slot), task, snapshot):
            self.kill(slot)
        super().send(slot, task, snapshot)

    def flush(self) -> None:
        for node in self._nodes.values():
            node.wire.flush()

    def hear(self, ready: list[Any]) -> list[Event]:
        events = [event for node in self._nodes.values() if node.failure is None for event in node.hear()]
        for event in events:
            if isinstance(event, Death):
                self.kill(event.slot)
        self._forget_failed()
        self._survey()
        self._mention_shortage()
        return events + self._stop_waiting()

    def _forget_failed(self) -> None:
        """So that they are dialled again."""
        for door, node in list(self._nodes.items()):
            if node.failure is not None and time.monotonic() >= node.dialled + _REDIAL:
                self._unreachable = f"the connection to {node.name}, port {door.port}, failed: {node.failure}"
                self._nodes.pop(door).wire.close()

    def _survey(self) -> None:
        """Dials the relays that the broker has announced, and seats the slots whose nodes have answered."""
        seats = self._pool.news.seats
        answered = {door: node for door, node in self._nodes.items() if node.wire.connected and not node.failure}
        failed = {door: node.failure is not None for door, node in self._nodes.items()}
        if self._surveyed == (state := (seats, answered, failed)):
            return
        self._surveyed, self._connected, ours = state, list(answered.values()), seats[: self.size]
        has_own = any(door and not failed.get(door) for door in ours)  # if not, it borrows a larger loader's nodes
        for door in set(filter(None, ours if has_own else seats)) - self._nodes.keys():
            self._nodes[door] = Node(door, self.wake)
            self._surveyed = None
        self._seated = {slot: answered[door] for slot, door in enumerate(ours) if door in answered}
        self.usable = list(self._seated) or [0]

    def _mention_shortage(self) -> None:
        if self._full_at is None:
            return
        if len(self._seated) == self.size or not self.workers:
            self._full_at = time.monotonic()
        elif time.monotonic() > self._full_at + _NOTICE:
            self._full_at = None
            text = "only %d of %d Ray workers have a place so far. The others join as the cluster finds room."
            logger.warning(text, len(self._seated), self.size)

    def _stop_waiting(self) -> list[Event]:
        """Hands waiting tasks back to be given out anew, or fails them."""
        answers: list[Event] = []
        for slot, worker in list(self.workers.items()):
            if isinstance(worker, _Waiting):
                if self._connected:
                    answers += [Answer(slot, skipped=True)] * worker.tasks
                elif self._pool.news.final or time.monotonic() > worker.since + self._wait:
                    answers += (Answer(slot, error=self._refusal()) for _ in range(worker.tasks))
                else:
                    continue
                self.kill(slot)
        return answers

    def _refusal(self) -> FeedlineError:
        news, address = self._pool.news, self._pool.cluster.address
        cluster = f"the Ray cluster at {address}" if address else "the local Ray cluster"
        if news.final:
            return FeedlineError(f"{cluster} can't be used: {news.obstacle}")
        return FeedlineError(
            f"{cluster} has had no place for a worker for {self._wait:g} s: "
            f"{self._unreachable if any(news.seats) and self._unreachable else news.obstacle}. "
            "Check `ray status`. If the cluster is only slow to grow, raise Workers(wait=...)."
        )

    def close(self, for_good: bool) -> None:
        try:
            self.workers.clear()  # their relays end them, and more gently
            deadline = time.monotonic() + _GOODBYE
            for node in self._nodes.values():
                node.wire.finish()
            for node in self._nodes.values():
                node.wire.close(max(0, deadline - time.monotonic()))
            super().close(for_good)
        finally:
            self._snapshots, self._nodes, self._seated, self._surveyed = Snapshots(remote=True), {}, {}, None
            self._connected = []
            self._pool.leave(self.wake)

    def abort(self) -> None:
        for node in list(self._nodes.values()):
            node.wire.close()
        self._pool.leave(self.wake)
