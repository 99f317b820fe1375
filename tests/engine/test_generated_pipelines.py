"""Generated pipelines and structures give the same bytes with 0, 1 and 3 workers, and what plain lists give."""

import collections
import dataclasses
import itertools
import types
from unittest import mock

import numpy as np
import pytest
from generated import OPERATORS, SOURCES, build, chunked
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fingerprint, one_pass

import feedline as fl
from feedline.engine import merging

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


def two_epochs(pipeline, workers, **options):
    with fl.Loader(pipeline, workers=workers, seed=5, max_errors=10**6, **options) as loader:
        return [(fingerprint(list(loader)), [(e.stage, e.sample) for e in loader.errors]) for _ in range(2)]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    source=st.sampled_from(sorted(SOURCES)),
    count=st.integers(0, 40),
    operators=st.lists(st.tuples(st.sampled_from(sorted(OPERATORS)), st.integers(1, 5)), max_size=5),
    size=st.integers(1, 7),
    options=st.sampled_from([{}, {"frozen": True}, {"prefetch_bytes": 1}]),
)
def test_generated_pipelines(source, count, operators, size, options):
    pipeline, expected = build(source, count, operators)
    pipeline = pipeline.batch(size)
    if expected is not None:
        assert [batch.tolist() for batch in one_pass(pipeline, workers=0)] == chunked(expected, size, False)
    assert two_epochs(pipeline, 0) == two_epochs(pipeline, 1, **options) == two_epochs(pipeline, 3, **options)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    source=st.sampled_from(sorted(SOURCES)),
    operators=st.lists(st.tuples(st.sampled_from(sorted(OPERATORS)), st.integers(1, 5)), max_size=3),
)
@mock.patch.object(merging, "_PROOF", 0)
def test_merging_tasks_changes_nothing(source, operators):
    pipeline = build(source, 60, [("globals", 0), *operators])[0]
    assert two_epochs(pipeline, 1) == two_epochs(pipeline, 0)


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


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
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


@pytest.mark.parametrize("source", ["source", "shards"])
@pytest.mark.parametrize("regrouping", ["filter", "flat_map", "bucket", "drop_last"])
def test_merged_tasks_that_are_regrouped_draw_fail_and_resume_as_single_ones_do(source, regrouping):
    operators = [("globals", 0), ("failing", 1), (regrouping, 2), ("globals", 0), ("random_map", 0)]
    pipeline = build(source, 1500, operators)[0].map(lambda x: (np.full(2, x), x)).batch(3)
    with fl.Loader(pipeline, workers=2, seed=5, max_errors=10**6) as loader:
        (expected, _), _ = epochs = two_epochs(pipeline, 0)
        assert two_epochs(pipeline, 2) == epochs
        taken = list(itertools.islice(loader, 150))
        loader.load_state_dict(loader.state_dict())
        assert fingerprint(taken + list(loader)) == expected


def test_merged_tasks_may_fill_one_array_again_and_again():
    scratch = np.zeros(40_000, np.uint8)

    def refill(i):
        scratch[:] = i % 251
        return scratch, scratch[:3]

    for pipeline in (
        fl.source(range(900)).map(refill).filter(len),
        fl.source(range(900)).flat_map(lambda i: [refill(i)]),
    ):
        for leaf in zip(*one_pass(pipeline.batch(2), workers=2)):
            assert np.concatenate(leaf)[:, -1].tolist() == [i % 251 for i in range(900)]


class Encoding(collections.UserDict):
    pass


def test_merged_tasks_leave_samples_of_other_classes_as_they_were_made():
    scratch = types.SimpleNamespace(x=np.zeros(1, int))

    def make(i):
        encoding = Encoding(ids=[i])
        encoding.words, scratch.x[0] = [i], i
        return encoding, scratch

    made = fl.source(range(1500)).map(make)
    for pipeline in (made, made.filter(len)):
        found = [(*encoding.words, *other.x) for encoding, other in one_pass(pipeline, workers=2)]
        assert found == [(i, i) for i in range(1500)]
    assert [encoding.words for encoding, _ in one_pass(made.take(2), workers=0)] == [[0], [1]]
