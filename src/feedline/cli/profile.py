"""`feedline profile`: reads as fast as it can, with the target's own workers and with other counts.

Each count gets a loader of its own and a few seconds. The report has the `stats()` of the target's own count, which
say where the time goes, and the rate of each count.
"""

import argparse
import contextlib
import dataclasses
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from feedline.cli import terminal
from feedline.cli.findings import as_json
from feedline.cli.targets import Target, TargetLoader, is_in_process
from feedline.cli.watchdog import watching
from feedline.engine import Stats, cpu_share
from feedline.errors import DataError

_ROUGH = 8  # with fewer batches than this, a rate is only a hint


@dataclass
class Trial:
    workers: int | str
    used: int = 0  # at the end, which for "auto" is the tuner's choice
    start_seconds: float | None = None  # until the first batch
    batches: int = 0  # that the rate is of
    batches_per_second: float | None = None
    error: str | None = None
    account: str | None = None  # of the error, with its traceback


@dataclass
class Report:
    pipeline: str
    own: Trial
    trace: str | None
    trials: list[Trial] = field(default_factory=list)
    stats: Stats | None = None  # with the target's own workers
    interrupted: bool = False

    @property
    def ok(self) -> bool:
        return self.own.error is None

    def to_json(self) -> dict[str, Any]:
        stats = self.stats and dataclasses.asdict(self.stats)
        for slow in stats["slowest"] if stats else ():
            slow["sample"] = as_json(slow["sample"])
        return {
            "ok": self.ok, "interrupted": self.interrupted, "pipeline": self.pipeline, "workers": self.own.workers,
            "error": self.own.error, "stats": stats, "throughput": list(map(vars, self.trials)), "trace": self.trace,
        }  # fmt: skip

    def to_text(self) -> str:
        blocks = [terminal.plain(self.pipeline)]
        if self.stats is not None and self.ok:
            heading = f"With workers={self.own.workers}, start-up included, and no training step to overlap with:"
            blocks += heading, repr(self.stats)
        if self.ok and self.trials:
            blocks.append(self._table())
        if self.own.account is not None:
            blocks += self.own.account, "`feedline check` lists every bad sample."
        if self.trace is not None and self.stats is not None:
            blocks.append(f"The timeline is in {self.trace}. Open it at https://ui.perfetto.dev")
        return "\n\n".join([*blocks, *["Interrupted."] * self.interrupted])

    def _table(self) -> str:
        best = max(trial.batches_per_second or 0 for trial in self.trials)
        lines = [f"{'workers':<14}{'first batch':>12}{'then batches a second':>24}"]
        for trial in self.trials:
            name = f"auto ({trial.used})" if trial.workers == "auto" and trial.used else str(trial.workers)
            if (rate := trial.batches_per_second) is None:
                lines.append(f"{name:<14}failed: {terminal.plain(str(trial.error).splitlines()[0])[:200]}")
                continue
            figure = f"{rate:,.0f}" if rate >= 1000 else f"{rate:.1f}" if rate >= 1 else f"{rate:.2g}"
            rough = f"  (from {terminal.counted(trial.batches, 'batch', 'es')}: raise --seconds)"
            bar = "#" * max(1, round(20 * rate / best)) + rough * (trial.batches < _ROUGH)
            lines.append(f"{name:<14}{trial.start_seconds:>10.2f} s{figure:>24}  {bar}")
        return "\n".join(lines)


def run(target: Target, options: argparse.Namespace) -> Report:
    cores, own = cpu_share(), target.workers
    counts = options.workers or [0, *sorted({cores, *(1 << power for power in range(cores.bit_length()))}), "auto"]
    trials = {each: Trial(each if isinstance(each, (int, str)) else repr(each)) for each in [*counts, own]}
    report = Report(str(target), trials[own], options.trace)
    if options.trace is not None:
        open(options.trace, "wb").close()  # so that a wrong path is found before the work
    # What runs in this process comes last: it may open handles in the user's objects, which then couldn't travel.
    order = sorted(trials, key=lambda workers: (is_in_process(workers), workers != own))
    timeout, look = options.timeout or target.timeout, "{l_bar}{bar}| {elapsed}{postfix}"
    with (
        contextlib.ExitStack() as kept,
        terminal.bar("starting", total=len(order) * options.seconds, bar_format=look) as bar,
    ):
        try:
            for number, workers in enumerate(order):
                loader = target.loader(workers, timeout, options.trace if workers == own else None)
                kept.callback(loader.close)
                bar.n, trial = number * options.seconds, trials[workers]
                bar.set_description_str(f"workers={trial.workers}")
                try:
                    with watching(loader, workers, timeout):
                        _measure(loader, trial, options.seconds, bar)
                except Exception as error:
                    trial.error, trial.account = f"{type(error).__name__}: {error}", terminal.account_of(error)
                finally:
                    report.stats = loader.engine.stats() if workers == own else report.stats
                if not report.ok:
                    break
                # The first stays open but idle, so that the others share its caches and its imports.
                loader.close() if number else loader.engine.end_passes()
        except KeyboardInterrupt:
            report.interrupted = True
    report.trials = [trial for trial in trials.values() if trial.batches_per_second or trial.error]
    return report


def _measure(loader: TargetLoader, trial: Trial, seconds: float, bar: Any) -> None:
    """The rate is that of the second half, when all workers are up and the tuner has had its time."""
    began, before = time.perf_counter(), bar.n
    with contextlib.closing(_arrivals(loader)) as arrivals:
        first = since = next(arrivals)
        trial.start_seconds = first - began
        for now in arrivals:
            trial.batches += 1
            if now < first + seconds / 2:
                since, trial.batches = now, 0
            elif now >= first + seconds:
                trial.batches_per_second, trial.used = trial.batches / (now - since), loader.engine.stats().workers
                return
            if (done := before + now - first) > bar.n + 0.1:
                bar.update(done - bar.n)


def _arrivals(loader: TargetLoader) -> Generator[float, None, None]:
    """When each batch comes, epoch after epoch."""
    while True:
        arrived = None
        for _ in loader:
            yield (arrived := time.perf_counter())
        if arrived is None:
            raise DataError("the pipeline gives no batches")
