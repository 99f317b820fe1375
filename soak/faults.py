"""Kills, stops and interrupts at random moments. Only this process and its descendants are ever signalled."""

import contextlib
import ctypes
import math
import os
import random
import signal
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import psutil

import feedline as fl
from soak.stages import STARTED

_PACKAGE = os.path.dirname(fl.__file__)
_SET_CHILD_SUBREAPER = 36
_MOST_LETHAL = 3  # between two batches: faults that came faster than workers start would let nothing through


class Blow(NamedTuple):
    pid: int
    kind: str


class Saboteur:
    """A thread that signals the workers and their supervisors, for the length of a `with` block.

    A supervisor is the spawner or a fork server: a child of the process that reads, which is `reader` or this one.
    """

    def __init__(self, rng: random.Random, tally: Counter[str], leaves_stopped: bool, reader: int = 0) -> None:
        self._reader = reader or os.getpid()
        self._longest_lag = 0.0  # the seconds for which the machine has kept this thread waiting
        self.blows: list[Blow] = []  # all that may cost a process its life
        self.seen: set[psutil.Process] = set()
        self._rng, self._tally, self._leaves_stopped = rng, tally, leaves_stopped
        self._interval = rng.choice([0.002, 0.005, 0.015, 0.05])
        self._stopped: dict[psutil.Process, float] = {}  # and until when
        self._allowed = _MOST_LETHAL
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="saboteur")

    def __enter__(self) -> "Saboteur":
        self._thread.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._done.set()
        self._thread.join()

    def slow_down(self) -> None:
        """The tuner adds no workers while they keep dying."""
        self._interval = 0.25

    def is_machine_busy(self, seconds: float) -> bool:
        """Whether a short call might have taken this long."""
        return self._longest_lag > seconds / 6 or os.getloadavg()[0] > 3 * len(os.sched_getaffinity(0))

    def note_progress(self) -> None:
        self._allowed = _MOST_LETHAL

    def _run(self) -> None:
        while self._pause(self._rng.expovariate(1 / self._interval)):
            self._continue(time.monotonic())
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                if self._allowed and (victim := self._choose()) is not None:
                    self._strike(victim)
        self._continue(time.monotonic() + 1)

    def _pause(self, seconds: float) -> bool:
        """Says whether to go on."""
        due = time.monotonic() + seconds
        is_done = self._done.wait(seconds)
        self._longest_lag = max(self._longest_lag, time.monotonic() - due)
        return not is_done

    def _continue(self, now: float) -> None:
        for process in [process for process, until in self._stopped.items() if until <= now]:
            del self._stopped[process]
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def _choose(self) -> psutil.Process | None:
        supervisors = _children(self._reader)
        if not (family := supervisors + [worker for each in supervisors for worker in _children(each)]):
            return None
        # The youngest is often still starting.
        victim = psutil.Process(max(family) if self._rng.random() < 0.3 else self._rng.choice(family))
        if victim.ppid() not in (self._reader, *supervisors) or victim.status() == psutil.STATUS_ZOMBIE:
            return None
        self.seen.add(victim)  # psutil won't signal another process that comes to have its id
        return victim

    def _strike(self, victim: psutil.Process) -> None:
        rng = self._rng
        is_supervisor, roll = victim.ppid() == self._reader, rng.random()
        if self._stopped.get(victim) == math.inf:  # which is for the loader to deal with
            return
        if roll < 0.35:
            if victim not in self._stopped:
                self._stop(victim, rng.uniform(0, 0.02), "stopped and continued")
        elif is_supervisor:
            if roll > 0.993:  # rare, as a new spawner has to import NumPy
                self._kill(victim, "supervisor killed")
        elif self._leaves_stopped and roll > 0.8 and victim.name() == STARTED:  # or it would have two minutes to start
            self._leaves_stopped = rng.random() < 0.5
            self.blows.append(Blow(victim.pid, "left stopped"))
            self._stop(victim, math.inf, "left stopped")
        else:
            self._kill(victim, "worker killed")

    def _stop(self, victim: psutil.Process, seconds: float, kind: str) -> None:
        victim.suspend()
        self._stopped[victim] = time.monotonic() + seconds
        self._tally[kind] += 1

    def _kill(self, victim: psutil.Process, kind: str) -> None:
        self.blows.append(Blow(victim.pid, kind))  # first, as the consumer may hear of the death at once
        victim.kill()
        self._allowed = max(0, self._allowed - 1)
        self._tally[kind] += 1


def adopt_orphans() -> None:
    """What a descendant leaves running stays a descendant of this process."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def _children(pid: int) -> list[int]:
    """psutil would read about every process of the machine, which takes longer than many a pass."""
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def interrupted_next(batches: Iterator[Any], seconds: float) -> Any:
    """`next`, with a Ctrl-C after this long. The kernel's timer can strike anywhere, which a thread can't."""
    signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return next(batches)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Only inside feedline: once `next` has returned, losing the batch would be the caller's doing.

    Not inside an import, where Python itself may turn it into another error, or be left with half a module.
    """
    if frame is None or any("importlib" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
        return
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    while frame is not None and frame.f_code is not interrupted_next.__code__:
        frame = frame.f_back
    if frame is not None:
        signal.raise_signal(signal.SIGINT)
