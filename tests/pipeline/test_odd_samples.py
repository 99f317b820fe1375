"""Samples that can't be stacked or copied as they are."""

import numpy as np
import pytest
from support import one_pass

import feedline as fl


def batch_of(samples):
    return one_pass(fl.source(samples).batch(len(samples)), workers=0)[0]


def test_pandas_samples_never_change_silently():
    pd = pytest.importorskip("pandas")
    for kind, a, b in [(pd.Series, 1, 2), (pd.DataFrame, [1], [2])]:
        with pytest.raises(fl.StructureError, match=r"labels.*reindex"):
            batch_of([kind({"a": a, "b": b}), kind({"b": b, "a": a})])
    assert batch_of([pd.Series([1, 2], [0, 1]), pd.Series([3, 4], [1, 0])]).tolist() == [[1, 2], [3, 4]]
    for sample in (pd.DataFrame({"id": [2**60 + 1], "x": [0.5]}), pd.Series([2**60 + 1, None], dtype="Int64")):
        with pytest.raises(fl.StructureError, match=f"would change the integer {2**60 + 1}"):
            batch_of([sample, sample])
    with pytest.raises(fl.StructureError, match="fillna"):
        one_pass(fl.arrays(pd.Series([1, None], dtype="Int64")).batch(2), workers=0)


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("method", ["__del__", "__reduce_ex__"])
def test_a_reused_object_that_cannot_be_copied_is_named(method, changes, caplog):
    def refuse(self, protocol=None):
        if protocol is not None:
            raise TypeError("no")

    name = f"Frame{method}{changes}"

    def frames():
        frame = type(name, (), {method: refuse})()
        frame.pixels = np.zeros(2)
        for _ in range(3):
            frame.pixels += changes
            yield frame

    one_pass(fl.stream(frames).batch(3, collate=list), workers=0)
    assert (f"several samples hold one {name}" in caplog.text) == changes
