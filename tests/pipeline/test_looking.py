"""`len(p)`, `p[i]`, `p.peek(n)` and `p.spec()` show what a loader gives, and make no pipeline pass for a dataset."""

import collections
import random

import numpy as np
import pytest
from generated import OPERATORS, SOURCES, build
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fingerprint, one_pass

import feedline as fl

Pair = collections.namedtuple("Pair", "left right")
SOUND = sorted(name for name in OPERATORS if "failing" not in name)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    source=st.sampled_from([*sorted(SOURCES), *["source", "arrays"] * 3]),
    operators=st.lists(st.tuples(st.sampled_from(SOUND), st.integers(1, 5)), max_size=3),
    size=st.sampled_from([None, 3]),
)
def test_a_look_shows_the_first_epoch_of_seed_0(source, operators, size):
    pipeline = build(source, 20, operators)[0]
    pipeline = pipeline.batch(size) if size else pipeline
    expected = one_pass(pipeline, workers=0, seed=0)
    assert fingerprint(pipeline.peek(4)) == fingerprint(expected[:4])
    if pipeline._traits.indexed:
        assert len(pipeline) == len(expected)
        for index in (0, len(expected) // 2, -1) if expected else ():
            assert fingerprint(pipeline[index]) == fingerprint(expected[index])


def test_only_the_wanted_element_is_computed_and_the_global_generators_stay():
    calls, before = [], (random.getstate(), np.random.get_state()[1].tolist())
    pipeline = fl.source(range(10**12)).map(lambda x: calls.append(x) or x + 0 * random.random())
    assert (len(pipeline), pipeline[np.int64(10**11)], calls) == (10**12, 10**11, [10**11])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_lengths_and_indices_that_do_not_exist():
    three = fl.source(range(3))
    for index in (3, -4):
        with pytest.raises(IndexError, match="has 3 elements"):
            three[index]
    with pytest.raises(TypeError, match=r"\.skip\(a\)\.take\(n\)"):
        three[1:]
    with pytest.raises(TypeError, match="not known before it has run"):
        len(three.filter(bool))
    with pytest.raises(TypeError, match="only be read in order"):
        three.filter(bool)[0]
    for endless in (three.repeat(), three.filter(bool).repeat()):
        with pytest.raises(TypeError, match="never ends"):
            len(endless)
    assert three.repeat()[100] == 1
    assert three.filter(bool).cache()[1] == 2
    assert len(fl.stream(lambda: range(7), length=7).batch(2)) == 4


def test_an_error_names_its_sample():
    with pytest.raises(ZeroDivisionError) as caught:
        fl.source([1, 0]).map(lambda x: 1 / x)[1]
    assert "on sample 1" in caught.value.__notes__[0]


def test_a_pipeline_is_true_and_is_no_collection():
    assert fl.source([]) and fl.source([1]).repeat() and fl.stream(list)
    for use in (list, fl.source, lambda pipeline: 1 in pipeline):
        with pytest.raises(TypeError, match=r"feedline\.Loader|iterable"):
            use(fl.source([1]))
    with pytest.raises(TypeError, match="arrays takes arrays"):
        fl.arrays(fl.source([1]))


def test_a_spec_says_what_the_elements_share_and_checks_them():
    def make(i):
        arrays = Pair(np.zeros((i, 3), np.uint8), np.float32(i))
        return {"arrays": arrays, "name": str(i), "ids": [1] * i, "turns": [{}] * i, "some": i or None, "n": (i, 0.5)}

    pipeline = fl.source(range(6)).map(make)
    arrays = Pair(((None, 3), "uint8"), ((), "float32"))
    expected = {"arrays": arrays, "name": str, "ids": list, "turns": list, "some": None, "n": (int, float)}
    assert pipeline.spec() == pipeline.filter(len).spec() == expected
    assert len(one_pass(pipeline.check(expected), workers=0)) == 6
    assert fl.arrays(np.zeros((1000, 2))).batch(10).spec() == ((10, 2), "float64")
    assert fl.arrays(np.zeros((1001, 2))).batch(10).spec() == ((None, 2), "float64")
    with pytest.raises(fl.DataError, match="no elements"):
        fl.source([]).spec()
