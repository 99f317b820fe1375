"""Workers in clean processes, each with a link of its own."""

import contextlib
import pickle
import selectors
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from feedline import linux
from feedline.errors import ShippingError
from feedline.pipeline.tasks import Program, Read, Task
from feedline.transport import shipping
from feedline.transport.link import Link, Message
from feedline.transport.memory import Segment
from feedline.transport.packed import Packer
from feedline.transport.shelf import Shelf
from feedline.workers import board, serve, stacks
from feedline.workers.crew import Answer, Crew, Death, Progress, Snapshot, Worker
from feedline.workers.environment import Environment
from feedline.workers.per_worker import PerWorker
from feedline.workers.usage import Usage

if sys.platform == "win32":
    from feedline.workers.windows import Child, launcher
else:
    from feedline.workers.posix import Child, launcher

_POLITE, _FINAL = 0.25, 0.25  # seconds that closing gives idle workers to leave, and killed ones to be gone


class _Shipped(Snapshot):
    def __init__(self, program: Program, shelf: Shelf, settle: Callable[[], None], last: Segment | None) -> None:
        super().__init__(program)
        packing = shipping.pack(program, program.roots)
        self.classes, self.imports, self.sealed = packing.classes, packing.imports, packing.sealed
        self.environment = Environment.current()
        # What `per_worker` made outlives its pass, and may hold views of the shelf.
        layout = shelf.store(packing.arrays, None if PerWorker.__module__ in packing.homes else settle)
        self.shelf, self.shelf_version = shelf.segment, shelf.version
        pickled = pickle.dumps((self.environment, packing.shipment, layout), pickle.HIGHEST_PROTOCOL)
        if last is not None and last.size == len(pickled) and pickled.startswith(last.view):
            self.segment = last
        else:
            self.segment = Segment(len(pickled))
            self.segment.view[:] = pickled


class ProcessCrew(Crew):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._shelf, self._packer = Shelf(), Packer()
        self._last_pickle: Segment | None = None
        self._launcher = launcher()
        self._launcher.acquire()  # it starts up while the first snapshot is taken

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        for source, data in zip(program.sources, self._packer.pack([source.data for source in program.sources])):
            source.hold(data)
        shipped = _Shipped(program, self._shelf, settle, self._last_pickle)
        self._last_pickle = shipped.segment
        return shipped

    def start(self, slot: int, snapshot: _Shipped) -> Worker:
        return _ProcessWorker(slot, self._launcher.launch(snapshot.environment, snapshot.imports), self.selector)

    def _processes(self) -> list["_ProcessWorker"]:
        return [worker for worker in list(self.workers.values()) if isinstance(worker, _ProcessWorker)]

    def flush(self) -> None:
        for worker in self._processes():
            worker.flush()

    def hear(self, ready: list[Any]) -> list[Answer | Death]:
        events: list[Answer | Death] = []
        # A socket that has reported its end to a send need not report it again, so a quiet moment checks as well.
        for worker, watched in ready or [(worker, True) for worker in self._processes() if not worker.child.watched]:
            if worker in self.workers.values() and not worker.hear(events, watched):
                events.append(worker.death())
                self.kill(worker.slot)
        return events

    def close(self, for_good: bool) -> None:
        workers = self._processes()
        try:
            for worker in workers:
                worker.ask_to_leave()
            for patience in (_POLITE, _FINAL):
                deadline = time.monotonic() + patience
                for worker in workers:
                    if worker.child.pid is not None and not worker.child.poll(max(0, deadline - time.monotonic())):
                        worker.child.kill()
            super().close(for_good)
        finally:
            self._shelf, self._packer, self._last_pickle = Shelf(), Packer(), None
            self._launcher.release(for_good)

    def abort(self) -> None:
        for worker in self._processes():
            with contextlib.suppress(OSError, ValueError):
                worker.child.kill()


class _ProcessWorker(Worker):
    def __init__(self, slot: int, child: Child, selector: selectors.BaseSelector) -> None:
        self.slot, self.child, self._selector = slot, child, selector
        child.channel.setblocking(False)
        self._link = Link(child.channel)
        page = Segment(board.SIZE)
        self._board = board.Board(page.view)
        self._link.share((serve.BOARD, page.size, slot), page)
        self._snapshot: _Shipped | None = None
        self._unanswered: deque[tuple[Task, Program]] = deque()
        self._answered = 0
        self._pid: int | None = None  # asking the child is for the driving thread alone
        self._interest = selectors.EVENT_READ
        selector.register(child.channel, self._interest, (self, False))
        for watched in child.watched:
            selector.register(watched, selectors.EVENT_READ, (self, True))

    @property
    def name(self) -> str:
        return f"worker process {self.child.pid or '(starting)'}"

    def send(self, task: Task, snapshot: _Shipped) -> None:
        link = self._link
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            if snapshot.shelf is not None:
                link.share((serve.SHELF, snapshot.shelf.size, snapshot.shelf_version), snapshot.shelf)
            for sealed in snapshot.sealed:
                link.share((serve.SEALED, sealed.segment.size, sealed.number), sealed.segment)
            link.share((serve.LOAD, snapshot.segment.size, 0), snapshot.segment)
        with contextlib.suppress(EOFError):  # its death is the next thing to be heard
            if isinstance(task, Read):
                link.send((serve.READ, *task))
            else:
                link.send((serve.COMPUTE, *task[:4], (), *task[5:]), task.items or None, snapshot.classes)
        self._unanswered.append((task, snapshot.program))

    def flush(self) -> None:
        channel = self._link.channel
        if channel.backed_up:
            with contextlib.suppress(EOFError):
                channel.flush()
        interest = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.backed_up else 0)
        if interest != self._interest:
            self._interest = interest
            self._selector.modify(channel.socket, interest, (self, False))

    def hear(self, events: list[Any], watched: bool) -> bool:
        """Add its answers to `events`, and say whether it is still alive."""
        ended = watched and self.child.poll()
        try:
            while self._link.channel.receive():
                events += map(self._answer, self._link.messages())
                if not (ended or self._link.channel.may_have_more):
                    break
        except EOFError:
            return False
        return not ended

    def _answer(self, message: Message) -> Answer:
        task, program = self._unanswered.popleft()
        self._answered += 1
        self._pid = self._pid or self.child.pid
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

    def death(self) -> Death:
        cause, from_outside = self.child.fate()
        stack = stacks.from_fault_log(self.child.log())
        return Death(self.slot, self.progress(), f"{self.name} {cause}", from_outside, stack)

    def recall(self, index: int) -> bool:
        return self._board.recall(self._answered + index + 1)

    def progress(self) -> Progress:
        return self._board.progress(self._answered)

    def stack(self) -> str:
        return self._board.note() or stacks.from_fault_log(self.child.dump_stack())

    def memory(self) -> int | None:
        return linux.private_memory(self._pid)

    def ask_to_leave(self) -> None:
        """It may finish a short task, and close its streams and files. One that is starting up has none."""
        for index in range(len(self._unanswered)):
            self.recall(index)
        with contextlib.suppress(OSError):
            self.child.channel.shutdown(socket.SHUT_RDWR)
        if self.progress().patience:
            self.child.kill()

    def kill(self, stalled: bool = False) -> None:
        self.child.kill(stalled)
        for watched in (self.child.channel, *self.child.watched):
            self._selector.unregister(watched)
        self._link.channel.close()
        self.child.close()
