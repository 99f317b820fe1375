"""Results as Markdown."""

import importlib.metadata
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import psutil

from benchmarks.harness import CORES, Target
from benchmarks.support.runner import Result
from benchmarks.support.standings import Race, Standing, standings

PACKAGES = re.compile(
    r"feedline|numpy|pillow|torch(vision|codec)?|timm|albumentations|keras|tensorflow.cpu|jax|grain|spdl|ffcv|ray"
    r"|pyarrow|pandas|polars|datasets|tokenizers|webdataset|litdata|mosaicml.streaming",
    re.IGNORECASE,
)
NOT_RUN = "-"


def machine() -> dict[str, str]:
    """The hardware and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "processor": f"{model[1] if model else platform.machine()}, {CORES} cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": platform.platform(),
        "Python": platform.python_version(),
        **{name: version for name, version in sorted(installed.items()) if PACKAGES.fullmatch(name)},
    }


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |\n" for line in lines)


def page(described: dict[str, str], races: list[Race]) -> str:
    """The rankings, and then every contender of every race."""
    jobs = [race for race in races if race.is_job]
    trained = [race for race in races if race.has_model]
    others = [race for race in races if not race.is_job]
    parts = ["; ".join(f"{name} {value}" for name, value in described.items()) + "\n"]
    if jobs:
        parts += ["## Jobs\n", ranking(jobs), "## What the jobs cost\n", costs(jobs)]
    if trained:
        parts += ["## How long the trainer waits\n", waiting(trained)]
    if others:
        parts += ["## Guards and other workloads\n", ranking(others)]
    return "\n".join([*parts, "## Every contender\n", *map(details, races)])


def ranking(races: list[Race]) -> str:
    def row(standing: Standing) -> list[str]:
        ours, peer = standing.ours, standing.rival()
        return [
            standing.label,
            "**failed**" if ours.failure else f"{_figure(standing.rate(ours))} {standing.race.unit}",
            f"{_figure(standing.rate(peer))} ({peer.name})" if peer else NOT_RUN,
            NOT_RUN if standing.ratio() is None else f"{standing.ratio():.2f}",
            "; ".join(_verdict(standing, target) for target in standing.targets),
        ]

    return table(["Work", "feedline, a second", "Best peer", "Ratio", "Target"], map(row, standings(races)))


def costs(races: list[Race]) -> str:
    """Each cell has feedline's figure, and then the best peer's."""
    measures: dict[str, Callable[[Result], float]] = {
        "CPU in the trainer's process, µs a sample": lambda result: result.median.trainer_microseconds,
        "First batch, s": lambda result: result.start.first_batch_seconds,
        "Memory, MB": lambda result: result.megabytes,
    }
    rows = []
    for standing in standings(races):
        if standing.ratio() and not standing.first_epoch:
            ours, peer = standing.ours, standing.rival()
            cells = [f"{_figure(measure(ours))} / {_figure(measure(peer))}" for measure in measures.values()]
            rows.append([standing.label, peer.name, *cells])
    return table(["feedline / best peer", "Best peer", *measures], rows)


def waiting(races: list[Race]) -> str:
    rows = [
        [race.label, result.name, _figure(result.median.rate), f"{result.median.waiting:.0%}"]
        for race in races
        for result in _fastest_first(race.results)
        if not result.failure
    ]
    return table(["Model", "Loader", "Samples a second", "Time spent waiting"], rows)


def details(race: Race) -> str:
    header = ["Contender", "Setting", "A second", "Range", "First epoch", "Trainer's CPU", "First batch", "Memory"]
    return f"### {race.name}: {race.title}\n\n" + table(header, map(_contender_row, _fastest_first(race.results)))


def _figure(value: float) -> str:
    if value >= 1e6:
        return _figure(value / 1e6) + "M"
    if value >= 1e4:
        return _figure(value / 1e3) + "k"
    decimals = (abs(value) < 100) + (abs(value) < 10)
    return f"{value:,.{decimals}f}"


def _fastest_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: 0 if result.failure else -result.median.rate)


def _contender_row(result: Result) -> list[str]:
    setting = ", ".join(f"{name}={value}" for name, value in result.setting.items()) or "default"
    if result.failure:
        return [result.name, setting, f"failed: {result.failure[:120]}", *[NOT_RUN] * 5]
    rates = [turn.rate for turn in result.turns]
    return [
        result.name,
        setting,
        _figure(result.median.rate),
        f"{_figure(min(rates))} to {_figure(max(rates))}" if len(rates) > 1 else "one turn",
        _figure(result.start.rate),
        f"{_figure(result.median.trainer_microseconds)} µs",
        f"{result.start.first_batch_seconds:.2f} s",
        f"{result.megabytes:,.0f} MB",
    ]


def _verdict(standing: Standing, target: Target) -> str:
    ratio, wanted = standing.ratio(target.over), f"{target.ratio:g}x {target.over}"
    if ratio is None:
        return f"{wanted}: not measured"
    return f"{wanted}: {'met' if ratio >= target.ratio else '**missed**'} ({ratio:.2f})"
