"""The scheduler's input and output: carries its commands to a pool of workers, and the pool's events back to it.

It is the same for every kind of worker, and only the thread that drives uses it. It also reads the clock for the
scheduler, and tells the metrics and the autoscaler what has happened.

One decision is its own, because it is about the pool and no job: if forked workers fail before the loader's first
batch, clean ones take over, and the scheduler runs again all that the forks had been given.
"""

import time
from collections.abc import Sequence

from feedline.engine import incidents
from feedline.engine.autoscaling import Autoscaler
from feedline.engine.capacity import Capacity
from feedline.engine.jobs import Job
from feedline.engine.metrics import Metrics
from feedline.engine.passes import End, Pass
from feedline.engine.retries import RetryPolicy
from feedline.engine.scheduler import Recall, Run, Scheduler
from feedline.engine.slow_calls import SlowCalls
from feedline.engine.submitter import Resources
from feedline.errors import ShippingError
from feedline.tasks.task import Compute, Computed
from feedline.workers.pool import READERS, Answer, Death, Event, Progress, Stall, WorkerPool

_LONGEST_TICK = 0.5  # a longer gap means that this process was suspended, which is not the workers' fault


class Dispatcher:
    """Its `Driver` calls `send` and `receive` by turns, and `tick` when `time_to_tick` says."""

    def __init__(self, pool: WorkerPool, timeout: float, metrics: Metrics, tuned: bool) -> None:
        capacity = Capacity(pool.size, pool.size)
        self._pool, self._metrics = pool, metrics
        self._scheduler = Scheduler(RetryPolicy(capacity, timeout, metrics.wording), timeout, pool.depth)
        self.resources = Resources(self._scheduler, capacity, metrics, timeout)
        self.is_changing_pool = False  # which may take long, and has a deadline of its own
        self._autoscaler = Autoscaler(capacity, metrics, pool) if tuned else None
        self._slow_calls = SlowCalls(self._scheduler, metrics)
        self._usable: Sequence[int] = ()  # as the scheduler knows them
        self._leaving: set[int] = set()  # slots that are no longer used, and may have work to finish
        self._ticked, self._waited_at_tick, self._cpu_at_tick = time.monotonic(), metrics.wait_clock(), 0.0
        self._tick_due = self._ticked

    def send(self) -> None:
        """Do all that the scheduler has to say."""
        pool, scheduler = self._pool, self._scheduler
        if pool.usable is not self._usable:
            self._leaving = {*self._leaving, *self._usable} - {*pool.usable}
            self._usable, self._metrics.workers = pool.usable, len(pool.usable) if pool.size else 0
            scheduler.use(pool.usable)
        while commands := scheduler.commands():
            for command in commands:
                if isinstance(command, Run):
                    self._run(command.slot, command.job)
                elif isinstance(command, Recall):
                    if pool.workers[command.slot].recall(command.position):
                        scheduler.recalled(command.slot, command.position)
                else:
                    incidents.log_slow(command.job, command.progress, command.seconds, pool.workers[command.slot])

    def _run(self, slot: int, job: Job) -> None:
        task, history = job.task, job.snapshot.program.history
        if history is not None and slot not in self._pool.workers and isinstance(task, Compute):
            task = history.for_new_worker(task)
        self._pool.send(slot, task, job.snapshot)

    def retire_idle(self, passes: Sequence[Pass]) -> None:
        """End the workers that the autoscaler has given up. Call it after `send`, when no command is about one."""
        if self._leaving and self._autoscaler and not any(each.runner.has_paused_tasks for each in passes):
            for slot in self._leaving.difference(self._scheduler.busy):
                self._leaving.remove(slot)
                if slot in self._pool.workers:
                    self._pool.retire(slot)

    def receive(self, events: Sequence[Event], passes: Sequence[Pass]) -> None:
        """Tell the scheduler what the pool has heard."""
        for event in events:
            if isinstance(event, Answer):
                if self._pool.is_forked and self._refuses_forks(event, passes):
                    return  # the other events are of workers that are gone
                if (job := self._scheduler.answered(event)) is not None:
                    self._record(job, event)
            elif isinstance(event, Death):
                self._scheduler.lost(event)
                self._count_restart()
            else:
                self._scheduler.recalled(event.slot, event.position)

    def _record(self, job: Job, answer: Answer) -> None:
        program = job.snapshot.program
        if program.history is not None and isinstance(job.task, Compute) and isinstance(answer.result, Computed):
            program.history.record(job.task, answer.result)
        self._metrics.record(program, job.task, answer.slot, answer.usage)
        if self._autoscaler is not None:
            self._autoscaler.record(job, answer)

    def _count_restart(self) -> None:
        self._metrics.restarts += 1
        if self._autoscaler is not None:
            self._autoscaler.back_off()

    # Time

    def time_to_tick(self) -> float | None:
        """For how many seconds the driver may wait for the pool; None for ever."""
        interval = self._scheduler.next_tick()
        self._tick_due = self._ticked + (interval or 0)
        if interval is not None:
            return max(0, self._tick_due - time.monotonic())
        return self._autoscaler.next_tick() if self._autoscaler else None

    def tick(self, passes: Sequence[Pass]) -> None:
        """Look at the workers' progress, if that is due, and kill those that are stuck."""
        pool, scheduler, now = self._pool, self._scheduler, time.monotonic()
        if now < self._tick_due:
            return
        progress = {slot: pool.workers[slot].progress() for slot in scheduler.busy}
        if pool.progress_is_current:
            self._slow_calls.look(progress, self._ticked, now)
        waited, cpu = self._metrics.wait_clock(), time.thread_time()
        elapsed = min(now - self._ticked, _LONGEST_TICK)
        waited_since = min(max(waited - self._waited_at_tick, 0), _LONGEST_TICK)
        self._metrics.receiving += cpu - self._cpu_at_tick
        self._ticked, self._waited_at_tick, self._cpu_at_tick = now, waited, cpu
        for slot in pool.deadlocked(progress):
            if self._may_start_clean and (job := scheduler.running(slot)) is not None:
                self._start_clean(job, incidents.deadlock(job, self._stall(slot, progress[slot], True)), passes)
                return
            self._kill_stuck(slot, progress.pop(slot), deadlocked=True)
        for slot in scheduler.tick(elapsed, waited_since, progress):
            self._kill_stuck(slot, progress[slot], deadlocked=False)
        if self._autoscaler is not None:
            self._autoscaler.tick(now, sum(slot < READERS for slot in progress), passes)

    def _stall(self, slot: int, progress: Progress, deadlocked: bool) -> Stall:
        worker = self._pool.workers[slot]
        return Stall(slot, progress, worker.name, worker.stack(), deadlocked)

    def _kill_stuck(self, slot: int, progress: Progress, deadlocked: bool) -> None:
        """If nobody wants its job, nobody needs to hear of it."""
        if self._scheduler.running(slot) is None:
            self._pool.kill(slot)
            self._scheduler.lost(Stall(slot, progress))
            return
        stall = self._stall(slot, progress, deadlocked)
        self._pool.kill(slot, stalled=True)
        self._scheduler.lost(stall)
        self._count_restart()

    # From forked workers to clean ones

    @property
    def _may_start_clean(self) -> bool:
        """Once the consumer has had a batch, the way of starting never changes."""
        return self._pool.is_forked and not self._metrics.batches

    def _refuses_forks(self, answer: Answer, passes: Sequence[Pass]) -> bool:
        """Starts clean if a library in the answer won't run in a fork. Other errors get the notes a fork calls for."""
        if (job := self._scheduler.running(answer.slot)) is None:
            return False
        for failure in incidents.failures_in(answer):
            self._pool.explain(failure.error)
            if self._may_start_clean and self._pool.refuses_forks(failure.error):
                self._start_clean(job, failure.error, passes)
                return True
        return False

    def _start_clean(self, job: Job, cause: BaseException, passes: Sequence[Pass]) -> None:
        """Replace the forked workers. If that can't be done, the job's pass fails."""
        self.kill_all()
        self._scheduler.replaced_all()
        self.is_changing_pool = True
        try:
            self._pool.start_clean()
        except ShippingError as refusal:
            for each in passes:
                if each.runner.submitter.serial == job.rank[0]:
                    each.finish(End(incidents.cannot_start_clean(cause, refusal)))
        else:
            incidents.warn_of_clean_start(cause, self._metrics.wording)

    # The end

    def kill_all(self) -> None:
        for slot in list(self._pool.workers):
            self._pool.kill(slot)

    def forget(self) -> None:
        """Let go of every job. An iterator that is kept keeps this object, which must not keep the snapshots."""
        self._scheduler.clear()
        self._slow_calls.sightings.clear()
        if self._autoscaler is not None:
            self._autoscaler.leave()
