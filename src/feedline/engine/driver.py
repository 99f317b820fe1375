"""The thread that keeps a pool busy: it carries events to the scheduler, and its commands to the workers.

The consumer's thread only takes what is ready, so neither Ctrl-C nor a signal handler can land inside this state.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.engine import incidents
from feedline.engine import scheduler as events
from feedline.engine.autoscaling import Autoscaler
from feedline.engine.hosts import Host
from feedline.engine.lines import PassJob
from feedline.engine.metrics import Metrics
from feedline.engine.passes import End, Pass
from feedline.engine.scheduler import Job, Scheduler
from feedline.errors import FeedlineError, ShippingError, StallError
from feedline.shortages import explain
from feedline.tasks.program import Program
from feedline.tasks.task import Compute, Task
from feedline.workers import stacks
from feedline.workers.pool import READERS, Answer, Death, Progress, Snapshot, WorkerPool

_NAP = 0.001  # waking for every small result would cost more than making it


class _Sighting(NamedTuple):
    """Of a worker at one mark. It holds no job, whose error would keep the catcher's frames, and so the loader."""

    program: Program
    task: Task
    progress: Progress
    since: float


class Driver(Host):
    def __init__(self, pool: WorkerPool, timeout: float, metrics: Metrics, tuned: bool = False) -> None:
        super().__init__(pool.size, timeout, metrics)
        self._autoscaler = Autoscaler(self, pool) if tuned else None
        self._usable: Sequence[int] = ()
        self._leaving: set[int] = set()  # slots that are no longer used, and may have work to finish
        self._sightings: dict[int, _Sighting] = {}
        self._pool, self._scheduler = pool, Scheduler(pool.size, timeout)
        self._passes: list[Pass] = []
        self._arrivals: deque[Pass] = deque()
        self._settle_requests: deque[queue.SimpleQueue[None]] = deque()
        self._closing: bool | None = None  # once it is, whether for good
        self._failure: BaseException | None = None
        self._has_snapshot = False
        self._refused: list[PassJob] = []  # answered by forked workers that are about to be replaced
        self._fork_failure: tuple[PassJob, BaseException] | None = None  # before the loader's first batch
        self._ticked, self._waited_at_tick, self._cpu_at_tick = time.monotonic(), 0.0, 0.0
        self._awake_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="feedline-driver", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            pool.close(True)
            raise

    # The consumer's side

    def snapshot(self, program: Program) -> Snapshot:
        self._has_snapshot = True
        return self._pool.snapshot(program, self._settle)

    def _settle(self) -> None:
        settled: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ctrl-C could leave an Event locked
        self._settle_requests.append(settled)
        self.nudge()
        while self._closing is None:
            with contextlib.suppress(queue.Empty):
                return settled.get(timeout=0.1)
            self._check_driver()
        return None

    def begin(self, new: Pass) -> None:
        self._arrivals.append(new)
        self.nudge()

    def revoke(self, old: Pass, reason: BaseException) -> None:
        old.revoke(reason)
        self.nudge()

    def nudge(self) -> None:
        self._pool.wake()

    def advance(self, current: Pass) -> None:
        if current.wants_room:
            self.nudge()
        try:
            current.bell.get(timeout=0.25)  # not for ever: on Windows, Ctrl-C can't break into a wait
        except queue.Empty:
            self._check_driver()
            self.nudge()  # in case Ctrl-C cut an earlier one short

    def memory(self) -> int | None:
        return sum(worker.memory() or 0 for worker in list(self._pool.workers.values())) or None

    def _check_driver(self) -> None:
        if self._failure is not None:
            raise FeedlineError(f"this loader has broken down, so make a new one: {self._failure!r}") from self._failure
        since = self._awake_since
        if since is not None and self.waited() - since > max(self.timeout, 10) + 1:
            stack = stacks.of_thread(self._thread.ident)
            raise StallError(f"unpickling or stacking a result in this process is stuck at:\n{stack}")

    @property
    def is_spent(self) -> bool:
        return self._pool.serves_one_snapshot and self._has_snapshot

    def close(self, for_good: bool, notice: float | None = None) -> None:
        self._pool.notice = notice or self._pool.notice
        self._closing = for_good
        self.nudge()
        if threading.current_thread() is not self._thread:
            self._thread.join(self._pool.notice + 0.65)
            if self._thread.is_alive():
                self._pool.abort()

    # The driver's side

    def submit(self, job: PassJob) -> None:
        self._scheduler.submit(job)

    def cancel(self, jobs: list[Job]) -> None:
        self._scheduler.cancel(jobs)

    def _run(self) -> None:
        try:
            while self._closing is None:
                self._turn()
        except BaseException as error:
            explain(error)
            self._failure = error
        finally:
            for current in (*self._passes, *self._arrivals):
                current.finish(End(self._failure))
                current.ring()
            # An iterator that is kept keeps this object, which must not keep the snapshots.
            self._passes, self._arrivals, self._scheduler = [], deque(), Scheduler(0, self.timeout)
            self._sightings.clear()
            if self._autoscaler is not None:
                self._autoscaler.leave()
            self._pool.close(self._closing is not False)

    def _turn(self) -> None:
        self._use_pool()
        self._pump()
        self._obey()
        self._retire_idle()
        self._pool.flush()
        # Last, so that the consumer doesn't wake only to wait for the interpreter lock.
        for current in self._passes:
            if current.ready:
                current.ring()
        self._passes = [current for current in self._passes if not current.finished]
        while self._settle_requests and self._is_settled():
            self._settle_requests.popleft().put(None)
        due = self._scheduler.next_tick()
        rest = self._autoscaler.next_tick() if due is None and self._autoscaler is not None else None
        self._awake_since = None
        if self._scheduler.can_wait(_NAP):
            time.sleep(_NAP)
        ready = self._pool.select(rest if due is None else max(0, self._ticked + due - time.monotonic()))
        self._awake_since = self.waited()
        for event in self._pool.hear(ready):
            if isinstance(event, Answer):
                self._scheduler.answered(event)
            elif isinstance(event, Death):
                self._scheduler.died(event)
            else:
                self._scheduler.recalled(*event)
        if due is None or time.monotonic() >= self._ticked + due:
            self._tick()
        self._use_pool()
        self._obey()

    def _use_pool(self) -> None:
        if (usable := self._pool.usable) is not self._usable:
            self._leaving = {*self._leaving, *self._usable} - {*usable}
            self._usable, self.metrics.workers = usable, len(usable)
            self._scheduler.use(usable)

    def _retire_idle(self) -> None:
        """Only when no command is pending, as one may be about such a worker."""
        if self._leaving and self._autoscaler is not None and not any(each.has_paused_tasks for each in self._passes):
            for slot in self._leaving.difference(self._scheduler.busy):
                self._leaving.remove(slot)
                if slot in self._pool.workers:
                    self._pool.retire(slot)

    def _is_settled(self) -> bool:
        return self._scheduler.settled and not any(current.revoked for current in self._passes)

    def _pump(self) -> None:
        while self._arrivals:
            self._passes.append(self._arrivals.popleft())
        for current in self._passes:
            if current.revoked is not None:
                current.finish(End(current.revoked))
            else:
                current.pump()

    def _tick(self) -> None:
        now, waited = time.monotonic(), self.waited()
        progress = {slot: self._pool.workers[slot].progress() for slot in self._scheduler.busy}
        if self._pool.progress_is_current:
            self._spot_slow_calls(progress, now)  # first, as the tick may take a worker's jobs away
        for slot in self._pool.deadlocked(progress):
            self._deadlocked(slot, progress.pop(slot))
        # A long gap means that this process was suspended, which is not the workers' fault.
        self._scheduler.tick(min(now - self._ticked, 0.5), min(max(waited - self._waited_at_tick, 0), 0.5), progress)
        self.metrics.receiving += (cpu := time.thread_time()) - self._cpu_at_tick
        if self._autoscaler is not None:
            self._autoscaler.tick(now, sum(slot < READERS for slot in progress), self._passes)
        self._ticked, self._waited_at_tick, self._cpu_at_tick = now, waited, cpu

    @property
    def _may_start_clean(self) -> bool:
        """Once the consumer has had a batch, the way of starting never changes."""
        return self._pool.is_forked and not self.metrics.batches

    def _deadlocked(self, slot: int, progress: Progress) -> None:
        job = self._scheduler.running(slot)
        if not (self._may_start_clean and isinstance(job, PassJob)):
            self._scheduler.deadlocked(slot, progress)
        elif self._fork_failure is None:
            self._fork_failure = job, incidents.deadlock(job, progress, self._pool.workers[slot])

    def _start_clean(self, job: PassJob, cause: BaseException) -> None:
        """Replace the forked workers, and run again all that they had been given. If that can't be, the pass fails."""
        self._fork_failure = self._awake_since = None
        for slot in list(self._pool.workers):
            self._scheduler.replaced(slot)
            self._pool.kill(slot)
        while self._refused:
            self._scheduler.submit(self._refused.pop())
        try:
            self._pool.start_clean()
        except ShippingError as refusal:
            job.owner.finish(End(incidents.cannot_start_clean(cause, refusal)))
            self.nudge()
        else:
            incidents.started_clean(cause, self.metrics.for_torch)

    def _spot_slow_calls(self, progress: dict[int, Progress], now: float) -> None:
        """Where calls are too short to time each one, a slow one still shows: its mark stays."""
        for slot, (program, task, seen, since) in list(self._sightings.items()):
            if progress.get(slot) != seen:
                del self._sightings[slot]
                if self.metrics.is_slow(self._ticked - since):
                    place = program.locate(task, seen.mark, seen.origin)
                    self.metrics.note_slow(self._ticked - since, *place)
        for slot, seen in progress.items():
            if seen.mark and slot not in self._sightings and isinstance(job := self._scheduler.running(slot), PassJob):
                self._sightings[slot] = _Sighting(job.snapshot.program, job.task, seen, now)

    def _obey(self) -> None:
        while commands := self._scheduler.commands():
            for command in commands:
                self._do(command)
        if self._fork_failure is not None:  # only now, when no command about the old workers is left
            self._start_clean(*self._fork_failure)
            self._obey()

    def _do(self, command: Any) -> None:
        kind = type(command)
        if kind is events.Run:
            self._send(*command)
        elif kind is events.Deliver:
            self._deliver(*command)
        elif kind is events.Recall:
            if self._pool.workers[command.slot].recall(command.position):
                self._scheduler.recalled(*command)
        elif kind is events.Kill:
            self._pool.kill(command.slot)
        elif kind is events.Slow:
            incidents.slow(command, self._pool.workers[command.slot])
        elif kind is events.Stalled:
            incidents.stalled(command, self._pool.workers[command.slot], self.timeout, self.metrics.for_torch)
            self._pool.kill(command.slot, stalled=True)
            self._count_restart()
        else:
            incidents.crashed(command, self.metrics.for_torch)
            self._count_restart()

    def _send(self, slot: int, job: PassJob) -> None:
        task, history = job.task, job.snapshot.program.history
        if history is not None and slot not in self._pool.workers:
            task = history.for_new_worker(task)
        self._pool.send(slot, task, job.snapshot)

    def _is_refused(self, job: PassJob, answer: Answer) -> bool:
        """Whether the job must run again on a clean worker. Otherwise its errors get what notes the fork calls for."""
        for error in incidents.errors_in(answer):
            if self._may_start_clean and self._pool.refuses_forks(error):
                self._fork_failure = self._fork_failure or (job, error)
            self._pool.explain(error)
        return self._fork_failure is not None  # later results too, since a worker's tasks must run in their order

    def _count_restart(self) -> None:
        self.metrics.restarts += 1
        if self._autoscaler is not None:
            self._autoscaler.back_off()

    def _deliver(self, job: Any, answer: Answer) -> None:
        if self._autoscaler is not None and self._autoscaler.wants_again(job, answer):
            self._scheduler.submit(job)
            return
        if self._pool.is_forked and self._is_refused(job, answer):
            self._refused.append(job)
            return
        job.answer = answer
        if answer.error is None:
            if isinstance(job.task, Compute) and (history := job.snapshot.program.history) is not None:
                history.record(job.task, answer.result)
            self.metrics.record(job.snapshot.program, job.task, answer.slot, answer.usage)
            if self._autoscaler is not None:
                self._autoscaler.record(job, answer)
