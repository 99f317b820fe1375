import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from record_files import parquet_bytes, read, read_skipping
from support import fingerprint

import feedline as fl

GROUPS, ROWS = 30, 100


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.parquet"


@pytest.fixture
def large(path):
    """A source that can hold only four of its row groups."""
    path.write_bytes(parquet_bytes({"id": range(GROUPS * ROWS)}, row_group_size=ROWS, use_dictionary=False))
    return fl.parquet(path, shuffle_bytes=4 * 950, split_by="row_groups")


@pytest.fixture
def decodes(monkeypatch):
    groups, original = [], pq.ParquetFile.read_row_group

    def counting(self, number, *arguments, **options):
        groups.append(number)
        return original(self, number, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counting)
    return groups


def ids(batches):
    return np.concatenate([batch["id"] for batch in batches]).tolist()


def test_values_keep_their_types(path):
    day = datetime.datetime(2024, 1, 2)
    columns = {
        "small": (pa.array([1, 2], pa.int8()), [np.int8(1), np.int8(2)]),
        "single": (pa.array([0.5, None], pa.float32()), [np.float32(0.5), np.float32("nan")]),
        "flag": ([True, False], [np.True_, np.False_]),
        "gaps": ([2**62 + 1, None], [np.int64(2**62 + 1), None]),
        "text": (["é", None], ["é", None]),
        "kind": (pa.array(["a", "b"]).dictionary_encode(), ["a", "b"]),
        "time": ([day, day], [np.datetime64(day)] * 2),
        "vector": (pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)), list(np.float32([[1, 2], [3, 4]]))),
        "tokens": ([[1], [2, 3]], [np.int64([1]), np.int64([2, 3])]),
        "maybe": ([None, [2]], [None, np.int64([2])]),
        "words": ([["a"], []], [["a"], []]),
        "image": ([{"bytes": b"x", "path": None}] * 2, [{"bytes": b"x", "path": None}] * 2),
        "long": (["é" * 9000, None], ["é" * 9000, None]),
        "a.b": ([b"", b"\0"], [b"", b"\0"]),
    }
    if hasattr(pa, "string_view"):  # the oldest pyarrow that is supported has none
        columns["view"] = pa.array(["a", None], pa.string_view()), ["a", None]
        columns["views"] = pa.array([[b"a"], []], pa.list_(pa.binary_view())), [[b"a"], []]
    for row_group_size in (1, 2):
        path.write_bytes(
            parquet_bytes({name: pair[0] for name, pair in columns.items()}, row_group_size=row_group_size)
        )
        expected = [{name: pair[1][row] for name, pair in columns.items()} for row in range(2)]
        assert fingerprint(read(fl.parquet(path))) == fingerprint(expected)
        source = fl.parquet(path, [name for name in columns if name not in ("gaps", "tokens", "maybe")])
        assert fingerprint(read(source.batch(2))) == fingerprint(read(source.map(dict).batch(2)))


def test_a_sample_is_the_users_to_change(path):
    path.write_bytes(parquet_bytes({"even": [[1], [2]], "ragged": [[1], [2, 3]]}))

    def spoil(row):
        seen = [int(values[0]) for values in row.values()]
        for values in row.values():
            values[0] = -1
        return seen

    assert read(fl.parquet(path).map(spoil).repeat(2)) == [[1, 1], [2, 2]] * 2


def test_columns_are_chosen_and_checked(tmp_path):
    (tmp_path / "a").write_bytes(parquet_bytes({"x": [1], "y": [2]}))
    (tmp_path / "b").write_bytes(parquet_bytes({"z": [5], "y": [4], "x": [3]}))
    assert [list(row.values()) for row in read(fl.parquet(tmp_path / "*", ["y", "x"]))] == [[2, 1], [4, 3]]
    with pytest.raises(fl.DataError, match=r"b has the columns \['z', 'y', 'x'\]"):
        read(fl.parquet(tmp_path / "*"))
    with pytest.raises(fl.DataError, match=r"a has the columns \['x', 'y'\], not one each of \['z'\]"):
        fl.parquet(tmp_path / "*", ["z"])


