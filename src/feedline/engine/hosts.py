"""What the inline and the parallel way of running a pass have in common."""

import abc
import time
from typing import Any

from feedline.engine.lines import Pace, PassJob
from feedline.engine.metrics import Metrics
from feedline.engine.passes import Pass
from feedline.engine.scheduler import Job
from feedline.engine.tuner import PREFETCH
from feedline.ipc.buffers import LocalBuffers
from feedline.tasks.program import Program
from feedline.workers.pool import Snapshot


class Host(abc.ABC):
    def __init__(self, workers: int, timeout: float, metrics: Metrics) -> None:
        self.workers = self.readers = workers  # 0 runs nothing ahead
        self.timeout, self.metrics, self.prefetch_bytes = timeout, metrics, PREFETCH
        self.held_back = False  # `prefetch_bytes` has been what bounds a pass
        self.buffers = LocalBuffers()
        self.paces: dict[Any, Pace] = {}
        self._waiting: tuple[float, float | None] = (0, None)  # the total so far, and when this wait began

    def waited(self) -> float:
        """For how many seconds in all the consumer has waited."""
        total, since = self._waiting
        return total if since is None else total + time.monotonic() - since

    def wait(self, current: Pass) -> None:
        """Return when the pass has something ready or is revoked."""
        began = time.monotonic()
        self._waiting = self._waiting[0], began
        try:
            while not current.ready and current.revoked is None:
                self.advance(current)
        finally:
            self._waiting = self.waited(), None
            self.metrics.waited_since(began)

    @property
    def is_spent(self) -> bool:
        """Whether another snapshot takes another host."""
        return False

    def memory(self) -> int | None:
        """The bytes that the workers hold, if known."""
        return None

    @abc.abstractmethod
    def advance(self, current: Pass) -> None:
        """Work, or wait for work, for a little while."""

    @abc.abstractmethod
    def snapshot(self, program: Program) -> Snapshot: ...

    @abc.abstractmethod
    def begin(self, new: Pass) -> None: ...

    @abc.abstractmethod
    def revoke(self, old: Pass, reason: BaseException) -> None:
        """Stop a pass. Safe on any thread, and in a finalizer."""

    @abc.abstractmethod
    def nudge(self) -> None:
        """Something that a pass was waiting for has come from the consumer's side."""

    @abc.abstractmethod
    def submit(self, job: PassJob) -> None: ...

    @abc.abstractmethod
    def cancel(self, jobs: list[Job]) -> None: ...

    @abc.abstractmethod
    def close(self, for_good: bool, notice: float | None = None) -> None:
        """`notice` is how many seconds workers get to finish their call, if not the usual."""
