"""Shares the locks, events, conditions and queues of `multiprocessing` with clean workers.

Those of the fork context have no name by which another process could open them. So the real object stays where it is.
A worker gets a stand-in, and each call on that is made by a thread of the lender (`lending.py`), through a `Served`.
"""

import collections
import contextlib
import pickle
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from feedline.snapshot.lending import Borrower, Loan

_SLICE = 0.1  # seconds of waiting between two looks at whether the worker is still there
_PROMPT = 0.25  # seconds for which a `put` waits to see its item in the pipe

_served_queues: weakref.WeakSet["ServedQueue"] = weakref.WeakSet()


def _wait(borrower: Borrower, attempt: Callable[[float], bool], timeout: float | None) -> bool:
    """Call `attempt(seconds)` until it succeeds, the time is up, or the worker has gone."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not attempt(min(_SLICE, max(0, deadline - time.monotonic()))):
        if time.monotonic() >= deadline or borrower.is_gone():
            return False
    return True


def _timeout(block: bool, timeout: float | None) -> float | None:
    return timeout if block else 0


class Served:
    """Takes the workers' calls for one object."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def forward(self, borrower: Borrower, method: str, *arguments: object) -> Any:
        """Call a method that doesn't wait."""
        return getattr(self.real, method)(*arguments)


class StandIn:
    """Is in a worker what the real object is in the user's process."""

    def __init__(self, loan: Loan) -> None:
        self.loan = loan


class ServedLock(Served):
    """A lock or a semaphore. It notes who holds it, so that what a dead worker held is given back."""

    def __init__(self, real: Any, is_semaphore: bool = False) -> None:
        super().__init__(real)
        self._is_semaphore = is_semaphore
        self._holders: list[Borrower] = []
        self._books = threading.Lock()

    def acquire(self, borrower: Borrower, timeout: float | None, in_with: bool) -> bool:
        """Wait in slices, so that the wait ends if the worker does."""
        if not _wait(borrower, lambda seconds: self.real.acquire(True, seconds), timeout):
            return False
        # Outside of `with`, a semaphore may count things that are used up, which nobody is to give back.
        if in_with or not self._is_semaphore:
            with self._books:
                self._holders.append(borrower)
                borrower.debts.add(self._give_back)
        return True

    def release(self, borrower: Borrower) -> None:
        with self._books:
            self.real.release()
            if borrower in self._holders:
                self._holders.remove(borrower)
            elif self._holders and not self._is_semaphore:  # one thread may release what another has acquired
                self._holders.pop()

    def _give_back(self, borrower: Borrower) -> None:
        # The user's process may have released it, or have shut down its manager.
        with contextlib.suppress(ValueError, RuntimeError, OSError, EOFError):
            while borrower in self._holders:
                self.release(borrower)


class Lock(StandIn):
    """Stands in for a `Lock`, an `RLock` or a semaphore."""

    def acquire(self, block: bool = True, timeout: float | None = None, *, blocking: bool = True) -> bool:
        """`blocking` is what a manager's locks call `block`."""
        return bool(self.loan.call("acquire", _timeout(block and blocking, timeout), False))

    def release(self) -> None:
        self.loan.call("release")

    def locked(self) -> bool:
        return bool(self.loan.call("forward", "locked"))

    def get_value(self) -> int:
        return int(self.loan.call("forward", "get_value"))

    def __enter__(self) -> bool:
        return bool(self.loan.call("acquire", None, True))

    def __exit__(self, *details: object) -> None:
        self.release()


class ServedCondition(ServedLock):
    """A condition. The thread that serves the worker holds its lock, and so can wait on it."""

    def wait(self, borrower: Borrower, timeout: float | None) -> bool:
        """In one piece, as a notification between two slices would be lost."""
        notified = bool(self.real.wait(timeout))
        if notified and borrower.is_gone():
            self.real.notify()  # it was meant for somebody who is alive
        return notified


class Condition(Lock):
    """Stands in for a `Condition`."""

    def wait(self, timeout: float | None = None) -> bool:
        return bool(self.loan.call("wait", timeout))

    def wait_for(self, predicate: Callable[[], Any], timeout: float | None = None) -> Any:
        return threading.Condition.wait_for(self, predicate, timeout)  # type: ignore[arg-type]

    def notify(self, n: int = 1) -> None:
        self.loan.call("forward", "notify", n)

    def notify_all(self) -> None:
        self.loan.call("forward", "notify_all")


