"""Each kind of fault that the fuzzer has found in what feedline stores, made to happen every time."""

import io
import json
import zipfile

import numpy as np
import pytest
from support import one_pass

import feedline as fl


def written(folder, format):
    samples = fl.source(range(6)).map(lambda number: {"id": number, "grid": np.full((2, 2), number)})
    return samples.write(folder, format, shard_size=3, workers=0, progress=False)


def test_a_changed_state_is_refused_unless_its_checksum_is_removed():
    loader = fl.Loader(fl.stream(lambda: range(30)).shuffle(5).batch(2), workers=0, seed=2**62 + 1)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), [batch.tolist() for batch in batches]
    rounded = int(float(state["seed"]))  # as by a tool that reads numbers as floats
    for change in {"seed": rounded}, {"bookmark": {}}, {"bookmark": None}, {"depth": 7}, {"position": 10**30}:
        with pytest.raises(fl.CheckpointError, match="damaged"):
            loader.load_state_dict(state | change)
    edited = {name: value for name, value in state.items() if name != "checksum"} | {"bookmark": None}
    for sound in edited, json.loads(json.dumps(state | {"mine": 1}, sort_keys=True)):
        loader.load_state_dict(sound)
        assert [batch.tolist() for batch in loader] == rest


@pytest.mark.parametrize("name", ["_manifest.feedline.json", "_journal.feedline.json"])
def test_a_list_of_shards_that_has_lost_one_is_refused(tmp_path, name):
    written(tmp_path, "tar")
    stored = json.loads((tmp_path / name).read_text())
    stored.get("manifest", stored)["shards"].pop()
    (tmp_path / name).write_text(json.dumps(stored))
    with pytest.raises(fl.DataError, match=f"{name} .* is damaged"):
        fl.load(tmp_path) if "manifest" in name else written(tmp_path, "tar")


def test_a_written_shard_that_is_cut_between_records_is_refused(tmp_path):
    written(tmp_path, "tfrecord")
    shard = min(tmp_path.glob("*.tfrecord"))
    content = shard.read_bytes()
    shard.write_bytes(content[: 16 + int.from_bytes(content[:8], "little")])
    with pytest.raises(fl.DataError, match=f"{shard.name} .* not as it was written"):
        fl.load(tmp_path)


def test_a_damaged_member_of_a_written_shard_is_a_data_error(tmp_path):
    written(tmp_path, "tar")
    shard = min(tmp_path.glob("*.tar"))
    shard.write_bytes(shard.read_bytes().replace(b"'descr'", b"'descr("))
    with pytest.raises(fl.DataError, match="not as it was written"):
        one_pass(fl.load(tmp_path), workers=0)


def with_array(index, name, value):
    np.savez(file := io.BytesIO(), **{**np.load(io.BytesIO(index)), name: np.array(value)})
    return file.getvalue()


def with_unknown_method(index):
    at = index.index(zipfile.stringCentralDir) + 10
    return index[:at] + b"\x63" + index[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        with_unknown_method,
        lambda index: with_array(index, "counts", [2**31]),
        lambda index: with_array(index, "sizes", [2**40]),
        lambda index: with_array(index, "starts", [-1]),
        lambda index: with_array(index, "starts", [0.5]),
        lambda index: with_array(index, "compressions", np.frombuffer(b"rar\0", np.uint8)),
    ],
)
def test_an_index_that_makes_no_sense_is_passed_over(tmp_path, caplog, damage):
    (tmp_path / "rows.jsonl").write_text("1\n2\n")
    fl.make_index(tmp_path / "rows.jsonl")
    index = tmp_path / "_feedline.index"
    index.write_bytes(damage(index.read_bytes()))
    assert one_pass(fl.jsonl(tmp_path / "rows.jsonl"), workers=0) == [1, 2]
    assert "is damaged" in caplog.text


def test_an_index_cannot_give_a_small_parquet_file_billions_of_rows(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"a": pyarrow.nulls(1 << 20)}), path := tmp_path / "a.parquet")
    fl.make_index([path])
    index = tmp_path / "_feedline.index"
    assert len(fl.parquet(path, index=index)) == 1 << 20
    index.write_bytes(with_array(index.read_bytes(), "counts", [2**32]))
    with pytest.raises(fl.DataError, match="rows for each byte"):
        fl.parquet(path, index=index)
