"""Packing by best fit, budgets, static shapes, and functions of many elements."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from support import error_text, fingerprint, one_pass

import feedline as fl


def run(pipeline, **options):
    return one_pass(pipeline, **{"workers": 0, "seed": 0, **options})


def documents(count, longest):
    """Document `i` holds only `i + 1`."""
    sizes = np.random.default_rng(0).integers(0, longest, count)
    return [np.full(size, number, np.int32) for number, size in enumerate(sizes, 1)]


def packed_by_hand(texts, length):
    rows = [[]]
    for text in texts:
        if len(text) <= length < len(rows[-1]) + len(text):
            rows.append([])
        for token in text.tolist():
            if len(rows[-1]) == length:
                rows.append([])
            rows[-1].append(token)
    return [row + [0] * (length - len(row)) for row in rows]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A Parquet file of documents, and those documents."""
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path, texts = tmp_path_factory.mktemp("tokens") / "tokens.parquet", documents(700, 90)
    parquet.write_table(arrow.table({"tokens": texts, "loss": [text / 2 for text in texts]}), path, row_group_size=150)
    return path, texts


@pytest.mark.parametrize("workers", [0, 1])
def test_a_table_is_packed_as_by_hand(table, workers):
    path, texts = table
    batches = run(fl.parquet(path).pack(64).batch(8), workers=workers)
    rows = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert rows["tokens"].tolist() == packed_by_hand(texts, 64)
    assert np.array_equal(rows["loss"], rows["tokens"] / 2)
    for tokens, segments, positions in zip(*(rows[name].tolist() for name in ("tokens", "segment_ids", "positions"))):
        runs = [len(list(run)) for token, run in itertools.groupby(tokens) if token]
        padding = [0] * (64 - sum(runs))
        assert segments == [number for number, size in enumerate(runs, 1) for _ in range(size)] + padding
        assert positions == [position for size in runs for position in range(size)] + padding


REGROUPINGS = {
    "pack": lambda rows: rows.pack(64, pad={"loss": -1}).batch(4),
    "best fit": lambda rows: rows.pack(64, window=100).batch(4, pad_last=True),
    "pad": lambda rows: rows.batch(32, pad=0),
    "static": lambda rows: rows.batch(32, pad=0, pad_multiple=16, pad_last=True, mask=True),
    "bucket": lambda rows: rows.bucket("tokens", [20, 50], 16, pad=0),
    "budget": lambda rows: rows.bucket("tokens", [20, 50], budget=500, pad=0, mask=True),
}


@pytest.mark.parametrize("name", REGROUPINGS)
def test_columns_give_what_rows_do_and_resume(table, name):
    rows = fl.parquet(table[0]).shuffle().shard(1, 2, tail="keep")
    expected = run(REGROUPINGS[name](rows.map(lambda row: row)))
    with fl.Loader(REGROUPINGS[name](rows), workers=0, seed=0) as loader:
        found, states = zip(*((batch, json.dumps(loader.state_dict())) for batch in loader))
        assert fingerprint(list(found)) == fingerprint(expected)
        for done in range(1, len(found), 4):
            loader.load_state_dict(json.loads(states[done - 1]))
            assert fingerprint(list(loader)) == fingerprint(expected[done:])


