"""Runs tasks for any kind of worker: seeds each one, and keeps the open iterators of streams."""

import contextlib
import itertools
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from feedline.errors import WorkerCrashError
from feedline.pipeline.failures import own_element
from feedline.pipeline.run import MARK
from feedline.pipeline.stacking import Allocate
from feedline.pipeline.tasks import Compute, Keep, Portion, Program, Read, Task
from feedline.workers.generators import Generators, States, restore

if TYPE_CHECKING:
    from feedline.workers.overlap import Overlap


@dataclass
class _Cursor:
    elements: Iterator[Any]
    states: States | None = None  # of the generators, while another cursor has them


class Executor:
    """Without `generators` nothing is reseeded, as on threads, which share them with everybody."""

    def __init__(self, program: Program, generators: Generators | None, keep: Keep = own_element) -> None:
        self.program, self.generators, self._keep = program, generators, keep
        self._cursors: dict[int, _Cursor] = {}
        self._drawing: _Cursor | None = None
        self._overlap: Overlap | None = None

    def execute(self, task: Task, allocate: Allocate, progress: MutableSequence[int]) -> Any:
        if not isinstance(task, Compute):
            return self._read(task, progress)
        seed = self.generators.reseed if self.generators else None
        if not self.program.segments[task.segment].step.leads:
            return self.program.compute(task, progress, allocate, seed, None, self._keep)
        if self._overlap is None:
            from feedline.workers.overlap import Overlap  # asyncio is slow to import, and few need it

            self._overlap = Overlap()
        with self._overlap.task(task.careful, progress) as begin_calls:
            return self.program.compute(task, progress, allocate, seed, begin_calls, self._keep)

    def _read(self, task: Read, progress: MutableSequence[int]) -> Portion:
        """A stream is seeded once, when it opens, so that it may also seed itself."""
        stream, cursor = self.program.streams[task.stream], self._cursors.get(task.cursor)
        if not task.stop:
            self._close(task.cursor)
            return Portion([], None)
        progress[MARK] = 1
        if cursor is None and task.start and not stream.repeatable:
            raise WorkerCrashError(
                f"the process that was reading {stream.name} died after {task.start} elements. "
                "A stream can't be replayed, so this pass can't go on."
            )
        if cursor is None or cursor is not self._drawing or not task.start:
            self.park()
        if cursor is None or not task.start:
            self._close(task.cursor)
            elements = stream.open(task.shard, task.epoch, task.key)
            cursor = self._cursors[task.cursor] = _Cursor(
                itertools.islice(elements, task.start, None) if task.start else elements
            )
            if self.generators is not None:
                self.generators.reseed(task.key, "stream", task.stream, task.shard)
        elif cursor.states is not None:
            restore(cursor.states)
        cursor.states, self._drawing = None, cursor
        return stream.read(cursor.elements, task, progress)

    def park(self) -> None:
        """Put aside the generators' state, for the stream that was last read to find it again."""
        if self._drawing is not None and self.generators is not None:
            self._drawing.states = self.generators.save()
        self._drawing = None

    def _close(self, number: int) -> None:
        if (cursor := self._cursors.pop(number, None)) is not None:
            with contextlib.suppress(Exception):  # nobody is waiting for this stream any more
                getattr(cursor.elements, "close", tuple)()

    def close(self) -> None:
        for number in list(self._cursors):
            self._close(number)
        if self._overlap is not None:
            self._overlap.close()
