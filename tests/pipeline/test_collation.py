import collections
import dataclasses

import numpy as np
import pytest
from support import fingerprint, one_pass

import feedline as fl

Point = collections.namedtuple("Point", "x y")
SIZES = pytest.mark.parametrize("size", [3, 20_000], ids=["small", "large"])


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: object
    extra: object


def batch_of(samples, **options):
    [batch] = one_pass(fl.source(samples).batch(len(samples), **options), workers=0)
    return batch


@SIZES
def test_containers_keep_their_types(size):
    def sample(value, name):
        return Sample(value(np.float32, size), collections.OrderedDict(p=Point(value(int), [value(np.uint8, 2), name])))

    samples = [sample(lambda dtype, *shape, i=i: np.full(shape, i, dtype)[()], f"n{i}") for i in range(3)]
    expected = sample(lambda dtype, *shape: np.stack([np.full(shape, i, dtype) for i in range(3)]), ["n0", "n1", "n2"])
    assert fingerprint(batch_of(samples)) == fingerprint(expected)
    unbatched = one_pass(fl.source(samples).batch(2).unbatch(), workers=0)
    assert fingerprint(unbatched) == fingerprint(samples)


def test_leaves_that_are_not_numbers_stay_as_they_are():
    samples = [(b"a\0", None, ["x"], [1, 2], True), (b"", {1}, ["y", "z"], [3, 4], False)]
    expected = [b"a\0", b""], [None, {1}], [["x"], ["y", "z"]], np.array([[1, 2], [3, 4]]), np.array([True, False])
    assert fingerprint(batch_of(samples)) == fingerprint(expected)


@SIZES
@pytest.mark.parametrize("dtypes", [("i4", "i4", "f4"), ("f8", "f4", "f2"), ("u1", "i1", "u1"), (">f4", "<f4", ">f4")])
def test_dtypes_promote_as_in_numpy_stack(size, dtypes):
    samples = [np.full(size, 1.5 + row).astype(dtype) for row, dtype in enumerate(dtypes)]
    assert fingerprint(batch_of(samples)) == fingerprint(np.stack(samples))


def test_a_float_among_ints_is_not_cut():
    assert batch_of([1, 2.5, 3]).tolist() == [1, 2.5, 3]


@SIZES
@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize(
    "odd",
    [
        lambda x: {"x": x[:1]},
        lambda x: {"x": x.reshape(1, -1)},
        lambda x: {"x": 1.0},
        lambda x: {"x": None},
        lambda x: {"x": x.astype(str)},
        lambda x: {"y": x},
        lambda x: {"x": x, "y": x},
        lambda x: (x,),
    ],
)
def test_an_odd_sample_is_named_and_never_broadcast(size, row, odd):
    samples = [{"x": np.ones(size)} for _ in range(8)]
    samples[4 + row] = odd(np.ones(size))
    with pytest.raises(fl.StructureError, match=f"sample {4 + row} has"):
        one_pass(fl.source(samples).batch(4), workers=0, max_errors=5)


def test_lengths_that_add_up_are_still_a_mismatch():
    with pytest.raises(fl.StructureError):
        batch_of([np.ones(2), np.ones(1), np.ones(3)])


def test_an_odd_sample_keeps_its_index_behind_a_shuffle_and_a_filter():
    pipeline = fl.source(range(40)).shuffle().filter(lambda i: i % 2).map(lambda i: np.ones(2 + (i == 17))).batch(20)
    with pytest.raises(fl.StructureError, match=r"sample 17 has shape \(3,\)"):
        one_pass(pipeline, workers=0)


def test_padding():
    assert fingerprint(batch_of([[1], [], [2, 3]], pad=-1)) == fingerprint(np.array([[1, -1], [-1, -1], [2, 3]]))
    assert batch_of([np.ones((1, 2)), np.ones((2, 1))], pad=0).tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    samples = [{"ids": [7], "labels": [1], "n": 1, "s": "a"}, {"ids": [8, 9], "labels": [2, 3], "n": 2, "s": "b"}]
    expected = {"ids": [[7, 0], [8, 9]], "labels": [[1, -100], [2, 3]], "n": [1, 2], "s": ["a", "b"]}
    np.testing.assert_equal(batch_of(samples, pad={"ids": 0, "labels": -100}), expected)
    with pytest.raises(fl.StructureError, match="labels"):
        batch_of(samples, pad={"ids": 0})
    with pytest.raises(fl.StructureError, match="typo"):
        batch_of(samples, pad={"typo": 0})
    with pytest.raises(ValueError, match="pad=-1 doesn't fit the uint8"):
        batch_of([np.ones(1, np.uint8), np.ones(2, np.uint8)], pad=-1)


@SIZES
@pytest.mark.parametrize("workers", [0, 1])
def test_a_buffer_that_the_code_fills_again_gives_distinct_samples(size, workers):
    reused = {"x": np.zeros(size), "i": 0}

    def fill(index):
        reused["x"][:] = reused["i"] = index
        return reused

    for pipeline in (
        fl.source(range(5)).map(fill),
        fl.source(range(5)).map(fill).filter(bool),
        fl.source([0]).flat_map(lambda _: map(fill, range(5))),
        fl.stream(lambda: map(fill, range(5))),
    ):
        [batch] = one_pass(pipeline.batch(5), workers=workers)
        assert batch["x"][:, -1].tolist() == batch["i"].tolist() == [0, 1, 2, 3, 4]


@SIZES
@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_stay_tensors(size, workers):
    torch = pytest.importorskip("torch")
    samples = [
        (torch.full((size,), i, dtype=torch.bfloat16), torch.tensor(i), torch.ones(size, dtype=dtype))
        for i, dtype in enumerate([torch.int32, torch.float32])
    ]
    [batch] = one_pass(fl.source(samples).batch(2), workers=workers)
    torch.testing.assert_close(batch, tuple(map(torch.stack, zip(*samples))), rtol=0, atol=0)
    padded = batch_of([torch.tensor([1]), torch.tensor([2, 3])], pad=9)
    torch.testing.assert_close(padded, torch.tensor([[1, 9], [2, 3]]))


@pytest.mark.parametrize("length", [3, 300, 30_000])
def test_a_mask_is_kept_behind_a_plain_array(length):
    samples = [np.zeros(length), np.ma.array(np.ones(length), mask=True)]
    [batch] = one_pass(fl.source(samples).batch(2), workers=0)
    assert batch.mask.all(axis=1).tolist() == [False, True]
