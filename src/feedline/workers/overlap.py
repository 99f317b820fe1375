"""Runs the calls of `map(fn, concurrency=N)`: plain ones on threads, and `async def` ones on an event loop.

Each such stage has a pool of N threads or coroutines in each worker. The task's own thread submits calls ahead, and
takes their results in order, making a mark before each as for any call. So errors and stalls are put down to the call
that is being waited for. That call's stack is not the worker's, so the waiting thread copies it to the progress page.
"""

import abc
import asyncio
import contextlib
import functools
import inspect
import os
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from feedline.ipc.interrupts import uninterrupted
from feedline.randomness import seeding
from feedline.tasks.context import Call
from feedline.tasks.overlapping import OverlappedMap
from feedline.tasks.stages import Function, is_async
from feedline.tasks.timeout import TIMEOUT
from feedline.workers import progress_page, stacks

_GLANCE = 0.1  # seconds between notes of where a slow call is


class _Call:
    """One call, and its outcome. `done` is held until it has one."""

    __slots__ = ("awaited", "done", "error", "seconds", "task", "thread", "value", "wanted")

    def __init__(self, value: Any) -> None:
        self.value, self.wanted = value, True  # the argument, and then the result
        self.error: BaseException | None = None
        self.thread: int | None = None
        self.awaited: Any = None
        self.seconds = 0.0
        self.task: Any = None  # whose draws it shares, if it runs alone
        self.done = threading.Lock()
        self.done.acquire()

    def result(self, note: Callable[[str], None], took: Callable[[float], Any]) -> Any:
        """Wait for it. `note` is told its stack meanwhile, and `took` how long it ran."""
        if not self.done.acquire(timeout=_GLANCE):
            try:
                note(self._stack())
                while not self.done.acquire(timeout=_GLANCE):
                    note(self._stack())
            finally:
                note("")
        took(self.seconds)
        value, error, self.value, self.error = self.value, self.error, None, None
        if error is not None:
            raise error
        return value

    def _stack(self) -> str:
        if self.awaited is None or getattr(self.awaited, "cr_running", False):
            return stacks.of_thread(self.thread)
        return "".join(traceback.StackSummary.extract(_frames(self.awaited)).format()).rstrip()

    async def settle(self, make: Callable[[Any], Awaitable[Any]]) -> None:
        began = time.perf_counter()
        seeding.current.task = self.task
        try:
            self.thread, self.awaited = threading.get_ident(), make(self.value)
            self.value = await self.awaited
        except BaseException as error:
            self.error = error
        self.awaited, self.seconds = None, self.seconds + time.perf_counter() - began
        self.done.release()


def _frames(coroutine: Any) -> Iterator[tuple[Any, int]]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loops_lock = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, because what `per_worker` makes, such as a session, belongs to its loop."""
    with _loops_lock:
        if os.getpid() not in _loops:
            with uninterrupted():
                loop = _loops[os.getpid()] = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="feedline-async", daemon=True).start()
        return _loops[os.getpid()]


class _Pool(abc.ABC):
    def __init__(self, function: Function, size: int) -> None:
        self._function, self._size = function, size

    @abc.abstractmethod
    def submit(self, calls: Sequence[_Call]) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class _Threads(_Pool):
    """Not the standard pool, whose threads the interpreter waits for at exit, even if they are stuck."""

    def __init__(self, function: Function, size: int) -> None:
        super().__init__(function, size)
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._threads = 0

    def submit(self, calls: Sequence[_Call]) -> None:
        for call in calls:
            self._calls.put(call)
            if self._threads < self._size:
                with uninterrupted():
                    threading.Thread(
                        target=self._serve, args=(TIMEOUT.get(),), name="feedline-call", daemon=True
                    ).start()
                    self._threads += 1

    def _serve(self, timeout: float) -> None:
        TIMEOUT.set(timeout)
        for call in iter(self._calls.get, None):
            if call is not None and call.wanted:
                self._run(call)
            del call

    def _run(self, call: _Call) -> None:
        call.thread, seeding.current.task, began = threading.get_ident(), call.task, time.perf_counter()
        try:
            call.value = self._function(call.value)
        except BaseException as error:
            call.error = error
        call.seconds = time.perf_counter() - began
        if inspect.iscoroutine(call.value):  # as a lambda around an `async def` returns
            asyncio.run_coroutine_threadsafe(call.settle(lambda coroutine: coroutine), _loop()).result()
        else:
            call.done.release()

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)


class _Coroutines(_Pool):
    """Up to `size` tasks on the event loop, each of which takes calls until none is left."""

    def __init__(self, function: Function, size: int) -> None:
        super().__init__(function, size)
        self._calls: deque[_Call] = deque()
        self._servers: set[asyncio.Task[Any] | None] = set()

    def submit(self, calls: Sequence[_Call]) -> None:
        self._calls += calls
        _loop().call_soon_threadsafe(self._staff)

    def _staff(self) -> None:
        for _ in range(min(len(self._calls), self._size - len(self._servers))):
            self._servers.add(asyncio.create_task(self._serve()))

    async def _serve(self) -> None:
        while self._calls:
            if (call := self._calls.popleft()).wanted:
                await call.settle(self._function)
        self._servers.remove(asyncio.current_task())

    def close(self) -> None:
        _loop().call_soon_threadsafe(lambda: [server.cancel() for server in self._servers if server])


class Overlap:
    """The pools of one program in one worker."""

    def __init__(self) -> None:
        self._pools: dict[OverlappedMap, _Pool] = {}

    @contextlib.contextmanager
    def task(self, serial: bool, progress: Any) -> Iterator[Callable[..., list[Call]]]:
        """Gives a task the means to begin calls. Those that have not begun when it ends never will."""
        submitted: list[_Call] = []
        note = functools.partial(progress_page.leave_note, getattr(progress, "words", progress))
        reports = note, getattr(progress, "took", float)

        def begin(stage: OverlappedMap, values: Sequence[Any]) -> list[Call]:
            if stage not in self._pools:
                kind = _Coroutines if is_async(stage.function) else _Threads
                self._pools[stage] = kind(stage.function, stage.concurrency)
            calls = list(map(_Call, values))
            submitted.extend(calls)
            if serial or stage.concurrency == 1:
                return [functools.partial(_alone, self._pools[stage], call, *reports) for call in calls]
            self._pools[stage].submit(calls)
            return [functools.partial(call.result, *reports) for call in calls]

        try:
            yield begin
        finally:
            for call in submitted:
                call.wanted = False

    def close(self) -> None:
        while self._pools:
            with uninterrupted():
                self._pools.popitem()[1].close()


def _alone(pool: _Pool, call: _Call, *reports: Any) -> Any:
    """Begins the call only when its result is wanted, so that no other runs beside it."""
    call.task = getattr(seeding.current, "task", None)
    pool.submit([call])
    return call.result(*reports)
