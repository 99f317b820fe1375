"""Races feedline beside other loaders, and prints Markdown. Exits with 1 if a feedline contender fails to run."""

import argparse
import importlib
import pkgutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Probe, Workload
from benchmarks.lineup import GUARDS, JOBS, LEFT_OUT
from benchmarks.support import chart, report, runner, standings
from benchmarks.support.process import SubjectError

GROUPS = {"jobs": JOBS, "guards": GUARDS}
MODULES = {each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if not each.ispkg}
SUITES = sorted(MODULES - {"__main__", "harness", "lineup"})


class Entry(NamedTuple):
    """A workload or a probe that is to run."""

    suite: str
    item: Workload | Probe

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.item.name}"


def names(text: str) -> list[str]:
    return text.split(",")


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    about = f"jobs and guards (the default), or all of a suite: {', '.join(SUITES)}"
    parser.add_argument("groups", nargs="*", default=list(GROUPS), metavar="group", help=about)
    parser.add_argument("--only", type=names, metavar="A,B", help="of those, only these: name, suite/name or suite")
    parser.add_argument("--contenders", type=names, metavar="A,B", help="contenders to run")
    parser.add_argument("--rounds", type=positive_integer, default=3, help="turns for each contender (default: 3)")
    parser.add_argument("--seconds", type=float, default=0.7, help="least length of a turn (default: 0.7)")
    parser.add_argument("--timeout", type=float, default=90, help="seconds until a turn counts as hung (default: 90)")
    parser.add_argument("--search", action="store_true", help="try all of each peer's settings, not only the best")
    about = "keep results.json, results.md and a chart here. Earlier results of other workloads stay in them."
    parser.add_argument("--output", type=Path, metavar="FOLDER", help=about)
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="where the chart of the jobs goes (default: in --output)"
    )
    return parser


def entries_of(group: str) -> Iterator[Entry]:
    if group in GROUPS:
        for name in GROUPS[group]:
            yield next(entry for entry in entries_of(name.partition("/")[0]) if entry.name == name)
    else:
        suite = importlib.import_module(f"benchmarks.{group}")
        yield from (Entry(group, item) for item in [*getattr(suite, "WORKLOADS", []), *getattr(suite, "PROBES", [])])


def choose(options: argparse.Namespace) -> list[Entry]:
    """Raises `LookupError` for a name that matches nothing."""

    def require_known(kind: str, wanted: list[str] | None, known: set[str]) -> None:
        if missing := set(wanted or []) - known:
            raise LookupError(f"no {kind} {', '.join(missing)}; choose from {', '.join(sorted(known))}")

    def aliases(entry: Entry) -> set[str]:
        return {entry.name, entry.suite, entry.item.name}

    require_known("group", options.groups, {*GROUPS, *SUITES})
    entries = [entry for group in options.groups for entry in entries_of(group)]
    require_known("workload", options.only, {alias for entry in entries for alias in aliases(entry)})
    entries = [entry for entry in entries if not options.only or aliases(entry) & set(options.only)]
    contenders = {each.name for entry in entries for each in getattr(entry.item, "contenders", [])}
    require_known("contender", options.contenders, contenders)
    return entries


def run_race(entry: Entry, options: argparse.Namespace, schedule: runner.Schedule) -> standings.Race | None:
    workload, began = entry.item, time.monotonic()
    contenders = list(workload.contenders)
    if options.contenders:
        contenders = [each for each in contenders if each.name in options.contenders]
    elif entry.suite not in options.groups:
        contenders = [each for each in contenders if each.name not in LEFT_OUT.get(entry.name, ())]
    if not contenders:
        return None
    run = runner.search if options.search else runner.race
    return standings.Race(
        name=entry.name,
        label=(JOBS | GUARDS).get(entry.name, workload.title),
        title=workload.title,
        unit=workload.unit,
        is_job=entry.name in JOBS,
        has_model=workload.model is not None,
        first_epoch_counts=workload.first_epoch_counts,
        targets=list(workload.targets),
        results=run(f"benchmarks.{entry.suite}", workload, contenders, schedule),
        seconds=time.monotonic() - began,
    )


def run_probe(entry: Entry, schedule: runner.Schedule) -> bool:
    """Whether it ran."""
    try:
        figures = runner.measure(f"benchmarks.{entry.suite}", entry.item, schedule)
    except SubjectError as error:
        print(f"{entry.name} failed: {error}", *error.__notes__, sep="\n", file=sys.stderr)
        return False
    print(report.probe_line(entry.item, figures), flush=True)
    return True


def keep(race: standings.Race, machine: dict[str, str], options: argparse.Namespace) -> None:
    """Called after each race, so that a run that is cut short leaves all that it has measured."""
    folder = options.output
    folder.mkdir(parents=True, exist_ok=True)
    earlier = standings.load(folder / "results.json") if (folder / "results.json").exists() else []
    races = list({each.name: each for each in [*earlier, race]}.values())
    standings.save(folder / "results.json", machine, races)
    (folder / "results.md").write_text(report.page(machine, races))
    if race.is_job:
        chart.draw(races, folder / "jobs.png", options.chart or folder / "jobs.svg")


def main() -> int:
    parser = command_line()
    options = parser.parse_args()
    if options.chart and not options.output:
        parser.error("--chart needs --output")
    try:
        entries = choose(options)
    except LookupError as error:
        parser.error(str(error))
    # Contenders have their own process groups, so only our clean-up ends them.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    schedule, machine = runner.Schedule(options.rounds, options.seconds, options.timeout), report.machine()
    races, all_ran = [], True
    for entry in entries:
        if isinstance(entry.item, Probe):
            all_ran &= run_probe(entry, schedule)
        elif race := run_race(entry, options, schedule):
            races.append(race)
            all_ran &= not any(result.failure for result in race.results if result.role == "feedline")
            print(f"{report.details(race)}\nThat took {race.seconds:.0f} s.\n", flush=True)
            if options.output:
                keep(race, machine, options)
    if races:
        print(report.ranking(races))
    return int(not all_ran)


if __name__ == "__main__":
    sys.exit(main())
