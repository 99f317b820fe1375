"""However samples are cut up, stacked and joined on their way, they and their batches stay the same."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fingerprint

from feedline.data import columns
from feedline.data.collate import collate

KINDS = {
    "rows": lambda i: np.full((2, 3), i, np.int16),
    "big-endian": lambda i: np.full(3, i, ">f4"),
    "promoted": lambda i: np.full(3, i, np.int8 if i < 12 else np.float32),
    "scalars": lambda i: np.float32(i) if i < 12 else np.int64(i),
    "empty": lambda i: np.zeros((0, 2)),
    "nested": lambda i: {"x": (np.arange(3) + i, str(i)), "y": i},
    "reordered": lambda i: {"x": i, "y": -i} if i < 12 else {"y": -i, "x": i},
    "ragged": lambda i: (np.arange(i % 5), i),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(cuts=st.lists(st.integers(0, 30), max_size=3), start=st.integers(0, 29), size=st.integers(1, 30))
def test_slices_of_joined_columns(kind, cuts, start, size):
    samples = list(map(KINDS[kind], range(30)))
    edges = itertools.pairwise([0, *sorted(cuts), 30])
    column = columns.joined(columns.stacked(samples[low:high]) for low, high in edges)
    part, expected = column[start : start + size], samples[start : start + size]
    assert fingerprint([*part, part[-1]]) == fingerprint([*expected, expected[-1]])
    if kind != "ragged":
        batch = collate(iter(expected), len(expected), None, np.empty)
        assert fingerprint(columns.collated(part, np.empty)) == fingerprint(batch)


@pytest.mark.parametrize(
    "wrap", [lambda sample: sample, lambda sample: (0, sample), lambda sample: {"x": sample, "n": 0}]
)
@pytest.mark.parametrize("kind", KINDS)
def test_columns_that_are_copied_as_they_come(kind, wrap):
    samples = [wrap(KINDS[kind](i)) for i in range(20)]
    assert fingerprint(list(columns.copied_at_once(iter(samples)))) == fingerprint(samples)


@pytest.mark.parametrize("kind", KINDS)
def test_woven_columns(kind):
    parts = [[KINDS[kind](i) for i in range(start, start + 6)] for start in (0, 6, 12)]
    for some in (parts[:2], parts):
        woven = columns.woven([columns.stacked(part) for part in some])
        assert fingerprint(list(woven)) == fingerprint([sample for turn in zip(*some) for sample in turn])
