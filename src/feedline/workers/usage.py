"""What each task used: its time always, and the time of each call as often as that stays too cheap to notice.

Nodes write a mark before each call of the user's code (`tasks/context.py`). To time the calls, a task is given a
`_Stopwatch` in place of its progress, which notes the clock at each mark. Afterwards the marks are turned into stages
and samples. That costs more than a short call does, so each fragment earns *credit*, a small share of the time that
its tasks take, and a task's calls are timed only while there is some. `engine/slow_calls.py` finds the slow samples
that this misses.
"""

import heapq
import os
import time
from collections import deque
from collections.abc import Callable, MutableSequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from feedline import linux
from feedline.data.failures import NOTHING, brief
from feedline.tasks.context import MARK, ORIGIN, Name, TaskContext, Watcher
from feedline.tasks.task import Read, Task

T = TypeVar("T")
StageSeconds = tuple[tuple[str, float], ...]
SlowestCalls = tuple[tuple[float, str, Name], ...]  # seconds, stage, sample

SLOWEST = 10  # calls that are remembered

_SHARE = 0.003  # of the work's time may go on timing calls
_ADVANCE = 0.003  # seconds, so that a short run is timed in full
_TASK_COST, _CALL_COST = 80e-6, 0.8e-6  # seconds that timing takes


class Usage(NamedTuple):
    """Plain values only, so that it fits into a message's tag."""

    seconds: float = 0
    began: float = 0  # by the wall clock, which machines share
    cpu: float = 0  # of the whole process, and the programs that it ran
    queued: float = 0  # ready to run, with no CPU to run on
    sending: float = 0  # the result before this one
    stages: StageSeconds = ()  # empty unless its calls were timed
    slowest: SlowestCalls = ()

    @property
    def own_seconds(self) -> float:
        """How long it would have taken with a CPU to itself."""
        return max(0, self.seconds - self.queued)


class _Stopwatch(Watcher):
    """Passes each mark on to the real progress, `words`, and logs when it was made."""

    def __init__(self, words: MutableSequence[int]) -> None:
        self.words = words
        self.log: MutableSequence[int] = []  # a mark, an origin and a time, again and again
        self.overlapped: dict[int, float] = {}  # by mark, how long a call took that was only partly waited for

    def __getitem__(self, index: int) -> int:
        return self.words[index]

    def __setitem__(self, index: int, value: int) -> None:
        words = self.words
        words[index] = value
        if index == MARK:
            self.log += value, words[ORIGIN], time.perf_counter_ns()

    def took(self, seconds: float) -> None:
        """The call under way, which had begun earlier on another thread, took this long."""
        self.overlapped[self.words[MARK]] = seconds

    def lap(self, mark: int) -> None:
        self.log += mark, 0, time.perf_counter_ns()


class TaskTimer:
    """One for each worker. `whole_process` says that nothing else runs in this process."""

    def __init__(self, whole_process: bool = False) -> None:
        self._credit: dict[int, float] = {}  # by fragment
        self._slowest = [0.0] * SLOWEST  # a heap of the longest calls that this worker has told of
        self._queued = linux.queue_clock() if whole_process else None
        self._ended = self._sending = 0.0

    def measure(
        self, task: Task, progress: MutableSequence[int], execute: Callable[[MutableSequence[int]], T]
    ) -> tuple[T, Usage]:
        """The result of `execute(progress)`, and what it used."""
        fragment = -1 if isinstance(task, Read) else task.fragment
        credit = self._credit.get(fragment, _ADVANCE)
        watch = _Stopwatch(progress) if credit > 0 and fragment >= 0 else None
        cpu, queued = (_cpu_seconds(), self._queued()) if self._queued else (0, 0)
        now, began = time.time(), time.perf_counter()
        result = execute(cast("MutableSequence[int]", watch) or progress)
        seconds = time.perf_counter() - began
        if self._queued:
            cpu, queued = _cpu_seconds() - cpu, self._queued() - queued
        calls: tuple[StageSeconds, SlowestCalls] = (), ()
        if watch is not None and watch.log and watch.context is not None:
            credit -= _TASK_COST + _CALL_COST * len(watch.log) / 3
            watch.lap(0)
            calls = self._calls(np.array(watch.log).reshape(-1, 3), watch.context, watch.overlapped)
            watch.context = None  # a cycle would keep the task's buffers from being used again
            watch.log = deque(maxlen=0)  # a task that is paused goes on making its marks here
        self._credit[fragment] = credit + _SHARE * seconds if credit < _ADVANCE else credit
        self._ended = began + seconds
        return result, Usage._make((seconds, now, cpu, queued, self._sending, *calls))

    def sent(self) -> None:
        """The last result has left the worker."""
        self._sending = time.perf_counter() - self._ended

    def _calls(
        self, log: NDArray[np.int64], context: TaskContext, overlapped: dict[int, float]
    ) -> tuple[StageSeconds, SlowestCalls]:
        """`Usage.stages` and `Usage.slowest`, from a log with a row for each mark and one for the end."""
        marks, origins, seconds = log[:-1, 0], log[:-1, 1], np.diff(log[:, 2]) / 1e9
        seconds -= 0.9 * min(seconds.min(), _CALL_COST)  # the stopwatch's own part, which shows in very short calls
        spans = np.searchsorted([span.first for span in context.spans], marks, side="right") - 1
        stages: dict[str, float] = {}
        for span, total in zip(context.spans, np.bincount(np.maximum(spans, 0), seconds).tolist()):
            stages[span.stage] = stages.get(span.stage, 0) + total
        if overlapped:
            seconds = np.array([overlapped.get(*call) for call in zip(marks.tolist(), seconds.tolist())])
        slowest = []
        slow = np.flatnonzero(seconds > self._slowest[0])
        for call in slow[np.argsort(-seconds[slow])][: 4 * SLOWEST].tolist():
            stage, sample = context.locate(int(marks[call]), int(origins[call]))
            if seconds[call] > self._slowest[0] and (name := name_of(sample)) is not None:
                heapq.heapreplace(self._slowest, seconds[call])
                slowest.append((float(seconds[call]), stage, name))
        return tuple(stages.items()), tuple(slowest)


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def name_of(sample: Name) -> Name:
    """A sample's index or key as a plain value, or None for a batch and for work on no sample."""
    if sample is NOTHING or isinstance(sample, (list, np.ndarray)):
        return None
    is_pair = type(sample) is tuple and all(type(part) is int for part in sample)
    return sample if is_pair or type(sample) in (int, str) else brief(sample)
