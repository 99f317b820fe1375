"""The scheduler's rules for trying a job again. Nothing else in the engine decides that.

    What happened                            What follows
    a merged job raised, or lost its worker  Its tasks run one by one, so that only the one at fault fails.
    a worker stalled                         One more try.
    a worker crashed                         Three tries in all, if each ends in the same call.
    a worker was killed from outside         Twelve: that says little about the call that it hit.
    the reader of a stream was lost in it    No other try, unless the stream is known to repeat.
    a job failed in a pool that "auto" grew  One more try on one of the first workers, as a server may be overrun.
    any other error                          No other try. The user's code is not called twice for nothing.

A second try gives the same bytes as the first would have, since each task is seeded by its position. The user is warned
of each one. The error of a single sample is no failure of its job: it is a `Failed` element of the result, and the
consumer raises or skips it (`skipping.py`).
"""

import enum
from collections import Counter

from feedline.engine import incidents
from feedline.engine.capacity import Capacity
from feedline.engine.jobs import Job
from feedline.engine.wording import Wording
from feedline.errors import StallError
from feedline.tasks.context import SkippedCall
from feedline.tasks.task import Compute, Read
from feedline.workers.pool import HERE, Answer, Death, Stall
from feedline.workers.stacks import waits_for_store

_MOST_BLAME = 12  # of one call
_CRASH_BLAME, _KILL_BLAME = 4, 1
_MOST_DOUBTS = 8  # jobs that failed on the first workers too, after which the data is taken to be at fault


class Verdict(enum.Enum):
    ACCEPT = enum.auto()
    RETRY = enum.auto()
    SPLIT = enum.auto()
    FAIL = enum.auto()


class RetryPolicy:
    """Keeps each job's record, and readies its task for the next try. The scheduler acts on the verdict."""

    def __init__(self, capacity: Capacity, timeout: float, wording: Wording) -> None:
        self._capacity, self._timeout, self._wording = capacity, timeout, wording
        self._vain_doubts = 0
        self._told: set[tuple[str, type]] = set()  # the stages and errors whose second tries have been warned of

    def after_answer(self, job: Job, answer: Answer) -> Verdict:
        cores = self._capacity.cores
        if cores is not None and answer.slot != HERE and self._doubts_the_pool(job, answer, cores):
            return Verdict.RETRY
        if answer.error is None:
            return Verdict.ACCEPT
        if not job.is_merged:
            return Verdict.FAIL
        incidents.log_split(job, answer.error)
        return Verdict.SPLIT

    def after_loss(self, job: Job | None, event: Death | Stall) -> tuple[Verdict, incidents.Loss | None]:
        """The verdict on the job that a lost worker was running, if it had one that is wanted, and any error."""
        if job is None:
            if isinstance(event, Death):
                incidents.warn(incidents.idle_crash(event))
            return Verdict.RETRY, None
        is_last = self._uses_up_its_tries(job, event) and not job.is_merged
        if isinstance(event, Stall):
            error = incidents.stall(job, event, self._timeout, is_last, self._wording)
        else:
            error = incidents.crash(job, event, is_last, self._wording)
        if is_last:
            return Verdict.RETRY if _skips_call(job, event.progress.mark, error) else Verdict.FAIL, error
        incidents.warn(error)
        if job.is_merged:
            return Verdict.SPLIT, error
        if isinstance(job.task, Compute) and not (isinstance(event, Death) and event.from_outside):
            job.task = job.task._replace(serial=True)
        return Verdict.RETRY, error

    @staticmethod
    def _uses_up_its_tries(job: Job, event: Death | Stall) -> bool:
        """Adds the loss to the job's record."""
        task, progress = job.task, event.progress
        if isinstance(task, Read) and progress.mark and not job.snapshot.program.streams[task.stream].repeatable:
            return True
        if isinstance(event, Stall):
            had_stalled, job.stalled = job.stalled, True
            return had_stalled
        job.blame = job.blame or Counter()
        job.blame[progress.mark, progress.origin] += _KILL_BLAME if event.from_outside else _CRASH_BLAME
        return job.blame[progress.mark, progress.origin] >= _MOST_BLAME

    def _doubts_the_pool(self, job: Job, answer: Answer, cores: int) -> bool:
        """Whether growing past the cores may have made the job fail, so that a second try should tell.

        If that one works, `doubted_at` stays on the job, and the autoscaler shrinks the pool.
        """
        if job.doubted_at:
            if incidents.failures_in(answer):
                job.doubted_at, self._vain_doubts = 0, self._vain_doubts + 1
            return False
        size = max(self._capacity.workers, answer.slot + 1)
        if size <= cores or self._vain_doubts >= _MOST_DOUBTS or isinstance(job.task, Read):
            return False
        if job.may_pause and (job.pin is not None or answer.result.paused):
            return False  # a task that comes in parts stays with its worker
        if not (failures := incidents.failures_in(answer)):
            return False
        job.doubted_at, job.pin = size, job.task.start % min(cores, self._capacity.workers)
        kind = failures[0].stage, type(failures[0].error)
        if kind not in self._told:  # a server that is overrun fails many calls at a time
            self._told.add(kind)
            incidents.warn_of_second_try(failures[0], size)
        return True


def pieces_of(job: Job) -> list[Job]:
    """A job for each task of a merged one. A stall of the whole counts as the first try of each."""
    pieces = []
    for part in job.parts:
        assert isinstance(part, Compute)
        task = part._replace(serial=job.stalled, round=job.task.round, room=job.task.room)
        pieces.append(Job(task, job.snapshot, [task], job.rank, stalled=job.stalled))
    return pieces


def _skips_call(job: Job, mark: int, error: incidents.Loss) -> bool:
    """Under `Program.skips_calls`, has the task raise `error` in place of the call to blame. Says whether it will."""
    task = job.task
    if not (job.snapshot.program.skips_calls and error.stage and isinstance(task, Compute)):
        return False
    if isinstance(error, StallError) and waits_for_store(error.stack):
        return False
    if any(mark == known for known, *_ in task.skipped_calls):  # so that call was not the cause
        return False
    call: SkippedCall = mark, isinstance(error, StallError), str(error), error.how, error.stack
    job.task = task._replace(serial=True, skipped_calls=(*task.skipped_calls, call))
    job.parts, job.stalled, job.blame = [job.task], False, None
    return True
