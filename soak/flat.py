"""Checks that memory and descriptors stay flat, over one long pass and over many short ones."""

import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import feedline as fl
from tests.support import descendants

_READINGS = 20
_MEMORY_SLACK, _DESCRIPTOR_SLACK = 4e6, 2


def _in_tens(pipeline: fl.Pipeline) -> fl.Pipeline:
    """Batches of two, ten to a task, so that a million don't take long."""
    return pipeline.batch(20).flat_map(lambda batch: batch.reshape(-1, 2))


# Each has `n` batches.
PIPELINES: dict[str, Callable[[int], fl.Pipeline]] = {
    "map": lambda n: _in_tens(fl.source(range(2 * n)).shuffle().map(abs)),
    "arrays": lambda n: fl.source(range(n)).map(lambda x: np.full(2048, x)).batch(1),
    "filter": lambda n: _in_tens(fl.source(range(3 * n)).filter(lambda x: x % 3)),
    "window": lambda n: _in_tens(fl.stream(lambda: range(2 * n)).shuffle(50)),
    "stream": lambda n: _in_tens(fl.stream(lambda shard: range(n // 5), shards=10).map(abs)),
    "all": lambda n: fl.stream(lambda: range(n + 1)).filter(bool).shuffle(50).batch(1),
}


def _memory(process: psutil.Process) -> int:
    """Without its share of mapped libraries, which depends on what else is running."""
    rows = map(str.split, Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines())
    return sum(int(row[1]) << 10 for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:"))


class Reading(NamedTuple):
    """Of this process and its descendants together."""

    memory: int
    descriptors: int

    @classmethod
    def take(cls) -> "Reading":
        gc.collect()
        family = [psutil.Process(), *descendants()]
        return cls(sum(map(_memory, family)), sum(each.num_fds() for each in family))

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
    assert early.memory, "this kernel doesn't tell how much memory a process holds"
    flat = late.memory <= early.memory + _MEMORY_SLACK and late.descriptors <= early.descriptors + _DESCRIPTOR_SLACK
    print(f"{name}, {epochs:,} x {batches:,} batches: {early}, then {late}: {'flat' if flat else 'GROWS'}", flush=True)
    return flat
