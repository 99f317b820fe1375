"""What is written comes back as it was, through `fl.load` and through the formats' own libraries."""

import collections
import dataclasses
import json
import pathlib

import numpy as np
import pytest
from support import fingerprint, one_pass

import feedline as fl
from feedline.cli import main
from feedline.sources.index_file import INDEX_NAME, read_index

parquet = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("google_crc32c")

each_format = pytest.mark.parametrize("format", ["parquet", "tar", "tfrecord"])
Corner = collections.namedtuple("Corner", "x y")


@dataclasses.dataclass
class Label:
    name: str
    corner: Corner


def written(samples, folder, format="parquet", shard_size=3):
    fl.source(samples).write(folder, format, shard_size=shard_size, workers=0, progress=False)
    return one_pass(fl.load(folder), workers=0)


DTYPES = ["?", "u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", ">i2", ">f4", ">f8", "c8", "M8[s]", "m8[ms]"]


def arrays(i):
    """Of each dtype and rank, strided, and with sizes that vary and may be 0."""
    sample = {}
    for dtype in DTYPES:
        values = (np.arange(12 * i + 1) - 3).astype(dtype)
        if values.dtype.kind == "f":
            values = (values / 3).astype(dtype)
        cube = values[1:].reshape(2, i, 6).transpose(1, 2, 0)
        sample[f"t{DTYPES.index(dtype)}"] = values[0], values[:1].reshape(()), values[1::2], cube
    return sample


LEAVES = [True, -(2**63), 0.1, "é\0", b"\0\xff", [1, 2], [0.1], [False], ["a", ""], [b"", b"\0"], [[1], {"a": None}]]
LEAVES += [np.float32(0.1), np.uint64(2**64 - 1), np.arange(3), np.ones((2, 2), np.uint8), np.ones((2, 2))]
SAMPLES = {
    "arrays": arrays,
    "one leaf": lambda i: np.full(i, i, np.uint16),
    "one text": lambda i: str(i) * i,
    "flat": lambda i: {"tokens": np.arange(i, dtype=np.uint16), "y": np.float32(i), "text": "", "jpg": bytes(i)},
    "python": lambda i: (i, i / 7 if i else float("inf"), i > 2, {"A/b": -i, 3: [i, "mixed", 0.5]}),
    "nested": lambda i: [Label(str(i), Corner(i, np.ones(i))), {"views": [np.zeros(i), np.ones(2)], "none": {}}],
    # The first shard has no value to tell the type by.
    "missing": lambda i: tuple(leaf if i in (3, 6) else None for leaf in LEAVES),
    "empty lists": lambda i: tuple(leaf if i > 3 else [] for leaf in LEAVES if type(leaf) is list),
    "never a value": lambda i: {"none": None, "empty": [], "either": [] if i % 2 else None},
}


@each_format
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_come_back_as_they_were(name, format, tmp_path):
    samples = list(map(SAMPLES[name], range(7)))
    assert fingerprint(written(samples, tmp_path, format)) == fingerprint(samples)


@each_format
def test_written_samples_seek_batch_and_are_the_callers_to_change(format, tmp_path):
    images = np.arange(50 * 12, dtype=np.uint8).reshape(50, 2, 2, 3)
    source = fl.arrays({"image": images, "label": np.arange(50)})
    loaded = source.write(tmp_path, format, shard_size=16, workers=0, progress=False)
    assert len(loaded) == 50 and fingerprint(loaded[37]) == fingerprint(source[37])
    assert loaded.map(lambda sample: sample["image"].flags.writeable)[0]
    [batch] = one_pass(loaded.shuffle().batch(50), workers=0, seed=0)
    assert sorted(batch["label"]) == list(range(50)) and (batch["image"] == images[batch["label"]]).all()


