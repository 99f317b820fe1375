"""`workers=0`: each task runs on the consumer's thread, when its result is needed."""

import contextlib
import functools
import time
from collections.abc import Callable, MutableSequence
from typing import TypeVar

from feedline.engine.hosts import Host
from feedline.engine.lines import PassJob
from feedline.engine.metrics import Metrics
from feedline.engine.passes import End, Pass
from feedline.engine.scheduler import Job
from feedline.errors import UsageError
from feedline.randomness.seeding import Generators
from feedline.snapshot.capture import survey
from feedline.tasks.context import MARK, ORIGIN, TaskContext
from feedline.tasks.program import Program
from feedline.tasks.task import Compute, Read, Task
from feedline.workers import progress_page
from feedline.workers.executor import Executor
from feedline.workers.pool import Answer, Snapshot
from feedline.workers.usage import TaskTimer

T = TypeVar("T")


class _Live(Snapshot):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.executor = Executor(program, Generators(survey(program)) if program.runs_user_code else None)


class Inline(Host):
    def __init__(self, timeout: float, metrics: Metrics) -> None:
        super().__init__(0, timeout, metrics)
        self._jobs: list[PassJob] = []
        self._live: _Live | None = None
        self._running: tuple[Program, Task] | None = None
        self._timer, self._words = (
            TaskTimer(),
            progress_page.ProgressPage(memoryview(bytearray(progress_page.SIZE))).words,
        )

    def snapshot(self, program: Program) -> Snapshot:
        self.close(False)
        self._live = _Live(program)
        return self._live

    def call(self) -> tuple[Program, Task, int, int] | None:
        return (running := self._running) and (*running, self._words[MARK], self._words[ORIGIN])

    def begin(self, new: Pass) -> None:
        """Nothing runs before it is asked for."""

    def nudge(self) -> None:
        """Nothing is ever waiting."""

    def submit(self, job: PassJob) -> None:
        self._jobs.append(job)

    def cancel(self, jobs: list[Job]) -> None:
        self._jobs = [job for job in self._jobs if job not in jobs]

    def advance(self, current: Pass) -> None:
        job = None
        try:
            current.pump()
            mine = [] if current.ready else [job for job in self._jobs if job.owner is current]
            if mine:
                job = min(mine, key=lambda job: (isinstance(job.task, Read), job.rank))
                job.answer = self._context(job)
                self._jobs.remove(job)
        except BaseException:  # or whatever another signal's handler raises
            # An interrupted task simply runs again. An interrupted generator is dead, and must not look exhausted.
            if job is None or isinstance(job.task, Read) or job.answer is not None:
                current.finish(End(UsageError("Ctrl-C broke off this pass. Iterate again for the next one.")))
            raise

    def _context(self, job: PassJob) -> Answer:
        executor: Executor = job.snapshot.executor
        program, progress = executor.program, self._words
        progress[MARK], self._running = 0, (program, job.task)
        execute = functools.partial(executor.execute, job.task, self.buffers.allocate)
        try:
            if executor.generators is None:
                result, usage = self._timer.measure(job.task, progress, execute)
            else:
                with executor.generators.borrowed():
                    result, usage = self._timer.measure(job.task, progress, execute)
                    executor.park()
            self.metrics.record(program, job.task, -1, usage)
            return Answer(-1, program.detach(job.task, result), usage=usage)
        except Exception as error:
            return Answer(-1, error=program.blame(error, job.task, progress))
        finally:
            self._running = None

    def revoke(self, old: Pass, reason: BaseException) -> None:
        old.revoke(reason)
        snapshot, begun = old.snapshot, old.after is None
        with contextlib.suppress(ValueError):  # another thread is running it, and will find it revoked
            old.finish(End(reason))
        self._jobs = [job for job in self._jobs if job.owner is not old]
        if begun and isinstance(snapshot, _Live):
            snapshot.executor.close()

    def close(self, for_good: bool, notice: float | None = None) -> None:
        if self._live is not None:
            self._live.executor.close()
        self._jobs, self._live = [], None


class DirectCalls:
    """Times work that its caller does on the consumer's thread, where a pass would cost more than the work."""

    def __init__(self, name: str, metrics: Metrics) -> None:
        self._name, self._metrics = name, metrics
        self._timer, self._progress = TaskTimer(), [0, 0]
        self._task = Compute(0, 0, 0, 1)
        self.context: TaskContext | None = None  # of the work under way

    def __call__(self, work: Callable[[TaskContext], T]) -> T:
        def run(marks: MutableSequence[int]) -> T:
            self.context = TaskContext(marks)
            try:
                return work(self.context)
            finally:
                self.context = None

        began = time.monotonic()
        result: T
        result, usage = self._timer.measure(self._task, self._progress, run)
        self._metrics.add(self._name, self._task, -1, usage)
        self._metrics.waited_since(began)
        return result
