"""mix, bucket and pack."""

import collections
import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import error_text, fingerprint, one_pass

import feedline as fl
from feedline.plan.combining import mix


def named(name, count, streamed=False):
    items = [(name, index) for index in range(count)]
    return fl.stream(lambda: items) if streamed else fl.source(items)


def run(pipeline, **options):
    return one_pass(pipeline, **{"workers": 0, "seed": 0, **options})


def names(elements):
    return Counter(name for name, _ in elements)


@pytest.mark.parametrize("streamed", [False, True])
def test_mix_keeps_to_its_weights_and_to_each_part_s_order(streamed):
    parts = [named("a", 1500, streamed), named("b", 3000, streamed), named("c", 9)]
    first, everything = (run(mix(parts, [3, 1, 0], until=until)) for until in ("first", "all"))
    assert names(first) == pytest.approx({"a": 1500, "b": 500}, abs=1)
    assert names(everything) == {"a": 1500, "b": 3000}
    assert names(everything[:100]) == pytest.approx({"a": 75, "b": 25}, abs=2)
    assert [index for name, index in everything if name == "b"] == list(range(3000))
    assert everything != run(mix(parts, [3, 1, 0], until="all"), seed=1)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    parts=st.lists(st.tuples(st.integers(0, 1500), st.floats(0.01, 10)), min_size=1, max_size=3),
    until=st.sampled_from(["first", "all"]),
)
def test_mix_knows_its_length_and_never_repeats(parts, until):
    blend = mix([named(n, count) for n, (count, _) in enumerate(parts)], [weight for _, weight in parts], until)
    batches = run(blend.shuffle().batch(200, collate=list))
    elements = list(itertools.chain(*batches))
    assert len(elements) == len(set(elements)) == len(fl.Loader(blend))
    used_up = [names(elements)[n] == count for n, (count, _) in enumerate(parts)]
    assert all(used_up) if until == "all" else any(used_up)


def test_mix_of_endless_parts_goes_on():
    blend = mix([named("a", 3).shuffle().repeat(), named("b", 2, streamed=True).repeat()], [1, 1])
    assert names(run(blend.take(2500))) == {"a": 1250, "b": 1250}


def test_buckets_hold_like_lengths():
    lengths = np.random.default_rng(0).integers(1, 30, 200).tolist()
    samples = fl.source(range(200)).map(lambda i: {"tokens": [1] * lengths[i], "index": i})
    bucketed = samples.bucket(lambda sample: len(sample["tokens"]), [10, 20], [8, 4, 2], pad=0)
    batches = run(bucketed)
    assert sorted(itertools.chain(*(batch["index"].tolist() for batch in batches))) == list(range(200))
    short = 0
    for batch in batches:
        assert batch["tokens"].sum(axis=1).tolist() == [lengths[index] for index in batch["index"]]
        [bucket] = {lengths[index] // 10 for index in batch["index"]}
        short += len(batch["index"]) != [8, 4, 2][bucket]
    assert 0 < short <= 3
    whole = run(samples.bucket(lambda sample: len(sample["tokens"]), [10, 20], 7, drop_last=True, collate=len))
    assert set(whole) == {7}


def test_a_failing_length_names_its_sample_and_can_be_skipped():
    pipeline = fl.source([[1], [2], None, [3]]).bucket(len, [5], 3)
    with pytest.raises(TypeError) as caught:
        run(pipeline)
    assert "sample 2" in error_text(caught.value)
    assert [batch.tolist() for batch in run(pipeline, max_errors=1)] == [[[1], [2], [3]]]


def test_pack():
    sequences = fl.source([[1, 2], [], [3, 4, 5], [6, 7, 8, 9, 10, 11], [12]])
    [rows] = run(sequences.pack(4, pad=-1).batch(9))
    assert rows["tokens"].tolist() == [[1, 2, -1, -1], [3, 4, 5, 6], [7, 8, 9, 10], [11, 12, -1, -1]]
    assert rows["segment_ids"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 2], [1, 1, 1, 1], [1, 2, 0, 0]]
    assert rows["positions"].tolist() == [[0, 1, 0, 0], [0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 0, 0]]
    assert rows["tokens"].dtype == np.int64
    [full] = run(sequences.pack(4, split="any").batch(9))
    assert full["tokens"].ravel().tolist() == list(range(1, 13))


def test_pack_keeps_the_fields_of_a_dict_aligned():
    samples = [{"ids": np.array([1, 2, 3], np.uint16), "loss": [0.0, 1.0, 1.0]}] * 2
    rows = run(fl.source(samples).pack(2))
    assert [row["ids"].tolist() for row in rows] == [[1, 2], [3, 1], [2, 3]]
    assert [row["loss"].tolist() for row in rows] == [[0, 1], [1, 0], [1, 1]]
    assert rows[0]["ids"].dtype == np.uint16
    with pytest.raises(fl.StructureError) as caught:
        run(fl.source([[1], "text"]).pack(2))
    assert "sample 1" in error_text(caught.value)


def test_workers_change_nothing():
    texts = [fl.source(range(300)).shuffle(), fl.stream(lambda shard: range(shard, 200, 2), shards=[0, 1])]
    tokens = mix(texts, [2, 1], until="all").random_map(lambda n, rng: rng.integers(99, size=n % 40))
    for pipeline in (tokens.pack(32).batch(4), tokens.bucket(len, [8, 16], 5, pad=0)):
        assert fingerprint(run(pipeline, workers=3)) == fingerprint(run(pipeline))


@pytest.mark.parametrize("until", ["first", "all"])
def test_a_shuffled_mix_is_the_same_in_batches_as_one_by_one(until):
    mixed = fl.mix([fl.source(range(2000)), fl.source(range(2000, 2900))], [3, 1], until).shuffle().take(300)
    [batch] = one_pass(mixed.batch(300), workers=0, seed=1)
    assert batch.tolist() == one_pass(mixed, workers=0, seed=1)


@pytest.mark.parametrize("holder", ["window", "bucket"])
def test_waiting_rows_do_not_keep_their_neighbours_memory(holder):
    rows = fl.source(range(8000)).map(lambda i: np.full(1000, i)).filter(len)
    rare = rows.bucket(lambda row: row[0] % 200, [1], 64)
    tracemalloc.start()
    try:
        collections.deque(fl.Loader(rows.shuffle(500).batch(64) if holder == "window" else rare, workers=0), 0)
        assert tracemalloc.get_traced_memory()[1] < 9e6  # the window is 4 MB
    finally:
        tracemalloc.stop()
