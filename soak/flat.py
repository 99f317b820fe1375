"""Checks that memory and descriptors stay flat, over one long pass and over many short ones."""

import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil

import feedline as fl
from tests.support import descendants

_READINGS = 20
_MEMORY_SLACK, _DESCRIPTOR_SLACK = 4e6, 2

# Each has one batch for each `n`.
PIPELINES: dict[str, Callable[[int], fl.Pipeline]] = {
    "map": lambda n: fl.source(range(2 * n)).shuffle().map(abs).batch(2),
    "large arrays": lambda n: fl.source(range(n)).map(lambda x: np.full(2048, x)).batch(1),
    "filter": lambda n: fl.source(range(2 * n)).filter(lambda x: x % 2).batch(1),
    "window": lambda n: fl.source(range(n)).flat_map(lambda x: [x, x]).shuffle(50).batch(2),
    "stream": lambda n: fl.stream(lambda shard: range(n), shards=2).map(abs).batch(2),
}


class Reading(NamedTuple):
    """Of this process and its descendants together."""

    memory: int
    descriptors: int

    @classmethod
    def take(cls) -> "Reading":
        gc.collect()
        family = [psutil.Process(), *descendants()]
        return cls(sum(each.memory_full_info().pss for each in family), sum(each.num_fds() for each in family))

    @classmethod
    def peak(cls, readings: list["Reading"]) -> "Reading":
        return cls(*map(max, zip(*readings)))

    def __str__(self) -> str:
        return f"{self.memory / 1e6:.1f} MB and {self.descriptors} descriptors"


def _passes(loader: fl.Loader, epochs: int) -> Iterator[Any]:
    for _ in range(epochs):
        yield from loader


def is_flat(name: str, batches: int, epochs: int) -> bool:
    """Compares the peak of the second quarter of the run, when buffers have filled, with that of the last."""
    total, count, readings = batches * epochs, 0, []
    with fl.Loader(PIPELINES[name](batches), workers=2, seed=0) as loader:
        for count, _ in enumerate(_passes(loader, epochs), 1):
            if count % (total // _READINGS) == 0:
                readings.append(Reading.take())
    assert count == total, f"{name} gave {count} batches of {total}"
    quarter = _READINGS // 4
    early, late = Reading.peak(readings[quarter : 2 * quarter]), Reading.peak(readings[-quarter:])
    flat = late.memory <= early.memory + _MEMORY_SLACK and late.descriptors <= early.descriptors + _DESCRIPTOR_SLACK
    print(f"{name}, {epochs:,} x {batches:,} batches: {early}, then {late}: {'flat' if flat else 'GROWS'}", flush=True)
    return flat
