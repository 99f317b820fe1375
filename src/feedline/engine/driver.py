"""Runs a loader's passes on one pool of workers. Calls go one way, from the top of this picture down:

    Consumer
       |
    Driver ---> Pass ---> sequential nodes ---> TaskRunner ---> ReorderBuffer ---> Submitter
       |                                                                          |
    Dispatcher -------------------------> Scheduler <-----------------------------+
       |
    WorkerPool

Nothing calls back up. A result rises because the scheduler marks its job as done, and the next *turn* finds it. In a
turn the driver pumps the passes, which collects the jobs that are done and submits new ones. Then the dispatcher sends
those to the workers, waits for the pool, and tells the scheduler what it has heard.

Whoever takes the turns is "the thread that drives". With parallel workers that is a thread of the driver's own, and the
consumer only takes what is ready, so neither Ctrl-C nor a signal handler can land inside the engine's state. With
`workers=0` the consumer takes the turns itself, when it needs an element, and the pool runs the task on the spot.
"""

import contextlib
import queue
import threading
from collections import deque

from feedline.engine.dispatcher import Dispatcher
from feedline.engine.metrics import Metrics
from feedline.engine.passes import End, Pass
from feedline.errors import FeedlineError, StallError, UsageError
from feedline.shortages import explain
from feedline.tasks.program import Program
from feedline.workers import stacks
from feedline.workers.inline import InlinePool, RunningCall
from feedline.workers.pool import DYING_SECONDS, Snapshot, WorkerPool

_LEAST_STALL = 10  # seconds that the thread may spend on one turn, however short the timeout


