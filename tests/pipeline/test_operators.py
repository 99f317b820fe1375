"""What each operator means, with workers=0. The property tests carry these results over to other workers."""

import itertools

import numpy as np
import pytest
from support import error_text, one_pass

import feedline as fl


def run(pipeline, **options):
    elements = one_pass(pipeline, **{"workers": 0, "seed": 0, **options})
    return [element.tolist() if isinstance(element, np.ndarray) else element for element in elements]


def numbers(count):
    return fl.source(range(count))


def streamed(count):
    return fl.stream(lambda: iter(range(count)))


both_kinds = pytest.mark.parametrize("make", [numbers, streamed])


@both_kinds
def test_element_operators(make):
    assert run(make(4).map(lambda x: x * 2)) == [0, 2, 4, 6]
    assert run(make(7).filter(lambda x: x % 3 == 0)) == [0, 3, 6]
    assert run(make(4).flat_map(lambda x: [x] * x)) == [1, 2, 2, 3, 3, 3]
    assert run(make(7).filter(lambda x: x % 3 == 0).enumerate()) == [(0, 0), (1, 3), (2, 6)]


@both_kinds
def test_counting_operators(make):
    assert run(make(9).skip(2).take(3)) == [2, 3, 4]
    assert run(make(3).take(9)) == [0, 1, 2]
    assert run(make(3).skip(9)) == run(make(3).take(0)) == run(make(3).repeat(0)) == []
    assert run(make(2).repeat(2).enumerate()) == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert run(make(3).repeat().take(4).repeat(2)) == [0, 1, 2, 0] * 2
    assert run(fl.concat([make(2), numbers(0), make(3).map(lambda x: -x)])) == [0, 1, 0, -1, -2]


@both_kinds
def test_batches(make):
    assert run(make(5).batch(2)) == [[0, 1], [2, 3], [4]]
    assert run(make(5).batch(2, drop_last=True)) == [[0, 1], [2, 3]]
    assert run(make(3).repeat(2).batch(4)) == [[0, 1, 2, 0], [1, 2]]
    assert run(make(9).filter(lambda x: x % 2).batch(3).map(sum)) == [9, 7]
    assert run(make(5).batch(2, collate=tuple)) == [(0, 1), (2, 3), (4,)]
    assert run(make(9).batch(2, drop_last=True).batch(3)) == [[[0, 1], [2, 3], [4, 5]], [[6, 7]]]
    assert run(make(5).batch(2).unbatch().batch(3)) == [[0, 1, 2], [3, 4]]


def test_shuffle_is_a_new_permutation_in_each_epoch_and_lap():
    with fl.Loader(numbers(50).shuffle().repeat(2), workers=0, seed=1) as loader:
        first, second = list(loader), list(loader)
    laps = [first[:50], first[50:], second[:50], second[50:]]
    assert all(sorted(lap) == list(range(50)) for lap in laps)
    assert len({tuple(lap) for lap in laps}) == 4


def test_seed_and_epoch_are_not_interchangeable():
    orders = set()
    for seed, epoch in itertools.product(range(3), repeat=2):
        with fl.Loader(numbers(30).shuffle(), workers=0, seed=seed) as loader:
            loader.set_epoch(epoch)
            orders.add(tuple(loader))
    assert len(orders) == 9


def test_shuffle_of_ten_billion_is_spread_out():
    drawn = np.concatenate(one_pass(numbers(10**10).shuffle().batch(1000).take(20), workers=0, seed=0))
    assert len(set(drawn.tolist())) == 20_000
    assert np.histogram(drawn, bins=10, range=(0, 10**10))[0] == pytest.approx([2000] * 10, rel=0.1)
    assert abs(np.corrcoef(drawn[:-1], drawn[1:])[0, 1]) < 0.03


