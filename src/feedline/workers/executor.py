"""Runs tasks for any kind of worker: seeds each one, and keeps what must last from one task to the next.

A `Compute` is seeded anew from its seed and position, so it needs nothing of the tasks before it. A stream is
different: it is seeded once, when its shard opens, and its draws run on from one `Read` to the next. So when another
task comes between two reads, the state of the random generators is *parked* with the shard's iterator, and put back
afterwards. The same is done for a task that pauses.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from feedline.data.memory import Allocate
from feedline.errors import WorkerCrashError
from feedline.order.seeds import derive
from feedline.randomness import DrawWatch, Generators, OpenCV, States, diversions, restore
from feedline.snapshot.capture import survey
from feedline.tasks.brake import Brake
from feedline.tasks.computation import Reseed
from feedline.tasks.context import MARK
from feedline.tasks.program import Program, Stream
from feedline.tasks.task import Compute, Portion, Read, Result, Task
from feedline.tasks.timeout import TIMEOUT

if TYPE_CHECKING:
    from feedline.workers.overlap import Overlap

logger = logging.getLogger("feedline")

_mentioned: set[str] = set()  # the streams that have been warned about


@dataclass
class _Cursor:
    """An open shard of a stream."""

    elements: Iterator[Any]
    states: States | None = None  # of the generators, while another task has them
    opencv_seed: int | None = None  # OpenCV's state can't be saved, so each read draws the seed of the next


def _save_draws(generators: Generators | None) -> Callable[[], None]:
    """For a task that pauses: what puts its generators back when it goes on."""
    states = [] if generators is None else generators.save()
    return functools.partial(restore, states)


def _mention_repeats(stream: Stream, generators: Generators) -> None:
    if stream.name not in _mentioned and (generator := generators.stream_has_drawn_from()) is not None:
        _mentioned.add(stream.name)
        logger.warning(
            "%s draws from a generator of its own (a %s), which each epoch and shard finds in the same state. For new "
            "draws, make it inside the stream with np.random.default_rng(np.random.randint(2**31)), or use .shuffle "
            "and .random_map.",
            stream.name,
            type(generator).__name__,
        )


class Executor:
    """Without `generators` nothing is reseeded, as on threads, which share them with everybody."""

    def __init__(self, program: Program, generators: Generators | None) -> None:
        self.program, self.generators = program, generators
        self._cursors: dict[int, _Cursor] = {}
        self._drawing: _Cursor | None = None  # the one whose state the generators now have
        self._overlap: Overlap | None = None
        self._brake = Brake(functools.partial(_save_draws, generators))

    def execute(self, task: Task, allocate: Allocate, progress: MutableSequence[int]) -> Result:
        """Run a task, or decline it. `Program.compute` explains the arguments."""
        outer = TIMEOUT.set(self.program.timeout)
        try:
            return self._brake.run(task, functools.partial(self._execute, task, allocate, progress))
        finally:
            TIMEOUT.reset(outer)

    def _execute(self, task: Task, allocate: Allocate, progress: MutableSequence[int]) -> Result:
        if self.program.watches_draws:
            return self._execute_watched(task, allocate, progress)
        if not isinstance(task, Compute):
            return self._read(task, progress)
        return self._compute(task, allocate, progress, self.generators.reseed if self.generators else None)

    def _execute_watched(self, task: Task, allocate: Allocate, progress: MutableSequence[int]) -> Result:
        """For a cache, whose contents must not depend on a draw: raises if the task makes one."""
        # A stream's own generators give the same draws in every epoch, with a cache or without.
        watch = DrawWatch(self._own_generators if isinstance(task, Compute) else [])

        def reseed(*parts: int | str) -> None:
            watch.end()
            if self.generators is not None:
                self.generators.reseed(*parts)
            watch.begin()

        with contextlib.ExitStack() as stack:
            if self.generators is None:  # diverted draws are seen only on a thread that is seeded
                stack.enter_context(diversions.seeded(derive(task.seed, task.start)))
            stack.enter_context(watch.over_task())
            if isinstance(task, Compute):
                if task.done:  # it goes on from a pause, and is not seeded again
                    watch.begin()
                return self._compute(task, allocate, progress, reseed)
            return self._read(task, progress, watch)

    @functools.cached_property
    def _own_generators(self) -> list[Any]:
        return (self.generators or Generators(survey(self.program))).own.all

    def _compute(
        self, task: Compute, allocate: Allocate, progress: MutableSequence[int], reseed: Reseed | None
    ) -> Result:
        if self._drawing is not None:
            self.park()
        if self.generators is not None:
            self.generators.before_task()
        if self.program.fragments[task.fragment].node.leads:
            with self._overlapping().task(task.serial, progress) as begin_calls:
                result = self.program.compute(task, progress, allocate, reseed, begin_calls)
        else:
            result = self.program.compute(task, progress, allocate, reseed, None, self._brake)
        if self.generators is not None:
            self.generators.after_task()
        return result

    def _overlapping(self) -> "Overlap":
        if self._overlap is None:
            from feedline.workers.overlap import Overlap  # asyncio is slow to import, and few need it

            self._overlap = Overlap()
        return self._overlap

    def _read(self, task: Read, progress: MutableSequence[int], watch: DrawWatch | None = None) -> Portion:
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
            cursor = self._open(stream, task)
        elif cursor.states is not None:
            restore(cursor.states)
        if cursor.opencv_seed is not None:
            OpenCV.seed(cursor.opencv_seed)
        cursor.states, self._drawing = None, cursor
        if watch is not None:
            watch.begin()
        portion = stream.read(cursor.elements, task, progress)
        if watch is not None:
            watch.end()
        if self.generators is not None:
            if OpenCV.is_loaded():
                cursor.opencv_seed = OpenCV.draw()
                portion = portion._replace(is_light=False)  # its draws follow the reads' bounds, so those stay fixed
            if not task.start and (task.epoch or task.shard) and not stream.gives_keys:
                _mention_repeats(stream, self.generators)
        return portion

    def _open(self, stream: Stream, task: Read) -> _Cursor:
        self._close(task.cursor)
        elements = stream.open(task.shard, task.epoch, task.seed)
        if task.start:
            elements = itertools.islice(elements, task.start, None)
        cursor = self._cursors[task.cursor] = _Cursor(elements)
        if self.generators is not None:
            # An `order` is to be a new one in each epoch, from whichever generator it comes.
            reseed = self.generators.reseed if stream.gives_keys else self.generators.begin_stream
            reseed(task.seed, "stream", task.stream, task.shard)
        return cursor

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
        self._brake.close()
        for number in list(self._cursors):
            self._close(number)
        if self._overlap is not None:
            self._overlap.close()
