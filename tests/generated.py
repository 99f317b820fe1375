"""The parts from which tests generate pipelines of integers."""

import contextlib
import itertools
import random

import numpy as np

import feedline as fl


def chunked(items, size, drop_last):
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    return [chunk for chunk in chunks if len(chunk) == size or not drop_last]


def total(batch):
    return int(np.sum(batch))


def numbered(pipeline):
    """Pipelines to put first, and one whose elements have fixed positions, with its length: this one, if it can be."""
    traits = pipeline._traits
    with contextlib.suppress(TypeError):
        if traits.indexed and not (traits.shuffled or traits.repeated) and (length := len(pipeline)):
            return [], pipeline, length
    return [pipeline], fl.source(range(9)), 9


def sampled(pipeline, n):
    before, last, length = numbered(pipeline)
    return fl.concat([*before, last.sample(1 + np.arange(length) % 3, 7 * n)])


def stratified(pipeline, n):
    before, last, length = numbered(pipeline)
    return fl.concat([*before, last.split([0.7, 0.3], n, stratify=np.arange(length) % n)[0]])


# Each turns a pipeline of integers into another; the second does the same to a list, if it isn't random.
OPERATORS = {
    "map": (lambda p, n: p.map(lambda x: x * 3 + n), lambda xs, n: [x * 3 + n for x in xs]),
    "filter": (lambda p, n: p.filter(lambda x: x % (n + 1)), lambda xs, n: [x for x in xs if x % (n + 1)]),
    "flat_map": (lambda p, n: p.flat_map(lambda x: range(x % 3)), lambda xs, n: [y for x in xs for y in range(x % 3)]),
    "take": (lambda p, n: p.take(5 * n), lambda xs, n: xs[: 5 * n]),
    "skip": (lambda p, n: p.skip(n), lambda xs, n: xs[n:]),
    "repeat": (lambda p, n: fl.concat([p, fl.source([n])]).repeat(2), lambda xs, n: [*xs, n] * 2),
    "endless": (
        lambda p, n: fl.concat([fl.source([n]), p]).repeat().take(9 * n),
        lambda xs, n: list(itertools.islice(itertools.cycle([n, *xs]), 9 * n)),
    ),
    "enumerate": (lambda p, n: p.enumerate().map(sum), lambda xs, n: [sum(pair) for pair in enumerate(xs)]),
    "batch": (lambda p, n: p.batch(n).map(total), lambda xs, n: [sum(c) for c in chunked(xs, n, False)]),
    "drop_last": (
        lambda p, n: p.batch(n, drop_last=True).unbatch().map(int),
        lambda xs, n: list(itertools.chain(*chunked(xs, n, True))),
    ),
    "zip": (
        lambda p, n: fl.zip(fl.source(range(n)).repeat(), p).map(sum),
        lambda xs, n: [position % n + x for position, x in enumerate(xs)],
    ),
    "sample": (sampled, None),
    "stratify": (stratified, None),
    "shuffle": (lambda p, n: p.shuffle(n + 1), None),
    "random_map": (lambda p, n: p.random_map(lambda x, rng: x + int(rng.integers(99))), None),
    "globals": (lambda p, n: p.map(lambda x: x + random.randrange(99) + np.random.randint(99)), None),
    "bucket": (lambda p, n: p.bucket(lambda x: x % 7, [1, 4], n).map(total), None),
    "pack": (
        lambda p, n: (
            p.map(lambda x: np.full(x % 9, x))
            .pack(n + 2, split=("long", "any")[n % 2])
            .map(lambda row: total(row["tokens"]))
        ),
        None,
    ),
    "map many": (
        lambda p, n: p.map(lambda xs: [x * 2 + n for x in xs], batch=2 * n),
        lambda xs, n: [x * 2 + n for x in xs],
    ),
    "failing many": (lambda p, n: p.map(lambda xs: [x + 1 // ((x - n) % 11) for x in xs], batch=n + 2), None),
    "budget": (lambda p, n: p.bucket(lambda x: x % 7 / 2, [1][: n % 2], budget=2.5 + n).map(total), None),
    "static": (
        lambda p, n: (
            p.map(lambda x: np.full(x % 7, x))
            .bucket(len, [2, 6], budget=5 + n, pad=-1, pad_to="boundary", pad_last=True, mask=True)
            .map(lambda pair: total(pair[0][pair[1]]) + pair[0].size)
        ),
        None,
    ),
    "best fit": (
        lambda p, n: (
            p.map(lambda x: np.full(x % 9, x)).pack(n + 4, window=2 * n).batch(2).map(lambda b: total(b["tokens"]))
        ),
        None,
    ),
    "mix": (lambda p, n: fl.mix([p, fl.source(range(4 * n))], [3, 1], until=("first", "all")[n % 2]), None),
    "failing": (lambda p, n: p.map(lambda x: x + 1 // ((x - n) % 11)), None),
}
SOURCES = {
    "source": lambda count: fl.source(range(count)),
    "arrays": lambda count: fl.arrays(np.arange(count)).map(int),
    "zip": lambda count: fl.zip({"a": fl.stream(lambda: range(count)), "b": fl.source(range(count))}).map(
        lambda pair: 2 * pair["a"] - pair["b"]
    ),
    "stream": lambda count: fl.stream(lambda: range(count)),
    "shards": lambda count: fl.stream(lambda shard: range(shard, count, 3), shards=[0, 1, 2]),
    "many shards": lambda count: fl.stream(
        lambda shard: range(8 * shard, min(count, 8 * shard + shard % 9)), shards=30
    ),
    "order": lambda count: fl.source(range(count), order=lambda epoch, rng: range(count)),
}


def build(source, count, operators):
    """A pipeline, and its elements if a plain list can tell them."""
    pipeline, expected = SOURCES[source](count), None if source == "many shards" else list(range(count))
    for name, n in operators:
        if not (name == "skip" and pipeline._traits.shuffled):
            on_pipeline, on_list = OPERATORS[name]
            pipeline = on_pipeline(pipeline, n)
            expected = None if expected is None or on_list is None else on_list(expected, n)
    return pipeline, expected
