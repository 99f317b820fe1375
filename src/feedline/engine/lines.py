"""A line of tasks: submitted ahead, answered in any order, collected in the order in which they came."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.engine.scheduler import Job
from feedline.pipeline.tasks import Compute, Program, Task, merge
from feedline.workers.crew import Answer

_MERGED_BYTES, _MOST_MERGED = 32 << 20, 256
_MERGED_SECONDS, _MIDWAY_SECONDS = 0.008, 0.03  # longer jobs cost less, but near either end they would be waited for
_ROUNDS, _ROUNDS_SECONDS = 16, 2.0  # of overlapping calls in one job: at its end the worker waits for the last of them
_UNSEEN = 256 << 10  # bytes to allow for an element until one has come
_JOBS_AHEAD = 4  # for each worker
_SAMPLES_AHEAD = 2048
_PROOF = 100  # tasks that must have been short before any are merged, as a slow one holds up its companions


@dataclass(eq=False)
class PassJob(Job):
    owner: Any = None
    snapshot: Any = None
    answer: Answer | None = None
    parts: Sequence[Any] = ()
    doubted_at: int = 0  # the size of the grown pool in which it first failed
    again: bool = False  # it has failed, but its parts now leave out the call that was to blame


@dataclass
class Pace:
    """How long the tasks of one segment take. It is remembered from pass to pass."""

    seconds: float = 0
    count: int = 0

    def record(self, seconds: float, tasks: int) -> None:
        self.count += tasks
        self.seconds += (seconds / tasks - self.seconds) / min(self.count, 8)


class Line:
    """Very short tasks are merged into one job, which changes no result but saves most of the messages."""

    def __init__(
        self, tasks: Iterator[Task | None], count: float, program: Program, submit: Callable[[Task], PassJob],
        paces: dict[Any, Pace],
    ) -> None:  # fmt: skip
        """`count` is how many tasks there will be, or 0 if that is not known."""
        self._count, self._sent = count, 0
        self.size: float | None = None  # of one task's result, leaning to the larger
        self.exhausted = False
        self._tasks, self._program, self._submit, self._paces = tasks, program, submit, paces
        self._jobs: deque[PassJob] = deque()
        self._open = 0  # tasks in those jobs
        self._parts: list[Any] = []  # of the next job
        self._lead = 0  # how many tasks it takes to keep overlapping calls going
        self._pace, self._samples = Pace(), 1  # of one task
        self._error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return self.exhausted and not self._jobs

    def enough(self, workers: int) -> int:
        """How many tasks give every worker a few full jobs. Not for batches, whose samples may suddenly grow."""
        tasks = 0 if self._lead else _JOBS_AHEAD * workers * self._most_merged(sys.maxsize, workers)
        return min(tasks, _SAMPLES_AHEAD // self._samples)

    def is_blocked(self, window: int) -> bool:
        """It is full, behind a job that is not done."""
        return self._open >= window and not self.has_answer

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    @property
    def has_answer(self) -> bool:
        return bool(self._jobs) and self._jobs[0].answer is not None

    def unanswered(self) -> list[PassJob]:
        return [job for job in self._jobs if job.answer is None]

    def raise_held_error(self) -> None:
        """An error in making the tasks comes at its place, after their results."""
        if self._error is not None:
            raise self._error

    def fill(self, window: int, workers: int) -> None:
        """Submit tasks until `window` are open, or no more are to be had yet."""
        most, parts = self._most_merged(window, workers), self._parts
        while (parts or self._has_room(most, window, workers)) and (task := self._next_task()) is not None:
            if (
                not self._lead
                and isinstance(task, Compute)
                and (leads := self._program.segments[task.segment].step.leads)
            ):
                most = self._lead = max(leads)
            if parts and not self._program.segments[parts[0].segment].can_merge(parts[-1], task):
                self._send_parts()
                most = 1
            parts.append(task)
            if len(parts) >= most:
                if self._send_parts().answer is not None:
                    break  # it was made on the spot, so nothing is gained by running ahead
                most = self._most_merged(window, workers)
        if parts and (self.exhausted or not self._lead or len(self._jobs) < max(1, workers)):
            self._send_parts()

    def _has_room(self, most: int, window: int, workers: int) -> bool:
        return self._open + most <= window or (self._lead > 0 and len(self._jobs) < max(1, 2 * workers))

    def _send_parts(self) -> PassJob:
        self._jobs.append(self._job(self._parts.copy()))
        self._sent += len(self._parts)
        self._parts.clear()
        return self._jobs[-1]

    def _most_merged(self, window: int, workers: int) -> int:
        if self._lead:
            by_time, by_size = _ROUNDS_SECONDS / max(self._pace.seconds, 1e-6), _MERGED_BYTES / max(self.size or 0, 1)
            proven = self._pace.count / workers if workers and self.size is not None else 0
            return max(self._lead, int(min(by_time, by_size, proven, _ROUNDS * self._lead)))
        if self._pace.count < _PROOF or self.size is None or not workers:
            return 1
        left = self._count - self._sent if self._count else self._sent / 10  # a guess that costs little if wrong
        seconds, from_an_end = max(self._pace.seconds, 1e-6), min(self._sent, left)
        by_time = max(_MERGED_SECONDS / seconds, min(_MIDWAY_SECONDS / seconds, from_an_end / (3 * workers)))
        by_size = _MERGED_BYTES / max(self.size, 1)
        return max(1, int(min(by_time, by_size, self._pace.count / 3, window / (_JOBS_AHEAD * workers), _MOST_MERGED)))

    def _next_task(self) -> Task | None:
        try:
            return None if self.exhausted else next(self._tasks)
        except Exception as error:
            self.exhausted, self._error = True, None if isinstance(error, StopIteration) else error
            return None

    def _job(self, parts: Sequence[Any]) -> PassJob:
        job = self._submit(merge(parts) if len(parts) > 1 else parts[0])
        job.parts = parts
        self._open += len(parts)
        return job

    def collect(self) -> Answer | None:
        """The first job's answer, or None if that job has had to be taken apart."""
        job = self._jobs.popleft()
        answer, count = job.answer, len(job.parts)
        assert answer is not None
        self._open -= count
        if answer.error is not None:
            if count == 1 and not job.again:
                raise answer.error
            # Singly, so that the error comes after the sound ones.
            singles = [self._job([part._replace(careful=job.stalled or job.again)]) for part in job.parts]
            for single in singles:
                single.stalled = job.stalled
            self._jobs.extendleft(reversed(singles))
            return None
        self._note_size(answer, job.parts)
        if isinstance(job.task, Compute):
            self._pace = self._paces.get(job.kind) or self._paces.setdefault(job.kind, Pace())
            segment = self._program.segments[job.task.segment]
            self._samples = segment.size * segment.step.grain
            self._pace.record(answer.usage.own_seconds, count)
        return answer

    def _note_size(self, answer: Answer, tasks: Sequence[Task]) -> None:
        """As if no filter dropped anything, since one that has dropped much may let all the rest through."""
        positions, elements = tasks[0].stop - tasks[0].start, len(answer.result.elements)
        if elements:
            self.size = max(answer.size / min(len(tasks), elements / positions), (self.size or 0) * 0.9)
        elif self.size is None:
            self.size = _UNSEEN * positions
