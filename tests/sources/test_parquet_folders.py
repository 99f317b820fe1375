import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from record_files import parquet_bytes, read

import feedline as fl

TABLE = pa.table({"id": range(6), "year": [2024, 2023, 999] * 2, "city": ["a/b", "São Paulo", "x=1"] + ["7"] * 3})
JUNK = ["_SUCCESS", "_metadata", "year=2024/.part-0.parquet.crc", "_temporary/0/part-0.parquet"]


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "run=1" / "table"
    pq.write_to_dataset(TABLE, root, partition_cols=["year", "city"])
    for name in JUNK:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("junk")
    return root


def test_a_folder_gives_the_rows_that_pyarrow_reads(root):
    expected = [{name: row[name] for name in TABLE.column_names} for row in pq.read_table(root).to_pylist()]
    assert sorted(expected, key=lambda row: row["id"]) == TABLE.to_pylist()
    (root / "README.md").write_text("About")
    assert read(fl.parquet(root)) == expected
    [batch] = read(fl.parquet(f"{root}{os.sep}").shuffle().batch(6), workers=1)
    assert (list(batch), batch["year"].dtype) == (["id", "year", "city"], np.int64)
    assert sorted(zip(*batch.values())) == [tuple(row.values()) for row in TABLE.to_pylist()]


def test_a_folder_behind_a_url(root):
    pytest.importorskip("fsspec")
    archive = shutil.make_archive(str(root), "zip", root.parent, "table")
    assert read(fl.parquet(f"zip://table::{archive}")) == read(fl.parquet(root.as_uri().replace("%3D", "=")))
    assert read(fl.parquet(f"zip://table::{archive}")) == read(fl.parquet(root))


def test_partition_columns_can_be_chosen_wherever_they_are_in_the_path(root):
    assert read(fl.parquet(root, ["year"])) == [{"year": year} for year in (2023, 2023, 2024, 2024, 999, 999)]
    assert read(fl.parquet(root / "year=999")) == [{"id": 5, "city": "7"}, {"id": 2, "city": "x=1"}]
    assert read(fl.parquet(root / "year=999/*/*")) == [{"id": 5}, {"id": 2}]
    assert read(fl.parquet(root / "year=999/*/*", ["id", "year"])) == [{"id": 5, "year": 999}, {"id": 2, "year": 999}]


def test_partition_values_lose_nothing(tmp_path):
    table = pa.table({"id": [0, 1], "zip": ["02134", "90210"], "n": [2**59 + 1, None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["zip", "n"])
    assert read(fl.parquet(tmp_path)) == table.to_pylist()


def test_a_column_in_the_file_comes_before_its_folders_name(tmp_path):
    (tmp_path / "x=1.5").mkdir()
    (tmp_path / "x=1.5" / "000000_0").write_bytes(parquet_bytes({"x": [1.5]}))
    (tmp_path / "x=1.5" / "_SUCCESS").touch()
    assert read(fl.parquet(tmp_path)) == read(fl.parquet(tmp_path / "*/*")) == [{"x": 1.5}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("loose.parquet", parquet_bytes({"id": [9]}), r"loose\.parquet has the columns \['id'"),
        ("year=2024/city=7/cut.parquet", b"", r"cut\.parquet, footer: it is truncated"),
        ("_delta_log/0.json", b"{}", "Delta Lake table"),
    ],
    ids=["outside the partitions", "truncated", "delta"],
)
def test_what_would_give_other_rows_is_refused(root, name, content, words):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(content)
    with pytest.raises(fl.DataError, match=words):
        read(fl.parquet(root))


def test_a_folder_with_no_rows(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(fl.DataError, match="no Parquet files"):
        fl.parquet(tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_a_partition_on_a_disk_that_is_not_mounted(root):
    (root / "year=2025").symlink_to(root / "unmounted")
    with pytest.raises(fl.DataError, match="link to nothing"):
        fl.parquet(root)
