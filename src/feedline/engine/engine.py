"""Owns a loader's workers, and runs passes on them. `Loader` and the adapters are built on this."""

import math
import numbers
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from feedline.engine.consumer import Keeper
from feedline.engine.driver import Driver
from feedline.engine.hosts import Host
from feedline.engine.inline import Inline
from feedline.engine.ledger import Ledger
from feedline.engine.machine import cpu_share
from feedline.engine.passes import Pass
from feedline.engine.stats import Stats, summarise
from feedline.engine.trace import Trace
from feedline.errors import UsageError
from feedline.pipeline.arguments import whole_number
from feedline.pipeline.bookmarks import BEGINNING, Bookmark
from feedline.pipeline.compiler import Cache, Plan
from feedline.pipeline.shortages import explain
from feedline.pipeline.tasks import Program, Task
from feedline.transport.interrupts import uninterrupted
from feedline.workers.crew import Crew, Snapshot
from feedline.workers.processes import ProcessCrew
from feedline.workers.threads import ThreadCrew


@runtime_checkable
class CrewMaker(Protocol):
    def crew(self) -> Crew: ...


Workers = int | Literal["auto"] | CrewMaker

_CLOSED = "this loader is closed: make a new one"


class Prepared(NamedTuple):
    """A plan and the snapshot of it, good for any number of passes until the next is prepared."""

    plan: Plan
    snapshot: Snapshot
    host: Host


class _State:
    """What must be shut down, apart from the engine itself so that dropping the engine can do it."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.host: Host | None = None
        self.tables: dict[Cache, object] = {}
        self.passes: weakref.WeakSet[Pass] = weakref.WeakSet()

    def revoke_all(self, reason: str, but: Pass | None = None) -> None:
        for old in list(self.passes):
            if old is not but and (host := self.host) is not None:
                host.revoke(old, UsageError(reason))
                self.passes.discard(old)

    def close(self, for_good: bool) -> None:
        """If Ctrl-C breaks it off, another call finishes the work."""
        if (host := self.host) is not None and self.process == os.getpid():
            self.revoke_all(_CLOSED)
            host.close(for_good)
            self.host = None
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
    def __init__(
        self, workers: Workers = "auto", timeout: float | None = 300, prefetch_bytes: int | None = None
    ) -> None:
        if workers != "auto" and not isinstance(workers, CrewMaker):
            if isinstance(workers, str):
                raise ValueError(f'workers must be a number, "auto" or fl.Threads(n), not {workers!r}')
            workers = whole_number("workers", workers)
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise ValueError(f"timeout must be a positive number of seconds, or None for no limit, not {timeout!r}")
        if prefetch_bytes is not None:
            prefetch_bytes = max(1, whole_number("prefetch_bytes", prefetch_bytes))
        self._workers, self._budget = workers, prefetch_bytes
        self._timeout = math.inf if timeout is None else float(timeout)
        self.max_errors = 0  # of the passes that fill caches
        self.ledger = Ledger()
        self._state = _State()
        _states.add(self._state)
        self._finalizer = weakref.finalize(self, self._state.close, False)
        weakref.finalize(self, self._state.close, False)  # Ctrl-C during a collection lands in the first, and ends it

    def _host_for(self, plan: Plan) -> Host:
        workers: Any = self._workers
        if workers == "auto" and plan.program.runs_user_code:
            return Driver(ProcessCrew(cpu_share()), self._timeout, self.ledger, tuned=True)
        if workers == "auto":
            # Gathering arrays is bound by memory, which a few threads can keep busy.
            crew: Crew = ThreadCrew(min(cpu_share(), 4))
        elif isinstance(workers, CrewMaker):
            crew = workers.crew()
        elif workers:
            crew = ProcessCrew(workers)
        else:
            return Inline(self._timeout, self.ledger)
        return Driver(crew, self._timeout, self.ledger)

    def check_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError(_CLOSED)

    def is_current(self, prepared: Prepared) -> bool:
        """False in a fork of the process that prepared it."""
        return prepared.host is self._state.host

    def prepare(self, plan: Plan) -> Prepared:
        """End all passes, fill the caches that are missing, and take a snapshot of the user's objects."""
        self.check_open()
        try:
            return self._prepare(plan)
        except Exception as error:
            explain(error)
            raise

    def _prepare(self, plan: Plan) -> Prepared:
        began = time.monotonic()
        if (host := self._state.host) is None:
            with uninterrupted():
                host = self._state.host = self._host_for(plan)
        if plan.caches and plan.with_tables is not None:
            from feedline.caching.filling import tables_for  # few need it, and importing feedline must be quick

            tables = tables_for(plan, self._elements)
            self._state.tables.update(tables)
            plan, began = plan.with_tables(tables), time.monotonic()
        self.end_passes()
        prepared = Prepared(plan, host.snapshot(plan.program), host)
        self.ledger.prepared_since(began)
        return prepared

    def inline_call(self) -> tuple[Program, Task, int, int] | None:
        """The task that `workers=0` is running now, with its mark and origin. For another thread."""
        return host.call() if isinstance(host := self._state.host, Inline) else None

    def stats(self) -> Stats:
        host = self._state.host
        ready = sum(each.ready_bytes for each in list(self._state.passes) if not each.revoked)
        return summarise(self.ledger, host.memory() if host else None, ready)

    def trace(self, path: str | os.PathLike[str]) -> None:
        """From now on, write a timeline to this file."""
        self.ledger.trace = Trace(path)

    def _elements(self, plan: Plan) -> Iterator[Any]:
        """For a cache: the same whatever the loader's seed, with each skipped sample left in its place."""
        prepared = self.prepare(plan)
        keeper = Keeper(prepared.host, self.begin(prepared, 0, 0), self.max_errors)
        self.ledger.discount_pass()
        yield from keeper

    def end_passes(self, but: Pass | None = None) -> None:
        self._state.revoke_all(
            "a newer pass over this loader has begun. To read two passes at once, use two loaders.", but
        )

    def begin(
        self, prepared: Prepared, key: int, epoch: int, visit: Iterable[int] | None = None, after: Pass | None = None,
        start: Bookmark = BEGINNING, exact: bool = False,
    ) -> Pass:  # fmt: skip
        """Start a pass, at once or when `after` has no more work to give out. `exact`: `start` is known to exist."""
        new = Pass(prepared.host, prepared.plan, prepared.snapshot, key, epoch, self._budget, visit, start)
        new.after, new.exact = after, exact
        self._state.passes.add(new)
        prepared.host.begin(new)
        if not self._finalizer.alive:  # also if another thread has just closed it
            prepared.host.revoke(new, UsageError(_CLOSED))
            self._state.close(True)
        return new

    def close(self) -> None:
        self._finalizer.detach()
        self._state.close(True)
        if self.ledger.trace is not None:
            self.ledger.trace.close()
