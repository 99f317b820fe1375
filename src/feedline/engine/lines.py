"""A line of tasks: submitted ahead, answered in any order, collected in the order in which they came."""

import itertools
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.engine.scheduler import Job
from feedline.errors import FeedlineError, ShippingError
from feedline.tasks.program import Program
from feedline.tasks.task import Compute, Computed, Read, Task, merge
from feedline.workers.pool import Answer

_MERGED_BYTES, _MOST_MERGED = 32 << 20, 256
_MERGED_SECONDS, _MIDWAY_SECONDS = 0.008, 0.03  # longer jobs cost less, but near either end they would be waited for
_ROUNDS, _ROUNDS_SECONDS = 16, 2.0  # of overlapping calls in one job: at its end the worker waits for the last of them
_UNSEEN = 256 << 10  # bytes to allow for an element until one has come
_JOBS_AHEAD = 4  # for each worker
_SAMPLES_AHEAD = 2048
_PROOF = 100  # tasks that must have been short before any are merged, as a slow one holds up its companions

logger = logging.getLogger("feedline")

_rounds = itertools.count(1)


class Limits(NamedTuple):
    """What a line may have under way."""

    window: int  # tasks
    workers: int
    share: float  # bytes for its results, and as many for the items that its tasks carry
    part: int  # bytes after which a long task pauses


@dataclass(eq=False)
class PassJob(Job):
    owner: Any = None
    snapshot: Any = None
    answer: Answer | None = None
    parts: Sequence[Any] = ()
    doubted_at: int = 0  # the size of the grown pool in which it first failed
    again: bool = False  # it has failed, but its parts now leave out the call that was to blame
    carried: int = 0  # bytes of the items in its tasks

    @property
    def is_paused(self) -> bool:
        return self.answer is not None and self.answer.error is None and self.answer.result.paused

    @property
    def is_declined(self) -> bool:
        """None of it has run, and no worker has it."""
        return self.answer is not None and self.answer.error is None and self.answer.result.left == len(self.parts)


@dataclass
class Pace:
    """How long the tasks of one fused stage take. It is remembered from pass to pass."""

    seconds: float = 0
    count: int = 0

    def record(self, seconds: float, tasks: int) -> None:
        self.count += tasks
        self.seconds += (seconds / tasks - self.seconds) / min(self.count, 8)


