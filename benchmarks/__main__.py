"""Races feedline beside other loaders, and prints Markdown. Exits with 1 if a feedline contender fails to run."""

import argparse
import dataclasses
import importlib.util
import pkgutil
import signal
import sys
import time
from pathlib import Path

from benchmarks.harness import Workload
from benchmarks.lineup import GUARDS, JOBS
from benchmarks.support import chart, report, runner, standings

GROUPS = {"jobs": JOBS, "guards": GUARDS}
MODULES = {each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if not each.ispkg}
SUITES = sorted(MODULES - {"__main__", "harness", "lineup", "many_shards"})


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
    about = "for results.json, results.md and the chart, where other workloads' earlier results stay (%(default)s)"
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER", help=about)
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="where the chart of the jobs goes (default: in --output)"
    )
    return parser


def workloads_of(group: str) -> dict[str, Workload]:
    """By suite/name."""
    if group in GROUPS:
        return {name: workloads_of(name.partition("/")[0])[name] for name in GROUPS[group]}
    return {f"{group}/{each.name}": each for each in importlib.import_module(f"benchmarks.{group}").WORKLOADS}


def choose(options: argparse.Namespace) -> dict[str, Workload]:
    """The workloads to run, each with the contenders to run. Raises `LookupError` for a name that matches nothing."""

    def require_known(kind: str, wanted: list[str] | None, known: set[str]) -> None:
        if missing := set(wanted or []) - known:
            raise LookupError(f"no {kind} {', '.join(missing)}; choose from {', '.join(sorted(known))}")

    require_known("group", options.groups, {*GROUPS, *SUITES})
    chosen = {name: workload for group in options.groups for name, workload in workloads_of(group).items()}
    require_known("workload", options.only, {alias for name in chosen for alias in [name, *name.split("/")]})
    if options.only:
        chosen = {name: chosen[name] for name in chosen if {name, *name.split("/")} & set(options.only)}
    require_known("contender", options.contenders, {each.name for work in chosen.values() for each in work.contenders})
    for name, workload in chosen.items():
        wanted = [each for each in workload.contenders if not options.contenders or each.name in options.contenders]
        chosen[name] = dataclasses.replace(workload, contenders=wanted)
    return {name: workload for name, workload in chosen.items() if workload.contenders}


def run_race(name: str, workload: Workload, schedule: runner.Schedule) -> standings.Race:
    began = time.monotonic()
    return standings.Race(
        name=name,
        label=(JOBS | GUARDS).get(name, workload.title),
        title=workload.title,
        unit=workload.unit,
        is_job=name in JOBS,
        has_model=workload.model is not None,
        first_epoch_counts=workload.first_epoch_counts,
        targets=list(workload.targets),
        results=runner.race(f"benchmarks.{name.partition('/')[0]}", workload, schedule),
        seconds=time.monotonic() - began,
    )


def keep(race: standings.Race, folder: Path, chart_file: Path) -> None:
    """Called after each race, so that a run that is cut short leaves all that it has measured."""
    machine = report.machine()
    folder.mkdir(parents=True, exist_ok=True)
    earlier = standings.load(folder / "results.json") if (folder / "results.json").exists() else []
    races = list({each.name: each for each in [*earlier, race]}.values())
    standings.save(folder / "results.json", machine, races)
    (folder / "results.md").write_text(report.page(machine, races))
    if race.is_job and importlib.util.find_spec("matplotlib"):
        chart.draw(races, folder / "jobs.png", chart_file)


def main() -> int:
    parser = command_line()
    options = parser.parse_args()
    try:
        workloads = choose(options)
    except LookupError as error:
        parser.error(str(error))
    # Contenders have their own process groups, so only our clean-up ends them.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    schedule = runner.Schedule(options.rounds, options.seconds, options.timeout, options.search)
    races = []
    for name, workload in workloads.items():
        races.append(race := run_race(name, workload, schedule))
        print(f"{report.details(race)}\nThat took {race.seconds:.0f} s.\n", flush=True)
        keep(race, options.output, options.chart or options.output / "jobs.svg")
    print(report.ranking(races))
    return int(any(result.failure and result.role == "feedline" for race in races for result in race.results))


if __name__ == "__main__":
    sys.exit(main())
