"""Runs each target in a process of its own, and reports each kind of finding once, with the command that repeats it."""

import argparse
import faulthandler
import itertools
import logging
import math
import multiprocessing
import pkgutil
import random
import resource
import signal
import struct
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import feedline as fl
from soak.fuzz.target import Sample

_MODULES = {
    "records": ["tar", "tfrecord", "example", "delimited", "json_lines"],
    "stored": ["index", "shard_cache", "disk_cache", "written", "state", "torch_state"],
    "media": ["image", "audio", "video"],
}
TARGETS = {name: f"soak.fuzz.{module}:{name}" for module, names in _MODULES.items() for name in names}

_CPU_SECONDS, _SECONDS = 5, 60  # for one input. The second limit ends the process, wherever it is stuck.
_MOST_GROWTH, _MOST_MEMORY = 300 << 20, 4 << 30  # bytes: of the peak, for one input; and of the process
_FOUND = 86  # the exit code after findings


class _TooSlow(BaseException):
    """No handler of the parser's catches this."""


def _give_up(*_: object) -> None:
    raise _TooSlow(f"it took over {_CPU_SECONDS} s of CPU time")


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def try_input(sample: Sample, content: bytes) -> str:
    """Says whether it was read or refused, and raises whatever else came of it."""
    peak, outcome = _peak(), "read"
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    try:
        sample.check(content)
    except fl.FeedlineError as error:
        outcome, cause = "refused", error.__cause__
        if isinstance(cause, IndexError | struct.error) and "feedline" in Path(_origin(cause).filename).parts:
            raise  # its words would mean nothing to a user
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    assert _peak() - peak < _MOST_GROWTH, f"it took {_peak() - peak:,} bytes of memory"
    return outcome


def _origin(error: BaseException) -> traceback.FrameSummary:
    return traceback.extract_tb(error.__traceback__)[-1]


def _fuzz(name: str, arguments: argparse.Namespace, folder: Path, current: Any) -> None:
    """`current` is shared with the parent, which thus knows the input that crashed this process."""
    warnings.simplefilter("ignore")
    logging.disable()
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _give_up)
    samples = list(pkgutil.resolve_name(TARGETS[name])(folder))
    for sample in samples:
        sample.check(sample.content)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    tally, seen, deadline = Counter[str](), set(), time.monotonic() + arguments.seconds
    for number in itertools.count(arguments.first):
        if tally.total() >= arguments.inputs or time.monotonic() > deadline:
            break
        current.value, sample = number, samples[number % len(samples)]
        content = sample.mutate(random.Random(f"{arguments.seed} {number}"), sample.content)
        signal.alarm(_SECONDS)
        try:
            tally[try_input(sample, content)] += 1
        except (Exception, _TooSlow) as error:
            tally["FAILED"] += 1
            if (kind := (type(error), _origin(error).lineno, str(error)[:25])) not in seen:
                seen.add(kind)
                _report(name, arguments.seed, number, "".join(traceback.format_exception(error, limit=-4)))
    print(f"{name:12} {tally.total():>9,} inputs: {', '.join(f'{n:,} {what}' for what, n in sorted(tally.items()))}")
    sys.exit(_FOUND if seen else 0)


def _report(name: str, seed: int, number: int, what: str) -> None:
    command = f"python -m soak.fuzz {name} --seed {seed} --first {number} --inputs 1"
    print(f"FAILED: {command}\n{what}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m soak.fuzz", description="Feeds damaged data to the parsers.")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inputs", type=int, default=1000, help="for each target")
    parser.add_argument("--seconds", type=float, default=math.inf, help="for each target, at most")
    parser.add_argument("--first", type=int, default=0, help="the number of the first input")
    arguments, context, codes = parser.parse_args(), multiprocessing.get_context("fork"), []
    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"there is no target {unknown.pop()}")
    for name in arguments.targets or TARGETS:
        current = context.RawValue("q", arguments.first)
        pkgutil.resolve_name(TARGETS[name])  # here, so that later targets share its imports
        with tempfile.TemporaryDirectory(prefix="fuzz-") as folder:
            process = context.Process(target=_fuzz, args=(name, arguments, Path(folder), current))
            process.start()
            process.join()
        codes.append(process.exitcode)
        if process.exitcode not in (0, _FOUND):
            _report(name, arguments.seed, current.value, f"its process ended with exit code {process.exitcode}")
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
