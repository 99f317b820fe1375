"""Times feedline beside other loaders, and prints Markdown. Exits with 1 if a feedline contender fails to run."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.support import report, runner


def names(text: str) -> list[str]:
    return text.split(",")


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help="modules of benchmarks/ (default: all)")
    parser.add_argument("--only", type=names, metavar="A,B", help="workloads or probes to run")
    parser.add_argument("--contenders", type=names, metavar="A,B", help="contenders to run")
    parser.add_argument("--rounds", type=positive_integer, default=3, help="turns for each contender (default: 3)")
    parser.add_argument("--seconds", type=float, default=0.7, help="least length of a turn (default: 0.7)")
    parser.add_argument("--timeout", type=float, default=60, help="seconds until a turn counts as hung (default: 60)")
    parser.add_argument("--search", action="store_true", help="try all of each peer's settings, not only the best")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round's figure here too")
    return parser


def find_suites(wanted: list[str]) -> dict[str, ModuleType]:
    """Imports only the wanted modules, so that a broken suite doesn't stop the others."""
    found = [each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.name != "__main__"]
    modules = {name: importlib.import_module(f"benchmarks.{name}") for name in wanted or found if name in found}
    return {name: each for name, each in modules.items() if hasattr(each, "WORKLOADS") or hasattr(each, "PROBES")}


def unknown_names(options: argparse.Namespace, suites: dict[str, ModuleType]) -> Iterator[str]:
    workloads = [each for suite in suites.values() for each in getattr(suite, "WORKLOADS", [])]
    probes = [each for suite in suites.values() for each in getattr(suite, "PROBES", [])]
    if missing := set(options.suites) - set(suites):
        yield f"no suite {', '.join(missing)}; choose from {', '.join(find_suites([]))}"
    for kind, wanted, known in [
        ("workload", options.only, {each.name for each in workloads + probes}),
        ("contender", options.contenders, {each.name for workload in workloads for each in workload.contenders}),
    ]:
        if missing := set(wanted or []) - known:
            yield f"no {kind} {', '.join(missing)}; choose from {', '.join(sorted(known))}"


def chosen(items: Any, wanted: list[str] | None) -> list[Any]:
    return [item for item in items if wanted is None or item.name in wanted]


def run_suite(name: str, suite: ModuleType, options: argparse.Namespace) -> dict[str, list[runner.Result]]:
    schedule = runner.Schedule(options.rounds, options.seconds, options.timeout)
    run = runner.search if options.search else runner.race
    races = []
    for workload in chosen(getattr(suite, "WORKLOADS", []), options.only):
        if contenders := chosen(workload.contenders, options.contenders):
            results = run(suite.__name__, workload, contenders, schedule)
            races.append((workload, results))
            print(f"### {name}, {workload.name}: {workload.title}\n\n{report.contenders_table(results)}", flush=True)
    if races:
        print(f"## {name}: samples a second\n\n{report.summary_table(races)}", flush=True)
    probes = chosen(getattr(suite, "PROBES", []), options.only)
    measured = [(probe, runner.measure(suite.__name__, probe, schedule)) for probe in probes]
    if measured:
        print(f"## {name}\n\n{report.probes_table(measured)}", flush=True)
    return {each.name: results for each, results in races} | {each.name: [result] for each, result in measured}


def main() -> int:
    parser = command_line()
    options = parser.parse_args()
    suites = find_suites(options.suites)
    for problem in unknown_names(options, suites):
        parser.error(problem)
    # Contenders have their own process groups, so only our clean-up ends them.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    machine = report.machine()
    print("; ".join(f"{name} {value}" for name, value in machine.items()), end="\n\n", flush=True)
    outcome = {name: run_suite(name, suite, options) for name, suite in suites.items()}
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "suites": outcome}, default=dataclasses.asdict))
    results = [result for suite in outcome.values() for results in suite.values() for result in results]
    return int(any(result.failure and result.role == "feedline" for result in results))


if __name__ == "__main__":
    sys.exit(main())