class Driver:
    """The public methods are for the consumer's side. `revoke`, `nudge` and `close` are safe on any thread.

    Args:
        pool: the workers, which the driver owns once it is made.
        timeout: the seconds that one call of the user's code may take.
        metrics: the loader's totals.
        tuned: the pool is to grow and shrink, as with `workers="auto"`.
    """

    def __init__(self, pool: WorkerPool, timeout: float, metrics: Metrics, tuned: bool = False) -> None:
        self._pool, self._timeout, self.metrics = pool, timeout, metrics
        self._dispatcher = Dispatcher(pool, timeout, metrics, tuned)
        self.resources = self._dispatcher.resources
        self._has_snapshot = False
        self._closing: bool | None = None  # once it is, whether for good
        # With `workers=0`:
        self._inline = pool if isinstance(pool, InlinePool) else None
        self._turn_lock, self._is_turning = threading.RLock(), False
        # With a thread:
        self._arrivals: deque[Pass] = deque()
        self._passes: list[Pass] = []
        self._settle_requests: deque[queue.SimpleQueue[None]] = deque()
        self._failure: BaseException | None = None  # that has ended the thread
        self._awake_since: float | None = None  # by the clock of the consumer's waiting; None while it waits too
        self._is_closing_pool = False  # the thread has left its turns, and so can't be stuck in the user's code
        self._thread: threading.Thread | None = None
        if self._inline is None:
            self._thread = threading.Thread(target=self._run, name="feedline-driver", daemon=True)
            self._thread.start()

    @property
    def workers(self) -> int:
        return self.resources.capacity.workers

    @property
    def is_spent(self) -> bool:
        """Whether another snapshot takes another driver."""
        return self._pool.serves_one_snapshot and self._has_snapshot

    def memory(self) -> int | None:
        """The bytes that the workers hold, if known."""
        return sum(worker.memory() or 0 for worker in list(self._pool.workers.values())) or None

    def inline_call(self) -> RunningCall | None:
        """What `workers=0` is running now. For another thread."""
        return self._inline.call() if self._inline else None

    def snapshot(self, program: Program) -> Snapshot:
        """The program as the user's objects now are. All earlier passes must have been revoked."""
        self._has_snapshot = True
        return self._pool.snapshot(program, self._settle)

    def begin(self, new: Pass) -> None:
        """Start to run a pass ahead. With `workers=0`, nothing runs before it is waited for."""
        if self._inline is None:
            self._arrivals.append(new)
            self.nudge()

    def nudge(self) -> None:
        """Something that a pass was waiting for has come from the consumer's side."""
        self._pool.wake()

    def wait(self, current: Pass) -> None:
        """Return when the pass has something ready or is revoked."""
        began = self.metrics.begin_wait()
        try:
            if self._inline is not None:
                self._drive_here(current, self._inline)
            while not current.ready and current.revoked is None:
                self._wait_for_bell(current)
        finally:
            self.metrics.waited_since(began)

    def revoke(self, old: Pass, reason: BaseException) -> None:
        """Stop a pass, whose consumer then raises `reason`. Safe in a finalizer too."""
        old.revoke(reason)
        self.nudge()
        if self._inline is not None and not self._is_turning:  # or whoever is will find it revoked
            with self._turn_lock:
                self._finish_here(old, reason)

    def close(self, for_good: bool, notice: float | None = None) -> None:
        """End the workers.

        Args:
            for_good: false if the loader was only dropped, so that another may be about to follow it.
            notice: how many seconds workers get to finish their call, if not the usual.
        """
        self._pool.notice = notice or self._pool.notice
        self._closing = for_good
        self.nudge()
        if self._thread is None:
            self._pool.close(for_good)
        elif threading.current_thread() is not self._thread:
            self._thread.join(self._pool.notice + 0.65)
            if self._is_closing_pool:
                self._thread.join(DYING_SECONDS)
            if self._thread.is_alive():
                self._pool.abort()

    # Turns on the consumer's thread

    def _drive_here(self, current: Pass, pool: InlinePool) -> None:
        """No task runs once an element is ready, so nothing is made before it is asked for."""
        with self._turn_lock:
            if self._is_turning:
                raise UsageError("code that runs inside a pipeline can't iterate over that pipeline's own loader")
            try:
                self._is_turning = True
                current.pump()
                while not current.ready and current.revoked is None:
                    self._dispatcher.send()
                    self._dispatcher.receive(pool.hear(), [current])
                    current.pump()
            except BaseException:  # Ctrl-C, or whatever another signal's handler raises
                # An interrupted task simply runs again. An interrupted generator is dead, and must not look exhausted.
                if not pool.can_go_on():
                    current.finish(End(UsageError("Ctrl-C broke off this pass. Iterate again for the next one.")))
                raise
            finally:
                self._is_turning = False
                if current.finished or current.revoked is not None:
                    self._finish_here(current, current.revoked)

    def _finish_here(self, old: Pass, reason: BaseException | None) -> None:
        """Only one pass at a time has jobs, so its end closes all that is open in the worker."""
        old.finish(End(reason))
        if old.after is None:  # or it had not begun
            self._dispatcher.forget()
            self._dispatcher.kill_all()  # last, as it runs the user's code, which another Ctrl-C may break off

    # Turns on a thread of the driver's own

    def _wait_for_bell(self, current: Pass) -> None:
        if current.wants_room:
            self.nudge()
        try:
            current.bell.get(timeout=0.25)  # not for ever: on Windows, Ctrl-C can't break into a wait
        except queue.Empty:
            self._check_thread()
            self.nudge()  # in case Ctrl-C cut an earlier one short

    def _settle(self) -> None:
        """Return when no worker runs a task of a revoked pass any more."""
        settled: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ctrl-C could leave an Event locked
        self._settle_requests.append(settled)
        self.nudge()
        began = self.metrics.begin_wait()  # `_check_thread` goes by that clock
        try:
            while self._closing is None:
                with contextlib.suppress(queue.Empty):
                    return settled.get(timeout=0.1)
                self._check_thread()
        finally:
            self.metrics.end_wait(began)

    def _check_thread(self) -> None:
        """Raises if it has failed or is stuck, which no worker's timeout would notice."""
        if self._failure is not None:
            raise FeedlineError(f"this loader has broken down, so make a new one: {self._failure!r}") from self._failure
        since = self._awake_since
        if self._thread is None or since is None or self._dispatcher.is_changing_pool:
            return
        if self.metrics.wait_clock() - since > max(self._timeout, _LEAST_STALL) + 1:
            stack = stacks.of_thread(self._thread.ident)
            raise StallError(f"unpickling or stacking a result in this process is stuck at:\n{stack}")

    def _run(self) -> None:
        try:
            while self._closing is None:
                self._pump_and_send()
                self._wait_and_receive()
        except BaseException as error:
            explain(error)
            self._failure = error
        finally:
            for current in (*self._passes, *self._arrivals):
                current.finish(End(self._failure))
                current.ring()
            self._passes, self._arrivals = [], deque()
            self._dispatcher.forget()
            self._is_closing_pool = True
            self._pool.close(self._closing is not False)

    def _pump_and_send(self) -> None:
        while self._arrivals:
            self._passes.append(self._arrivals.popleft())
        for current in self._passes:
            if current.pump():
                self.nudge()  # so that the wait for the pool is only a look
        self._dispatcher.send()
        self._dispatcher.retire_idle(self._passes)
        self._pool.flush()
        # Last, so that the consumer doesn't wake only to wait for the interpreter lock.
        for current in self._passes:
            if current.ready:
                current.ring()
        self._passes = [current for current in self._passes if not current.finished]
        while self._settle_requests and self._is_settled():
            self._settle_requests.popleft().put(None)

    def _is_settled(self) -> bool:
        return self.resources.scheduler.settled and not any(current.revoked for current in self._passes)

    def _wait_and_receive(self) -> None:
        self._awake_since = None
        self._dispatcher.is_changing_pool = False
        self._pool.wait(self._dispatcher.time_to_tick())
        self._awake_since = self.metrics.wait_clock()
        self._dispatcher.receive(self._pool.hear(), self._passes)
        self._dispatcher.tick(self._passes)
        self._dispatcher.send()  # pumping may take a while, and the workers that have answered need not wait for it
