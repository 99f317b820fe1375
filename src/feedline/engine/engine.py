"""Owns a loader's workers, and runs passes on them. `Loader`, the adapters, caches and commands are built on this.

A pass takes two calls. `prepare` fills the plan's caches, which takes passes of its own, and has the workers' pool take
a snapshot of the user's objects. `begin` is the one place where a pass over a snapshot starts: it hands a `Pass` to the
`Driver`, and returns an iterator, a `Consumer`, that knows its position. One pass runs at a time, so either call ends
the others. Only a frozen loader has a second: its next epoch, which runs ahead as the present one ends.

The workers start with the first snapshot, and end with `close`, or when the engine is dropped.
"""

import functools
import math
import numbers
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from feedline.arguments import whole_number
from feedline.engine.consumer import Consumer
from feedline.engine.direct_calls import DirectCalls
from feedline.engine.driver import Driver
from feedline.engine.incidents import stalled_inline
from feedline.engine.machine import cpu_share
from feedline.engine.metrics import Metrics, Position
from feedline.engine.passes import Pass
from feedline.engine.stats import Stats, summarise
from feedline.engine.trace import Trace
from feedline.engine.wording import FOR_LOADER, Wording
from feedline.errors import UsageError
from feedline.ipc.interrupts import uninterrupted
from feedline.ops.cache import Cache
from feedline.plan.compiler import Plan
from feedline.shortages import explain
from feedline.tasks.bookmarks import BEGINNING, Bookmark
from feedline.tasks.context import MARK, Name
from feedline.tasks.indexed import Length
from feedline.tasks.program import call_setup
from feedline.workers import stacks
from feedline.workers.inline import InlinePool
from feedline.workers.pool import Snapshot, WorkerPool
from feedline.workers.processes import ProcessPool
from feedline.workers.starting import Forked, FreshWorkers
from feedline.workers.threads import ThreadPool

if TYPE_CHECKING:
    from feedline.engine.progress import Bar


@runtime_checkable
class PoolMaker(Protocol):
    """A value for `workers=` that brings its own kind of pool, such as `fl.Threads(n)`."""

    def pool(self) -> WorkerPool: ...


Workers = int | Literal["auto"] | Forked | PoolMaker
Setup = Callable[[], object]

_CLOSED = "this loader is closed: make a new one"
_SUPERSEDED = "a newer pass over this loader has begun. To read two passes at once, use two loaders."


class Prepared(NamedTuple):
    """A plan and the snapshot of it, good for any number of passes until the next is prepared."""

    plan: Plan
    snapshot: Snapshot
    driver: Driver


class InlineCall(NamedTuple):
    """The call of the user's code that `workers=0` is making, as another thread sees it."""

    identity: object  # equal for as long as it is the same call
    locate: Callable[[], tuple[str, Name]]  # gives the stage and the sample

    def stall(self, seconds: float, thread: int) -> BaseException:
        """The error for its having made no progress for so long, with the stack of the thread that runs it."""
        return stalled_inline(self.locate(), seconds, stacks.of_thread(thread))


class _State:
    """What must be shut down, apart from the engine itself so that dropping the engine can do it."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.driver: Driver | None = None
        self.tables: dict[Cache, object] = {}
        self.passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self.upcoming: tuple[Pass, int] | None = None  # the next epoch, running ahead, and its seed

    def revoke_all(self, reason: str, but: Pass | None = None) -> None:
        self.upcoming = None
        for old in list(self.passes):
            if old is not but and (driver := self.driver) is not None:
                driver.revoke(old, UsageError(reason))
                self.passes.discard(old)

    def dismiss(self, reason: str, for_good: bool, notice: float | None = None) -> None:
        """End the passes and the workers. If Ctrl-C breaks it off, another call finishes the work."""
        if (driver := self.driver) is not None and self.process == os.getpid():
            self.revoke_all(reason)
            driver.close(for_good, notice)
            self.driver = None

    def close(self, for_good: bool) -> None:
        self.dismiss(_CLOSED, for_good)
        self.tables.clear()


_states: weakref.WeakSet[_State] = weakref.WeakSet()


def _disown_after_fork() -> None:
    """The child has neither the driver's thread nor a right to the workers. It may start its own."""
    for state in _states:
        for inherited in state.passes:
            inherited.revoked = UsageError("this iterator belongs to the parent process: iterate over the loader anew")
        state.__init__()  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)


