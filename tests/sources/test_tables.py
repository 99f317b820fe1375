"""Tables that are read by blocks: their values, their nulls and filters, and how often a block is decoded."""

import collections
import csv
import functools
import importlib.util
import itertools
import json
import random
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from record_files import read, read_skipping
from support import fingerprint

import feedline as fl
from feedline.sources.block_table import BlockTable

ROWS = 2000
TABLE = pa.table(
    {
        "id": range(ROWS),
        **{f"n{place}": np.arange(ROWS) * place for place in range(2)},
        "x": np.arange(ROWS) / 4,
        "text": [f"é, {row % 7}" for row in range(ROWS)],
        "tokens": [[row] * (1 + row % 3) for row in range(ROWS)],
    }
)
KINDS = ["parquet", "arrow", "csv", "jsonl"]


def write(kind, table, path, **options):
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=50)
    elif kind == "arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=25)
    elif kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
        return fl.jsonl(path, table.column_names, **options)
    else:
        rows = table.drop_columns("tokens").to_pylist()
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return getattr(fl, kind)(path, **options)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Makes a source of which about a tenth fits in memory."""
    monkeypatch.setattr("feedline.sources.arrow._GROUP_BYTES", 2500)

    def large(kind, name="a", table=TABLE):
        options = {"split_by": "rows"} if kind == "parquet" else {}
        return write(kind, table, tmp_path / name, shuffle_bytes=40_000 if kind == "jsonl" else 20_000, **options)

    return large


@pytest.fixture
def decodes(monkeypatch):
    """How often each block of each file has been decoded."""
    counts, original = collections.Counter(), BlockTable._decoded_blocks

    def counting(self, numbers):
        counts.update((self.files[0].name, number) for number in numbers)
        return original(self, numbers)

    monkeypatch.setattr(BlockTable, "_decoded_blocks", counting)
    return counts


def ids(pipeline, **options):
    return np.concatenate([batch["id"] for batch in read(pipeline.batch(40, pad=0), **options)]).tolist()


def plain(rows):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in rows]


SHAPES = {  # each with the number of laps that it makes
    "concat": (lambda a, b: fl.concat([a, b]).shuffle(), 1),
    "concat of shuffles": (lambda a, b: fl.concat([a.shuffle(), b.shuffle()]).shuffle(), 1),
    "mix": (lambda a, b: fl.mix([a, b], [2, 1]).shuffle(), 1),
    "mix of shuffles": (lambda a, b: fl.mix([a.shuffle(), b.shuffle()], [1, 1]), 1),
    "repeat": (lambda a, b: a.repeat(2).shuffle(), 2),
    "repeat of a shuffle": (lambda a, b: a.shuffle().repeat(2), 2),
    "split": (lambda a, b: a.split([0.8, 0.2])[0].shuffle(), 1),
    "split in order": (lambda a, b: fl.concat([a, b]).split([0.8, 0.2])[1], 1),
    "split of a split": (lambda a, b: a.split([0.5, 0.5])[1].split([0.5, 0.5])[0].shuffle(), 1),
    "shuffle of a sample": (lambda a, b: a.shuffle().take(1500).shuffle(), 1),
    "two samples": (lambda a, b: fl.concat([a.shuffle().take(900), b.shuffle().take(1500)]).shuffle(), 1),
    "start of a split": (lambda a, b: a.split([0.8, 0.2])[0].take(1000).shuffle(), 1),
    "shard": (lambda a, b: a.shard(1, 2, tail="drop").shuffle(), 1),
    "shard of a shuffle": (lambda a, b: a.shuffle().shard(1, 2, tail="drop"), 1),
    "shard of a mix": (lambda a, b: fl.mix([a, b], [1, 1]).shard(0, 2, tail="drop").shuffle(), 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_is_decoded_about_once_and_no_row_is_made(kind, large, decodes, monkeypatch):
    a, b = large(kind, "a"), large(kind, "b")
    monkeypatch.setattr(BlockTable, "decode", None)
    monkeypatch.setattr("feedline.sources.offsets.Index.decode", None)
    for name, (shape, laps) in SHAPES.items():
        decodes.clear()
        found = ids(shape(a, b))
        assert len(decodes) > 10 and decodes.total() <= 1.25 * laps * len(decodes), name
        if "sample" in name:
            assert len(found) == {"shuffle of a sample": 1500, "two samples": 2400}[name]
        elif name != "shard of a shuffle" and name != "shard of a mix":
            numbers = fl.arrays({"id": np.arange(ROWS)})
            assert sorted(found) == sorted(ids(shape(numbers, numbers))), name


@pytest.mark.parametrize("kind", KINDS)
def test_generated_pipelines_give_the_same_values_by_columns_as_by_rows(kind, large):
    rng, small = random.Random(0), TABLE.slice(0, 500)
    a, b = large(kind, "a", small), large(kind, "b", small)
    written = small.drop_columns(["tokens"] * (kind == "csv")).to_pylist()
    steps = [
        lambda rows: rows.shuffle(),
        lambda rows: rows.repeat(2),
        lambda rows: rows.take(rng.randrange(100, 700)),
        lambda rows: fl.concat([b, rows]),
        lambda rows: fl.mix([rows, b], [3, 1], until=rng.choice(["first", "all"])),
    ]
    for _ in range(6):
        rows = rng.choice([a, *a.split([0.6, 0.4])])
        for step in rng.choices(steps, k=rng.randrange(4)):
            rows = step(rows)
        if rng.random() < 0.3:
            rows = rows.shard(1, 3, tail="keep")
        size = rng.choice([7, 64, 500])
        assert fingerprint(read(rows.batch(size, pad=-1))) == fingerprint(read(rows.map(dict).batch(size, pad=-1)))
        samples = plain(read(rows))
        assert samples == [written[sample["id"]] for sample in samples]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "uint64"])
def test_large_blocks_keep_their_values_while_their_memory_is_used_again(dtype, tmp_path):
    numbers = np.arange(300_000)
    offsets = np.append(0, np.cumsum(numbers % 3))
    lists = pa.LargeListArray.from_arrays(offsets, (numbers % 100).repeat(numbers % 3).astype(dtype))
    texts = pa.array(["a", "b", "c"]).take(numbers % 3)
    table = pa.table({"id": numbers, "x": numbers / 2, "small": numbers.astype("i2"), "l": lists, "s": texts})
    pq.write_table(table, tmp_path / "a", row_group_size=40_000)
    rows = fl.parquet(tmp_path / "a", shuffle_bytes=3 << 20).shuffle()
    with fl.Loader(rows.batch(9000, pad=0), seed=0, workers=fl.Threads(2)) as loader:
        batches = [*loader, *loader]
    for batch in batches:
        own = batch["id"]
        assert (batch["x"] == own / 2).all() and (batch["small"] == own.astype("i2")).all()
        assert batch["s"] == np.array([*"abc"])[own % 3].tolist() and batch["l"].dtype == dtype
        assert (batch["l"] == ((own % 100)[:, None] * (np.arange(2) < (own % 3)[:, None])).astype(dtype)).all()
    assert (np.bincount(np.concatenate([batch["id"] for batch in batches])) == 2).all()
    assert read(fl.parquet(tmp_path / "a").take(600).batch(600, collate=lambda rows: rows[1]["l"].flags.writeable))[0]


def test_data_that_fits_is_decoded_once_and_shuffled_in_full(tmp_path, decodes):
    with fl.Loader(write("parquet", TABLE, tmp_path / "a").shuffle().batch(500, pad=0), workers=0, seed=0) as loader:
        first = np.concatenate([batch["id"] for batch in loader]).tolist()
    assert (first, set(decodes.values())) == (read(fl.source(range(ROWS)).shuffle()), {1})


def test_a_split_by_row_groups_is_the_same_under_any_budget(tmp_path):
    write("parquet", TABLE, tmp_path / "a")
    sources = [fl.parquet(tmp_path / "a", shuffle_bytes=size, split_by="row_groups") for size in (1, 1 << 30)]
    assert ids(sources[0].split([0.9, 0.1])[1]) == ids(sources[1].split([0.9, 0.1])[1])
    with pytest.raises(ValueError, match="split_by='row_groups'"):
        read(fl.parquet(tmp_path / "a", shuffle_bytes=1).split([0.9, 0.1])[1])


def test_a_second_shuffle_keeps_the_members_that_the_first_one_chose(large):
    chosen = large("parquet").shuffle().take(1500)
    again = ids(chosen.shuffle())
    assert sorted(again) == sorted(ids(chosen)) and again != ids(chosen)
    shards = [ids(chosen.shuffle().shard(rank, 3, tail="keep")) for rank in range(3)]
    assert sorted(itertools.chain(*shards)) == sorted(again)


@pytest.mark.parametrize("kind", KINDS)
def test_the_start_of_a_split_keeps_its_order_and_is_read_many_batches_at_a_time(kind, large, decodes, monkeypatch):
    monkeypatch.setattr("feedline.ops.split._FIRST_AHEAD", 64)
    monkeypatch.setattr("feedline.ops.split._AHEAD_SHARE", 1)
    monkeypatch.setattr("feedline.ops.split._LEAST_ROW_BYTES", 1)
    part, numbers = (rows.split([0.9, 0.1])[0] for rows in (large(kind), fl.source(range(ROWS))))
    for shape in lambda rows: rows.take(1500), lambda rows: rows.map(lambda row: row).skip(30).take(1500):
        decodes.clear()
        assert ids(shape(part)) == read(shape(numbers))
        assert decodes.total() <= 12 * len(decodes)  # of 38 batches, each of which has rows of most blocks
    assert fingerprint(read(part.batch(50, pad=0).take(30))) == fingerprint(
        read(part.map(dict).batch(50, pad=0).take(30))
    )


def test_scattered_rows_of_text_are_read_one_by_one(large, decodes):
    assert len(set(ids(large("csv").split([0.95, 0.05])[0].take(1900)))) == 1900
    assert decodes.total() < 12 * len(decodes)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_nulls_are_filled_or_named_before_the_first_batch(kind, tmp_path):
    def table(**options):
        columns = {"age": [1] * 99 + [None], "x": [0.5, None] * 50, "s": ["a", None] * 50, "l": [[1, None], None] * 50}
        return write(kind, pa.table(columns), tmp_path / "a", **options)

    with pytest.raises(fl.DataError, match=r"column 'age' has nulls.*fill="):
        next(iter(fl.Loader(table(columns=["age", "x", "s"]).batch(2), workers=0)))
    assert plain(read(table(fill=-1)))[-2:] == [
        {"age": 1, "x": 0.5, "s": "a", "l": [1, -1]},
        {"age": -1, "x": -1, "s": None, "l": []},
    ]
    [batch] = read(table(columns=["age", "s"], fill={"age": 0, "s": "?"}).batch(100))
    assert (batch["age"].dtype, batch["age"][-1], batch["s"][:2]) == (np.int64, 0, ["a", "?"])
    assert len(read(table(columns=["age"], filters=[("age", ">", 0)]).batch(100))[0]["age"]) == 99
    with pytest.raises(ValueError, match=r"column 'age'.* can't be filled with 0\.5"):
        table(fill=0.5)
    with pytest.raises(ValueError, match=r"fill names \['z'\]"):
        table(fill={"z": 0})


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
@pytest.mark.parametrize("values", [(1, None), ([1], None), ([1], [None]), ([0.5], None), ([True], None)])
def test_a_null_is_named_first_only_if_a_batch_will_meet_it(kind, values, tmp_path):
    table = pa.table({"id": range(200), "v": [values[row == 170] for row in range(200)], "l": [[], [1]] * 100})
    rows, others = write(kind, table, tmp_path / "a"), write(kind, table, tmp_path / "b", filters=[("id", "!=", 170)])
    reaching = [rows, rows.take(171), rows.skip(160), rows.split([0.9, 0.1])[0], rows.shuffle().repeat().take(999)]
    reaching += [fl.concat([others, rows]).take(390), write(kind, table, tmp_path / "c", filters=[("id", ">", 0)])]
    for batches in [*(each.batch(2, pad=0) for each in reaching), rows.batch(2, pad=0).take(86)]:
        with pytest.raises(fl.DataError, match=r"column 'v' has nulls.*fill="):
            next(iter(fl.Loader(batches, workers=0)))
    sound = [rows.take(170), rows.skip(171), others, fl.concat([others, rows]).take(300)]
    sound += [rows.filter(lambda row: row["id"] != 170).take(190), rows.map(lambda row: {**row, "v": 0}).take(190)]
    for batches in [*(each.batch(2, pad=0) for each in sound), rows.batch(2, pad=0).take(85)]:
        assert read(batches)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_column_without_a_type_in_one_file_has_that_of_the_others(kind, names, tmp_path):
    typed = {"n": pa.array([7], "int32"), "x": [0.5], "s": ["a"], "l": [[1]], "m": [[2]], "d": [{"k": 1}], "z": [None]}
    write(kind, pa.table(typed), tmp_path / names[0])
    write(kind, pa.table({**{name: [None] for name in typed}, "m": [[None]]}), tmp_path / names[1])
    source, blank = functools.partial(getattr(fl, kind), tmp_path), names.index("b")
    row = read(source(fill=-1))[blank]
    assert plain([row]) == [{"n": -1, "x": -1, "s": None, "l": [], "m": [-1], "d": None, "z": None}]
    assert row["n"].dtype == np.int32 and np.isnan(read(source())[blank]["x"])
    assert plain(read(source(["s", "l", "z"], fill={"s": "?", "l": [3], "z": 4})))[blank] == {
        "s": "?",
        "l": [3],
        "z": 4,
    }
    assert plain(read(source(["s"], filters=[("n", ">", 0)]))) == [{"s": "a"}]
    with pytest.raises(fl.DataError, match=r"column 'n' has nulls.*fill="):
        next(iter(fl.Loader(source(["n"]).batch(2), workers=0)))


@pytest.mark.parametrize("kind", ["float32", "float64", "struct"])
def test_filters_find_a_nan_that_the_footer_leaves_out(kind, tmp_path, monkeypatch):
    x = pa.array(np.where(np.arange(200) % 70 == 1, np.nan, 1), "float64" if kind == "struct" else kind)
    table = pa.table({"id": range(200), "x": pa.StructArray.from_arrays([x], ["y"]) if kind == "struct" else x, "z": x})
    field = pc.field("x", "y") if kind == "struct" else pc.field("x")
    for test in field != 1, field.is_nan(), ~(field <= 1), (field != 1) & (pc.field("z") != 1):
        assert ids(write("parquet", table, tmp_path / "a", filters=test)) == [1, 71, 141]
    if kind != "struct":  # the other row groups are still ruled out
        seen, real = set(), pq.ParquetFile.read_row_group
        monkeypatch.setattr(
            pq.ParquetFile, "read_row_group", lambda *given, **more: seen.add(given[1]) or real(*given, **more)
        )
        test = (field > 1) | ((field != 1) & (pc.field("id") < 50))
        assert (ids(fl.parquet(tmp_path / "a", filters=test)), seen) == ([1], {0})


def test_a_null_partition_is_filled_or_named_like_any_null(tmp_path):
    table = pa.table({"id": [0, 1, 2], "day": [1, None, 2], "city": ["a", "b", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["day", "city"])
    for fill, days, cities in (-1, [1, 2, -1], ["a", None, "b"]), ({"day": 0, "city": "?"}, [1, 2, 0], ["a", "?", "b"]):
        [batch] = read(fl.parquet(tmp_path, ["day", "city"], fill=fill).batch(3))
        assert (batch["day"].tolist(), batch["city"]) == (days, cities)
    assert ids(fl.parquet(tmp_path, filters=[("day", ">", 1)])) == [2]
    with pytest.raises(fl.DataError, match=r"column 'day' has nulls.*fill="):
        next(iter(fl.Loader(fl.parquet(tmp_path).batch(2), workers=0)))


def test_a_null_document_is_named_before_the_first_packed_row_or_bucket(tmp_path):
    rows = write("parquet", pa.table({"ids": [[1, 2]] * 100 + [None]}), tmp_path / "a")
    for pipeline in rows.shuffle().pack(4).batch(2), rows.bucket("ids", [3], 2, pad=0):
        with pytest.raises(fl.DataError, match=r"row group 2: column 'ids' has nulls.*fill="):
            next(iter(fl.Loader(pipeline, workers=0)))
    assert len(read(rows.map(lambda row: [] if row["ids"] is None else row["ids"]).pack(4))) == 50
    assert len(read(rows.bucket(lambda row: 1, [3], 2, collate=list))) == 51


def test_a_null_that_the_footer_tells_of_is_named_first_however_far_in(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources.row_groups._LOOK_BYTES", 0)
    table = pa.table({"id": range(200), "v": [1] * 190 + [None] + [1] * 9})
    rows = write("parquet", table, tmp_path / "a", filters=[("id", "!=", 199)])
    for reaching in rows, rows.take(191):
        with pytest.raises(fl.DataError, match=r"row group 3: column 'v' has nulls.*fill="):
            next(iter(fl.Loader(reaching.batch(2), workers=0)))
    assert len(read(rows.take(190).batch(2))) == 95


def edits_a_cell(row):
    row["tokens"][0] = -1
    return row["id"] % 2


def edits_its_row(row):
    row["x"] = -row["x"]
    return row["id"] % 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_filter_gives_the_same_by_columns_as_by_rows(kind, large, monkeypatch):
    a, b = large(kind, "a", TABLE.slice(0, 300)), large(kind, "b", TABLE.slice(300, 300))
    rows, seen = fl.concat([a, b]).shuffle(), []

    def notes_types(row):
        seen.append((type(row["id"]), type(row["text"]), random.random()))
        return row["text"] < "é, 4"

    def draws(row):
        return row["x"] > 150 * random.random()

    def batches(rows, function):
        seen.clear()
        return fingerprint(read(rows.filter(function).batch(50, pad=0))), seen.copy()

    narrow = [notes_types, lambda row: row["id"] > 590, lambda row: True, *[edits_a_cell] * (kind != "csv")]
    wide = [edits_its_row, lambda row: len(row) > 4, lambda row: len(locals()["row"]) > 4, lambda row: (lambda: row)()]
    expected = [batches(rows.map(dict), function) for function in narrow + wide]
    chained = batches(rows.map(dict).filter(draws), notes_types)
    assert [batches(rows, function) for function in wide] == expected[len(narrow) :]
    monkeypatch.setattr(BlockTable, "decode", None)
    assert [batches(rows, function) for function in narrow] == expected[: len(narrow)]

    assert batches(rows.filter(draws), notes_types) == chained

    def fails(row):
        return 1 // int(row["id"] - 77) < 9

    def is_late(row):
        return row["id"] >= 60

    for failing, first in (
        (a.filter(fails), 0),
        (a.filter(fails).filter(is_late), 60),
        (a.filter(is_late).filter(fails), 60),
    ):
        with pytest.raises(ZeroDivisionError) as caught:
            read(failing.batch(50, pad=0))
        assert "77" in "".join(caught.value.__notes__)
        with fl.Loader(failing.batch(50, pad=0), workers=0, max_errors=1) as loader:
            assert [row for batch in loader for row in batch["id"]] == [*range(first, 77), *range(78, 300)]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_filters_keep_the_rows_that_pyarrow_keeps(kind, tmp_path):
    either = [[("x", "<", 30), ("text", "in", {"é, 1", "é, 2"})], [("id", "=", 1999)]]
    for filters in [("id", ">=", 1890)], either, pc.field("n1") * 2 < pc.field("id") + 70:
        expression = pq.filters_to_expression(filters)
        source = write(kind, TABLE, tmp_path / "a", columns=["id", "tokens"], filters=filters)
        assert plain(read(source)) == TABLE.filter(expression).select(["id", "tokens"]).to_pylist()
    with pytest.raises(ValueError, match="doesn't fit the columns"):
        write(kind, TABLE, tmp_path / "a", filters=[("nothing", "=", 1)])


def test_filters_pass_over_row_groups_and_partitions_unread(tmp_path, monkeypatch):
    pq.write_to_dataset(
        TABLE.append_column("half", pa.array(np.arange(ROWS) % 2)), tmp_path, ["half"], row_group_size=50
    )
    seen, original = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_group", lambda *given, **named: seen.append(1) or original(*given, **named)
    )
    source = fl.parquet(tmp_path, ["id"], filters=[("half", "=", 1), ("id", "<", 6)])
    assert (ids(source), len(seen)) == ([1, 3, 5], 2)


def test_arrow_files_in_both_forms_with_dictionaries(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources.arrow._GROUP_BYTES", 1)
    batches = [
        pa.RecordBatch.from_pydict({"word": pa.array(words).dictionary_encode()})
        for words in (["a", "b"], ["b", "b"], ["b"], ["c"])
    ]
    table = pa.Table.from_batches(batches)
    with pa.ipc.new_stream(tmp_path / "stream", table.schema) as writer:
        writer.write_table(table)
    with pa.ipc.new_file(tmp_path / "file", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table.unify_dictionaries())
    assert read(fl.arrow(tmp_path / "stream")) == read(fl.arrow(tmp_path / "file")) == table.to_pylist()
    (tmp_path / "stream").write_bytes((tmp_path / "stream").read_bytes()[:-30])
    with pytest.raises(fl.DataError, match=r"stream.*truncated"):
        read(fl.arrow(tmp_path / "stream"))


@pytest.mark.skipif(not hasattr(pa, "string_view"), reason="they came with pyarrow 16")
def test_string_views_as_polars_writes_them(tmp_path):
    texts = pa.array(["a", None, "more than twelve bytes"] * 20, pa.string_view())
    coded = pa.DictionaryArray.from_arrays(pa.array([2, None, 0] * 20, "uint32"), pa.array([*"xyz"], pa.string_view()))
    table = pa.table({"s": texts, "c": coded})
    rows = write("arrow", table, tmp_path / "a")
    assert read(rows) == table.to_pylist()
    rows = write("arrow", table, tmp_path / "a", fill="?", filters=[("c", "=", "z")])
    assert read(rows) == [{"s": "a", "c": "z"}] * 20
    assert read(write("arrow", table, tmp_path / "a", fill="?"))[1] == {"s": "?", "c": "?"}


def test_a_folder_that_datasets_saved(run_script, tmp_path):
    if not importlib.util.find_spec("datasets"):
        pytest.skip("datasets is not installed")
    script = """
        import datasets, feedline as fl
        rows = datasets.Dataset.from_dict({"n": range(2500), "tokens": [[1, 2], [3]] * 1250})
        for shards in (3, 2):  # the second save leaves the first one's files
            datasets.DatasetDict(train=rows).save_to_disk("saved", num_shards={"train": shards})
        datasets.load_from_disk("saved/train").shuffle()  # which leaves a file of its own in the folder
        [batch] = fl.Loader(fl.arrow("saved/train").batch(9999, pad=0), workers=0)
        assert batch["n"].tolist() == list(range(2500)) and batch["tokens"][1].tolist() == [3, 0]
        try:
            fl.arrow("saved")
        except fl.DataError as error:
            print(error)
    """
    assert (
        "holds all splits" in run_script(script, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}).stdout
    )


def test_pyarrow_never_reads_a_cell_in_its_own_way(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources.csv._SAMPLE_ROWS", 1)
    cells = [
        "007",
        "0x1F",
        "-0X1",
        " 7 ",
        "+7",
        '"7"',
        '"7"7',
        ' "7"',
        "",
        "NA",
        "nan(1)",
        "inf",
        "1e999",
        "1_0",
        "\t7",
    ]
    cells += ["9007199254740993", "TRUE", "tRue", "1.5", "\ufeff7", 'a"b', "1d5"]
    for first, cell in itertools.product(["1", "1.5", "true", "some text"], cells):
        (tmp_path / "a").write_text(f"v,n\n{first},1\n{cell},2\n", encoding="utf-8")
        by_block, by_record = (read_skipping(fl.csv(tmp_path / "a", stream=stream)) for stream in (False, True))
        assert (repr(by_block[0]), by_block[1]) == (repr(by_record[0]), by_record[1]), cell


def test_pyarrow_never_reads_a_json_value_in_its_own_way(tmp_path):
    values = [
        "1",
        "1.0",
        "1.5",
        "-0",
        str(2**70),
        "true",
        '"1"',
        '"2020-01-01"',
        '"\\udc00"',
        "null",
        "[]",
        "[1]",
        "[1, 2.5]",
    ]
    for pair in itertools.product(values, repeat=2):
        lines = [f'{{"v": {value}}}' for value in pair]
        (tmp_path / "a").write_text("\n".join(lines))
        assert repr(read(fl.jsonl(tmp_path / "a", ["v"]))) == repr(list(map(json.loads, lines)))


@pytest.mark.parametrize("stream", [False, True])
def test_lines(stream, tmp_path):
    (tmp_path / "a").write_bytes("\ufeff one\r\n\n \t\ntwo\u2028é \rlast".encode())
    assert read(fl.lines(tmp_path / "a", stream=stream)) == [" one", "", " \t", "two\u2028é ", "last"]
    assert read(fl.lines(tmp_path / "a", skip_blank=True, stream=stream)) == [" one", "two\u2028é ", "last"]
    (tmp_path / "a").write_bytes(b"one\n\xe9\n")
    with pytest.raises(fl.DataError, match=r"line 2: it is not utf-8"):
        read(fl.lines(tmp_path / "a", stream=stream))


def test_windows_are_the_slices_of_an_array(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(tmp_path / "tokens")
    tokens, series = np.memmap(tmp_path / "tokens", np.uint16, "r"), np.arange(40.0).reshape(20, 2)
    [batch] = read(fl.windows(tokens, 129, 128).batch(99), workers=1)
    assert batch.tolist() == [list(range(start, start + 129)) for start in range(0, 872, 128)]
    expected = [{"x": series[start : start + 6], "t": series[start : start + 6, 0]} for start in (0, 6, 12)]
    assert fingerprint(read(fl.windows({"x": series, "t": series[:, 0]}, 6))) == fingerprint(expected)
    huge = fl.windows(np.zeros(2_000_000, np.uint8), 1_000_000, 1)  # a terabyte, if it were copied
    assert read(huge.shuffle().take(2).batch(2))[0].shape == (2, 1_000_000)
    with pytest.raises(ValueError, match="doesn't fit"):
        fl.windows(series, 21)


def test_states_and_splits_of_release_0_3_keep_their_samples(tmp_path):
    """The file holds what that release gave: a state after five batches, and checksums of the rest and of all rows."""
    pq.write_table(pa.table({"id": np.arange(3000, dtype="i4")}), tmp_path / "o.parquet", row_group_size=100)
    (tmp_path / "o.csv").write_text("id\n" + "".join(f"{row}\n" for row in range(3000)))
    large = fl.parquet(tmp_path / "o.parquet", shuffle_bytes=3800, split_by="row_groups")
    text = fl.csv(tmp_path / "o.csv", shuffle_bytes=3000)
    pipelines = {
        "shuffle": large.shuffle(),
        "mix": fl.mix([large, large], [1, 2]).shuffle(),
        "repeat": large.repeat(2).shuffle(),
        "split": large.split([0.7, 0.3])[1].shuffle(),
        "csv": text.shuffle(),
        "split of a split": text.split([0.5, 0.5])[0].split([0.5, 0.5])[1],
        "split of a concat": fl.concat([large, fl.parquet(tmp_path / "o.parquet")]).split([0.5, 0.5])[0],
    }
    for name, saved in json.loads(Path(__file__).with_name("tables_format_1.json").read_text()).items():
        with fl.Loader(pipelines[name].batch(32), workers=0) as loader:
            loader.load_state_dict(saved["state"])
            rest = np.concatenate([batch["id"] for batch in loader]).tolist()
        assert zlib.crc32(repr(rest).encode()) == saved["rest"], name
        assert zlib.crc32(repr(sorted(ids(pipelines[name]))).encode()) == saved["members"], name
