"""Decides who runs when, and collects the figures."""

import contextlib
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.harness import CORES, Setting, Workload
from benchmarks.support.process import SubjectError, SubjectProcess, wait_until_quiet

# A peer that is this far behind another peer after its first turn can't be the best, and gets no more turns.
HOPELESS = 0.5


@dataclass(frozen=True)
class Schedule:
    rounds: int
    seconds: float
    timeout: float
    search: bool
    """Whether to try all of each contender's settings."""


class Start(NamedTuple):
    """The first epoch of a new loader, timed from before it is built."""

    first_batch_seconds: float
    rate: float


class Turn(NamedTuple):
    rate: float
    """Samples a second."""
    trainer_microseconds: float
    """CPU time for each sample in the trainer's process, all its threads included."""
    waiting: float
    """The share of the time that was not spent in the model's steps."""


@dataclass
class Result:
    """What was measured of one setting of a contender."""

    name: str
    role: str
    setting: Setting
    turns: list[Turn] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    megabytes: float = 0
    failure: str | None = None

    @property
    def median(self) -> Turn:
        return Turn(*map(statistics.median, zip(*self.turns)))

    @property
    def start(self) -> Start:
        return Start(*map(statistics.median, zip(*self.starts)))


@contextlib.contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except SubjectError as error:
        result.failure = str(error)
        print(f"{result.name} {result.setting} failed: {error}", *error.__notes__, sep="\n", file=sys.stderr)


def _start(process: SubjectProcess, result: Result) -> None:
    with _recording_failure(result):
        process.ask("close")
        wait_until_quiet()
        result.starts.append(Start(*process.ask("start", result.setting)))


def _take_turn(process: SubjectProcess, result: Result, seconds: float) -> None:
    wait_until_quiet()
    with _recording_failure(result):
        result.turns.append(Turn(*process.ask("turn", seconds)))
        result.megabytes = process.ask("megabytes")


def _check(process: SubjectProcess, result: Result) -> None:
    if not result.failure:
        with _recording_failure(result):
            process.ask("check")


def _deserves_a_turn(result: Result, results: Sequence[Result]) -> bool:
    if result.failure:
        return False
    if result.role == "feedline" or not result.turns:
        return True
    best = max(each.median.rate for each in results if each.role == result.role and each.turns)
    return result.median.rate >= HOPELESS * best


def race(suite: str, workload: Workload, schedule: Schedule) -> list[Result]:
    """Gives each setting a process, and lets them take turns so that a slow spell of the machine hits all alike."""
    results = [
        Result(each.name, each.role, setting)
        for each in workload.contenders
        for setting in (each.search if schedule.search and each.search else each.best)
    ]

    def prepare(process: SubjectProcess, result: Result) -> None:
        with _recording_failure(result):
            process.ask("prepare", suite, workload.name, result.name)

    def start_all() -> None:
        for process, result in zip(processes, results):
            if not result.failure:
                _start(process, result)

    with ThreadPoolExecutor(CORES) as threads, contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contextlib.closing(SubjectProcess(schedule.timeout))) for _ in results]
        # The first writes the data that they share. The others only import, which needs no quiet.
        prepare(processes[0], results[0])
        list(threads.map(prepare, processes[1:], results[1:]))
        start_all()
        for _ in range(schedule.rounds):
            for process, result in zip(processes, results):
                if _deserves_a_turn(result, results):
                    _take_turn(process, result, schedule.seconds)
        if workload.first_epoch_counts:
            for _ in range(schedule.rounds - 1):
                start_all()
        list(threads.map(_check, processes, results))
        list(threads.map(SubjectProcess.close, processes[1:]))
    return results
