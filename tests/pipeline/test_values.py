"""Values come out as they went in: through batch and unbatch, out of tables, and apart from the dataset."""

import functools
import threading
import types
import weakref

import numpy as np
import pytest
from support import fingerprint, one_pass

import feedline as fl

BIG = 2**63 + 5


def batch_of(samples, **options):
    """The same whether they are stored or made."""
    made = fl.source(range(len(samples))).map(samples.__getitem__)
    [batch], [other] = (one_pass(each.batch(len(samples), **options), workers=0) for each in (fl.source(samples), made))
    assert fingerprint(batch) == fingerprint(other)
    return batch


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize(
    "make",
    [
        lambda i: np.arange(2) + i,
        lambda i: [np.arange(2) + i, np.arange(2) - i],
        lambda i: {"views": [np.full(2, i), np.full(2, -i)], "nothing": {}, "words": ["a", str(i)]},
        lambda i: [str(i), None],
        lambda i: [{"role": "user", "content": str(i)}] * (1 + i % 2),
    ],
)
def test_unbatch_undoes_batch(make, collate, size):
    samples = list(map(make, range(6)))
    batches = fl.source(samples).batch(size, collate=collate)
    for pipeline in (
        batches,
        batches.map(lambda batch: batch).filter(len),
        fl.concat([batches.take(1), batches.skip(1)]),
    ):
        assert fingerprint(one_pass(pipeline.unbatch(), workers=0)) == fingerprint(samples)


def test_unbatch_takes_a_list_for_samples_or_says_why_not():
    def rows(batch):
        return one_pass(fl.source([batch]).unbatch(), workers=0)

    tokens = [np.array([1, 2]), np.array([4, 5])]
    assert [row["ids"].tolist() for row in rows({"text": ["a", "b"], "ids": tokens})] == [[1, 2], [4, 5]]
    with pytest.raises(fl.StructureError, match=r"\.map\(tuple\)"):
        rows([np.zeros((2, 3)), np.zeros(2, int)])
    with pytest.raises(fl.StructureError, match="tuple or a dict"):
        rows({"views": [np.zeros(3), np.zeros(3)], "label": np.zeros(3)})


@pytest.mark.parametrize(
    "samples",
    [[BIG, 1], [[BIG, 1], [2, 3]], [np.uint64(BIG), 7], [np.array([2**62 + 1]), np.array([3], "u8")], [2**60, 0.5]],
)
def test_integers_stay_exact(samples):
    assert batch_of(samples).tolist() == [np.array(sample, object).tolist() for sample in samples]


@pytest.mark.parametrize(
    "samples", [[BIG, -1], [2**53 + 1, 0.5], [[2**53 + 1, 0.5]] * 2, [np.array([2**53 + 1]), np.array([0.5])]]
)
def test_integers_that_no_dtype_holds_are_an_error(samples):
    with pytest.raises(fl.StructureError, match="would change"):
        batch_of(samples)


def test_integers_stay_exact_in_arrays_pads_and_packs():
    assert one_pass(fl.arrays([BIG, 1]).batch(2), workers=0)[0].tolist() == [BIG, 1]
    assert batch_of([[BIG], [], [1, 2]], pad=0).tolist() == [[BIG, 0], [0, 0], [1, 2]]
    assert one_pass(fl.source([[BIG, 1], [2]]).pack(4), workers=0)[0]["tokens"].tolist() == [BIG, 1, 2, 0]


def test_integers_stay_exact_in_tensors():
    torch = pytest.importorskip("torch")
    with pytest.raises(fl.StructureError, match="would change"):
        one_pass(fl.source([torch.tensor(2**24 + 1), torch.tensor(0.5)]).batch(2), workers=0)
    [boxes] = one_pass(fl.source([torch.tensor([]), torch.ones(1, 2, dtype=int)]).batch(2, pad=0), workers=0)
    assert boxes.tolist() == [[[0, 0]], [[1, 1]]] and boxes.dtype == torch.int64


@pytest.mark.parametrize("empty", [[], np.array([])], ids=["list", "array"])
@pytest.mark.parametrize("boxes", [[[1, 2]], [(1, 2)], np.array([[1, 2]])], ids=["lists", "tuples", "array"])
def test_an_image_may_have_no_boxes(boxes, empty):
    expected = np.array([[[-1, -1]], [[1, 2]]])
    assert fingerprint(batch_of([empty, boxes], pad=-1)) == fingerprint(expected)
    assert fingerprint(batch_of([boxes, empty], pad=-1)) == fingerprint(expected[::-1])


