"""feedline's engine on default settings, beside torch, Grain and SPDL on their best, all calling the same dataset."""

import importlib
from collections.abc import Iterable
from functools import partial
from typing import Any

from benchmarks.harness import CORES, Contender, Setting, Target, Workload, grid
from benchmarks.support.batching import Batches, Fetch, fetch_samples
from benchmarks.support.datasets import Columns, Rows, Scaled, Texts, take
from benchmarks.support.ours import feedline
from benchmarks.support.photographs import Photographs

WORKERS = sorted({1, CORES, CORES + 1})
SEARCH = {
    "torch": grid(collate=["default", "numpy", "to tensors"], workers=WORKERS),
    "grain": [*grid(threads=WORKERS, prefetch=[4, 16]), *grid(processes=[CORES], prefetch=[4])],
    "spdl": [*grid(threads=WORKERS, prefetch=[2, 16]), *grid(processes=WORKERS[1:], prefetch=[4])],
}

# The winners of `--search` on two cores. Large samples are raced against parallel settings only.
PURE_PYTHON = {
    "torch": grid(collate=["numpy"], workers=[CORES]),
    "grain": grid(processes=[CORES], prefetch=[4]),
    "spdl": grid(processes=[CORES + 1], prefetch=[4]),
}
SMALL = {
    "torch": grid(collate=["numpy"], workers=[CORES]),
    "grain": grid(threads=[1, CORES], prefetch=[16]),
    "spdl": grid(threads=[CORES + 1], prefetch=[16]),
}
ROWS = {
    "torch": grid(collate=["to tensors"], workers=[CORES]),
    "grain": grid(threads=[1, CORES], prefetch=[4]),
    "spdl": grid(threads=[1], prefetch=[16]),
}
LARGE = {
    "torch": grid(collate=["default"], workers=[CORES]),
    "grain": grid(threads=[CORES + 1], prefetch=[16]),
    "spdl": grid(threads=[CORES + 1], prefetch=[16]),
}
JPEG = {
    "torch": grid(collate=["default"], workers=[CORES + 1]),
    "grain": grid(threads=[CORES], prefetch=[4]),
    "spdl": grid(threads=[CORES + 1], prefetch=[2]),
}
ARRAYS = {"grain": grid(threads=[1], prefetch=[4]), "spdl": grid(threads=[CORES], prefetch=[2])}


def contenders(best: dict[str, list[Setting]], batch_size: int, fetch: Fetch = fetch_samples) -> list[Contender]:
    def pipeline(fl: Any, data: Any) -> Any:
        source = fl.arrays(*data.columns) if fetch is take else fl.source(data)
        return source.shuffle().batch(batch_size)

    def peer(name: str) -> Contender:
        module = f"benchmarks.peers.{name}"

        def build(data: Any, **setting: Any) -> Iterable[Any]:
            return importlib.import_module(module).build(Batches(data, batch_size, fetch), **setting)

        # Grain and SPDL have a setting for going on into the next epoch, and are given it.
        ahead = name != "torch"
        return Contender(name, build, imports=[module], best=best[name], search=SEARCH[name], works_ahead=ahead)

    plain = Contender("plain", partial(Batches, batch_size=batch_size, fetch=fetch), role="plain")
    return [feedline(pipeline), plain, *map(peer, best)]


FROZEN = feedline(lambda fl, data: fl.source(data).shuffle().batch(32), name="frozen", frozen=True)
USES_EVERY_CORE = [Target(1), Target(0.9 * CORES, over="plain")]

WORKLOADS = [
    Workload("small", "32 floats, batch 256", partial(Rows, 100_000, 32), contenders(SMALL, 256), [Target(2)]),
    Workload("rows", "28x28 floats, batch 512", partial(Rows, 60_000, 28, 28), contenders(ROWS, 512), [Target(3)]),
    Workload(
        "large",
        "3x224x224 floats, one multiply, batch 64",
        partial(Scaled, 2048, (3, 224, 224)),
        contenders(LARGE, 64),
        [Target(2.5)],
    ),
    Workload("tokens", "Word pieces, batch 32", partial(Texts, 2048), contenders(PURE_PYTHON, 32), USES_EVERY_CORE),
    Workload("jpeg", "Crops of 500x375, batch 16", partial(Photographs, 512), contenders(JPEG, 16), USES_EVERY_CORE),
    Workload(
        "short",
        "Epochs of six batches of 32, tokenising",
        partial(Texts, 6 * 32),
        [*contenders(PURE_PYTHON, 32), FROZEN],
        [Target(1), Target(1, over="plain"), Target(1.8, contender="frozen")],
    ),
    Workload(
        "arrays",
        "`fl.arrays` on the 188 MB array, batch 512; the others use `take`",
        partial(Columns, 60_000, 28, 28),
        contenders(ARRAYS, 512, take),
        [Target(1, over="plain")],
    ),
]
