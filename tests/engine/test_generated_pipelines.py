"""Generated pipelines and structures give the same bytes with 0, 1 and 3 workers, and what plain lists give."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fingerprint, one_pass

import feedline as fl

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


@pytest.fixture(scope="module", autouse=True)
def _warm_template():
    """While one loader is open, others get their workers in milliseconds."""
    with fl.Loader(fl.source([0]), workers=1) as loader:
        list(loader)
        yield


def chunked(items, size, drop_last):
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    return [chunk for chunk in chunks if len(chunk) == size or not drop_last]


def total(batch):
    return int(np.sum(batch))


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
    "shuffle": (lambda p, n: p.shuffle(n + 1), None),
    "random_map": (lambda p, n: p.random_map(lambda x, rng: x + int(rng.integers(99))), None),
    "globals": (lambda p, n: p.map(lambda x: x + random.randrange(99) + np.random.randint(99)), None),
    "failing": (lambda p, n: p.map(lambda x: x + 1 // ((x - n) % 11)), None),
}
SOURCES = {
    "source": lambda count: fl.source(range(count)),
    "arrays": lambda count: fl.arrays(np.arange(count)).map(int),
    "stream": lambda count: fl.stream(lambda: range(count)),
    "shards": lambda count: fl.stream(lambda shard: range(shard, count, 3), shards=[0, 1, 2]),
    "order": lambda count: fl.source(range(count), order=lambda epoch, rng: range(count)),
}


def two_epochs(pipeline, workers, **options):
    with fl.Loader(pipeline, workers=workers, seed=5, max_errors=10**6, **options) as loader:
        return [(fingerprint(list(loader)), [(e.stage, e.sample) for e in loader.errors]) for _ in range(2)]


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    source=st.sampled_from(sorted(SOURCES)),
    count=st.integers(0, 40),
    operators=st.lists(st.tuples(st.sampled_from(sorted(OPERATORS)), st.integers(1, 5)), max_size=5),
    size=st.integers(1, 7),
    options=st.sampled_from([{}, {"frozen": True}, {"prefetch_bytes": 1}]),
)
def test_generated_pipelines(source, count, operators, size, options):
    pipeline, expected, shuffled = SOURCES[source](count), list(range(count)), False
    for name, n in operators:
        if not (name == "skip" and shuffled):
            on_pipeline, on_list = OPERATORS[name]
            pipeline, shuffled = on_pipeline(pipeline, n), shuffled or name == "shuffle"
            expected = None if expected is None or on_list is None else on_list(expected, n)
    pipeline = pipeline.batch(size)
    if expected is not None:
        assert [batch.tolist() for batch in one_pass(pipeline, workers=0)] == chunked(expected, size, False)
    assert two_epochs(pipeline, 0) == two_epochs(pipeline, 1, **options) == two_epochs(pipeline, 3, **options)


DTYPES = ["u1", "i8", "f2", ">f4", "c8", "?", "M8[s]", "U3", "i2,f4"]
LEAVES = st.one_of(
    st.tuples(st.sampled_from(DTYPES), st.sampled_from([(), (0,), (3,), (2, 0), (4, 5), (3000,), (150, 100)])).map(
        lambda leaf: lambda i: (np.arange(int(np.prod(leaf[1]))) + i).astype(leaf[0]).reshape(leaf[1]).T
    ),
    st.sampled_from([int, float, str, np.float32, lambda i: bytes(i), lambda i: None, lambda i: [i, i]]),
)
CONTAINERS = [
    tuple,
    lambda parts: ["name", *parts, None],
    lambda parts: {f"k{number}": part for number, part in enumerate(parts)},
    lambda parts: Pair(parts[0], parts[-1]),
    lambda parts: Box(parts[0]),
]
STRUCTURES = st.recursive(
    LEAVES,
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), st.lists(inner, min_size=1, max_size=4)).map(
        lambda node: lambda i: node[0]([make(i) for make in node[1]])
    ),
    max_leaves=12,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(make=STRUCTURES, route=st.sampled_from(["samples", "batches", "filtered", "streamed"]))
def test_generated_structures(make, route):
    made = fl.source(range(14)).map(make)
    pipeline = {
        "samples": made,
        "batches": made.batch(6),
        "filtered": made.filter(lambda _: True).batch(6),
        "streamed": fl.stream(lambda: map(make, range(14))).map(lambda sample: sample).batch(6),
    }[route]
    expected = fingerprint([make(i) for i in range(14)] if route == "samples" else one_pass(made.batch(6), workers=0))
    for workers in (0, 1, 3):
        assert fingerprint(one_pass(pipeline, workers=workers)) == expected


@pytest.mark.parametrize("source", ["source", "stream"])
@pytest.mark.parametrize("batched", [False, True])
def test_merged_tasks_draw_as_single_ones_do(source, batched):
    pipeline = OPERATORS["globals"][0](SOURCES[source](3000), 0)
    pipeline = pipeline.batch(2) if batched else pipeline
    assert two_epochs(pipeline, 2) == two_epochs(pipeline, 0)