def test_shuffle_past_the_table_is_a_permutation():
    count = 2**20 + 12_345
    [order] = one_pass(fl.arrays(np.arange(count)).shuffle().batch(count), workers=0, seed=0)
    assert np.array_equal(np.sort(order), np.arange(count))
    assert (order == np.arange(count)).sum() < 10


def test_a_window_moves_elements_forward_by_less_than_its_size():
    order = run(streamed(500).shuffle(20))
    assert sorted(order) == list(range(500)) != order
    assert all(value < position + 20 for position, value in enumerate(order))


def test_shuffle_after_filter_is_a_full_permutation():
    order = run(numbers(200).filter(lambda x: x % 2).map(lambda x: -x).shuffle())
    assert sorted(order) == list(range(-199, 0, 2)) != order


def test_split_is_disjoint_and_the_same_in_every_epoch():
    parts = numbers(100).shuffle().map(lambda x: x).split([0.7, 0.2, 0.1], seed=3)
    members = [set(run(part, seed=0)) for part in parts]
    assert [len(part) for part in members] == [70, 20, 10]
    assert set.union(*members) == set(range(100))
    assert [set(run(part, seed=9)) for part in parts] == members
    assert run(parts[0], seed=0) != run(parts[0], seed=9)
    assert set(run(numbers(100).split([0.7, 0.3], seed=4)[0])) != members[0]


def test_draws_belong_to_the_element_whatever_follows():
    drawing = numbers(12).filter(lambda x: x % 4).flat_map(lambda x: [x, x]).random_map(lambda x, rng: rng.random())
    draws = run(drawing)
    assert len(set(draws)) == 18
    assert list(itertools.chain(*run(drawing.batch(5)))) == draws
    assert run(drawing.skip(3)) == draws[3:]
    assert len(set(run(drawing.repeat(2)))) == 36


def test_two_random_stages_draw_apart():
    pairs = run(
        numbers(5).random_map(lambda x, rng: rng.random()).random_map(lambda x, rng: (x, rng.spawn(1)[0].random()))
    )
    assert len(set(itertools.chain(*pairs))) == 10


def test_shards_interleave_in_a_fixed_order():
    pipeline = fl.stream(lambda shard: [shard] * shard, shards=[3, 0, 1, 2])
    assert run(pipeline) == [3, 1, 2, 3, 2, 3]
    many = run(fl.stream(lambda shard: [shard] * 2, shards=range(10)))
    assert many == [*range(8), *range(8), 8, 9, 8, 9]


@pytest.mark.parametrize("length", [2, 4])
def test_a_stream_must_have_the_length_that_it_declares(length):
    with pytest.raises(fl.DataError, match="length="):
        run(fl.stream(lambda: range(3), length=length))


def test_order_gives_keys_or_batches():
    data = {"a": 1, "b": 2, ("c", 0): 3}
    assert run(fl.source(data, order=lambda epoch, rng: [("c", 0), "a", "a"]).batch(2)) == [[3, 1], [1]]
    assert run(fl.source(data, order=lambda epoch, rng: [["b"], ["a", "b"]]).map(lambda b: b * 2)) == [[4], [2, 4]]
    with fl.Loader(fl.source(range(9), order=lambda epoch, rng: itertools.count(epoch)).take(2), workers=0) as loader:
        assert [list(loader), list(loader)] == [[0, 1], [1, 2]]