def test_best_fit_keeps_every_sequence_whole_and_leaves_little_padding():
    texts = documents(2000, 300)
    tokens = np.array([row["tokens"] for row in run(fl.source(texts).pack(256, window=1000))])
    assert np.bincount(tokens.ravel(), minlength=2001)[1:].tolist() == list(map(len, texts))
    rows_of = Counter(number for row in tokens for number in set(row.tolist()))
    assert all(rows_of[number] == -(-len(text) // 256) for number, text in enumerate(texts, 1))
    assert (tokens == 0).mean() < 0.02 < 0.15 < (np.array(packed_by_hand(texts, 256)) == 0).mean()


def test_a_budget_makes_each_batch_as_large_as_it_can_be():
    seconds = np.random.default_rng(0).uniform(0.1, 9, 300).tolist()
    batches = run(fl.source(seconds).bucket(float, budget=20, collate=list))
    assert list(itertools.chain(*batches)) == seconds
    assert all(len(batch) * max(batch) <= 20 for batch in batches)
    assert all((len(batch) + 1) * max(*batch, later[0]) > 20 for batch, later in itertools.pairwise(batches))
    assert max(map(len, run(fl.source(seconds).bucket(float, [3], 4, budget=20)))) == 4
    texts = fl.source(documents(200, 30))
    assert max(batch.size for batch in run(texts.bucket(len, budget=70, pad=0, pad_multiple=8))) == 64


@pytest.mark.parametrize(
    ("options", "words"),
    [({"budget": 4}, "budget of 4"), ({"boundaries": [4], "batch_size": 9, "pad_to": "boundary"}, "last boundary")],
)
def test_an_element_that_no_batch_can_hold_is_named_and_can_be_skipped(options, words):
    pipeline = fl.source([[1], [2] * 5, [3]]).bucket(len, pad=0, **options)
    with pytest.raises(fl.StructureError, match=words) as caught:
        run(pipeline)
    assert "sample 1" in error_text(caught.value)
    assert [batch[:, 0].tolist() for batch in run(pipeline, max_errors=1)] == [[1, 3]]


def test_static_shapes():
    samples = fl.source([{"ids": [7] * n, "image": np.ones((n, 3 - n)), "label": n, "name": "x"} for n in (1, 2, 0)])
    options = {"pad": {"ids": -1, "image": 0}, "pad_to": {"ids": 3, "image": (2, 3)}, "pad_last": True, "mask": True}
    (batch, mask), (last, last_mask) = run(samples.batch(2, **options))
    assert batch["ids"].tolist() == [[7, -1, -1], [7, 7, -1]] and last["ids"].tolist() == [[-1] * 3] * 2
    assert batch["image"].tolist() == mask["image"].tolist() == [[[1, 1, 0], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]]
    assert mask["ids"].tolist() == (batch["ids"] == 7).tolist() and not last_mask["ids"].any()
    assert (last["label"].tolist(), last["name"]) == ([0, 0], ["x", ""])
    assert last_mask["label"].tolist() == last_mask["name"].tolist() == [True, False]
    with pytest.raises(fl.StructureError, match=r"sample 1 has shape \(2,\) at `sample\['ids'\]`.*padded to 1"):
        run(samples.batch(2, pad=0, pad_to={"ids": 1}))


def test_buckets_that_are_padded_to_their_boundaries_have_one_shape_each():
    texts = documents(150, 33)
    options = {"budget": 64, "pad": 0, "pad_to": "boundary", "pad_last": True, "mask": True}
    batches = run(fl.source(texts).bucket(len, [8, 16, 32], **options))
    assert {batch.shape for batch, _ in batches} == {(8, 8), (4, 16), (2, 32)}
    assert all(np.array_equal(mask, batch > 0) for batch, mask in batches)
    assert sorted(np.concatenate([batch[mask] for batch, mask in batches])) == sorted(np.concatenate(texts))


def test_static_tensors():
    torch = pytest.importorskip("torch")
    samples = fl.source([torch.tensor([1]), torch.tensor([2, 3])])
    [(batch, mask)] = run(samples.batch(3, pad=9, pad_to=3, pad_last=True, mask=True))
    assert batch.tolist() == [[1, 9, 9], [2, 3, 9], [9, 9, 9]] and torch.equal(mask, batch != 9)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda p: p.batch(2, pad_to=4), "add pad=0"),
        (lambda p: p.batch(2, pad=0, pad_to=0), "pad_to"),
        (lambda p: p.batch(2, pad=0, pad_to="boundary"), "only .bucket"),
        (lambda p: p.batch(2, collate=list, mask=True), "own padding"),
        (lambda p: p.bucket(len, [4]), "a batch_size, a budget"),
        (lambda p: p.bucket(len, budget=0), "positive"),
        (lambda p: p.bucket(len, budget=9, pad_last=True), "fixed shapes"),
        (lambda p: p.pack(4, split="any", window=9), "full already"),
        (lambda p: p.map(list, 2, batch=2), "no concurrency"),
        (lambda p: p.map(lambda x, y: x), r"wants \(x, y\).*fn\(\*element\)"),
        (lambda p: p.random_map(lambda x, y, rng: x), r"fn\(\*element, rng\)"),
    ],
)
def test_what_cannot_work_is_refused_at_once(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make(fl.source([1]))


@pytest.mark.parametrize("then", [lambda p: p, lambda p: p.batch(4).unbatch(), lambda p: p.shuffle().filter(bool)])
def test_a_function_of_many_gets_that_many_whatever_follows(then):
    calls = fl.source(range(50)).map(lambda numbers: {"n": numbers, "of": [len(numbers)] * len(numbers)}, batch=20)
    rows = run(then(calls))
    assert sorted(row["n"] for row in rows) == list(range(50))
    assert [row["of"] for row in rows] == [20] * 40 + [10] * 10


def test_a_failure_among_many_names_its_sample_and_costs_no_other():
    def inverses(rows):
        for row in rows:
            row["x"] = 12 // row["x"]
        return rows

    pipeline = fl.source([{"x": x} for x in (1, 2, 3, 0, 4, 6)]).map(inverses, batch=6).batch(2)
    with fl.Loader(pipeline, workers=0) as loader:
        batches = iter(loader)
        assert next(batches)["x"].tolist() == [12, 6]
        with pytest.raises(ZeroDivisionError) as caught:
            next(batches)
    assert "sample 3" in error_text(caught.value)
    assert [batch["x"].tolist() for batch in run(pipeline, max_errors=1)] == [[12, 6], [4], [3, 2]]
    with pytest.raises(fl.StructureError, match="gave 0 for 1"):
        run(fl.source(range(4)).map(lambda numbers: numbers[1:], batch=4))


def test_a_stream_s_reads_may_grow_before_a_flat_map_and_lose_nothing():
    def numbers(shard):
        yield from range(shard, 3000, 2)
        yield np.zeros(100_000)  # so that they shrink again
        yield from range(3000 + shard, 3300, 2)

    pipeline = fl.stream(numbers, shards=2).flat_map(lambda n: [n] if np.isscalar(n) else []).batch(64)
    assert np.concatenate(run(pipeline, workers=fl.Threads(2))).tolist() == list(range(3300))


@pytest.mark.parametrize("split", [{}, {"split": "any"}])
def test_packing_many_rows_at_once_keeps_every_segment_and_resumes(split):
    sizes = np.random.default_rng(0).choice([0, 1, 2, 3, 5, 8, 19], 300).tolist()
    documents = [np.full(size, number) for number, size in enumerate(sizes)]
    rows = [[]]  # of each token: its value, segment and position
    for document in documents:
        if not split and 8 - len(rows[-1]) < len(document) <= 8:
            rows.append([])
        for place, token in enumerate(document.tolist()):
            if len(rows[-1]) == 8:
                rows.append([])
            _, segment, position = rows[-1][-1] if rows[-1] else (0, 0, 0)
            rows[-1].append([token, segment, position + 1] if place and rows[-1] else [token, segment + 1, 0])
    expected = [row + [[0, 0, 0]] * (8 - len(row)) for row in rows]

    def rows_of(batches):
        fields = ([batch[name] for name in ("tokens", "segment_ids", "positions")] for batch in batches)
        return [row for each in fields for row in np.stack(each, axis=-1).tolist()]

    pipeline = fl.source(documents).pack(8, **split).batch(3)
    with fl.Loader(pipeline, seed=0, workers=0) as loader:
        steps = [(batch, loader.state_dict()) for batch in loader]
    assert rows_of(batch for batch, _ in steps) == expected
    for done in range(1, len(steps), 9):
        with fl.Loader(pipeline, seed=0, workers=0) as loader:
            loader.load_state_dict(steps[done - 1][1])
            assert rows_of(loader) == expected[3 * done :]


def test_a_row_s_dtype_is_that_of_its_own_sequences():
    documents = [np.full(2, number, np.int32 if number == 70 else np.int16) for number in range(200)]
    documents.insert(10, [])  # which NumPy takes for floats
    rows = one_pass(fl.source(documents).pack(4), workers=0)
    assert [row["tokens"].tolist() for row in rows] == [[n, n, n + 1, n + 1] for n in range(0, 200, 2)]
    assert [row["tokens"].dtype for row in rows] == [np.int32 if n == 35 else np.int16 for n in range(100)]


def test_a_list_of_tokens_has_the_dtype_that_numpy_gives_it():
    for tokens in ([1, 2], [1, True], [True, False], [1, 2.5], [2**63, 1]):
        [row] = one_pass(fl.source([tokens]).pack(2), workers=0)
        assert row["tokens"].tolist() == tokens
        assert row["tokens"].dtype == (np.uint64 if 2**63 in tokens else np.asarray(tokens).dtype)


@pytest.mark.parametrize("options", [{}, {"split": "any"}, {"window": 7}])
def test_packing_gives_each_failure_once_wherever_it_is_resumed(options):
    def tokens(number):
        if number % 5 == 3 or 20 < number < 30:
            raise ValueError(number)
        return [number] * (number % 7)

    pipeline = fl.source(range(40)).map(tokens).pack(4, **options)
    with fl.Loader(pipeline, workers=0, seed=0, max_errors=40) as loader:
        steps = [(row["tokens"].tolist(), len(loader.errors), loader.state_dict()) for row in loader]
        failed = [error.sample for error in loader.errors]
    assert failed == [number for number in range(40) if number % 5 == 3 or 20 < number < 30]
    for step, (_, count, state) in enumerate(steps[:-1], 1):
        with fl.Loader(pipeline, workers=0, seed=0, max_errors=40) as loader:
            loader.load_state_dict(state)
            assert [row["tokens"].tolist() for row in loader] == [row for row, _, _ in steps[step:]]
            assert [error.sample for error in loader.errors] == failed[count:]


def test_a_pad_for_a_sequence_that_is_not_there_is_refused():
    rows = fl.source([{"ids": [1, 2], "labels": [2, 3]}]).pack(4, pad={"label": -100})
    for pipeline in rows, rows.batch(2):
        with pytest.raises(fl.StructureError, match=r"pad=\{'label': -100\} doesn't match.*'labels'"):
            pipeline.peek()


def test_what_a_batch_adds_to_packed_rows_is_segment_0():
    [batch] = fl.source([[1, 2]]).pack(3, pad=9).batch(2, pad=9, pad_to=4, pad_last=True).peek()
    assert batch["tokens"].tolist() == [[1, 2, 9, 9], [9] * 4]
    assert batch["segment_ids"].tolist() == [[1, 1, 0, 0], [0] * 4]
    assert batch["positions"].tolist() == [[0, 1, 0, 0], [0] * 4]


@pytest.mark.parametrize("document", [None, [1, None]])
def test_none_among_tokens_is_called_that(document):
    documents = fl.source([{"ids": [1, 2]}, {"ids": document}])
    for pipeline in documents.pack(4), documents.batch(2, pad=0):
        with pytest.raises(fl.StructureError, match=r"None.*fill="):
            pipeline.peek()