@pytest.mark.parametrize(
    ("samples", "text"),
    [
        ([{"a": 1}, {"a": 1.5}], r"`sample\['a'\]` is a Python int in one sample and a Python float"),
        ([np.zeros(1, "f4"), np.zeros(1)], "a 1-d array of float32 in one sample and a 1-d array of float64"),
        ([np.zeros(1), np.zeros((1, 1))], "a 2-d array"),
        ([{"a": 1}, {"b": 1}], r"a dict of \['a'\] in one sample and a dict of \['b'\]"),
        ([(1, 2), None], "a tuple of .* and None"),
        ([1, (1, 2)], "a Python int in one sample and a tuple"),
        ([[np.zeros(1)], [np.zeros(1)] * 2], r"a list of \[0\] in one"),
        ([{"a": pathlib.PurePath("x")}], r"`sample\['a'\]` is a Pure.*Path, which shards can't hold"),
        ([np.array([None])], "ndarray of object"),
        ([{(1, 2): 3}], "keys are not all strings"),
        ([{"a.b": 1, "a": {"b": 1}}], "both be stored as 'a.b'"),
        ([{}], "nothing to write"),
        ([None, float("nan")], "None in some samples and NaN in others"),
        ([{"n": 2**64}], "has an integer that is no int64"),
    ],
)
@pytest.mark.parametrize("shard_size", [1, 2])
def test_what_would_not_come_back_is_refused(samples, text, shard_size, tmp_path):
    with pytest.raises(fl.StructureError, match=text):
        written(samples, tmp_path, shard_size=shard_size)
    with pytest.raises(fl.DataError, match="has not finished"):
        fl.load(tmp_path)


def example(i):
    pixels = np.full((2, i + 1, 3), i, np.uint8)
    return {"jpg": b"raw", "cls": i, "text": f"é{i}", "score": i / 4, "ids": np.arange(i, dtype=np.int32), "x": pixels}


def test_pyarrow_reads_the_folder(tmp_path):
    written(list(map(example, range(7))), tmp_path)
    rows = parquet.read_table(tmp_path).to_pylist()
    assert len(rows) == 7
    for i, row in enumerate(rows):
        assert row == {**example(i), "ids": list(range(i)), "x": bytes([i] * 6 * (i + 1)), "x.shape": [2, i + 1, 3]}


def test_webdataset_reads_the_shards_and_tensors_come_back(tmp_path):
    webdataset, torch = pytest.importorskip("webdataset"), pytest.importorskip("torch")
    written(list(map(example, range(7))), tmp_path, "tar")
    shards = sorted(map(str, tmp_path.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode(partial=True))
    assert [sample["__key__"] for sample in samples] == [f"{i:09}" for i in range(7)]
    for i, sample in enumerate(samples):
        found = [sample[name] for name in ("jpg", "cls", "text.txt", "score.json", "ids.npy", "x.npy")]
        assert fingerprint(found) == fingerprint(list(example(i).values()))

    tensors = torch.arange(6.0).reshape(2, 3).T, torch.ones(2, dtype=torch.bfloat16) / 3, torch.tensor(7)
    for format in "parquet", "tar", "tfrecord":
        [found] = written([tensors], tmp_path / format, format)
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)


@each_format
def test_the_index_is_the_one_that_the_command_writes(format, tmp_path):
    samples = [{"data": bytes([i]) * 300_000} for i in range(40)]  # so that a shard has several blocks
    written(samples, tmp_path, format, shard_size=25)
    entries = read_index(tmp_path)
    (tmp_path / INDEX_NAME).unlink()
    assert main(["index", *map(str, sorted(tmp_path.glob(f"*.{format}")))]) == 0
    assert entries == read_index(tmp_path) and len(entries[0].counts) > 1
    assert one_pass(fl.load(tmp_path, shuffle_bytes=1 << 20), workers=0) == samples


def test_a_manifest_is_checked(tmp_path):
    written([1, 2], tmp_path)
    path = tmp_path / "_manifest.feedline.json"
    sound = json.loads(path.read_text())
    for change, text in [
        ({"version": 2}, "upgrade feedline"),
        ({"shards": [["../other.parquet", 1, 1]]}, "damaged"),
        ({"shards": []}, "damaged"),
        ({"layout": {"kind": "array", "dtype": "O"}}, "damaged"),
    ]:
        path.write_text(json.dumps(sound | change))
        with pytest.raises(fl.DataError, match=text):
            fl.load(tmp_path)


def test_a_folder_of_version_1_still_loads():
    for format in "parquet", "tar", "tfrecord":
        loaded = fl.load(pathlib.Path(__file__).with_name("version_1") / format)
        assert fingerprint(one_pass(loaded, workers=0)) == fingerprint([(example(1), *LEAVES)])