class Engine:
    """Runs one pass at a time.

    Args:
        wording: How its advice names the user's options. The other arguments are those of `fl.Loader`.
    """

    def __init__(
        self,
        workers: Workers = "auto",
        timeout: float | None = 300,
        prefetch_bytes: int | None = None,
        max_errors: int = 0,
        progress: bool = False,
        wording: Wording = FOR_LOADER,
    ) -> None:
        if isinstance(workers, Forked):
            workers = FreshWorkers(workers.count, forks=True)
        if workers != "auto" and not isinstance(workers, PoolMaker):
            if isinstance(workers, str):
                raise ValueError(f'workers must be a number, "auto", fl.Forked(n) or fl.Threads(n), not {workers!r}')
            workers = whole_number("workers", workers)
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise ValueError(f"timeout must be a positive number of seconds, or None for no limit, not {timeout!r}")
        if prefetch_bytes is not None:
            prefetch_bytes = max(1, whole_number("prefetch_bytes", prefetch_bytes))
        self._workers: int | Literal["auto"] | PoolMaker = workers
        self._budget = prefetch_bytes
        self._timeout = math.inf if timeout is None else float(timeout)
        self._max_errors, self._progress = whole_number("max_errors", max_errors), progress
        self.metrics = Metrics(wording)
        self._state = _State()
        self._direct_calls: DirectCalls | None = None
        _states.add(self._state)
        self._finalizer = weakref.finalize(self, self._state.close, False)
        weakref.finalize(self, self._state.close, False)  # Ctrl-C during a collection lands in the first, and ends it

    def _pool_for(self, plan: Plan) -> WorkerPool:
        workers = self._workers
        if isinstance(workers, PoolMaker):
            return workers.pool()
        if workers == "auto" and plan.program.runs_user_code:
            return ProcessPool(cpu_share())
        if workers == "auto":
            return ThreadPool(min(cpu_share(), 4))  # gathering arrays is bound by memory, which a few threads keep busy
        if workers:
            return ProcessPool(workers)
        return InlinePool()

    def _driver_for(self, plan: Plan) -> Driver:
        tuned = self._workers == "auto" and plan.program.runs_user_code
        pool = self._pool_for(plan)
        try:
            return Driver(pool, self._timeout, self.metrics, tuned)
        except Exception:  # out of threads or of memory
            pool.close(True)
            raise

    def check_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError(_CLOSED)

    def is_current(self, prepared: Prepared) -> bool:
        """False in a fork of the process that prepared it."""
        return prepared.driver is self._state.driver

    def prepare(self, plan: Plan, setup: Setup | None = None) -> Prepared:
        """End all passes, fill the caches that are missing, and take a snapshot of the user's objects."""
        self.check_open()
        try:
            return self._prepare(plan, setup)
        except Exception as error:
            explain(error)
            raise

    def _prepare(self, plan: Plan, setup: Setup | None) -> Prepared:
        began = time.monotonic()
        if plan.caches and plan.with_tables is not None:
            from feedline.caching.filling import tables_for  # few need it, and importing feedline must be quick

            tables = tables_for(plan, functools.partial(self._elements, setup=setup), setup)
            self._state.tables.update(tables)
            plan, began = plan.with_tables(tables), time.monotonic()
        driver = self._free_driver(plan)
        if setup is not None:
            roots = [*plan.program.roots, ("setup", setup)]
            plan = plan.with_program(roots=roots, setup=functools.partial(call_setup, setup))
        prepared = Prepared(plan, driver.snapshot(plan.program), driver)
        self.metrics.prepared_since(began)
        return prepared

    def _free_driver(self, plan: Plan) -> Driver:
        """One that has no pass, and can take a snapshot."""
        self.end_passes()
        if self._state.driver is not None and self._state.driver.is_spent:
            self.dismiss_workers()
        if (driver := self._state.driver) is None:
            with uninterrupted():
                driver = self._state.driver = self._driver_for(plan)
        return driver

    def dismiss_workers(self, notice: float | None = None) -> None:
        """End the passes and the workers, which get `notice` seconds to finish their call. A new pass has others."""
        self._state.dismiss(_SUPERSEDED, False, notice)

    def inline_call(self) -> InlineCall | None:
        """For another thread: what `workers=0` is running now, if anything."""
        if self._direct_calls is not None and (context := self._direct_calls.context) is not None:
            mark = context.progress[MARK]
            return InlineCall((context, mark), functools.partial(context.locate, mark, 0)) if mark else None
        if (driver := self._state.driver) is not None and (call := driver.inline_call()) is not None:
            program, task, mark, origin = call
            return InlineCall(call, functools.partial(program.locate, task, mark, origin))
        return None

    def direct_calls(self, name: str) -> DirectCalls:
        """Times the work that an adapter does on the user's thread, as the stage of this name."""
        self._direct_calls = DirectCalls(name, self.metrics)
        return self._direct_calls

    @property
    def seconds_waited(self) -> float:
        """By the user, for batches, over all passes."""
        return self.metrics.waited

    def stats(self) -> Stats:
        """Over all passes so far."""
        driver = self._state.driver
        ready = sum(each.ready_bytes for each in list(self._state.passes) if not each.revoked)
        return summarise(self.metrics, driver.memory() if driver else None, ready)

    def trace(self, path: str | os.PathLike[str]) -> None:
        """From now on, write a timeline to this file."""
        self.metrics.trace = Trace(path)

    def _elements(self, plan: Plan, setup: Setup | None) -> Iterator[Any]:
        """For a cache: the same whatever the loader's seed, with each skipped sample left in its place."""
        prepared = self.prepare(plan, setup)
        skipped = self.metrics.skipped
        try:
            yield from self.begin(prepared, 0, 0, keeps_failures=True, counted=False)
        finally:
            self.metrics.skipped = skipped  # the pass over the cache counts them

    def end_passes(self) -> None:
        """Their iterators raise from now on. The workers stay."""
        self._state.revoke_all(_SUPERSEDED)

    def begin(
        self,
        prepared: Prepared,
        seed: int,
        epoch: int,
        *,
        visit: Iterable[int] | None = None,
        start: Bookmark = BEGINNING,
        exact: bool = False,
        skipped: int = 0,
        even: bool = False,
        keeps_failures: bool = False,
        counted: bool = True,
        next_seed: int | None = None,
    ) -> Consumer:
        """End the other passes, and begin one.

        Args:
            prepared: What to run. If its plan was compiled for an observer, the elements are `Observed`.
            seed: Decides the pass's order and its random draws. It is derived from the loader's and the epoch.
            epoch: For the user's `order` function, and the progress bar.
            visit: The positions to compute, in place of all of them in order.
            start: Where a resumed pass goes on.
            exact: That place is known to exist, so data that ends before it has changed.
            skipped: How many samples the pass had skipped before it was resumed.
            even: All ranks must take equal steps, so no element may be skipped whole.
            keeps_failures: An element that lost samples is given as a `Failed`, even if nothing is left of it.
            counted: Its elements are the user's batches, for `stats()` and the progress bar.
            next_seed: That of the next epoch, which then runs ahead as this one ends.
        """
        resources, current = prepared.driver.resources, self._running_ahead(seed, epoch)
        self._state.revoke_all(_SUPERSEDED, but=current)
        if current is None:
            current = Pass(resources, prepared.plan, prepared.snapshot, seed, epoch, self._budget, visit, start, exact)
            self._launch(prepared, current)
        consumer = Consumer(prepared.driver, current, self._max_errors, skipped, even, keeps_failures)
        if next_seed is not None:
            upcoming = Pass(resources, prepared.plan, prepared.snapshot, next_seed, epoch + 1, self._budget)
            upcoming.after = current
            self._launch(prepared, upcoming)
            self._state.upcoming = upcoming, next_seed
        if counted:
            consumer.bar = self.count(consumer.received, epoch, prepared.plan.root.length)
        return consumer

    def count(self, received: Position, epoch: int, length: Length) -> "Bar | None":
        """From now on this position tells how many batches the user has had. Gives the pass's progress bar, if any."""
        self.metrics.began(received)
        if not self._progress:
            return None
        from feedline.engine.progress import Bar  # tqdm is slow to import

        return Bar(self.metrics, epoch, received.count, length)

    def _running_ahead(self, seed: int, epoch: int) -> Pass | None:
        if self._state.upcoming is None:
            return None
        upcoming, its_seed = self._state.upcoming
        return upcoming if (its_seed, upcoming.epoch) == (seed, epoch) and not upcoming.revoked else None

    def _launch(self, prepared: Prepared, new: Pass) -> None:
        self._state.passes.add(new)
        prepared.driver.begin(new)
        if not self._finalizer.alive:  # also if another thread has just closed it
            prepared.driver.revoke(new, UsageError(_CLOSED))
            self._state.close(True)

    def close(self) -> None:
        """End the passes and the workers for good."""
        self._finalizer.detach()
        self._state.close(True)
        if isinstance(self._workers, FreshWorkers):
            self._workers.close()
        if self.metrics.trace is not None:
            self.metrics.trace.close()
