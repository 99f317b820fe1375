"""Workers on threads. They see the user's live objects, share the global generators and can't be killed.

Each has a queue of tasks, and puts its answers on one queue of the pool's. A thread that stalls is only abandoned: it
ends when its call returns, and its answer is ignored.
"""

import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from feedline.arguments import whole_number
from feedline.ipc.buffers import LocalBuffers
from feedline.tasks.context import MARK, ORIGIN
from feedline.tasks.program import Program
from feedline.tasks.task import Task, weigh
from feedline.workers import progress_page, stacks
from feedline.workers.array_copies import ArrayCopies
from feedline.workers.executor import Executor
from feedline.workers.pool import Answer, Death, ParallelPool, Progress, Snapshot, Worker, WorkerPool
from feedline.workers.usage import TaskTimer


@dataclass(frozen=True)
class Threads:
    """`workers=fl.Threads(n)`: lets `n` calls of the user's code overlap in this process.

    Args:
        count: How many threads. Your functions must be safe to call from several at once.
    """

    count: int

    def __post_init__(self) -> None:
        whole_number("the number of threads", self.count, least=1)

    def pool(self) -> WorkerPool:
        """Internal: a new pool of these workers."""
        return ThreadPool(self.count, copies_arrays=False)


class ThreadPool(ParallelPool):
    """For `fl.Threads`, and under "auto" for a pipeline that runs none of the user's code."""

    def __init__(self, size: int, copies_arrays: bool = True) -> None:
        """With `copies_arrays`, a pass reads the arrays of `fl.arrays` as they were when it began."""
        super().__init__(size)
        self._copies = ArrayCopies() if copies_arrays else None
        self.answers: deque[tuple[_ThreadWorker, Answer]] = deque()

    def snapshot(self, program: Program, settle: Callable[[], None]) -> Snapshot:
        if self._copies is not None:
            program = self._copies.take(program, settle)
        return Snapshot(program)

    def start(self, slot: int, snapshot: Snapshot) -> Worker:
        return _ThreadWorker(slot, self)

    def hear(self) -> list[Answer | Death]:
        answers: list[Answer | Death] = []
        while self.answers:
            worker, answer = self.answers.popleft()
            if self.workers.get(answer.slot) is worker:  # or it has been abandoned
                worker.answered += 1
                answers.append(answer)
        return answers

    def close(self, for_good: bool) -> None:
        threads = [worker.thread for worker in self.workers.values() if isinstance(worker, _ThreadWorker)]
        super().close(for_good)
        self._copies = None
        deadline = time.monotonic() + 0.3
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class _ThreadWorker(Worker):
    def __init__(self, slot: int, pool: ThreadPool) -> None:
        self.answered = 0
        self._slot, self._pool = slot, pool
        self._tasks: queue.SimpleQueue[tuple[Task, Snapshot] | None] = queue.SimpleQueue()
        self._recalled: set[int] = set()
        self._started, self._killed = 0, False
        self._page, self._timer = progress_page.ProgressPage(memoryview(bytearray(progress_page.SIZE))), TaskTimer()
        self._progress = self._page.words
        self.thread = threading.Thread(target=self._serve, name=f"feedline-worker-{slot}", daemon=True)
        self.thread.start()

    @property
    def name(self) -> str:
        return f"worker thread {self._slot}"

    def send(self, task: Task, snapshot: Snapshot) -> None:
        self._tasks.put((task, snapshot))

    def recall(self, index: int) -> bool:
        """Tasks are known by their count. Each side writes before it reads, as on a `ProgressPage`."""
        self._recalled.add(self.answered + index + 1)
        return self._started < self.answered + index + 1

    def progress(self) -> Progress:
        return Progress(self._started, self._progress[MARK], self._progress[ORIGIN])

    def stack(self) -> str:
        return self._page.note() or stacks.of_thread(self.thread.ident)

    def kill(self, stalled: bool = False) -> None:
        self._killed = True
        self._tasks.put(None)

    def _serve(self) -> None:
        buffers, executor = LocalBuffers(), Executor(Program(), None)
        while (order := self._tasks.get()) is not None and not self._killed:
            task, snapshot = order
            self._progress[MARK] = 0
            self._started += 1
            if self._started in self._recalled:
                self._recalled.remove(self._started)
                self._pool.answers.append((self, Answer(self._slot, skipped=True)))
            else:
                if executor.program is not snapshot.program:
                    executor.close()
                    executor = Executor(snapshot.program, None)
                self._pool.answers.append((self, self._answer(executor, task, buffers)))
            self._pool.wake()
        executor.close()

    def _answer(self, executor: Executor, task: Task, buffers: LocalBuffers) -> Answer:
        program, execute = executor.program, functools.partial(executor.execute, task, buffers.allocate)
        try:
            result, usage = self._timer.measure(task, self._progress, execute)
            result = program.detach(task, result)
        except BaseException as error:
            return Answer(self._slot, error=program.blame(error, task, self._progress))
        return Answer(self._slot, result, None, weigh(result), usage)
