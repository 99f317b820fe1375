import argparse
import itertools
import math
import signal
import sys
import time

from soak import flat
from soak.faults import FAULTS
from soak.rounds import HANG, Soak


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m soak", description="Runs generated pipelines under faults.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="stop after this long (default: 60, unless --faults is given)")
    parser.add_argument("--faults", type=int, help="stop after this many kills, stops and interrupts")
    parser.add_argument("--round", type=int, help="play only this round, again and again")
    parser.add_argument("--hang", type=float, default=HANG, help="the seconds without a batch that count as a hang")
    parser.add_argument("--flat", nargs="*", choices=flat.PIPELINES, help="watch memory and descriptors instead")
    parser.add_argument("--batches", type=int, default=1_000_000, help="of the long pass of --flat")
    parser.add_argument("--epochs", type=int, default=1000, help="the short passes of --flat")
    return parser.parse_args()


def _check_flatness(arguments: argparse.Namespace) -> None:
    shapes = [(arguments.batches, 1), (20, arguments.epochs)]
    verdicts = [flat.is_flat(name, *shape) for name in arguments.flat or flat.PIPELINES for shape in shapes]
    sys.exit(0 if all(verdicts) else 1)


def _inject_faults(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    soak, began = Soak(arguments.seed, arguments.hang), time.monotonic()
    seconds = arguments.seconds or (math.inf if arguments.faults else 60)

    def faults() -> int:
        return sum(soak.tally[kind] for kind in FAULTS)

    def is_done() -> bool:
        return time.monotonic() - began >= seconds or faults() >= (arguments.faults or math.inf)

    soak.run(itertools.count() if arguments.round is None else itertools.repeat(arguments.round), is_done)
    for name in [*FAULTS, *sorted(soak.tally.keys() - FAULTS)]:
        print(f"{soak.tally[name]:>9,}  {name}")
    print(f"passed: {faults():,} faults in {time.monotonic() - began:.0f} s, with seed {arguments.seed}")


if __name__ == "__main__":
    arguments = _arguments()
    _inject_faults(arguments) if arguments.flat is None else _check_flatness(arguments)
