"""What ten times the size costs each operator, in CPU time with `workers=0`. Ten is linear."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Probe

SIZE = 10_000


def numbers(count: int) -> Any:
    return fl.source(range(count))


def streamed(count: int) -> Any:
    return fl.stream(lambda shard: range(100), shards=count // 100)


PIPELINES: dict[str, Callable[[int], Any]] = {
    "shuffle": lambda n: numbers(n).shuffle().random_map(lambda x, _: x).batch(100),
    "one batch": lambda n: numbers(n).map(lambda x: np.full(4, x)).batch(n),
    "filter": lambda n: numbers(n).filter(lambda x: x % 3).flat_map(lambda x: [x, x]).batch(100),
    "shards": lambda n: streamed(n).batch(100),
    "window": lambda n: streamed(n).shuffle(n // 2).batch(100),
    "laps": lambda n: numbers(100).shuffle().repeat(n // 100).batch(100),
    "parts of concat": lambda n: fl.concat([numbers(100) for _ in range(n // 100)]).batch(100),
    "parts of mix": lambda n: fl.mix([numbers(1000) for _ in range(n // 1000)], [1] * (n // 1000)).batch(100),
    "shuffled mix": lambda n: fl.mix([numbers(n // 10), numbers(n // 10)], [1, 1]).shuffle().batch(100),
    "bucket": lambda n: numbers(n).bucket(lambda x: x % 50, [10, 20], 100),
    "pack": lambda n: numbers(n // 10).map(lambda x: np.arange(x % 50)).pack(n // 100).batch(4),
    "leaves": lambda n: numbers(64).map(lambda x: dict.fromkeys(range(n // 100), x)).batch(8),
    "cache": lambda n: numbers(n // 10).cache().shuffle().batch(100),
    "ranks": lambda n: numbers(n * 100).shuffle().shard(0, n // 100, tail="drop").take(5000).batch(100),
    "concurrency": lambda n: numbers(n // 10).map(abs, concurrency=8).batch(100),
}


def growth(make: Callable[[int], Any]) -> float:
    def seconds(size: int) -> float:
        began = time.process_time()
        with fl.Loader(make(size), workers=0, seed=0) as loader:
            for _ in loader:
                pass
        return time.process_time() - began

    small = min(seconds(SIZE) for _ in range(3))
    return seconds(10 * SIZE) / small


PROBES = [Probe(name.replace(" ", "-"), name, partial(growth, make), "x", 13) for name, make in PIPELINES.items()]
