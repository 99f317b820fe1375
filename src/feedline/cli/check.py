"""`feedline check`: one pass finds the bad samples, and a second tells whether the results repeat.

Both are passes of the target's own kind of loader, with a `looks.Inspector` as its observer. In the place of each batch
the loader then gives the batch's failures, and a look at each sample. Errors and NaNs are findings at once. The looks
go into a `Journal`, which finds the odd shapes and dtypes afterwards, and what differs in the second pass.
"""

import argparse
import contextlib
import sys
import tempfile
import warnings
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from feedline.cli import comparison, terminal
from feedline.cli.findings import Difference, Finding, Report, finding_of
from feedline.cli.journal import Entry, Journal
from feedline.cli.looks import Inspector, Look
from feedline.cli.targets import Target, is_in_process
from feedline.cli.watchdog import watching
from feedline.data.failures import Failure, brief
from feedline.engine import BrokenShard, Observed, Workers
from feedline.errors import ShippingError, StallError, WorkerCrashError

Loss = StallError | WorkerCrashError

_ENDLESS_LIMIT = 1000


def run(target: Target, options: argparse.Namespace) -> Report:
    report = Report(str(target))
    with contextlib.ExitStack() as resources:
        try:
            check = _Check(target, options, report, resources)
            if check.find() and not options.once:
                check.repeat()
        except KeyboardInterrupt:
            report.interrupted = True
    return report


class _Losses:
    """The workers that the engine has replaced, with a warning. Most are lost on the way to a sample's failure."""

    def __init__(self) -> None:
        self._open: list[Failure] = []
        warnings.filterwarnings("always", "feedline: ", RuntimeWarning)
        warnings.showwarning = self._hear  # type: ignore[assignment]

    def _hear(self, message: Warning | str, *details: Any) -> None:
        if isinstance(loss := getattr(message, "__cause__", None), Loss):
            self._open.append(_failure_of(loss))
        else:
            terminal.show_warning(message, *details)

    def explain(self, failure: Failure, overlaps: bool) -> None:
        """Where calls overlap or samples are read together, the first loss can't name the one at fault."""
        if isinstance(failure.error, Loss):
            for lost in list(self._open):  # the driver's thread may be adding to it
                suspects = [lost.sample, *(lost.sample if type(lost.sample) is list else ())]
                if overlaps or (lost.stage == failure.stage and brief(failure.sample) in map(brief, suspects)):
                    self._open.remove(lost)

    def unexplained(self) -> Iterator[Finding]:
        for finding in map(finding_of, self._open):
            cause = "a worker was lost, but a second try passed"
            yield finding._replace(stage="the pipeline", cause=cause, detail=finding.cause)


def _failure_of(error: Exception) -> Failure:
    stage, sample = (error.stage, error.sample) if isinstance(error, Loss) else (None, None)
    failure = Failure.of(error, stage or "the pipeline", sample)
    return replace(failure, traceback=terminal.traceback_of(error))


class _Check:
    """It begins the first pass when it is made, so that a target which can't run at all is no finding."""

    def __init__(
        self, target: Target, options: argparse.Namespace, report: Report, resources: contextlib.ExitStack
    ) -> None:
        self._target, self._report, self._resources = target, report, resources
        self._timeout = options.timeout or target.timeout
        self._inspector, self._losses = Inspector(target.gives_batches, options.allow_nan), _Losses()
        self._gaps: set[str] = set()  # why some of the data is unchecked
        try:
            self._begin(options.workers or target.processes)
        except ShippingError:
            if options.workers or not is_in_process(target.workers):
                raise
            terminal.say("feedline: it can't be sent to workers, so it runs here, where a crash or a stall ends it.")
            self._begin(target.workers)
        self._limit = options.limit or (_ENDLESS_LIMIT if self._facts.is_endless else sys.maxsize)
        if self._limit == sys.maxsize and self._facts.may_be_endless:
            terminal.say("feedline: reading to the end of the stream. If it has none, give --limit N or press Ctrl-C.")
        file = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._journal = Journal(file, is_stream=not self._facts.is_seekable)

    def _begin(self, workers: Workers) -> None:
        self._workers, self._loader = workers, self._target.loader(workers, self._timeout, observer=self._inspector)
        self._resources.callback(self._loader.close)
        self._facts = self._loader.facts()
        self._compare()
        self._first_pass = self._loader.first_epoch()

    def _compare(self) -> None:
        """What a worker lacks. The first pass reports whatever goes wrong here."""
        if (objects := self._target.what_travels()) is not None and self._facts.runs_user_code:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                self._report.mismatches = comparison.compare(objects, self._target.options.get("setup"), self._timeout)

    def _read(
        self, title: str, elements: Iterator[Observed[Look]]
    ) -> Generator[tuple[Entry, list[Failure]], None, None]:
        total, samples = self._facts.length if self._limit == sys.maxsize else None, 0
        look = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}" if total else "{desc}: {elapsed}{postfix}"
        with terminal.bar(title, total=total, bar_format=look) as bar:
            for observed in elements:
                entry = Entry.of(observed)
                yield entry, observed.failures
                samples += entry.samples
                if samples >= self._limit:
                    self._gaps.add(f"It stopped at the limit of {self._limit:,}. --limit N sets another.")
                    return
                bar.set_postfix_str(f"{samples:,} samples, {terminal.counted(self._report.count, 'problem')}", False)
                bar.update()

    def find(self) -> bool:
        """The first pass. Gives whether it came to its end, or to the limit."""
        report = self._report
        try:
            with watching(self._loader, self._workers, self._timeout):
                for entry, failures in self._read("checking", self._first_pass):
                    self._note(entry, failures)
        except Exception as error:
            report.add(finding_of(failure := _failure_of(error)))
            self._gaps.add(f"The pass can't go on after the failure of {failure.stage}.")
            return False
        finally:
            self._loader.engine.end_passes()
            report.notes = sorted(self._gaps)
            report.add(*self._journal.odd_ones())
        report.complete = not self._gaps
        if report.complete:
            report.add(*self._losses.unexplained())
        if not report.samples:
            report.add(Finding("error", "the pipeline", "the pipeline gives no samples", None))
        return True

    def _note(self, entry: Entry, failures: list[Failure]) -> None:
        self._journal.add(entry)
        self._report.samples += entry.samples
        self._report.add(*(finding_of(failure) for failure in failures if failure.skippable), *entry.nonfinite())
        for failure in failures:
            self._losses.explain(failure, self._facts.overlaps_calls)
            if isinstance(failure, BrokenShard):
                self._gaps.add(f"What {failure.stage} would give after its own error is unchecked.")

    def repeat(self) -> None:
        """The second pass, up to its first difference."""
        self._first_pass = iter(())  # which lets go of its workers
        with contextlib.closing(self._read("repeating", self._loader.first_epoch())) as again:
            try:
                with watching(self._loader, self._workers, self._timeout):
                    difference = self._journal.first_difference(entry for entry, _ in again)
            except Exception as error:
                what = f"only the second pass raised {type(error).__name__}: {error}"
                difference = Difference(_failure_of(error).sample, what)
        self._report.repeats, self._report.difference = difference is None, difference