class ServedEvent(Served):
    """An event, of which only `wait` needs care."""

    def wait(self, borrower: Borrower, timeout: float | None) -> bool:
        return _wait(borrower, self.real.wait, timeout)


class Event(StandIn):
    """Stands in for an `Event`."""

    def is_set(self) -> bool:
        return bool(self.loan.call("forward", "is_set"))

    def set(self) -> None:
        self.loan.call("forward", "set")

    def clear(self) -> None:
        self.loan.call("forward", "clear")

    def wait(self, timeout: float | None = None) -> bool:
        return bool(self.loan.call("wait", timeout))


class ServedQueue(Served):
    """A `Queue`, `JoinableQueue` or `SimpleQueue`, whose items pass through here as pickles.

    What a worker puts waits here until the pipe has room, so it outlives the worker. The queue's own `put` won't do:
    it makes this process wait at its exit for somebody to read those items.
    """

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self._room = getattr(real, "_sem", None)  # a SimpleQueue has no bound
        self._unwritten: collections.deque[bytes] = collections.deque()
        self._changed = threading.Condition()
        _served_queues.add(self)

    def put(self, borrower: Borrower, item: bytes, timeout: float | None) -> None:
        """Take a place in the queue as its own `put` does, and have a thread write the item to the pipe."""
        room = self._room
        if room is not None and not _wait(borrower, lambda seconds: room.acquire(True, seconds), timeout):
            raise queue.Full
        if hasattr(self.real, "_unfinished_tasks"):
            with self.real._cond:
                self.real._unfinished_tasks.release()
        with self._changed:
            self._unwritten.append(item)
            if len(self._unwritten) == 1:
                threading.Thread(target=self._write, name="feedline-queue", daemon=True).start()
                self.wait_until_written(_PROMPT)  # so that `empty()` after the pass tells the truth

    def _write(self) -> None:
        more = True
        while more:
            with contextlib.suppress(OSError), self.real._wlock or contextlib.nullcontext():  # it may have been closed
                self.real._writer.send_bytes(self._unwritten[0])
            with self._changed:
                self._unwritten.popleft()
                more = bool(self._unwritten)
                self._changed.notify_all()

    def wait_until_written(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._unwritten, seconds)

    def get(self, borrower: Borrower, timeout: float | None) -> bytes:
        """Read an item's pickle. The readers' lock is taken only when one is there, so a long wait holds up nobody."""
        found: list[bytes] = []

        def attempt(seconds: float) -> bool:
            if self.real._reader.poll(seconds) and not borrower.is_gone() and self.real._rlock.acquire(True, _SLICE):
                try:
                    if self.real._reader.poll():
                        found.append(self.real._reader.recv_bytes())
                finally:
                    self.real._rlock.release()
            return bool(found)

        if not _wait(borrower, attempt, timeout):
            raise queue.Empty
        if self._room is not None:
            self._room.release()
        return found[0]


class Queue(StandIn):
    """Stands in for a `Queue`, a `JoinableQueue` or a `SimpleQueue`."""

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        # Not by multiprocessing's pickler, which leaves a tensor's memory with its sender, who may end first.
        self.loan.call("put", pickle.dumps(obj), _timeout(block, timeout))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return pickle.loads(self.loan.call("get", _timeout(block, timeout)))

    def put_nowait(self, obj: object) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        return int(self.loan.call("forward", "qsize"))

    def empty(self) -> bool:
        return bool(self.loan.call("forward", "empty"))

    def full(self) -> bool:
        return bool(self.loan.call("forward", "full"))

    def task_done(self) -> None:
        self.loan.call("forward", "task_done")

    def join(self) -> None:
        self.loan.call("forward", "join")

    def close(self) -> None:
        """This process holds no end of the pipe."""

    def join_thread(self) -> None:
        """Each item has left this process when `put` returns."""

    def cancel_join_thread(self) -> None:
        """There is no thread to wait for."""


def wait_for_queues(seconds: float) -> bool:
    """Whether all that workers have put is in the queues' pipes, where it no longer needs this process."""
    deadline = time.monotonic() + seconds
    return all(served.wait_until_written(deadline - time.monotonic()) for served in list(_served_queues))
