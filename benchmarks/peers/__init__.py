"""The usual contenders. Each peer's module imports its framework, so only that peer's own process loads it."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import CORES, Contender, Epochs, Setting, grid
from benchmarks.support.batching import Batches, Fetch, fetch_samples

WORKERS = sorted({1, CORES, CORES + 1})

SEARCH = {
    "torch": [
        *grid(collate=["numpy", "to tensors"], workers=WORKERS, prefetch=[2]),
        *grid(collate=["numpy"], workers=[CORES], prefetch=[8]),
    ],
    "keras": [*grid(threads=WORKERS[1:], queue=[3, 10]), *grid(processes=WORKERS[1:], queue=[10])],
    "tfdata": grid(parallel_calls=[*WORKERS, "autotune"], prefetch=[2]),
    "grain": [*grid(threads=WORKERS, prefetch=[4, 16]), *grid(processes=[CORES], prefetch=[4])],
    "spdl": [*grid(threads=WORKERS, prefetch=[2, 16]), *grid(processes=WORKERS[1:], prefetch=[4])],
}
# These have a setting of their own (`repeat`, `continuous`) for going on into the next epoch, and are given it.
WORK_AHEAD = {"tfdata", "grain", "spdl"}


def peer(
    name: str, batch_size: int, best: Sequence[Setting], fetch: Fetch = fetch_samples, also: Sequence[Setting] = ()
) -> Contender:
    """The peer of this package's module `name`. `also` adds to the settings that a search tries."""
    module = f"{__name__}.{name}"

    def build(data: Any, **setting: Any) -> Iterable[Any]:
        return importlib.import_module(module).build(Batches(data, batch_size, fetch), **setting)

    search = [*SEARCH[name], *also]
    return Contender(name, build, imports=[module], best=best, search=search, works_ahead=name in WORK_AHEAD)


def plain_loop(batch_size: int, fetch: Fetch = fetch_samples) -> Contender:
    return Contender("plain", partial(Batches, batch_size=batch_size, fetch=fetch), role="plain")


def by_hand(share: Callable[[Any, int, int], Iterator[Any]]) -> list[Contender]:
    """`share(data, worker, workers)` gives one worker's batches: as a plain loop, and in torch's workers."""

    def with_torch(data: Any, workers: int) -> Iterable[Any]:
        from benchmarks.peers.torch import stream

        return stream(partial(share, data), workers)

    return [
        Contender("plain", lambda data: Epochs(partial(share, data, 0, 1)), role="plain"),
        Contender("torch", with_torch, imports=["torch"], best=grid(workers=[CORES]), search=grid(workers=WORKERS)),
    ]
