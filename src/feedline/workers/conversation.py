"""Turns tasks into messages for a worker process, and its messages into answers, wherever that process is."""

from collections import deque
from collections.abc import Container
from typing import Any, Protocol

from feedline.data.columns import stacked
from feedline.errors import ShippingError
from feedline.tasks.program import Read, Task
from feedline.transport.link import Message
from feedline.workers import serve
from feedline.workers.pool import Answer
from feedline.workers.snapshots import Shipped
from feedline.workers.usage import Usage


class Sender(Protocol):
    def send(self, tag: Any, value: Any = None, known_classes: Container[int] = ()) -> None: ...


class Conversation:
    def __init__(self, slot: int) -> None:
        self.slot, self.answered = slot, 0
        self.unanswered: deque[Any] = deque()

    def send(self, link: Sender, task: Task, snapshot: Shipped) -> None:
        self.unanswered.append((task, snapshot.program))
        if isinstance(task, Read):
            link.send((serve.READ, *task))
        else:
            link.send((serve.COMPUTE, *task[:4], (), *task[5:]), stacked(task.items) or None, snapshot.classes)

    def answer(self, message: Message) -> Answer:
        task, program = self.unanswered.popleft()
        self.answered += 1
        kind, *usage = message.tag
        if message.parcel is None:
            return Answer(self.slot, skipped=True)
        try:
            value = message.parcel.open()
        except ShippingError as error:
            return Answer(self.slot, error=program.refuse_result(error, task))
        if kind == serve.ERROR:
            return Answer(self.slot, error=value)
        return Answer(self.slot, value, None, message.parcel.size, Usage(*usage))