class Line:
    """Very short tasks are merged into one job, which changes no result but saves most of the messages.

    Each job says how much room its result has, and a worker that outgrows it declines the rest of that round (see
    `tasks/brake.py`). The line then *catches up*: it begins a new round, and sends the declined tasks again in their
    order, one to a worker, as far as there is room for them.
    """

    def __init__(
        self, tasks: Iterator[Task | None], count: float, program: Program,
        submit: Callable[[Task, int | None], PassJob], paces: dict[Any, Pace], intake: Callable[[], int],
    ) -> None:  # fmt: skip
        """`count` is how many tasks there will be, or 0 if that is not known.

        `intake` gives the bytes that have gone into the making of tasks since it was last called.
        """
        self._intake, self._carried, self._gathering = intake, 0, 0  # by the open jobs, and for the next one
        self._limits = Limits(1, 0, 0, 0)
        self._round, self._catching_up = next(_rounds), False
        self.may_pause = False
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
        """It is full, or its workers are paused, behind a job that is not done."""
        is_full = self._open >= window or self._carried > self._limits.share
        return (is_full or self._catching_up) and not self.has_answer

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    @property
    def has_answer(self) -> bool:
        return bool(self._jobs) and self._jobs[0].answer is not None and not self._jobs[0].is_declined

    def unanswered(self) -> list[PassJob]:
        return [job for job in self._jobs if job.answer is None]

    def paused(self) -> list[tuple[Compute, int]]:
        """The tasks that may be waiting in a worker, each with its slot."""
        return [(job.task, slot) for job in self._jobs if (slot := _holder(job)) is not None and self.may_pause]

    def raise_held_error(self) -> None:
        """An error in making the tasks comes at its place, after their results."""
        if self._error is not None:
            raise self._error

    def fill(self, limits: Limits) -> None:
        """Submit tasks until the window is full, or no more are to be had yet."""
        self._limits, window, workers = limits, limits.window, limits.workers
        is_stuck = bool(self._jobs) and self._jobs[0].is_declined
        if is_stuck and (not self._catching_up or self._jobs[0].task.round == self._round):
            self._begin_catching_up()
        if self._catching_up and not self._catch_up():
            return
        most, parts = self._most_merged(window, workers), self._parts
        while (parts or self._has_room(most, window, workers)) and (task := self._next_task()) is not None:
            if not self._lead and isinstance(task, Compute) and (leads := self._program.stages[task.stage].node.leads):
                most = self._lead = max(leads)
            if parts and not self._program.stages[parts[0].stage].can_merge(parts[-1], task):
                self._send_parts()
                most = 1
            parts.append(task)
            if len(parts) >= most or self._gathering > self._limits.share:
                if self._send_parts().answer is not None:
                    break  # it was made on the spot, so nothing is gained by running ahead
                most = self._most_merged(window, workers)
        if parts and (self.exhausted or not self._lead or len(self._jobs) < max(1, workers)):
            self._send_parts()

    def _begin_catching_up(self) -> None:
        self._round, self._catching_up = next(_rounds), True

    def _catch_up(self) -> bool:
        """Send declined tasks again. Says whether new ones may follow."""
        jobs, limits = self._jobs, self._limits
        if any(job.answer is None and job.task.round != self._round and _holder(job) is None for job in jobs):
            return False  # the old round is not over: it may yet be declined, or pause on any worker
        taken = {slot for job in jobs if (slot := _holder(job)) is not None}
        free = [slot for slot in range(limits.workers) or [-1] if slot not in taken]
        under_way = sum(len(job.parts) for job in jobs if not job.is_declined)
        any_paused = self.may_pause and any(job.is_paused or job.task.done for job in jobs)
        index = 0
        while index < len(jobs) or (any_paused and free and under_way < limits.window):
            if index == len(jobs):  # workers that are free take new tasks, while the others are paused
                if (task := self._next_task()) is None:
                    break
                self._sent, self._open = self._sent + 1, self._open + 1
                jobs.append(_declined([task], self._take_carried()))
            job = jobs[index]
            if job.is_declined:
                if job.task.round == self._round:  # a result before it has outgrown this round too
                    return False
                if index and (under_way >= limits.window or (self.may_pause and not free)):
                    return False
                first, *others = job.parts
                if others:
                    jobs.insert(index + 1, _declined(others, 0))
                self._open -= 1
                slot = None
                if self.may_pause:
                    slot = free.pop() if free else self._take_last_worker()
                    taken.add(slot)
                jobs[index] = self._job([first], slot)
                jobs[index].carried = job.carried
                under_way += 1
            index += 1
        self._catching_up = self.may_pause and bool(taken)
        return not self._catching_up

    def _take_last_worker(self) -> int:
        """All hold later tasks, as they may after a crash. The last one's will begin anew: none of it has gone on."""
        index, slot = max((at, slot) for at, job in enumerate(self._jobs) if (slot := _holder(job)) is not None)
        job = self._jobs[index]
        job.cancelled = True
        self._jobs[index] = _declined(job.parts, job.carried)
        return slot

    def _take_carried(self) -> int:
        carried, self._gathering = self._gathering, 0
        self._carried += carried
        return carried

    def _has_room(self, most: int, window: int, workers: int) -> bool:
        if self._carried > self._limits.share and len(self._jobs) >= max(1, workers):
            return False
        return self._open + most <= window or (self._lead > 0 and len(self._jobs) < max(1, 2 * workers))

    def _send_parts(self) -> PassJob:
        self._jobs.append(self._job(self._parts.copy()))
        self._jobs[-1].carried = self._take_carried()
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
        self._intake()
        try:
            return None if self.exhausted else next(self._tasks)
        except Exception as error:
            self.exhausted, self._error = True, None if isinstance(error, StopIteration) else error
            return None
        finally:
            self._gathering += self._intake()

    def _job(self, parts: Sequence[Any], slot: int | None = None) -> PassJob:
        return self._send(merge(parts) if len(parts) > 1 else parts[0], parts, slot)

    def _send(self, task: Task, parts: Sequence[Any], slot: int | None) -> PassJob:
        job = self._submit(self._limited(task, len(parts)), slot)
        job.parts = parts
        self._open += len(parts)
        return job

    def _limited(self, task: Task, count: int) -> Task:
        limits, room = self._limits, 0
        if limits.workers and self.size is not None:  # until then, few are sent
            room = int(2 * count * max(self.size, limits.share / limits.window))
        if isinstance(task, Read):
            if self._program.streams[task.stream].repeatable:  # a new reader couldn't tell what the old one declined
                return task
            return task._replace(round=self._round, room=room)
        node = self._program.stages[task.stage].node
        if node.in_turn or node.per_task > 1:  # these must run as they were sent; those have rows of one size
            return task
        self.may_pause = node.expands and not node.leads
        return task._replace(round=self._round, room=room, part=limits.part if self.may_pause else 0)

    def collect(self) -> Answer | None:
        """The first job's answer, or None if that job has had to be taken apart."""
        job = self._jobs.popleft()
        answer, count = job.answer, len(job.parts)
        assert answer is not None
        self._open -= count
        self._carried -= job.carried
        if answer.error is not None:
            if not getattr(job.task, "merged", ()) and not job.again:
                raise answer.error
            self._run_singly(job, answer.error)
            return None
        result = answer.result
        if result.size > answer.size:
            answer = answer._replace(size=result.size)
        if result.left:
            count -= result.left
            self._jobs.appendleft(_declined(job.parts[count:], 0))
            self._open += result.left
        if result.paused or 0 < job.task.room < result.size:
            self._begin_catching_up()
        if result.paused:
            self._go_on(job, job.parts[count - 1], answer)
        self._note_size(answer, job.parts[:count])
        if isinstance(job.task, Compute):
            self._pace = self._paces.get(job.kind) or self._paces.setdefault(job.kind, Pace())
            stage = self._program.stages[job.task.stage]
            self._samples = stage.size * stage.node.grain
            self._pace.record(answer.usage.own_seconds, count)
        return answer

    def _run_singly(self, job: PassJob, error: BaseException) -> None:
        """So that the error comes after the results of the sound tasks."""
        if isinstance(error, ShippingError) or not isinstance(error, FeedlineError):  # a lost worker was warned of
            logger.warning("%d tasks that ran together are run again one by one, after %r", len(job.parts), error)
        singles = [part._replace(serial=job.stalled or job.again) for part in job.parts]
        if self.may_pause:  # each needs a worker that holds no other
            self._open += len(singles)
            self._jobs.appendleft(_declined(singles, 0))
            self._begin_catching_up()
            return
        for part in reversed(singles):
            self._jobs.appendleft(self._job([part]))
            self._jobs[0].stalled = job.stalled

    def _go_on(self, job: PassJob, paused: Compute, answer: Answer) -> None:
        """Ask for the next part. If the worker has lost it, the task begins anew and drops what it has given."""
        result = answer.result
        task = job.task._replace(done=job.task.done + len(result.elements))
        if task.merged:  # the tasks before it have ended, and those after it have come back
            paused = paused._replace(done=paused.done + result.counts[-1])
        else:
            paused = paused._replace(done=task.done, skipped_calls=task.skipped_calls)
        self._jobs.appendleft(self._send(task, [paused], answer.slot))

    def _note_size(self, answer: Answer, tasks: Sequence[Task]) -> None:
        """As if no filter dropped anything, since one that has dropped much may let all the rest through."""
        positions, elements = tasks[0].stop - tasks[0].start, len(answer.result.elements)
        if elements:
            self.size = max(answer.size / min(len(tasks), elements / positions), (self.size or 0) * 0.9)
        elif self.size is None:
            self.size = _UNSEEN * positions


def _declined(parts: Sequence[Any], carried: int) -> PassJob:
    """Keeps the place of tasks that wait to be sent."""
    answer = Answer(-1, Computed([], [], [], left=len(parts)))
    return PassJob(parts[0], answer=answer, parts=parts, carried=carried)


def _holder(job: PassJob) -> int | None:
    """The slot of the worker that has paused this job, or was chosen to run it."""
    if job.answer is None:
        return job.pin if isinstance(job.task, Compute) and job.task.part else None
    return job.answer.slot if job.is_paused else None
