"""However samples are cut up, stacked and joined on their way, they and their batches stay the same."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fingerprint

from feedline.data import columns
from feedline.data.collate import collate_column
from feedline.data.collecting import collect

KINDS = {
    "rows": lambda i: np.full((2, 3), i, np.int16),
    "big-endian": lambda i: np.full(3, i, ">f4"),
    "promoted": lambda i: np.full(3, i, np.int8 if i < 12 else np.float32),
    "scalars": lambda i: np.float32(i) if i < 12 else np.int64(i),
    "empty": lambda i: np.zeros((0, 2)),
    "nested": lambda i: {"x": (np.arange(3) + i, str(i)), "y": i},
    "reordered": lambda i: {"x": i, "y": -i} if i < 12 else {"y": -i, "x": i},
    "ragged": lambda i: (np.arange(i % 5), np.ones((70 + i, 2)), i),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(cuts=st.lists(st.integers(0, 30), max_size=3), start=st.integers(0, 29), size=st.integers(1, 30))
def test_slices_of_joined_columns(kind, cuts, start, size):
    samples = list(map(KINDS[kind], range(30)))
    edges = itertools.pairwise([0, *sorted(cuts), 30])
    column = columns.concat(columns.from_samples(samples[low:high]) for low, high in edges)
    part, expected = column[start : start + size], samples[start : start + size]
    assert fingerprint([*part, part[-1]]) == fingerprint([*expected, expected[-1]])
    pad = 0 if kind == "ragged" else None
    assert fingerprint(collate_column(part, pad, np.empty)) == fingerprint(collate_column(expected, pad, np.empty))
    rows = np.arange(len(expected))[::-1] // 2
    assert fingerprint(list(columns.take(part, rows))) == fingerprint([expected[row] for row in rows])
    for twin in columns.copied(part), pickle.loads(pickle.dumps(part, 5)):
        assert fingerprint(list(twin)) == fingerprint(expected)


@pytest.mark.parametrize(
    "wrap", [lambda sample: sample, lambda sample: (0, sample), lambda sample: {"x": sample, "n": 0}]
)
@pytest.mark.parametrize("kind", KINDS)
def test_columns_that_are_copied_as_they_come(kind, wrap):
    samples = [wrap(KINDS[kind](i)) for i in range(20)]
    assert fingerprint(list(collect(samples))) == fingerprint(samples)


@pytest.mark.parametrize("kind", KINDS)
def test_interleaved_columns(kind):
    parts = [[KINDS[kind](i) for i in range(start, start + 6)] for start in (0, 6, 12)]
    for some in (parts[:2], parts):
        interleaved = columns.interleaved([columns.from_samples(part) for part in some])
        assert fingerprint(list(interleaved)) == fingerprint([sample for turn in zip(*some) for sample in turn])


@pytest.mark.parametrize("texts", [["a", "", "bc"], ["é", "", "a\0"], [b"\xff", b"", b"a" * 300]])
def test_strings(texts):
    encoded = [text if type(text) is bytes else text.encode() for text in texts]
    offsets = (columns.offsets_of(list(map(len, encoded))) + 1).astype(np.int32)
    column = columns.Strings(np.frombuffer(b"".join([b"-", *encoded]), np.uint8), offsets, type(texts[0]))
    assert collate_column(columns.concat([column[1:], column]), 0, np.empty) == texts[1:] + texts
    assert list(columns.take(column, np.array([2, 2, 0]))) == [texts[2], texts[2], texts[0]]
    assert columns.lengths(column).tolist() == list(map(len, texts))
