"""Decides who runs when, and collects the figures."""

import contextlib
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.harness import Contender, Probe, Setting, Workload
from benchmarks.support.process import SubjectError, SubjectProcess


@dataclass(frozen=True)
class Schedule:
    rounds: int
    seconds: float
    timeout: float


@dataclass
class Result:
    """One figure a round: samples a second for one setting of a contender, or a probe's own unit."""

    name: str
    role: str = "feedline"
    setting: Setting = field(default_factory=dict)
    rounds: list[float] = field(default_factory=list)
    first_batch_seconds: float | None = None
    megabytes: float | None = None
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


@contextlib.contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except SubjectError as error:
        result.failure = str(error)
        print(f"{result.name} {result.setting} failed: {error}", *error.__notes__, sep="\n", file=sys.stderr)


def race(suite: str, workload: Workload, contenders: Sequence[Contender], schedule: Schedule) -> list[Result]:
    """Gives each setting a process, and lets them take turns so that a slow spell of the machine hits all alike."""
    results = [Result(each.name, each.role, setting) for each in contenders for setting in each.best]
    with contextlib.ExitStack() as stack:
        processes = []
        for result in results:
            process = stack.enter_context(contextlib.closing(SubjectProcess(schedule.timeout)))
            processes.append(process)
            with _recording_failure(result):
                process.ask("prepare", suite, workload.name, result.name)
                result.first_batch_seconds = process.ask("start", result.setting)
        for _ in range(schedule.rounds):
            for result, process in zip(results, processes):
                if not result.failure:
                    with _recording_failure(result):
                        result.rounds.append(process.ask("turn", schedule.seconds))
                        result.megabytes = None if workload.settling else process.ask("megabytes")
    return results


def search(suite: str, workload: Workload, contenders: Sequence[Contender], schedule: Schedule) -> list[Result]:
    """Tries every setting. Those of one contender share a process, until one fails, to spare its imports."""
    results = []
    for contender in contenders:
        untried = [Result(contender.name, contender.role, setting) for setting in contender.search or contender.best]
        results += untried
        while untried:
            with contextlib.closing(SubjectProcess(schedule.timeout)) as process, _recording_failure(untried[0]):
                process.ask("prepare", suite, workload.name, contender.name)
                _try_until_one_fails(process, untried, schedule)
            untried = [result for result in untried if not result.rounds and not result.failure]
    return results


def _try_until_one_fails(process: SubjectProcess, results: Sequence[Result], schedule: Schedule) -> None:
    for result in results:
        with _recording_failure(result):
            result.first_batch_seconds = process.ask("start", result.setting)
            result.rounds = [process.ask("turn", schedule.seconds) for _ in range(schedule.rounds)]
        if result.failure:
            return


def measure(suite: str, probe: Probe, schedule: Schedule) -> Result:
    result = Result(probe.name)
    with _recording_failure(result):
        for _ in range(schedule.rounds):
            with contextlib.closing(SubjectProcess(schedule.timeout)) as process:
                result.rounds.append(process.ask("probe", suite, probe.name))
    return result
