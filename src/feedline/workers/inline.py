"""`workers=0`: one worker that is the consumer's own thread.

To the scheduler it is a pool like any other. It is sent one task at a time, and runs it when the driver asks for its
answer. It uses the user's live objects, and puts the random generators back after each task. It can't be watched or
killed, so there is no timeout.
"""

import contextlib
import functools
from collections.abc import Callable

from feedline.ipc.buffers import LocalBuffers
from feedline.randomness import Generators
from feedline.snapshot.capture import survey
from feedline.tasks.context import MARK, ORIGIN
from feedline.tasks.program import Program
from feedline.tasks.task import Compute, Task
from feedline.workers import progress_page
from feedline.workers.executor import Executor
from feedline.workers.pool import HERE, Answer, Progress, Snapshot, Worker, WorkerPool
from feedline.workers.usage import TaskTimer

RunningCall = tuple[Program, Task, int, int]  # with the mark and the origin of the call under way


class _LiveSnapshot(Snapshot):
    """No copy, but the generators are those that the user's objects held when it was taken."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.executor = Executor(program, Generators(survey(program)) if program.runs_user_code else None)


class InlinePool(WorkerPool):
    depth = 1

    def __init__(self) -> None:
        super().__init__(0)
        self.usable = [HERE]
        self._worker = _InlineWorker()  # each start gives the same, so that its buffers last from pass to pass

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        return _LiveSnapshot(program)

    def start(self, slot: int, snapshot: Snapshot) -> Worker:
        return self._worker

    def wait(self, timeout: float | None) -> None:
        """There is nobody to wait for. It is `hear` that runs the task."""

    def hear(self) -> list[Answer]:
        return self._worker.run()

    def wake(self) -> None:
        """It never sleeps."""

    def close(self, for_good: bool) -> None:
        self._worker.kill()

    def can_go_on(self) -> bool:
        """Ask once after Ctrl-C: whether it landed in a task that can run again, as it then does at the next `hear`."""
        can_go_on, self._worker.is_in_compute = self._worker.is_in_compute, False
        return can_go_on

    def call(self) -> RunningCall | None:
        """What is running now. For another thread."""
        if (running := self._worker.running) is None:
            return None
        progress = self._worker.progress()
        return *running, progress.mark, progress.origin


class _InlineWorker(Worker):
    name = "the consumer's thread"

    def __init__(self) -> None:
        self.running: tuple[Program, Task] | None = None
        self.is_in_compute = False  # stays true if Ctrl-C breaks the task off
        self._task: Task | None = None
        self._executor: Executor | None = None
        self._buffers, self._timer = LocalBuffers(), TaskTimer()
        self._progress = progress_page.ProgressPage(memoryview(bytearray(progress_page.SIZE))).words

    def send(self, task: Task, snapshot: Snapshot) -> None:
        assert isinstance(snapshot, _LiveSnapshot)
        self._task, self._executor = task, snapshot.executor

    def run(self) -> list[Answer]:
        """Answer the task, if it has one."""
        task, executor = self._task, self._executor
        if task is None or executor is None:
            return []
        program, progress = executor.program, self._progress
        execute = functools.partial(executor.execute, task, self._buffers.allocate)
        progress[MARK], self.running, self.is_in_compute = 0, (program, task), isinstance(task, Compute)
        try:
            with executor.generators.borrowed() if executor.generators else contextlib.nullcontext():
                result, usage = self._timer.measure(task, progress, execute)
                executor.park()
            answer = Answer(HERE, program.detach(task, result), usage=usage)
        except Exception as error:
            answer = Answer(HERE, error=program.blame(error, task, progress))
        finally:
            self.running = None
        self._task, self.is_in_compute = None, False
        return [answer]

    def recall(self, index: int) -> bool:
        return False

    def progress(self) -> Progress:
        return Progress(0, self._progress[MARK], self._progress[ORIGIN])

    def stack(self) -> str:
        return ""

    def kill(self, stalled: bool = False) -> None:
        """Closes the streams and generators that are open in it."""
        if self._executor is not None:
            self._executor.close()
        self._task, self._executor, self.is_in_compute = None, None, False
