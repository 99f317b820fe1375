"""The thread that keeps a crew busy: it carries events to the scheduler, and its commands to the workers.

The consumer's thread only takes what is ready, so neither Ctrl-C nor a signal handler can land inside this state.
"""

import logging
import queue
import threading
import time
import warnings
from collections import deque
from typing import Any

from feedline.engine import scheduler as events
from feedline.engine.hosts import BaseHost
from feedline.engine.lines import PassJob
from feedline.engine.passes import End, Pass
from feedline.engine.scheduler import Job, Scheduler
from feedline.errors import FeedlineError, StallError, WorkerCrashError
from feedline.pipeline.tasks import Program
from feedline.workers import stacks
from feedline.workers.crew import Answer, Crew, Progress, Snapshot

logger = logging.getLogger("feedline")

_NAP = 0.001  # waking for every small result would cost more than making it


class Driver(BaseHost):
    def __init__(self, crew: Crew, timeout: float) -> None:
        super().__init__(crew.size, timeout)
        self._crew, self._scheduler = crew, Scheduler(crew.size, timeout)
        self._passes: list[Pass] = []
        self._arrivals: deque[Pass] = deque()
        self._settle_requests: deque[threading.Event] = deque()
        self._closing: bool | None = None  # once it is, whether for good
        self._failure: BaseException | None = None
        self._ticked, self._waited_at_tick = time.monotonic(), 0.0
        self._awake_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="feedline-driver", daemon=True)
        self._thread.start()

    # The consumer's side

    def snapshot(self, program: Program) -> Snapshot:
        return self._crew.snapshot(program, self._settle)

    def _settle(self) -> None:
        settled = threading.Event()
        self._settle_requests.append(settled)
        self.nudge()
        while not settled.wait(0.1) and self._thread.is_alive():
            self._check_driver()

    def begin(self, new: Pass) -> None:
        self._arrivals.append(new)
        self.nudge()

    def revoke(self, old: Pass, reason: BaseException) -> None:
        old.revoke(reason)
        self.nudge()

    def nudge(self) -> None:
        self._crew.wake()

    def advance(self, current: Pass) -> None:
        if current.wants_room:
            self.nudge()
        try:
            current.bell.get(timeout=0.25)  # not for ever: on Windows, Ctrl-C can't break into a wait
        except queue.Empty:
            self._check_driver()
            self.nudge()  # in case Ctrl-C cut an earlier one short

    def _check_driver(self) -> None:
        if self._failure is not None:
            raise FeedlineError(f"this loader has broken down: {self._failure!r}") from self._failure
        since = self._awake_since
        if since is not None and self.waited() - since > max(self.timeout, 10) + 1:
            stack = stacks.of_thread(self._thread.ident)
            raise StallError(f"unpickling or stacking a result in this process is stuck at:\n{stack}")

    def close(self, for_good: bool) -> None:
        self._closing = for_good
        self.nudge()
        if threading.current_thread() is not self._thread:
            self._thread.join(0.9)
            if self._thread.is_alive():
                self._crew.abort()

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
            self._failure = error
        finally:
            for current in (*self._passes, *self._arrivals):
                current.finish(End(self._failure))
                current.ring()
            # An iterator that is kept keeps this object, which must not keep the snapshots.
            self._passes, self._arrivals, self._scheduler = [], deque(), Scheduler(0, self.timeout)
            self._crew.close(self._closing is not False)

    def _turn(self) -> None:
        self._pump()
        self._obey()
        self._crew.flush()
        # Last, so that the consumer doesn't wake only to wait for the interpreter lock.
        for current in self._passes:
            if current.ready:
                current.ring()
        self._passes = [current for current in self._passes if not current.finished]
        while self._settle_requests and self._is_settled():
            self._settle_requests.popleft().set()
        due = self._scheduler.next_tick()
        self._awake_since = None
        if self._scheduler.can_wait(_NAP):
            time.sleep(_NAP)
        ready = self._crew.select(None if due is None else max(0, self._ticked + due - time.monotonic()))
        self._awake_since = self.waited()
        for event in self._crew.hear(ready):
            if isinstance(event, Answer):
                self._scheduler.answered(event)
            else:
                self._scheduler.died(event)
        if due is None or time.monotonic() >= self._ticked + due:
            self._tick()
        self._obey()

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
        progress = {slot: self._crew.workers[slot].progress() for slot in self._scheduler.busy}
        # A long gap means that this process was suspended, which is not the workers' fault.
        self._scheduler.tick(min(now - self._ticked, 0.5), min(max(waited - self._waited_at_tick, 0), 0.5), progress)
        self._ticked, self._waited_at_tick = now, waited

    def _obey(self) -> None:
        while commands := self._scheduler.commands():
            for command in commands:
                self._do(command)

    def _do(self, command: Any) -> None:
        kind = type(command)
        if kind is events.Run:
            self._crew.send(command.slot, command.job.task, command.job.snapshot)
        elif kind is events.Deliver:
            command.job.answer = command.answer
        elif kind is events.Recall:
            if self._crew.workers[command.slot].recall(command.position):
                self._scheduler.recalled(*command)
        elif kind is events.Kill:
            self._crew.kill(command.slot)
        elif kind is events.Slow:
            worker = self._crew.workers[command.slot]
            where = _place(command.job, command.progress)
            logger.warning("%s has spent %g s in %s:\n%s", worker.name, events.SLOW, where, worker.stack())
        elif kind is events.Stalled:
            self._stalled(command)
        else:
            self._crashed(command)

    def _stalled(self, stall: events.Stalled) -> None:
        worker = self._crew.workers[stall.slot]
        seconds = max(self.timeout, stall.progress.patience)
        what, stack = f"{_place(stall.job, stall.progress)} made no progress for {seconds:g} s", worker.stack()
        if stall.final and not _is_merged(stall.job):
            tries = ", twice" if stall.job.replayable else ""
            _fail(stall.job, StallError(f"{what}{tries}. If it is only slow, raise the loader's timeout.{_at(stack)}"))
        else:
            _warn(f"{what}. Replacing {worker.name} and trying once more.{_at(stack)}")
            if stall.final:
                _fail(stall.job, StallError())
        self._crew.kill(stall.slot, stalled=True)

    def _crashed(self, crash: events.Crashed) -> None:
        death, job = crash.death, crash.job
        what = death.cause if job is None else f"{death.cause} in {_place(job, death.progress)}"
        if job is None or not crash.final or _is_merged(job):
            _warn(f"{what}. Replacing it.{_at(death.stack)}")
            if crash.final:
                _fail(job, WorkerCrashError())
        elif job.replayable or not death.progress.mark:
            remedy = "Run that with workers=0 under a debugger, or leave the sample out."
            _fail(job, WorkerCrashError(f"{what}, as were the workers that tried before. {remedy}{_at(death.stack)}"))
        else:
            _fail(job, WorkerCrashError(f"{what}. A stream can't be replayed.{_at(death.stack)}"))


def _place(job: Any, progress: Progress) -> str:
    if progress.patience:
        return "start-up (importing and unpickling your code)"
    place: str = job.snapshot.program.place(job.task, progress.mark, progress.origin)
    return place


def _is_merged(job: Job) -> bool:
    return bool(getattr(job.task, "merged", False))


def _at(stack: str) -> str:
    return f" It was at:\n{stack}" if stack else ""


def _fail(job: Any, error: BaseException) -> None:
    job.answer = Answer(-1, error=error)


def _warn(text: str) -> None:
    try:
        warnings.warn(f"feedline: {text}", RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # a filter makes warnings errors, and this thread has nobody to raise one to
        logger.warning("%s", text)
