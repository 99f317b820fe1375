"""Turns tasks into messages for a worker process, and its messages into answers, wherever that process is.

This is the user's side; `serve.py` is the worker's, and lists the messages. A worker answers in order, so no message
needs to say which task it belongs to.
"""

from collections import deque
from collections.abc import Container
from typing import Protocol

from feedline.data.columns import from_samples
from feedline.errors import ShippingError
from feedline.ipc.connection import Message, Tag
from feedline.tasks.program import Program
from feedline.tasks.task import Read, Task
from feedline.workers import serve
from feedline.workers.pool import Answer, Snapshot
from feedline.workers.usage import Usage


class Sender(Protocol):
    def send(self, tag: Tag, value: object = None, known_classes: Container[int] = ()) -> None: ...


class TaskProtocol:
    def __init__(self, slot: int) -> None:
        self.slot, self.answered = slot, 0
        self.unanswered: deque[tuple[Task, Program]] = deque()

    def send(self, connection: Sender, task: Task, snapshot: Snapshot) -> None:
        self.unanswered.append((task, snapshot.program))
        if isinstance(task, Read):
            connection.send((serve.READ, *task))
        else:
            connection.send(
                (serve.COMPUTE, *task[:4], (), *task[5:]), from_samples(task.items) or None, snapshot.classes
            )

    def answer(self, message: Message) -> Answer:
        task, program = self.unanswered.popleft()
        self.answered += 1
        kind, *usage = message.tag
        if message.payload is None:
            return Answer(self.slot, skipped=True)
        try:
            value = message.payload.open()
        except ShippingError as error:
            return Answer(self.slot, error=program.refuse_result(error, task))
        if kind == serve.ERROR:
            return Answer(self.slot, error=value)
        return Answer(self.slot, value, None, message.payload.size, Usage(*usage))
