"""Results as Markdown."""

import importlib.metadata
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from benchmarks.harness import BEST_PEER, CORES, Probe, Target, Workload
from benchmarks.support.runner import Result

PACKAGES = re.compile(r"feedline|numpy|pillow|torch|keras|tensorflow(.cpu)?|jax|grain|spdl|ray", re.IGNORECASE)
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


def contenders_table(results: Sequence[Result]) -> str:
    """Every setting that ran, the fastest first."""
    ranked = sorted(results, key=lambda result: 0 if result.failure else -result.median)
    return table(["Contender", "Setting", "Samples/s", "Range", "First batch", "Memory"], map(_contender_row, ranked))


def summary_table(races: Iterable[tuple[Workload, Sequence[Result]]]) -> str:
    header = ["Workload", "feedline", "Plain loop", "Best peer", "x peer", "x plain", "Target"]
    return table(header, (row for workload, results in races for row in _summary_rows(workload, results)))


def probes_table(measured: Iterable[tuple[Probe, Result]]) -> str:
    return table(["Measure", "Median", "Worst", "Limit", "Met"], (_probe_row(*pair) for pair in measured))


def _rate(value: float) -> str:
    if value >= 100_000:
        return f"{value / 1000:,.0f}k"
    return f"{value / 1000:.1f}k" if value >= 10_000 else f"{value:,.0f}"


def _contender_row(result: Result) -> list[str]:
    setting = ", ".join(f"{name}={value}" for name, value in result.setting.items()) or "default"
    if result.failure:
        return [result.name, setting, f"failed: {result.failure[:120]}", NOT_RUN, NOT_RUN, NOT_RUN]
    spread = f"{_rate(min(result.rounds))} to {_rate(max(result.rounds))}"
    memory = NOT_RUN if result.megabytes is None else f"{result.megabytes:,.0f} MB"
    return [result.name, setting, _rate(result.median), spread, f"{result.first_batch_seconds:.3f} s", memory]


def _fastest(results: Iterable[Result]) -> Result | None:
    return max((result for result in results if not result.failure), key=lambda result: result.median, default=None)


def _rival(results: Sequence[Result], name: str) -> Result | None:
    return _fastest(each for each in results if each.name == name or (name == BEST_PEER and each.role == "peer"))


def _ratio(ours: Result | None, theirs: Result | None) -> str:
    return f"{ours.median / theirs.median:.2f}" if ours and theirs else NOT_RUN


def _verdict(target: Target, results: Sequence[Result]) -> str:
    ours, theirs = _rival(results, target.contender), _rival(results, target.over)
    outcome = "not measured"
    if ours and theirs:
        outcome = "met" if ours.median >= target.ratio * theirs.median else f"**missed** ({_ratio(ours, theirs)})"
    return f"{target.ratio:g}x {target.over}: {outcome}"


def _summary_rows(workload: Workload, results: Sequence[Result]) -> Iterable[list[str]]:
    peer = _rival(results, BEST_PEER)
    plain = _fastest(result for result in results if result.role == "plain")
    for name in (contender.name for contender in workload.contenders if contender.role == "feedline"):
        ours = _rival(results, name)
        yield [
            workload.title if name == "feedline" else f"{workload.title} ({name})",
            _rate(ours.median) if ours else NOT_RUN,
            _rate(plain.median) if plain else NOT_RUN,
            f"{_rate(peer.median)} ({peer.name})" if peer else NOT_RUN,
            _ratio(ours, peer),
            _ratio(ours, plain),
            "; ".join(_verdict(target, results) for target in workload.targets if target.contender == name),
        ]


def _probe_row(probe: Probe, result: Result) -> list[str]:
    limit = "" if probe.limit is None else f"{probe.limit:g} {probe.unit}"
    if result.failure:
        return [probe.title, f"failed: {result.failure[:120]}", NOT_RUN, limit, "**no**"]
    figures = [f"{value:.3g} {probe.unit}" for value in (result.median, max(result.rounds))]
    met = "" if probe.limit is None else "yes" if result.median <= probe.limit else "**no**"
    return [probe.title, *figures, limit, met]
