"""Read-only handles are opened again in each worker, `per_worker` builds the rest, and what can't travel is named."""

import contextlib
import gzip
import os
import sqlite3
import tarfile
import threading
import types
import zipfile

import numpy as np
import pytest
from support import error_text, fingerprint, one_pass

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start", "nothing_left", "either_start")

COUNT = 200
RECORDS = [b"%07d\n" % index for index in range(COUNT)]


def assert_reads_records(read):
    """The handle is used here before, between and after two passes of three workers."""
    with fl.Loader(fl.source(range(COUNT)).map(read).batch(5, collate=list), workers=3) as loader:
        for _ in range(2):
            assert read(3) == RECORDS[3]
            assert [record for batch in loader for record in batch] == RECORDS
    assert read(4) == RECORDS[4]


@pytest.mark.parametrize(("opener", "mode"), [(open, "rb"), (open, "r"), (gzip.open, "rb"), (gzip.open, "rt")])
def test_an_open_file(opener, mode, tmp_path):
    with opener(tmp_path / "records", "wb") as file:
        file.writelines(RECORDS)
    with opener(tmp_path / "records", mode) as file:

        def read(index):
            assert os.fstat(file.fileno()).st_size  # a real file, and not a copy of its contents
            file.seek(8 * index)
            return os.fsencode(file.readline())

        assert_reads_records(read)


@pytest.mark.parametrize("skip", [lambda file: file.readline(), next], ids=["readline", "next"])
def test_a_text_file_goes_on_after_the_header_that_was_read_here(skip, tmp_path):
    (tmp_path / "table.csv").write_text("header\né\nb\n", encoding="utf-16")
    with open(tmp_path / "table.csv", encoding="utf-16") as file:
        skip(file)
        assert one_pass(fl.stream(lambda: file), workers=1) == ["é\n", "b\n"]


def test_a_text_file_keeps_its_newline_mode(tmp_path):
    (tmp_path / "table.csv").write_bytes(b'a,"b\r\nc"\r\n')
    with open(tmp_path / "table.csv", newline="") as file:
        assert one_pass(fl.source([0]).map(lambda _: file.read()), workers=1) == ['a,"b\r\nc"\r\n']


def test_an_open_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for index, record in enumerate(RECORDS):
            archive.writestr(str(index), record)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert_reads_records(lambda index: archive.read(str(index)))


def test_an_open_tar(tmp_path):
    (tmp_path / "records").write_bytes(b"".join(RECORDS))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "records", "records")
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert_reads_records(lambda index: archive.extractfile("records").readlines()[index])


@pytest.mark.parametrize("kind", ["file", "uncommitted", "memory", "cursor"])
def test_an_open_database(kind, tmp_path):
    with contextlib.closing(sqlite3.connect(":memory:" if kind == "memory" else tmp_path / "a #1.db")) as db:
        db.row_factory = sqlite3.Row
        db.execute("CREATE TABLE records (id INTEGER PRIMARY KEY, data)")
        db.executemany("INSERT INTO records VALUES (?, ?)", enumerate(RECORDS))
        if kind != "uncommitted":
            db.commit()
        handle = db.cursor() if kind == "cursor" else db
        assert_reads_records(lambda x: handle.execute("SELECT data FROM records WHERE id = ?", [x]).fetchone()["data"])


