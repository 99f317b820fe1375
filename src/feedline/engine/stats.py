"""`Loader.stats()`: where the time has gone, and what to do about it."""

import html
from collections import Counter
from dataclasses import dataclass
from typing import Any

from feedline.engine.machine import cpu_share
from feedline.engine.metrics import Metrics

_SENDING = "sending results"


@dataclass(frozen=True)
class StageTime:
    name: str
    seconds: float  # in all workers together
    share: float


@dataclass(frozen=True)
class SlowSample:
    sample: Any  # its index or key
    stage: str
    seconds: float


@dataclass(frozen=True, repr=False)
class Stats:
    """Where a loader's time has gone, over all its passes so far. Print it for a table.

    Attributes:
        batches: How many the consumer has taken.
        seconds: Spent in passes, by the consumer's clock.
        waited: The share of those for which the consumer waited, from 0 to 1.
        workers: How many there are now.
        stages: The `name`, `seconds` and `share` of each stage, in all workers together.
        slowest: The `sample`, `stage` and `seconds` of the slowest calls.
        restarts: How many workers have died, or were killed for a stall.
        skipped: How many failing samples were skipped.
        worker_bytes: The memory that is private to the running workers, or None if it is unknown.
        prefetched_bytes: About how much is ready for the consumer.
        advice: What would make it faster, in words.
    """

    batches: int
    seconds: float
    waited: float
    workers: int
    stages: tuple[StageTime, ...]
    slowest: tuple[SlowSample, ...]
    restarts: int
    skipped: int
    worker_bytes: int | None
    prefetched_bytes: int
    advice: str

    def _tables(self) -> list[list[tuple[str, ...]]]:
        rate = self.batches / self.seconds if self.seconds else 0
        held = "" if self.worker_bytes is None else f"{self.worker_bytes / 1e6:,.0f} MB in workers, "
        summary: list[tuple[str, ...]] = [
            ("batches", f"{self.batches:,} in {_duration(self.seconds)}, {rate:,.1f} a second"),
            ("consumer waited", f"{self.waited:.0%} of the time"),
            ("workers", str(self.workers)),
            ("restarts", str(self.restarts)),
            ("skipped samples", f"{self.skipped:,}"),
            ("memory", f"{held}{self.prefetched_bytes / 1e6:,.0f} MB prefetched"),
        ]
        stages = [(stage.name, _duration(stage.seconds), f"{stage.share:.0%}") for stage in self.stages]
        slowest = [(repr(slow.sample), _duration(slow.seconds), slow.stage) for slow in self.slowest[:5]]
        titled: list[list[tuple[str, ...]]] = [
            [("stage", "time", "share"), *stages],
            [("slowest samples", "time", "in"), *slowest],
        ]
        return [summary, *(table for table in titled if len(table) > 1)]

    def __repr__(self) -> str:
        tables = self._tables()
        first = max(len(row[0]) for table in tables for row in table)
        blocks = (
            "\n".join("  ".join(map(str.ljust, row, (first, 8, 0))).rstrip() for row in table) for table in tables
        )
        return "\n\n".join([*blocks, self.advice])

    def _repr_html_(self) -> str:
        def cells(row: tuple[str, ...], tag: str) -> str:
            return "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)

        tables = (
            "".join(f"<tr>{cells(row, 'th' if number and not line else 'td')}</tr>" for line, row in enumerate(table))
            for number, table in enumerate(self._tables())
        )
        return "".join(f"<table>{table}</table>" for table in tables) + f"<p>{html.escape(self.advice)}</p>"


def _duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def summarise(metrics: Metrics, worker_bytes: int | None, prefetched_bytes: int) -> Stats:
    stages = _stages(metrics)
    slowest = tuple(SlowSample(sample, stage, seconds) for (stage, sample), seconds in metrics.slowest.items())
    waited = min(1, metrics.waited / metrics.seconds) if metrics.seconds else 0
    return Stats(
        metrics.batches, metrics.seconds, waited, metrics.workers, stages, slowest, metrics.restarts, metrics.skipped,
        worker_bytes, prefetched_bytes, _advice(metrics, waited, stages),
    )  # fmt: skip


def _stages(metrics: Metrics) -> tuple[StageTime, ...]:
    """The tasks whose calls were timed stand for the others of their fragment."""
    totals: Any = Counter()
    for name, work in list(metrics.work.items()):
        timed = dict(work.stages) or {name: 1}
        for stage, seconds in timed.items():
            totals[stage] += work.seconds * seconds / (sum(timed.values()) or 1)
    totals[_SENDING] = sum(work.sending for work in list(metrics.work.values()))
    return tuple(StageTime(name, seconds, seconds / totals.total()) for name, seconds in totals.items() if seconds)


_CACHING = (
    "If it draws nothing at random, you can also put it before any .shuffle, mix, .random_map or .repeat, "
    "with .cache() right after it."
)


def _advice(metrics: Metrics, waited: float, stages: tuple[StageTime, ...]) -> str:
    if not metrics.batches or not stages:
        return "Nothing has been loaded yet."
    if waited < 0.05:
        return "The loader keeps up: the bottleneck is your training step, so nothing here needs to change."
    remedies = metrics.wording
    top, works = max(stages, key=lambda stage: stage.seconds), dict(metrics.work)
    takes = f"The bottleneck is {top.name}, with {top.share:.0%} of the work"
    if not metrics.workers:
        return f"{takes}, and it runs on the training thread: {remedies.no_workers}."
    if metrics.starting > metrics.waited / 2 and metrics.starting > metrics.passes * 2 * _typical_batch(
        metrics, stages
    ):
        if metrics.passes == 1:
            return "The bottleneck so far is starting the workers, which happens once: look again after more batches."
        return f"The bottleneck is the start of each pass: {remedies.slow_start}."
    if top.name == _SENDING or metrics.receiving > 0.6 * metrics.seconds:
        return f"The bottleneck is moving results to this process: {remedies.moving}."
    if top.name in works and works[top.name].is_stream:
        return f"{takes}: {remedies.stream}."
    work = max(works.values(), key=lambda work: work.stages[top.name])
    is_map = top.name.startswith("map(") and remedies.suggests_operators  # only a map takes `concurrency`
    if work.cpu and work.computing < 0.5:
        remedy = remedies.waiting
        if top.name in work.overlapped:
            remedy = "raise its concurrency"
        elif is_map:
            remedy = "overlap its calls with .map(fn, concurrency=N)"
        return f"{takes}, and it mostly waits: {remedy}."
    if not metrics.tuned and (not work.cpu or metrics.workers < cpu_share()):
        return f"{takes}: {remedies.few_workers}."
    advice = f"{takes}, and it needs more CPU: {remedies.computing}."
    if is_map or (top.name.startswith("source(") and remedies.suggests_operators):
        return f"{advice} {_CACHING}"
    return advice


def _typical_batch(metrics: Metrics, stages: tuple[StageTime, ...]) -> float:
    return sum(stage.seconds for stage in stages) / metrics.batches
