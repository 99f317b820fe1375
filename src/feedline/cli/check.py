"""`feedline check`: one pass finds the bad samples, and a second tells whether the results repeat."""

import argparse
import contextlib
import re
import sys
import tempfile
import warnings
from collections.abc import Generator
from typing import Any

from feedline.cli import terminal
from feedline.cli.findings import Difference, Finding, Report, finding_of
from feedline.cli.journal import Entry, Journal
from feedline.cli.taps import BrokenShard, tapped
from feedline.cli.targets import Target, is_in_process
from feedline.engine.consumer import Consumer
from feedline.engine.engine import Engine, Workers
from feedline.errors import ShippingError, StallError, WorkerCrashError
from feedline.pipeline.description import compile_plan
from feedline.pipeline.failures import Failure, place
from feedline.pipeline.seeds import derive

_ENDLESS_LIMIT = 1000


def run(target: Target, options: argparse.Namespace) -> Report:
    with contextlib.ExitStack() as resources:
        check = _Check(target, options, resources)
        try:
            check.start()
            if check.find() and not options.once:
                check.repeat()
        except KeyboardInterrupt:
            check.report.interrupted = True
    return check.report


class _Losses:
    """The engine's warnings of the workers that it has replaced. Most are on the way to a sample's failure."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        warnings.filterwarnings("always", "feedline: ", RuntimeWarning)
        warnings.showwarning = self._hear  # type: ignore[assignment]

    def _hear(self, message: Warning | str, *details: Any) -> None:
        if str(message).startswith("feedline: ") and ". Replacing " in str(message):
            self._texts.append(str(message).removeprefix("feedline: "))
        else:
            terminal.show_warning(message, *details)

    def explain(self, failure: Failure, overlaps: bool) -> None:
        """Where calls overlap or samples are read together, the first warning can't name the one at fault."""
        if isinstance(failure.error, (WorkerCrashError, StallError)):
            places = place(failure.stage, failure.sample), f"{failure.stage}, on the batch"
            pattern = re.compile(rf"(?:{'|'.join(map(re.escape, places))})(?!\w)")
            for text in [text for text in self._texts if overlaps or pattern.search(text)]:
                self._texts.remove(text)

    def unexplained(self) -> Generator[Finding, None, None]:
        for text in self._texts:
            what, stack = text.partition(". Replacing ")[0], text.partition(" It was at:\n")[2]
            kind = "stall" if "made no progress" in what else "crash"
            sample = int(index[1]) if (index := re.search(r", on sample (\d+)\b", what)) else None
            yield Finding(kind, "the pipeline", "a worker was lost, but a second try passed", sample, what, stack)


class _Check:
    def __init__(self, target: Target, options: argparse.Namespace, resources: contextlib.ExitStack) -> None:
        self.report = Report(repr(target.pipeline))
        self._target, self._options, self._resources = target, options, resources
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
        plan = compile_plan(self._coverage.pipeline, stop_at_failure=False)
        plan.program.shuns, self._overlaps = True, plan.program.starts_calls_ahead
        self._prepared = self._engine.prepare(plan)

    def _read(self, title: str) -> Generator[tuple[Entry, list[Any]], None, None]:
        prepared, length, samples = self._prepared, self._prepared.plan.flow.length, 0
        total = length if isinstance(length, int) and self._limit == sys.maxsize else None
        look = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}" if total else "{desc}: {elapsed}{postfix}"
        with terminal.bar(title, total=total, bar_format=look) as bar:
            for notes in Consumer(prepared.host, self._engine.begin(prepared, derive(self._target.seed, 0), 0), 0):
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
            for entry, notes in self._read("checking"):
                self._note(entry, [note for note in notes if isinstance(note, Failure)])
        except Exception as error:
            stage = getattr(error, "stage", None) or "the pipeline"
            report.add(finding_of(Failure(stage, getattr(error, "sample", None), error, terminal.traceback_of(error))))
            self._gaps.add(f"The pass can't go on after the failure of {stage}.")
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
        self._prepared = self._engine.prepare(self._prepared.plan)
        with contextlib.closing(self._read("repeating")) as again:
            try:
                difference = self._journal.first_difference(entry for entry, _ in again)
            except Exception as error:
                what = f"only the second pass raised {type(error).__name__}: {error}"
                difference = Difference(getattr(error, "sample", None), what)
        self.report.repeats, self.report.difference = difference is None, difference