@pytest.mark.parametrize("size", [1, 20_000])
@pytest.mark.parametrize("lengths", [(2, 2), (2, 1), (0, 1), (1, 0)])
@pytest.mark.parametrize("turn", [{"role": "user", "content": [{"type": "text"}]}, ("user", "hi")])
def test_chats_stay_whole(turn, lengths, size):
    chats = [[turn] * length for length in lengths]
    assert batch_of([{"chat": chat, "image": np.zeros(size)} for chat in chats])["chat"] == chats


def test_a_tiny_sample_that_differs_late_is_promoted():
    samples = [(np.ones(2, "i4"), "a"), (np.ones(2, "i4"), "b"), (np.full(2, 0.5), "c")]
    assert fingerprint(batch_of(samples)) == fingerprint((np.stack([x for x, _ in samples]), ["a", "b", "c"]))
    assert batch_of([x for x, _ in samples]).tolist() == [[1, 1], [1, 1], [0.5, 0.5]]


def tables(library):
    """The same rows as that library's table, and its column of ids."""
    module = pytest.importorskip(library)
    columns = {"id": np.array([2**60 + 1, 3, 5]), "x": np.array([0.5, 1.5, 2.5], "f4"), "name": ["a", None, "c"]}
    table = module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
    if library == "pandas":
        table.index = [2, 0, 1]
    return columns, table, table["id"]


@pytest.mark.parametrize("workers", ["auto", 1])
@pytest.mark.parametrize("source", [fl.source, fl.arrays])
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_tables_are_read_by_row_with_their_own_dtypes(library, source, workers):
    columns, table, ids = tables(library)
    parts = [source(table).batch(3), source(table).map(dict).batch(3), source(ids).batch(3)]
    assert fingerprint(one_pass(fl.concat(parts), workers=workers)) == fingerprint([columns, columns, columns["id"]])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_table_in_a_custom_order_or_as_a_batch(library):
    _, table, ids = tables(library)
    expected = [2**60 + 1, 3] if library == "pandas" else [5, 2**60 + 1]  # the keys into a Series are labels
    assert one_pass(fl.source(ids, order=lambda *_: [2, 0]), workers=0) == expected
    assert [row["id"] for row in one_pass(fl.source(table, order=lambda *_: [2, 0]), workers=0)] == [5, 2**60 + 1]
    with pytest.raises(IndexError, match="by position"):
        one_pass(fl.source(table, order=lambda *_: [3]), workers=0)
    assert [row["id"] for row in one_pass(fl.stream(lambda: [table]).unbatch(), workers=0)] == [2**60 + 1, 3, 5]


def test_a_missing_time_is_nat():
    pd = pytest.importorskip("pandas")
    times = pd.Series(pd.to_datetime(["2020-01-01", None]).tz_localize("UTC"))
    assert one_pass(fl.source(times), workers=0)[1] is pd.NaT


def test_the_special_columns_of_pandas():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"gaps": pd.array([2**60 + 1, None], "Int64"), "full": pd.array([1, 2], "Int8")})
    table["kind"], table["code"] = pd.Categorical(["b", None]), pd.Categorical([7, 9])
    expected = [
        {"gaps": 2**60 + 1, "full": np.int8(1), "kind": "b", "code": np.int64(7)},
        {"gaps": None, "full": np.int8(2), "kind": None, "code": np.int64(9)},
    ]
    assert fingerprint(one_pass(fl.source(table), workers=0)) == fingerprint(expected)


@pytest.mark.parametrize("source", [fl.source, fl.arrays])
@pytest.mark.parametrize("kind", ["csr_matrix", "coo_matrix", "csc_array"])
def test_sparse_matrices_are_read_by_row(kind, source):
    dense = np.diag(np.arange(4, dtype="f4"))[:, :3]
    rows = source(getattr(pytest.importorskip("scipy.sparse"), kind)(dense))
    assert fingerprint(one_pass(rows, workers=0)) == fingerprint(list(dense))
    assert fingerprint(one_pass(rows.batch(4), workers=0)) == fingerprint([dense])


def test_arrays_are_read_as_they_were_when_the_pass_began():
    x, notes = np.arange(3000), [{"n": 0} for _ in range(2999)]
    windows = np.lib.stride_tricks.sliding_window_view(x, 2)
    with fl.Loader(fl.arrays(x[1:], windows, notes).batch(10), prefetch_bytes=1) as loader:
        for epoch in range(2):
            batches = iter(loader)
            found = [next(batches)]
            x += 10_000
            notes[-1]["n"] += 1
            found += batches
            expected = np.arange(1, 3000) + 10_000 * epoch
            assert np.array_equal(np.concatenate([batch[0] for batch in found]), expected)
            assert np.array_equal(np.concatenate([batch[1][:, 1] for batch in found]), expected)
            assert found[-1][2]["n"][-1] == epoch