def test_an_open_hdf5_file(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/records"] = np.array(RECORDS)
    with h5py.File(tmp_path / "a.h5", "r") as file:
        group, records = file["train"], file["train/records"]
        assert_reads_records(lambda x: bytes([file["train/records"], group["records"], records][x % 3][x]))
        assert one_pass(fl.source(records), workers=1) == RECORDS


def test_a_memmap_is_mapped_again_and_not_copied(tmp_path):
    values = np.arange(60_000).reshape(600, 100)
    np.save(tmp_path / "a.npy", values)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")[500:100:-3, 7::2]
    rows = one_pass(fl.source(range(len(mapped))).map(lambda x: (mapped[x], str(mapped.filename))), workers=2)
    assert np.array_equal([row for row, _ in rows], values[500:100:-3, 7::2])
    assert os.path.samefile(rows[0][1], tmp_path / "a.npy")


def test_a_memmap_whose_file_was_replaced_gives_what_the_user_sees(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(9000))
    np.save(tmp_path / "b.npy", np.ones(9000))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    with contextlib.suppress(PermissionError):  # Windows protects a mapped file
        os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    assert one_pass(fl.source(range(2)).map(lambda x: mapped[x]), workers=1) == [0, 0]


@pytest.mark.clean_only
def test_locks_are_fresh_in_each_worker_even_if_held_here():
    locks = [threading.Lock(), threading.RLock(), threading.Condition(), threading.Semaphore(2)]

    def load(sample):
        with locks[sample]:
            return sample

    with locks[0], locks[1], locks[2]:
        assert one_pass(fl.source(range(4)).map(load), workers=2, timeout=20) == [0, 1, 2, 3]


@pytest.mark.parametrize("rows", [4, 4000], ids=["small", "large"])
def test_arrays_of_every_layout_go_out_and_come_back(rows):
    base = np.arange(rows * 12).reshape(rows, 12)
    arrays = [
        *(base, np.asfortranarray(base), base.T, base[::2, 1::3], base[::-1, ::-1], base[:0], base[0, :1].reshape(())),
        *(base.astype(dtype) for dtype in ("datetime64[s]", "timedelta64[ms]", ">i4", "f2", "?", "U5", "c8", object)),
        np.broadcast_to(base[0], base.shape),
        np.lib.stride_tricks.sliding_window_view(base.ravel(), 5),
        base.astype([("id", "i2"), ("box", "f4", 2)]),
    ]
    others = [
        base.tobytes(),
        bytearray(base.tobytes()),
        base.astype(np.dtypes.StringDType()),
        np.ma.masked_less(base, 5),
    ]
    *back, raw, mutable, strings, masked = one_pass(fl.source(arrays + others).map(lambda x: x), workers=1)
    assert [fingerprint(a) == fingerprint(b) for a, b in zip(back, arrays, strict=True)] == [True] * len(arrays)
    assert fingerprint([raw, mutable]) == fingerprint(others[:2])
    assert (strings.tolist(), masked.tolist()) == (others[2].tolist(), others[3].tolist())


def test_bfloat16_arrays_go_out_and_come_back():
    values = np.linspace(0, 1, 40_000).reshape(4, -1).astype(pytest.importorskip("ml_dtypes").bfloat16)
    [batch] = one_pass(fl.source(values).map(lambda x: x).batch(4), workers=1)
    assert batch.dtype == values.dtype and batch.tobytes() == values.tobytes()


@pytest.mark.parametrize("kind", ["generator", "file for writing"])
@pytest.mark.clean_only
def test_what_cannot_travel_is_named_by_its_path_with_the_remedy(kind, tmp_path):
    class Dataset:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

    dataset = Dataset()
    with open(tmp_path / "log", "w") as log, fl.Loader(fl.source(dataset), workers=1) as loader:
        dataset.db = types.SimpleNamespace(name="rows", conn=(x for x in ()) if kind == "generator" else log)
        with pytest.raises(fl.ShippingError, match=r"\.db\.conn") as caught:
            list(loader)
        assert "per_worker" in str(caught.value)
        dataset.db.conn = None
        assert list(loader) == [0, 1]


@pytest.mark.clean_only
def test_a_captured_variable_that_cannot_travel_is_named():
    clients = {"s3": [(x for x in ())]}
    with pytest.raises(fl.ShippingError, match=r"clients\['s3'\]\[0\]"):
        one_pass(fl.source([1]).map(lambda x: clients and x), workers=1)


@pytest.mark.clean_only
def test_what_a_worker_cannot_rebuild_is_an_error_with_the_reason():
    class Model:
        def __reduce__(self):
            return int, ("no licence here",)

    model = Model()
    with pytest.raises(fl.ShippingError, match="no licence here"):
        one_pass(fl.source(range(50)).map(lambda x: model and x), workers=2)


@pytest.mark.parametrize("workers", [0, fl.Threads(3), 2], ids=["inline", "threads", "processes"])
def test_per_worker_is_built_once_in_each_process_that_uses_it(workers, tmp_path):
    def connect():
        (tmp_path / f"{os.getpid()}-{os.urandom(4).hex()}").touch()
        return types.SimpleNamespace(owner=os.getpid(), rows=(x for x in ()))

    client, unused = fl.per_worker(connect), fl.per_worker(lambda: 1 / 0)
    pipeline = fl.source(range(200)).map(lambda x: (client.owner, os.getpid(), unused is None))
    with fl.Loader(pipeline, workers=workers) as loader:
        assert os.listdir(tmp_path) == []
        seen = {*loader, *loader}
    assert all(owner == user for owner, user, _ in seen)
    assert sorted(int(name.partition("-")[0]) for name in os.listdir(tmp_path)) == sorted(row[0] for row in seen)


def test_per_worker_stands_for_a_source_or_a_function_and_travels_after_use_here():
    table, scale = fl.per_worker(lambda: memoryview(b"abc")), fl.per_worker(lambda: lambda x: 2 * x)
    assert (len(table), scale(1)) == (3, 2)
    assert one_pass(fl.source(table).map(scale), workers=2) == [194, 196, 198]


def test_an_error_in_a_per_worker_factory_is_raised_with_its_line():
    def connect():
        raise ConnectionRefusedError("the store is down")

    client = fl.per_worker(connect)
    with pytest.raises(ConnectionRefusedError, match="the store is down") as caught:
        one_pass(fl.source(range(9)).map(lambda x: client.get(x)), workers=2)
    assert "in connect" in error_text(caught.value)


def test_per_worker_does_not_make_the_draws_depend_on_the_workers():
    model = fl.per_worker(lambda: types.SimpleNamespace(weight=np.random.rand(), rng=np.random.default_rng(0)))
    pipeline = fl.source(range(200)).map(lambda x: (model.weight, np.random.rand(), model.rng.random())).batch(4)
    parallel = one_pass(pipeline, workers=2, seed=0)
    assert len(set(np.concatenate([own for _, _, own in parallel]))) == 200
    assert fingerprint(parallel) == fingerprint(one_pass(pipeline, workers=0, seed=0))
