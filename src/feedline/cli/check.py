"""`feedline check`: one pass finds the bad samples, and a second tells whether the results repeat."""

import argparse
import contextlib
import functools
import sys
import tempfile
import warnings
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from feedline.cli import comparison, terminal
from feedline.cli.findings import Difference, Finding, Report, finding_of
from feedline.cli.journal import Entry, Journal
from feedline.cli.taps import BrokenShard, tapped
from feedline.cli.targets import Target, is_in_process
from feedline.cli.watchdog import watching
from feedline.data.failures import Failure, brief
from feedline.engine.engine import Engine, Workers
from feedline.engine.incidents import Loss
from feedline.errors import ShippingError
from feedline.order.seeds import derive
from feedline.plan.compiler import compile_plan

_ENDLESS_LIMIT = 1000


def run(target: Target, options: argparse.Namespace) -> Report:
    with contextlib.ExitStack() as resources:
        check = _Check(target, options, resources)
        try:
            check.start()
            check.compare()
            if check.find() and not options.once:
                check.repeat()
        except KeyboardInterrupt:
            check.report.interrupted = True
    return check.report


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
    def __init__(self, target: Target, options: argparse.Namespace, resources: contextlib.ExitStack) -> None:
        self.report = Report(repr(target.pipeline))
        self._target, self._options, self._resources = target, options, resources
        self._setup = target.options.get("setup")
        self._coverage = tapped(target.pipeline, target.gives_batches)
        self._limit = options.limit or (_ENDLESS_LIMIT if self._coverage.endless else sys.maxsize)
        file = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._journal, self._losses = Journal(file, not self._coverage.indexed), _Losses()
        self._gaps: set[str] = set()  # why some of the data is unchecked

    def start(self) -> None:
        """Only processes survive a crash, so they are used unless the pipeline can't travel and isn't meant to."""
        own = self._target.workers
        try:
            self._prepare(self._options.workers or ("auto" if is_in_process(own) else own))
        except ShippingError:
            if self._options.workers or not is_in_process(own):
                raise
            terminal.say("feedline: it can't be sent to workers, so it runs here, where a crash or a stall ends it.")
            self._prepare(own)
        if self._limit == sys.maxsize and self._coverage.may_be_endless:
            terminal.say("feedline: reading to the end of the stream. If it has none, give --limit N or press Ctrl-C.")

    def _prepare(self, workers: Workers) -> None:
        timeout, budget = self._options.timeout or self._target.timeout, self._target.options.get("prefetch_bytes")
        self._engine = self._resources.enter_context(contextlib.closing(Engine(workers, timeout, budget)))
        plan = compile_plan(self._coverage.pipeline, stop_at_failure=False).with_program(skips_calls=True)
        self._overlaps = plan.program.starts_calls_ahead
        self._prepared = self._engine.prepare(plan, self._setup)
        self._watching = functools.partial(watching, self._engine, workers, timeout)

    def compare(self) -> None:
        """Unless the user's code is not going to run in a worker. The first pass reports whatever goes wrong here."""
        program = self._prepared.plan.program
        if not is_in_process(self._target.workers) and program.runs_user_code:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                timeout = self._options.timeout or self._target.timeout
                self.report.mismatches = comparison.compare(program, self._setup, timeout)

    def _read(self, title: str) -> Generator[tuple[Entry, list[Any]], None, None]:
        prepared, length, samples = self._prepared, self._prepared.plan.stream.length, 0
        total = length if isinstance(length, int) and self._limit == sys.maxsize else None
        look = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}" if total else "{desc}: {elapsed}{postfix}"
        with terminal.bar(title, total=total, bar_format=look) as bar:
            for notes in self._engine.begin(prepared, derive(self._target.seed, 0), 0):
                yield (entry := Entry.of(notes)), notes
                if (samples := samples + entry.samples) >= self._limit:
                    self._gaps.add(f"It stopped at the limit of {self._limit:,}. --limit N sets another.")
                    return
                bar.set_postfix_str(f"{samples:,} samples, {terminal.counted(self.report.count, 'problem')}", False)
                bar.update()

    def find(self) -> bool:
        """Whether the pass came to its end, or to the limit."""
        report = self.report
        try:
            with self._watching():
                for entry, notes in self._read("checking"):
                    self._note(entry, [note for note in notes if isinstance(note, Failure)])
        except Exception as error:
            report.add(finding_of(failure := _failure_of(error)))
            self._gaps.add(f"The pass can't go on after the failure of {failure.stage}.")
            return False
        finally:
            self._engine.end_passes()
            report.notes = sorted(self._gaps)
            report.add(*self._journal.odd_ones())
        report.complete = not self._gaps
        report.add(*self._losses.unexplained() if report.complete else ())
        if not report.samples:
            report.add(Finding("error", "the pipeline", "the pipeline gives no samples", None))
        return True

    def _note(self, entry: Entry, failures: list[Failure]) -> None:
        self._journal.add(entry)
        self.report.samples += entry.samples
        self.report.add(*(finding_of(failure) for failure in failures if failure.skippable), *entry.nonfinite())
        for failure in failures:
            self._losses.explain(failure, self._overlaps)
            if isinstance(failure, BrokenShard):
                self._gaps.add(f"What {failure.stage} would give after its own error is unchecked.")

    def repeat(self) -> None:
        """On a new snapshot, as the next run of the user's program would have."""
        self._prepared = self._engine.prepare(self._prepared.plan, self._setup)
        with contextlib.closing(self._read("repeating")) as again:
            try:
                with self._watching():
                    difference = self._journal.first_difference(entry for entry, _ in again)
            except Exception as error:
                what = f"only the second pass raised {type(error).__name__}: {error}"
                difference = Difference(_failure_of(error).sample, what)
        self.report.repeats, self.report.difference = difference is None, difference
