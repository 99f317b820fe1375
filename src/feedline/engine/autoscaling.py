"""`workers="auto"`: gathers the tuner's measurements, and applies its settings. For the thread that drives.

Time is cut into *stretches* of at least a fifth of a second, each long enough for the workers to have answered. At the
end of one, what the tasks used and how long the consumer waited go to `tuner.tune`, with the state of the machine. The
setting that comes back is written to the `Capacity` that passes go by, and to the pool's usable slots. A worker starts
when its slot first gets a job, and the dispatcher retires those whose slots have been given up.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from feedline.engine import machine, tuner
from feedline.engine.capacity import Capacity
from feedline.engine.jobs import Job
from feedline.engine.metrics import Effort, Metrics
from feedline.engine.passes import Pass
from feedline.tasks.task import Read
from feedline.workers.pool import READERS, Answer, WorkerPool

_SHORTEST = 0.2  # seconds of one stretch
_LONGEST = 2.0  # after which it ends, even if not every worker has answered
_GLANCE, _PAUSE = 0.5, 5.0  # seconds between looks at a consumer while workers rest, and until it counts as paused
_MEMORY_LASTS = 1.0  # seconds for which a reading of it is trusted

_demands: dict["Autoscaler", tuple[float, float]] = {}  # of this process's loaders: the cores that each wants, and when


@dataclass
class _Totals(Effort):
    """Of the jobs that were answered in one stretch."""

    jobs: int = 0
    tasks: int = 0
    before: float = 1  # `computing`, for a stretch in which there is no answer

    def computing_share(self) -> float:
        return self.computing if self.jobs else self.before


class Autoscaler:
    """Sizes one pool. It begins with the pool's size as its share of the cores."""

    def __init__(self, capacity: Capacity, metrics: Metrics, pool: WorkerPool) -> None:
        self._capacity, self._metrics, self._pool = capacity, metrics, pool
        self._cores = capacity.cores = pool.size
        self._was_busy = False  # some worker was, at the last tick
        self._ticked = self._moved = time.monotonic()
        self._taken = 0  # batches, as of the last tick
        self._work_seconds, self._work, self._reading = 0.0, _Totals(), _Totals()
        self._result_bytes, self._overlaps = 0, False
        self._memory: tuple[float, float | None] = machine.free_memory(), None
        self._memory_read = 0.0
        self._tolerated = machine.most_workers()  # less, once a larger pool has met failures
        metrics.tuned = True
        self._changed = 0.0  # when the pool's size last did, by the wall clock, as tasks are timed
        self._apply(tuner.first_setting(tuner.Machine(self._own_cores(self._ticked), self._memory[0])))
        self._begin_stretch()

    def _apply(self, setting: tuner.Setting) -> None:
        self._setting, capacity = setting, self._capacity
        capacity.workers, capacity.readers = setting.workers, setting.readers
        capacity.prefetch_bytes = setting.prefetch_bytes
        if len(self._pool.usable) != setting.workers:
            self._pool.usable = range(setting.workers)
            self._memory_read, self._changed = 0, time.time()

    def _begin_stretch(self) -> None:
        self._seconds = self._busy = self._held_back = 0.0
        self._taken_before = self._taken
        self._work, self._reading = (_Totals(before=old.computing_share()) for old in (self._work, self._reading))
        self._waited, self._receiving = self._metrics.wait_clock(), self._metrics.receiving

    def record(self, job: Job, answer: Answer) -> None:
        """A job has its result."""
        if job.doubted_at:  # it had failed in a larger pool
            self.back_off(job.doubted_at)
        usage = answer.usage
        if usage.began >= self._changed:  # or it would speak for the setting before
            totals = self._reading if isinstance(job.task, Read) else self._work
            totals.jobs += 1
            totals.tasks += max(0, len(job.parts) - answer.result.left)
            totals.add(usage)
        self._work_seconds += 0 if isinstance(job.task, Read) else usage.own_seconds
        self._result_bytes = max(self._result_bytes, answer.size)
        self._overlaps = bool(job.snapshot.program.overlapped)

    def back_off(self, size: int | None = None) -> None:
        """Something went wrong in a pool of this size. If that is past the cores, it stays within half of it."""
        if (size := size or self._setting.workers) > self._cores:
            self._tolerated = min(self._tolerated, max(self._cores, size // 2))
            self._apply(replace(self._setting, workers=min(self._setting.workers, self._tolerated), trial=None))

    def next_tick(self) -> float | None:
        """A slow consumer leaves the workers idle for long, and that is when there are too many."""
        return _GLANCE if self._setting.workers > 1 and self._ticked - self._moved < _PAUSE else None

    def tick(self, now: float, busy: int, passes: Sequence[Pass]) -> None:
        """`busy` workers have a task. Time in which neither they nor the consumer did anything doesn't count."""
        elapsed, taken = min(now - self._ticked, _GLANCE), self._metrics.batches
        if self._was_busy or taken != self._taken:
            self._seconds, self._moved = self._seconds + elapsed, now
            self._busy += elapsed * busy * self._was_busy
        # A full prefetch is the usual state. It costs time only while it leaves some workers idle behind the others.
        if self._capacity.held_back and 0 < busy < self._setting.workers:
            self._held_back += elapsed
        self._capacity.held_back = False
        self._ticked, self._was_busy, self._taken = now, busy > 0, taken
        if not passes:
            self.leave()
        jobs = self._work.jobs + self._reading.jobs
        is_long = self._seconds > _LONGEST
        answered, idle = jobs >= (1 if is_long else self._setting.workers), not busy and (is_long or not self._busy)
        if self._seconds >= _SHORTEST and (answered or idle):
            measured = self._measured(made=taken + sum(len(each.ready) for each in passes))
            _demands[self] = measured.busy * measured.computing, now
            self._apply(tuner.tune(self._setting, measured, self._machine(now)))
            self._begin_stretch()

    def _measured(self, made: int) -> tuner.Measured:
        """The stretch that ends now. The loader has `made` so many batches in all."""
        metrics, work, seconds = self._metrics, self._work, self._seconds
        has_time = metrics.receiving - self._receiving < seconds / 2  # or more prefetch would only pile up here
        return tuner.Measured(
            seconds,
            waited=(metrics.wait_clock() - self._waited) / seconds,
            busy=max(self._busy, work.seconds, 1e-9) / seconds,
            needed=(self._taken - self._taken_before) * self._work_seconds / max(made, 1) / seconds,
            task_seconds=max((work.seconds - work.queued) / max(work.tasks, 1), 1e-9),
            computing=work.computing_share(),
            reading_computing=self._reading.computing_share(),
            held_back=self._held_back > seconds / 3 and has_time,
        )

    def _machine(self, now: float) -> tuner.Machine:
        if now - self._memory_read > _MEMORY_LASTS:
            # One worker stands for all: reading its memory takes as long as many tasks.
            workers = (worker.memory() for slot, worker in self._pool.workers.items() if slot < READERS)
            self._memory_read, self._memory = now, (machine.free_memory(), next(filter(None, workers), None))
        free, private = self._memory
        cores = self._own_cores(now)
        most = cores if self._overlaps else self._tolerated  # who gives `concurrency` has said how many
        return tuner.Machine(cores, free, private and private + 3 * self._result_bytes, max(cores, most))

    def _own_cores(self, now: float) -> int:
        """An equal share, or whatever the other loaders leave if that is more."""
        others = [
            cores
            for autoscaler, (cores, at) in list(_demands.items())
            if autoscaler is not self and now - at < _LONGEST
        ]
        return max(1, self._cores // (len(others) + 1), round(self._cores - sum(others)))

    def leave(self) -> None:
        """It has no pass, so the other loaders of this process may have its cores."""
        _demands.pop(self, None)
