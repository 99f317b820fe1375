"""The `feedline` command.

`run` becomes the user's program, and `index` calls `feedline.make_index`.
For `check` and `profile`, `targets.py` loads the object that was named, the module of
the command's name runs it and returns a report, and that is printed here. Workers import this package too, so the
commands load only when they run.
"""

import argparse
import importlib
import json
import logging
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import feedline

_TARGET = "a pipeline, loader or dataset, or a function that returns one: train.py:NAME or package.module:NAME"
_EPILOG = "Arguments after -- go to your script, as in: feedline check train.py:pipeline -- --data images/"
_RUN = "run a PyTorch program with every DataLoader on feedline's workers, in the processes that it starts too"
_RUN_USAGE = "feedline run [options] (train.py | -m module | torchrun) [arguments]"
_INDEX = "count the records of shards, and write a small index beside them, which sources find by themselves"
_PROFILE = "show where the time goes, and the throughput by worker count"
_CHECK = "go over all the data and list every bad sample; exit with 1 if there is any"

_CANT_RUN, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    parser = _parser()
    cut = given.index("--") if "--" in given and given[0] in ("check", "profile") else len(given)
    options = parser.parse_args(given[:cut] or ["--help"])
    try:
        if options.command == "run":
            return _run(options, parser)
        if options.command == "index":
            return _index(options)
        return _report(options, given[cut + 1 :])
    except KeyboardInterrupt:
        return _INTERRUPTED


def _report(options: argparse.Namespace, script_arguments: list[str]) -> int:
    """`check` or `profile`."""
    from feedline.cli import targets, terminal

    with terminal.take_over() as output:
        try:
            target = targets.load(options.target, script_arguments)
            report = importlib.import_module(f"feedline.cli.{options.command}").run(target, options)
        except Exception as error:
            terminal.say(f"feedline: {terminal.account_of(error)}")
            return _CANT_RUN
        print(json.dumps(report.to_json()) if options.json else terminal.plain_lines(report.to_text()), file=output)
    return _INTERRUPTED if report.interrupted else int(not report.ok)


def _run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from feedline.cli import run

    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("say what to run, as in: feedline run train.py --epochs 3")
    command = run.command_for(program, options.is_module)
    if command is None:
        parser.error(f"there is no file or command {program[0]!r}")
    return run.run(command, options.max_errors, options.progress, options.trace)


def _index(options: argparse.Namespace) -> int:
    """Gives 1 if the index was written but some files are damaged."""
    logging.basicConfig(format="feedline: %(message)s")
    del options.command
    try:
        location, entries = feedline.make_index(**vars(options))
    except (feedline.FeedlineError, OSError, ValueError, ImportError) as error:
        print(f"feedline: {error}", file=sys.stderr)
        return _CANT_RUN
    damaged = [entry for entry in entries if entry.damage]
    for entry in damaged:
        print(f"damaged: {entry.damage}")
    records = sum(sum(entry.counts) for entry in entries)
    print(f"wrote {location}: {records:,} records in {len(entries) - len(damaged):,} files")
    return int(bool(damaged))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="feedline", description="Run, profile or check data loading.", epilog=_EPILOG)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, **texts: Any) -> Callable[..., argparse.Action]:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        return commands.add_parser(name, help=purpose, description=description, **texts).add_argument

    def command_with_target(name: str, purpose: str) -> Callable[..., argparse.Action]:
        add = command(name, purpose, epilog=_EPILOG)
        add("target", help=_TARGET)
        add("--json", action="store_true", help="print the report as JSON")
        add("--timeout", type=_seconds, metavar="SECONDS", help="for one sample (default: the loader's, or 300)")
        return add

    add = command("run", _RUN, usage=_RUN_USAGE)
    add("--max-errors", type=_count_from_0, default=0, metavar="N", help="how many failing samples a pass may skip")
    add("--progress", action="store_true", help="show a bar for each pass")
    add("--trace", metavar="FILE", help="write a timeline of each loader, for Perfetto")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="a script, a module or a command such as torchrun, and its arguments")

    add = command("index", _INDEX)
    add("files", nargs="+", metavar="FILES", help="paths, globs, ranges or URLs, as a source takes them; or a folder")
    add("--format", help="tar, tfrecord, jsonl or parquet (default: as the names of the files tell)")
    add("--output", metavar="FILE", help="where to write it, if not beside the files. Give that to a source as index=")
    add("--storage-options", type=json.loads, metavar="JSON", help="for fsspec, as a source's storage_options")
    add("--skip-damaged", action="store_true", help="record damaged files as such, and go on")
    add("--max-record-bytes", type=int, default=argparse.SUPPRESS, metavar="N", help="as a source's max_record_bytes")

    add = command_with_target("profile", _PROFILE)
    add("--seconds", type=_seconds, default=4, help="for each worker count, after its first batch (default: 4)")
    add("--workers", type=_worker_counts, metavar="LIST", help="the counts to compare (default: 0,1,2,4,...,auto)")
    add("--trace", metavar="FILE", help="write a timeline for Perfetto")

    add = command_with_target("check", _CHECK)
    add("--workers", type=_count, metavar="N", help="the number of processes (default: the loader's, or auto)")
    add("--limit", type=_count, metavar="N", help="stop after about N samples, as a stream with no end needs")
    add("--allow-nan", action="store_true", help="take NaN for a missing value, and list only infinities")
    add("--once", action="store_true", help="leave out the second pass, which tells whether the results repeat")
    return parser


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a positive number of seconds, not {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text!r}")
    return int(text)


def _count_from_0(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number, not {text!r}")
    return int(text)


def _worker_counts(text: str) -> list[int | str]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part == "auto" or part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"give a list such as 0,2,8,auto, not {text!r}")
    return [part if part == "auto" else int(part) for part in parts]
