"""One loader's workers on one node. A thread carries out the loader's orders, and reports what the workers do.

The loader's scheduler makes every decision. Tasks and results pass through here still pickled.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from typing import Any, cast

import numpy as np

from feedline.ipc.connection import Connection, Message, Payload, Tag
from feedline.ipc.memory import SharedMemory
from feedline.ray import own_code
from feedline.tasks.program import Program
from feedline.workers.environment import Environment
from feedline.workers.pool import Answer, Death, Progress, Snapshot
from feedline.workers.processes import ProcessPool
from feedline.workers.protocol import TaskProtocol
from feedline.workers.snapshots import Part, PickledSnapshot

_PROGRESS_SECONDS = 0.04  # between looks at busy workers' progress
_HEARTBEAT_SECONDS = 1.0  # after which `reports` returns even with nothing to report
_CALL_BYTES = 16 << 20  # after which a call takes no more messages, so that it never fills the object store

PartTag = tuple[int, int, int]


class _Forwarding(TaskProtocol):
    """Passes a task to a worker, and its result back, without unpickling either."""

    def send(self, link: Any, task: Any, snapshot: Snapshot) -> None:
        self.unanswered.append(task.tag)
        forward(link, task.tag, task.payload)

    def answer(self, message: Message) -> Answer:
        self.unanswered.popleft()
        self.answered += 1
        return Answer(self.slot, cast(Any, message))  # in place of the result that is pickled in it


class _ForwardingPool(ProcessPool):
    protocol_type = _Forwarding


def forward(link: Connection, tag: Tag, payload: Payload | None) -> None:
    """Queue a message whose value, if it has one, came from elsewhere and is still pickled."""
    if payload is None:
        link.forward(tag, None, ())
    else:
        link.forward(tag, payload.pickled, payload.arrays)


def gather(messages: queue.SimpleQueue[Message], timeout: float | None = None) -> list[Message]:
    """The messages for one call to Ray: it waits for the first, and takes those behind it too."""
    gathered: list[Message] = []
    size = 0
    with contextlib.suppress(queue.Empty):
        while size < _CALL_BYTES:
            message = messages.get(block=not gathered, timeout=timeout)
            gathered.append(message)
            if message.payload is not None:
                size += message.payload.size
    return gathered


class Session:
    """The actor's threads call the three public methods. All else is for the session's own thread."""

    def __init__(self) -> None:
        self._pool = _ForwardingPool(0)
        self._orders: deque[Message] = deque()
        self._reports: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._is_closing = False
        self._snapshot: Any = None  # this node's copy, which all the workers map
        self._memories: dict[PartTag, SharedMemory] = {}
        self._pieces_written = 0
        self._numbers: dict[int, int] = {}  # of the worker in each slot
        self._reported: dict[int, Progress] = {}  # by slot
        self._heard_at: dict[int, float] = {}  # when each slot's last answer or progress was reported
        self._thread = threading.Thread(target=self._run, name="feedline-session", daemon=True)
        self._thread.start()

    def order(self, orders: list[Message]) -> None:
        self._orders.extend(orders)
        self._pool.wake()

    def reports(self) -> list[Message]:
        """Returns as soon as there is one. An empty list shows that the node is still alive."""
        return gather(self._reports, _HEARTBEAT_SECONDS)

    def close(self) -> None:
        """Returns when the workers have ended, having had a moment to close their files."""
        self._is_closing = True
        self._pool.wake()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_closing:
                self._turn()
        except Exception as error:
            self._report("failure", repr(error))
        finally:
            self._pool.close(for_good=True)
            self._report("closed")  # so that the last call of `reports` doesn't wait

    def _turn(self) -> None:
        while self._orders:
            self._obey(self._orders.popleft())
        self._pool.flush()
        self._report_progress()
        is_busy = any(worker.protocol.unanswered for worker in self._pool.processes())
        self._pool.wait(_PROGRESS_SECONDS if is_busy else _HEARTBEAT_SECONDS)
        for event in self._pool.hear():
            number = self._numbers[event.slot]
            self._reported.pop(event.slot, None)
            self._heard_at[event.slot] = time.monotonic()
            if isinstance(event, Death):
                self._report("death", number, tuple(event.progress), *event[2:])
            else:
                message = cast(Message, event.result)
                self._report("answer", number, message.tag, payload=message.payload)

    def _obey(self, order: Message) -> None:
        pool = self._pool
        match order.tag:
            case "snapshot", folder, path, argv, imports, tags:
                self._begin_snapshot(folder, path, argv, imports, tags)
            case "piece", tag, offset:
                assert order.payload is not None
                self._write_piece(tag, offset, order.payload)
            case ["snapshot complete"]:
                self._reported.clear()  # the loader has taken "uploading" for their progress
            case "start", slot, number:
                pool.workers[slot] = pool.start(slot, self._snapshot)
                self._numbers[slot] = number
                self._reported.pop(slot, None)
            case _, slot, *_ if slot not in pool.workers:
                pass  # the report of its death is on its way
            case "task", slot, tag:
                task: Any = Message(tag, order.payload, None)
                pool.send(slot, task, self._snapshot)
            case "recall", slot, serial:
                self._recall(slot, serial)
            case "stack", slot:
                self._report("stack", self._numbers[slot], pool.workers[slot].stack())
            case "kill", slot, stalled:
                pool.kill(slot, stalled)

    def _begin_snapshot(
        self, folder: str, path: list[str], argv: list[str], imports: list[str], tags: list[PartTag]
    ) -> None:
        """A part that the last snapshot had too is kept: only its changed pieces will come."""
        self._memories = {tag: self._memories.get(tag) or SharedMemory(tag[1]) for tag in tags}
        parts = [Part(tag, memory) for tag, memory in self._memories.items()]
        node = Environment.current()
        environment = Environment(node.variables, folder, list(dict.fromkeys([*node.path, *path])), argv)
        self._snapshot = PickledSnapshot(Program(), {}, environment, [own_code.__name__, *imports], parts)
        self._report("uploading", self._pieces_written)

    def _write_piece(self, tag: PartTag, offset: int, payload: Payload) -> None:
        [piece] = payload.arrays
        np.frombuffer(self._memories[tag].view, np.uint8, len(piece), offset)[:] = piece
        self._pieces_written += 1
        self._report("uploading", self._pieces_written)

    def _recall(self, slot: int, serial: int) -> None:
        """`serial` counts all the tasks that the worker was ever sent, since answers may be on their way."""
        worker: Any = self._pool.workers[slot]
        index = serial - worker.protocol.answered
        if index >= 0 and worker.recall(index):
            self._report("recalled", self._numbers[slot], serial)

    def _report_progress(self) -> None:
        """A report may cost a call, so there is none for a worker that has just been heard from."""
        now = time.monotonic()
        for slot, worker in self._pool.workers.items():
            if now < self._heard_at.get(slot, 0) + _PROGRESS_SECONDS:
                continue
            progress = worker.progress()
            if progress != self._reported.get(slot):
                self._reported[slot], self._heard_at[slot] = progress, now
                self._report("progress", self._numbers[slot], tuple(progress))

    def _report(self, *tag: object, payload: Payload | None = None) -> None:
        self._reports.put(Message(tag, payload, None))
