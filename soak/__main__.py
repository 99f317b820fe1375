import argparse
import math
import signal
import sys
from pathlib import Path

import feedline as fl
from soak import flat
from soak.rounds import HANG, KINDS
from soak.shifts import Soak


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m soak", description="Runs generated loaders and writes under faults.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", nargs="+", choices=KINDS, default=list(KINDS), help="of rounds (default: all)")
    parser.add_argument("--seconds", type=float, help="stop after this long (default: 60, unless --rounds is given)")
    parser.add_argument("--rounds", type=int, default=math.inf, help="stop after this many of each kind")
    parser.add_argument("--failures", type=int, default=math.inf, help="stop after this many rounds have failed")
    parser.add_argument("--first", type=int, default=0, help="begin with this round")
    parser.add_argument("--round", type=int, help="play only this round, again and again")
    parser.add_argument("--hang", type=float, default=HANG, help="the seconds without a batch that count as a hang")
    parser.add_argument("--flat", nargs="*", choices=flat.PIPELINES, help="watch memory and descriptors instead")
    parser.add_argument("--batches", type=int, default=1_000_000, help="of the long pass of --flat")
    parser.add_argument("--epochs", type=int, default=1000, help="the short passes of --flat")
    return parser.parse_args()


def _is_flat(arguments: argparse.Namespace) -> bool:
    shapes = [(arguments.batches, 1), (20, arguments.epochs)]
    verdicts = [flat.is_flat(name, *shape) for name in arguments.flat or flat.PIPELINES for shape in shapes]
    return all(verdicts)


def _survives_faults(arguments: argparse.Namespace) -> bool:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    print(f"soaking the feedline in {Path(fl.__file__).parent}")
    soak = Soak(
        arguments.seed,
        arguments.kind,
        first=arguments.first if arguments.round is None else arguments.round,
        repeats=arguments.round is not None,
        seconds=arguments.seconds or (60 if arguments.rounds == math.inf else math.inf),
        rounds=arguments.rounds,
        failures=arguments.failures,
        hang=arguments.hang,
    )
    soak.run()
    print(soak.summary())
    return not soak.replays


if __name__ == "__main__":
    arguments = _arguments()
    has_passed = _survives_faults(arguments) if arguments.flat is None else _is_flat(arguments)
    sys.exit(0 if has_passed else 1)