def test_getitems_reads_a_batch_at_once_and_its_failure_names_the_sample():
    class Table:
        def __init__(self):
            self.calls = []

        def __len__(self):
            return 6

        def __getitem__(self, index):
            raise AssertionError

        def __getitems__(self, indices):
            self.calls.append(indices)
            return [10 // (index - 4) for index in indices]

    table = Table()
    assert run(fl.source(table).take(4).batch(2)) == [[-3, -4], [-5, -10]]
    assert table.calls == [[0, 1], [2, 3]]
    assert run(fl.source(table).batch(3), max_errors=1) == [[-3, -4, -5], [-10, 10]]
    with pytest.raises(ZeroDivisionError) as caught:
        run(fl.source(table).batch(3))
    assert "sample 4" in error_text(caught.value)


def test_arrays_gather_like_their_rows():
    x = np.arange(60, dtype=np.float32).reshape(10, 6)[:, ::2]
    columns = {"x": x, "y": list(range(10)), "name": [f"n{i}" for i in range(10)]}
    gathered = one_pass(fl.arrays(columns).shuffle().repeat(2).batch(4), seed=0)
    by_rows = one_pass(fl.arrays(columns).map(lambda row: row).shuffle().repeat(2).batch(4), workers=0, seed=0)
    np.testing.assert_equal(gathered, by_rows)
    for batch in gathered:
        assert np.array_equal(batch["x"], x[batch["y"]])
        assert batch["name"] == [f"n{i}" for i in batch["y"]]


@pytest.mark.parametrize(
    ("pipeline", "length"),
    [
        (numbers(10).shuffle().batch(4), 3),
        (numbers(10).batch(4, drop_last=True).repeat(3).skip(1), 5),
        (numbers(3).repeat().take(7), 7),
        (fl.concat([numbers(3), fl.stream(lambda: range(4), length=4)]).shuffle(3).batch(2), 4),
        (numbers(0).shuffle().batch(2), 0),
    ],
)
def test_length_is_exact(pipeline, length):
    assert len(fl.Loader(pipeline)) == length == len(run(pipeline))


@pytest.mark.parametrize("pipeline", [numbers(3).repeat(), numbers(3).filter(bool), streamed(3).take(2)])
def test_unknown_length_is_a_type_error(pipeline):
    with pytest.raises(TypeError):
        len(fl.Loader(pipeline))


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: numbers(5).shuffle().map(str).skip(1), "split"),
        (lambda: streamed(5).shuffle(), "buffer="),
        (lambda: numbers(5).repeat().shuffle(), "before any .repeat"),
        (lambda: numbers(5).repeat(2).split([0.5, 0.5]), "Split the source first"),
        (lambda: numbers(5).shuffle().take(3).split([0.5, 0.5]), "Split the source first"),
        (lambda: numbers(5).split([0.5, 0.6]), "add up to 1"),
        (lambda: fl.concat([numbers(5).repeat(), numbers(5)]), "take"),
        (lambda: numbers(5).batch(0), "at least 1"),
        (lambda: numbers(5).batch(2, collate=list, pad=0), "either pad or collate"),
        (lambda: fl.source(iter([1])), "fl.stream"),
        (lambda: fl.stream(iter([1])), "function"),
        (lambda: fl.arrays(np.zeros(3), np.zeros(4)), r"\[3, 4\]"),
        (lambda: list(numbers(5)), "Loader"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(build, remedy):
    with pytest.raises((ValueError, TypeError, fl.StructureError), match=remedy):
        build()


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"x": ((None, 3), "float32"), "y": int, "name": str}, None),
        ({"x": np.zeros((2, 3), np.float32), "y": ((), np.int64), "name": None}, None),
        ({"x": ((2, 4), None), "y": None, "name": None}, r"element\['x'\]` should have shape \(2, 4\)"),
        ({"x": np.float64, "y": None, "name": None}, "should have dtype float64, but has float32"),
        ({"x": None, "y": float, "name": None}, "should have dtype float"),
        ({"x": None, "y": None, "name": bytes}, "should be a bytes"),
        ({"x": None}, "should be a dict of"),
    ],
)
def test_check(spec, complaint):
    pipeline = numbers(2).map(lambda i: {"x": np.ones((2, 3), np.float32), "y": i, "name": "a"}).check(spec)
    if complaint is None:
        assert [element["y"] for element in run(pipeline)] == [0, 1]
    else:
        with pytest.raises(fl.StructureError, match=complaint):
            run(pipeline)