@pytest.mark.parametrize("workers", [0, fl.Threads(2)], ids=str)
@pytest.mark.parametrize("collate", [None, list])
def test_a_batch_shares_nothing_with_the_dataset_but_handles(collate, workers):
    samples = [types.SimpleNamespace(tags={"a"}, x=np.zeros(2), lock=threading.Lock()) for _ in range(4)]
    for pipeline in fl.source(samples), fl.source(range(4)).map(samples.__getitem__), fl.arrays(samples):
        for size in 1, 4:
            batch = one_pass(pipeline.batch(size, collate=collate), workers=workers)[0]
            batch[0].tags.clear()
            batch[0].x += 1
            assert samples[0].tags == {"a"} and not samples[0].x.any() and batch[0].lock is samples[0].lock


def test_what_all_samples_point_to_is_not_copied_for_a_map():
    video = np.zeros(10)
    clips = [types.SimpleNamespace(video=video, start=start) for start in range(40)]
    assert all(one_pass(fl.source(clips).map(lambda clip: clip.video is video), workers=0))
    reader = clips[0]
    assert all(one_pass(fl.source([(reader, i) for i in range(40)]).map(lambda pair: pair[0] is reader), workers=0))


def test_no_copy_runs_a_destructor(tmp_path):
    class Owner:
        def __del__(self):
            (tmp_path / "released").touch()

    owners = [Owner(), Owner()]
    assert one_pass(fl.source(owners).map(lambda owner: 1).batch(2), workers=0)[0].tolist() == [1, 1]
    assert not (tmp_path / "released").exists()


def test_a_sentinel_keeps_its_identity():
    class Missing:
        pass

    missing = Missing()
    pairs = fl.source([(1, missing), (2, None)])
    assert one_pass(pairs.map(lambda pair: pair[1] is missing), workers=0) == [True, False]
    assert one_pass(pairs, workers=0)[0][1] is missing


def test_a_huge_read_only_array_is_not_copied_with_each_sample():
    video = np.zeros(16 << 20, np.uint8)
    video.flags.writeable = False
    clips = fl.source(range(4)).map(lambda start: types.SimpleNamespace(video=video, start=start))
    [batch] = one_pass(clips.batch(4, collate=list), workers=0)
    assert [(clip.start, clip.video is video) for clip in batch] == [(start, True) for start in range(4)]


@pytest.mark.parametrize("route", ["sample", "array", "base", "export", "weak reference", "none"])
def test_a_collate_function_gets_large_arrays_as_they_were_made(route):
    ways_back = []

    def make(number):
        for way_back in ways_back:
            if (earlier := way_back()) is not None:
                earlier[...] = -1
        base = np.full(10_000, number)
        sample = {"pair": (base.reshape(100, 100), number)}
        array = sample["pair"][0]
        routes = {
            "sample": lambda sample=sample: sample["pair"][0],
            "array": lambda array=array: array,
            "base": lambda base=base: base,
            "export": functools.partial(np.asarray, array.data),
            "weak reference": weakref.ref(array),
            "none": lambda: None,
        }
        ways_back.append(routes[route])
        return sample

    def look(samples):
        return [np.unique(sample["pair"][0]).tolist() for sample in samples]

    found = one_pass(fl.source(range(3)).map(make).batch(3, collate=look), workers=0)
    assert found == [[[0], [1], [2]]]


@pytest.mark.parametrize("width", [4, 600], ids=["tiny", "small"])
@pytest.mark.parametrize("oddity", ["none", "strided", "wider dtype", "other order"])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_refilled_nested_samples_batch_whichever_differs(width, oddity, is_filtered):
    buffer = np.zeros(2 * width, np.float32)

    def pair(number):
        buffer[:] = number
        if number == 20 and oddity == "strided":
            return buffer[::2], number
        if number == 20 and oddity == "wider dtype":
            return buffer[:width].astype(np.float64), number
        return buffer[:width], number

    def nested(number):
        if number == 20 and oddity == "other order":
            return {"id": number, "inner": {"n": number, "pair": pair(number)}}
        return {"id": number, "inner": {"pair": pair(number), "n": number}}

    ids = np.arange(50)
    rows = np.repeat(ids, width).reshape(50, width).astype(np.float64 if oddity == "wider dtype" else np.float32)
    for make, expected in (pair, (rows, ids)), (nested, {"id": ids, "inner": {"pair": (rows, ids), "n": ids}}):
        samples = fl.source(range(50)).map(make)
        if is_filtered:
            samples = samples.filter(lambda sample: True)
        assert fingerprint(one_pass(samples.batch(50), workers=0)) == fingerprint([expected])
