"""feedline's engine on default settings, beside five peers on their best."""

from functools import partial

from benchmarks.harness import CORES, Contender, Target, Workload, grid
from benchmarks.peers import WORKERS, peer, plain_loop
from benchmarks.support.datasets import Columns, Rows, Scaled, Texts, take
from benchmarks.support.ours import feedline, shuffled_arrays, shuffled_source
from benchmarks.support.photographs import Photographs

# The winners of `--search` on two cores.
PURE_PYTHON = {
    "torch": grid(collate=["numpy"], workers=[CORES], prefetch=[2]),
    "keras": grid(processes=[CORES], queue=[10]),
    "tfdata": grid(parallel_calls=[1], prefetch=[2]),
    "grain": grid(processes=[CORES], prefetch=[4]),
    "spdl": grid(processes=[CORES + 1], prefetch=[4]),
}
BEST = {
    "small": {
        "torch": grid(collate=["numpy"], workers=[CORES], prefetch=[2]),
        "keras": grid(threads=[CORES], queue=[10]),
        "tfdata": grid(parallel_calls=[CORES], prefetch=[2]),
        "grain": grid(threads=[1, CORES], prefetch=[16]),
        "spdl": grid(threads=[CORES + 1], prefetch=[16]),
    },
    "rows": {
        "torch": grid(collate=["to tensors"], workers=[CORES], prefetch=[2]),
        "keras": grid(threads=[CORES], queue=[10]),
        "tfdata": grid(parallel_calls=[1], prefetch=[2]),
        "grain": grid(threads=[1, CORES], prefetch=[4]),
        "spdl": grid(threads=[1], prefetch=[16]),
    },
    "large": {
        "torch": grid(collate=["default"], workers=[CORES], prefetch=[2]),
        "keras": grid(threads=[CORES], queue=[3]),
        "tfdata": grid(parallel_calls=[CORES], prefetch=[2]),
        "grain": grid(threads=[CORES + 1], prefetch=[16]),
        "spdl": grid(threads=[CORES + 1], prefetch=[16]),
    },
    "tokens": PURE_PYTHON,
    "jpeg": {
        "torch": grid(collate=["default"], workers=[CORES + 1], prefetch=[2]),
        "keras": grid(threads=[CORES], queue=[3]),
        "tfdata": grid(parallel_calls=[CORES + 1], prefetch=[2]),
        "grain": grid(threads=[CORES], prefetch=[4]),
        "spdl": grid(threads=[CORES + 1], prefetch=[2]),
    },
    "short": PURE_PYTHON,
    "arrays": {
        "torch": grid(collate=["to tensors"], workers=[1], prefetch=[2]),
        "keras": grid(threads=[CORES], queue=[3]),
        "tfdata": grid(parallel_calls=[1], prefetch=[8], native=[True]),
        "grain": grid(threads=[1], prefetch=[4]),
        "spdl": grid(threads=[CORES], prefetch=[2]),
    },
}

AHEAD_OF_ALL = [Target(1), Target(1, over="plain")]
USES_EVERY_CORE = [Target(1), Target(0.9 * CORES, over="plain")]


def per_sample(workload: str, batch_size: int) -> list[Contender]:
    also = {"torch": grid(collate=["default"], workers=WORKERS[1:], prefetch=[2])}
    peers = [peer(name, batch_size, best, also=also.get(name, ())) for name, best in BEST[workload].items()]
    return [feedline(shuffled_source(batch_size)), plain_loop(batch_size), *peers]


def per_batch(workload: str, batch_size: int) -> list[Contender]:
    also = {"tfdata": grid(parallel_calls=WORKERS, prefetch=[2, 8], native=[True])}
    peers = [peer(name, batch_size, best, take, also.get(name, ())) for name, best in BEST[workload].items()]
    return [feedline(shuffled_arrays(batch_size)), plain_loop(batch_size, take), *peers]


WORKLOADS = [
    Workload(
        "small", "32 floats and a label, batch 256", partial(Rows, 100_000, 32), per_sample("small", 256), [Target(2)]
    ),
    Workload(
        "rows",
        "28x28 floats from a 188 MB array, batch 512",
        partial(Rows, 60_000, 28, 28),
        per_sample("rows", 512),
        [Target(3)],
    ),
    Workload(
        "large",
        "3x224x224 floats, one multiply, batch 64",
        partial(Scaled, 2048, (3, 224, 224)),
        per_sample("large", 64),
        [Target(2.5)],
    ),
    Workload(
        "tokens", "Pure-Python tokenising, batch 32", partial(Texts, 2048), per_sample("tokens", 32), USES_EVERY_CORE
    ),
    Workload(
        "jpeg",
        "Pillow decode, crop, resize of 500x375 JPEGs, batch 16",
        partial(Photographs, 512),
        per_sample("jpeg", 16),
        USES_EVERY_CORE,
    ),
    Workload(
        "short",
        "Epochs of six batches of 32, tokenising",
        partial(Texts, 6 * 32),
        [*per_sample("short", 32), feedline(shuffled_source(32), name="frozen", frozen=True)],
        [*AHEAD_OF_ALL, Target(1.8, contender="frozen")],
    ),
    Workload(
        "arrays",
        "`fl.arrays` on the 188 MB array, batch 512; the plain loop uses `take`",
        partial(Columns, 60_000, 28, 28),
        per_batch("arrays", 512),
        [Target(1, over="plain")],
    ),
]
