"""The names that a suite is written with.

A suite is a module in `benchmarks/` with a list `WORKLOADS`. Every contender's process imports it, so it imports
frameworks only inside its functions and makes no data until it is asked.

`lineup.py` lists the workloads that an ordinary run has.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Setting = Mapping[str, Any]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BEST_PEER = "best peer"


def grid(**choices: Iterable[Any]) -> list[Setting]:
    """Every combination of the choices."""
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


def last_item(batch: Any) -> Any:
    return batch[-1]


def every_index(data: Any) -> np.ndarray:
    return np.arange(len(data))


def own_cpu_seconds(data: Any) -> float:
    return time.process_time()


@dataclass(frozen=True)
class Epochs:
    """Makes a loader out of a function that gives the batches of one epoch."""

    one_epoch: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.one_epoch())


@dataclass(frozen=True)
class Contender:
    """One way to load a workload. `build(data, **setting)` gives a loader, and each pass over that is an epoch."""

    name: str
    build: Callable[..., Iterable[Any]]
    role: Literal["feedline", "plain", "peer"] = "peer"
    imports: Sequence[str] = ()
    """Modules to import before the clock for the first batch starts."""
    convert: Callable[[Any], object] | None = None
    """Writes the data in the contender's own format, off the clock."""
    best: Sequence[Setting] = ({},)
    """The settings of an ordinary run, each in a process of its own."""
    search: Sequence[Setting] = ()
    """The settings that `--search` tries."""
    works_ahead: bool = False
    """It prefetches across epochs, so each turn opens with an untimed epoch that uses up what it made while idle."""


@dataclass(frozen=True)
class Target:
    """`contender` should be at least `ratio` times as fast as `over`: a contender's name, or the best peer."""

    ratio: float
    over: str = BEST_PEER
    contender: str = "feedline"
    from_first_epoch: bool = False
    """It holds for the first epoch too, where the workload's `first_epoch_counts`."""


@dataclass(frozen=True)
class Workload:
    """Work that every contender does on the same `data()`, which each one's process makes before any clock starts."""

    name: str
    title: str
    data: Callable[[], Any]
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
    ids: Callable[[Any], Any] = last_item
    """From a batch, one non-negative integer for each sample."""
    expected: Callable[[Any], np.ndarray] = every_index
    """From the data, the ids of one whole epoch, in any order."""
    check: Callable[[Any, list[Any]], None] | None = None
    """Gets the data and a contender's first few batches, off the clock, and raises if the values are wrong."""
    model: Callable[[], Callable[[Any], None]] | None = None
    """Makes a training step, which then runs on every batch."""
    trainer_seconds: Callable[[Any], float] = own_cpu_seconds
    """From the data, the CPU time so far of the processes that would train."""
    first_epoch_counts: bool = False
    """Caches make later epochs another job, so the first is timed in each round too, and ranked by itself."""
    unit: str = "samples"