def test_a_shuffled_pass_decodes_each_row_group_once(large, path, decodes):
    rows = fl.parquet(path, shuffle_bytes=8 * 950)  # half of it holds four groups
    loader = fl.Loader(rows.map(dict).shuffle().batch(32), workers=0, seed=0)
    first = ids(loader)
    assert sorted(first) == list(range(GROUPS * ROWS))
    assert sorted(decodes) == list(range(GROUPS))
    assert len({number // ROWS for number in first[:32]}) >= 3
    assert ids(read(loader.pipeline, workers=2)) == first
    assert {number // ROWS for number in ids(loader)[:300]} != {number // ROWS for number in first[:300]}


def test_a_shuffled_pass_parses_each_footer_once(large, path, monkeypatch):
    other = path.with_name("other.parquet")
    other.write_bytes(path.read_bytes())
    loader = fl.Loader(fl.parquet([path, other], shuffle_bytes=4 * 950).shuffle().batch(32), workers=0, seed=0)
    assert len(loader) == 188
    given, original = [], pq.ParquetFile.__init__

    def noting(self, *arguments, metadata, **options):
        given.append(metadata is not None)
        original(self, *arguments, metadata=metadata, **options)

    monkeypatch.setattr(pq.ParquetFile, "__init__", noting)
    list(loader)
    assert (len(given), given.count(False)) == (2 * GROUPS, 2)


def test_parts_are_disjoint_fair_and_decode_each_row_group_once(large, decodes):
    parts = []
    for part in large.split([0.75, 0.25]):
        decodes.clear()
        parts.append(ids(read(part.shuffle().batch(32))))
        assert sorted(decodes) == list(range(GROUPS))
    assert sorted(parts[0] + parts[1]) == list(range(GROUPS * ROWS))
    assert np.bincount(np.array(parts[1]) // ROWS).tolist() == [25] * GROUPS


def test_shuffles_of_slices_and_joins_keep_to_their_row_groups(large, decodes):
    assert sorted(ids(read(fl.concat([large.skip(150), large.take(150)]).shuffle().batch(32)))) == list(range(3000))
    assert len(decodes) == GROUPS + 1


def test_a_corrupt_row_group_is_named_and_its_rows_can_be_skipped(path, decodes):
    content = parquet_bytes(
        {"id": [b"%08d" % i for i in range(30)]},
        row_group_size=10,
        compression="none",
        write_page_checksum=True,
    )
    path.write_bytes(content.replace(b"00000015", b"00000099"))
    with pytest.raises(fl.DataError, match=r"data\.parquet, row group 1: .*corrupt"):
        read(fl.parquet(path))
    decodes.clear()
    batches, errors = read_skipping(fl.parquet(path).batch(8))
    assert (list(map(int, ids(batches))), len(errors), decodes) == ([*range(10), *range(20, 30)], 10, [0, 1, 2])


def test_a_truncated_file(path):
    content = parquet_bytes({"id": range(100)})
    for size in (0, 4, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(fl.DataError, match=r"data\.parquet, footer: it is truncated"):
            fl.parquet(path)


def test_a_row_group_over_the_limit_is_refused_unread(path, decodes):
    path.write_bytes(parquet_bytes({"zeros": np.zeros(200_000)}))
    with pytest.raises(fl.DataError, match=r"row group 0: .* raise max_row_group_bytes"):
        fl.parquet(path, max_row_group_bytes=1 << 20)
    assert decodes == []


@pytest.mark.parametrize("total", [b"\x80\x00", b"\x9c\x01"], ids=["0", "78"])
def test_row_groups_count_where_the_footers_total_is_wrong(path, total):
    content = parquet_bytes({"id": range(77), "lists": [[1, 2]] * 77})
    at = content.index(b"\x16\x9a\x01\x19", -8 - int.from_bytes(content[-8:-4], "little")) + 1  # the first 77
    path.write_bytes(content[:at] + total + content[at + 2 :])
    assert pq.ParquetFile(path).metadata.num_rows != 77
    assert ids(read(fl.parquet(path).batch(50))) == pq.read_table(path)["id"].to_pylist() == list(range(77))


def test_a_row_group_whose_count_is_wrong_is_corrupt(path):
    content = parquet_bytes({"id": range(77)})
    at = content.rindex(b"\x16\x9a\x01") + 1
    path.write_bytes(content[:at] + b"\x80\x00" + content[at + 2 :])
    assert pq.ParquetFile(path).metadata.row_group(0).num_rows == 0
    with pytest.raises(fl.DataError, match="counts of rows don't add up"):
        fl.parquet(path)


def test_a_time_that_python_cannot_hold_fails_its_own_row(path):
    times = pa.array([0, 2**60, 1], pa.timestamp("us"))
    path.write_bytes(parquet_bytes({"id": [0, 1, 2], "s": pa.StructArray.from_arrays([times], ["t"])}))
    batches, [error] = read_skipping(fl.parquet(path).batch(3))
    assert ids(batches) == [0, 2]
    assert "data.parquet, row group 0: column 's' has a value that Python can't hold" in error


def test_sparks_old_timestamps_never_wrap_around(path):
    times = [datetime.datetime(2024, 1, 2), None, datetime.datetime(9999, 12, 31)]
    path.write_bytes(parquet_bytes({"t": times}, use_deprecated_int96_timestamps=True, row_group_size=2))
    rows, [error] = read_skipping(fl.parquet(path))
    assert [str(row["t"])[:10] for row in rows] == ["2024-01-02", "NaT"]
    assert "column 't' has the time 9999-12-31" in error


def test_integers_beside_nulls_stay_exact(path):
    big = 2**62 + 1
    columns = {
        "plain": pa.array([2**64 - 1, None], pa.uint64()),
        "coded": pa.array([big, None]).dictionary_encode(),
        "listed": [[big, None], [big]],
        "fixed": pa.array([[big, None], [big, 1]], pa.list_(pa.int64(), 2)),
        "nested": [{"n": big}, {"n": None}],
    }
    path.write_bytes(parquet_bytes(columns))
    assert fingerprint([list(row.values()) for row in read(fl.parquet(path))]) == fingerprint(
        [
            [np.uint64(2**64 - 1), np.int64(big), [big, None], [big, None], {"n": big}],
            [None, None, np.int64([big]), np.int64([big, 1]), {"n": None}],
        ]
    )
