"""One pass over a plan: pulls its output as far ahead as memory allows, and holds what is ready for the consumer."""

import contextlib
import itertools
import queue
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from feedline.engine.cursors import Cursors
from feedline.engine.lines import Limits, Line, PassJob
from feedline.errors import StallError
from feedline.plan.compiler import Plan
from feedline.shortages import explain
from feedline.tasks.bookmarks import BEGINNING, Bookmark, ResumeLog
from feedline.tasks.parallel_map import ParallelMap
from feedline.tasks.program import Program
from feedline.tasks.streams import Chunks, Feed
from feedline.tasks.task import Compute, Read, Task, weigh
from feedline.workers.pool import Answer, Snapshot
from feedline.workers.usage import Usage

if TYPE_CHECKING:
    from feedline.engine.hosts import Host

_MOST_AHEAD = 256  # tasks of one fused stage, unless the workers are many or the tasks tiny
_MOST_PULLS = 256  # in one go
_LEAST_PART = 32 << 20  # bytes, unless a budget is given: a paused task keeps its worker idle


@dataclass
class End:
    """The last thing that a pass gives."""

    error: BaseException | None = None


class Pass:
    """The consumer only takes from `ready`, and says when there is room. All else is for the thread that drives."""

    _serials = itertools.count()

    def __init__(
        self, host: "Host", plan: Plan, snapshot: Snapshot, key: int, epoch: int, budget: int | None,
        visit: Iterable[int] | None = None, start: Bookmark = BEGINNING,
    ) -> None:  # fmt: skip
        self.snapshot, self.epoch = snapshot, epoch
        self.resume_log, self.first = ResumeLog(), start.start + start.skip
        self.feed = Feed()  # after adding to it, nudge the host
        self.ready: deque[Any] = deque()
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.wants_room = 0  # if not 0: it has paused until `ready` is shorter than this
        self.taking = 0  # 1 while the consumer, having said that there is room, has yet to make it
        self.revoked: BaseException | None = None  # why it was stopped early
        self.finished = self.waiting = self.exact = False
        self.all_submitted = False
        self.after: Pass | None = None  # a pass to let go first
        self._host, self._serial, self._budget = host, next(self._serials), budget
        self._single_lane = len(plan.program.stages) == 1 and not plan.program.streams
        self._lanes = self._collected = 0
        self._element_size = 0.0
        self._intake = 0  # bytes collected since a line last asked
        self._lines: set[Line] = set()
        self._cursors = Cursors()
        self._last_output: dict[str, float] = {}
        if visit is None:
            self._chunks: Chunks = plan.stream.resume(self, key, start)
        else:
            assert isinstance(plan.stream, ParallelMap)
            self._chunks = plan.stream.visit(self, key, visit)

    def pump(self) -> None:
        """Move finished work on, until nothing more has come or enough is ready."""
        if self.after is not None and not (self.after.finished or self.after.all_submitted or self.after.revoked):
            return
        self.after = None
        try:
            for _ in range(_MOST_PULLS):
                if self.finished or not self._has_room():
                    return
                collected, self.waiting = self._collected, False
                chunk = next(self._chunks)
                self.ready.extend([value for _, value in chunk])
                if self.waiting and not chunk and collected == self._collected:
                    return
            self._host.nudge()  # there is more to do, after a look at the workers
        except StopIteration:
            self.finish(End())
        except Exception as error:
            self.finish(End(error))

    @property
    def ready_bytes(self) -> int:
        return int(len(self.ready) * self._element_size)

    def _has_room(self) -> bool:
        room = self._window(self._element_size, least=1) if self._host.workers else 1
        # Set before the length is read, so that a consumer who makes room just now doesn't go unnoticed.
        self.wants_room = max(1, room // 2)
        if -self.taking + len(self.ready) >= room:
            return False
        self.wants_room = 0
        return True

    def revoke(self, reason: BaseException) -> None:
        self.revoked = self.revoked or reason
        self.ready = deque()  # lets go of the buffers, and leaves the consumer's own reference consistent
        self.ring()

    def ring(self) -> None:
        if self.bell.empty():
            self.bell.put(None)

    def finish(self, end: End) -> None:
        if not self.finished:
            explain(end.error)
            self.finished, self.wants_room = True, 0
            self.ready.append(end)
            self._chunks.close()
            self.snapshot = Snapshot(Program())  # an iterator that is kept must not keep its shared memory

    def _share(self) -> float:
        return (self._budget or self._host.prefetch_bytes) / (self._lanes + 1)

    def _limits(self, window: int) -> Limits:
        share, workers = self._share(), self._host.workers
        part = max(1 if self._budget else _LEAST_PART, int(share / max(workers, 2) / 2))
        return Limits(window, workers, share, part)

    def _take_intake(self) -> int:
        intake, self._intake = self._intake, 0
        return intake

    @property
    def has_paused_tasks(self) -> bool:
        return any(line.paused() for line in self._lines)

    def _window(self, size: float, least: int, enough: int = 0) -> int:
        """How many things of this size fit into one share of the budget. `ready` and each fused stage have a share."""
        most = max(_MOST_AHEAD, 4 * self._host.workers, enough)
        return max(1 if self._budget else least, min(most, int(self._share() / max(size, 1))))

    def results(
        self, tasks: Iterator[Task | None], ahead: int | None = None, count: float = 0
    ) -> Generator[Any, None, None]:
        line = Line(tasks, count, self.snapshot.program, self._submit, self._host.paces, self._take_intake)
        self._lanes += 1
        self._lines.add(line)
        if is_shard := ahead is not None:
            self._cursors.enter_shard()
        try:
            while not line.is_done:
                workers = self._host.workers
                if line.size is None or not workers:  # few, until a result has shown how large they are
                    window = max(1, workers * (1 if self._budget else 2))
                else:
                    window = self._window(line.size, 2 * workers, line.enough(workers))
                line.fill(self._limits(min(window, ahead or window)))
                self._host.held_back |= window < _MOST_AHEAD and not is_shard and line.is_blocked(window)
                self.all_submitted = self._single_lane and line.exhausted and not line.may_pause
                if line.has_answer:
                    self._collected += 1
                    yield self._collect(line)  # no variable here may keep its buffers from being used again
                elif not line.is_done:
                    self.waiting |= line.has_jobs
                    yield None
            line.raise_held_error()
        finally:
            self._lanes -= 1
            self._lines.remove(line)
            for task, slot in line.paused():
                self._submit(Compute(task.stage, task.key, task.start, task.start, part=1), slot)  # lets go of it
            unwanted = line.unanswered()
            self._host.cancel([*(self._cursors.leave_shard(unwanted) if is_shard else unwanted)])

    def _collect(self, line: Line) -> Any:
        if (answer := line.collect()) is None:
            return None
        self._element_size = answer.size / max(1, len(answer.result.elements))
        self._intake += answer.size
        return answer.result

    def _submit(self, task: Task, slot: int | None = None) -> PassJob:
        program, workers = self.snapshot.program, self._host.workers
        if isinstance(task, Read):
            rank = self._serial, self._cursors.turn(task)
            job = PassJob(task, ("stream", task.stream), rank, owner=self, snapshot=self.snapshot)
            job.pin = self._cursors.reader(task, self._host.readers) if workers else None
            job.replayable = program.streams[task.stream].repeatable
        else:
            # Later fused stages go first: their results are nearer to the consumer.
            job = PassJob(task, task.stage, (self._serial, -task.stage, task.start), owner=self, snapshot=self.snapshot)
            job.replayable = not task.merged  # its line runs the parts again singly
            node = program.stages[task.stage].node
            job.pin = node.worker_for(task.start, task.items) % workers if workers and node.in_turn else slot
            if task.items and not node.runs_user_code:
                job.answer = self._compute_here(task)
                return job
        self._host.submit(job)
        return job

    def _compute_here(self, task: Compute) -> Answer:
        """Stacking what is already here is cheaper than sending it to a worker."""
        program = self.snapshot.program
        began = time.perf_counter()
        try:
            result = program.compute(task, [0, 0], self._host.buffers.allocate)
        except Exception as error:
            return Answer(-1, error=error)
        usage = Usage(time.perf_counter() - began)
        self._host.metrics.record(program, task, -1, usage)
        return Answer(-1, result, None, weigh(result), usage)

    def readers(self, count: int) -> contextlib.AbstractContextManager[list[int]]:
        return self._cursors.for_stream(count)

    def close_shard(self, last: Read) -> None:
        self._submit(last._replace(start=0, stop=0))

    def note_output(self, stage: str, found: bool) -> None:
        now = self._host.waited()
        if found:
            self._last_output.pop(stage, None)  # nobody may want its next for a long time
        elif now - self._last_output.setdefault(stage, now) > self._host.timeout:
            raise StallError(
                f"{stage} has let no sample through for {self._host.timeout:g} s, and its input may never end. "
                "If samples are that rare, raise the loader's timeout."
            )
