import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_files import read, read_skipping, tfrecord_bytes
from support import fingerprint

import feedline as fl

WRITE = """
import tensorflow as tf
from tensorflow.train import BytesList, Example, Feature, Features, FloatList, Int64List

for compression in "", "GZIP", "ZLIB":
    with tf.io.TFRecordWriter(f"written{compression}", compression) as writer:
        for i in range(300):
            feature = {
                "image": Feature(bytes_list=BytesList(value=[bytes([i % 256]) * (i * 70)])),
                "name": Feature(bytes_list=BytesList(value=[f"né{i}".encode()])),
                "label": Feature(int64_list=Int64List(value=[(i - 150) * 2**55])),
                "weight": Feature(float_list=FloatList(value=[i / 10])),
                "box": Feature(float_list=FloatList(value=[i, 0.1, -1, 2])),
                "tokens": Feature(int64_list=Int64List(value=range(-1, i % 4 - 1))),
                "words": Feature(bytes_list=BytesList(value=[b"w"] * (i % 3))),
                "blank": Feature(),
            }
            if i % 2:
                feature["odd"] = Feature(int64_list=Int64List(value=[i]))
            writer.write(Example(features=Features(feature=feature)).SerializeToString())

with tf.io.TFRecordWriter("sequences") as writer:
    for i in range(20):
        example = tf.train.SequenceExample()
        example.context.feature["id"].int64_list.value.append(i)
        lists = example.feature_lists.feature_list
        for step in range(2 + i % 2):
            lists["frames"].feature.add().float_list.value.extend([i, step])
            lists["tokens"].feature.add().int64_list.value.extend(range(step))
            lists["words"].feature.add().bytes_list.value.append(b"w")
        writer.write(example.SerializeToString())
"""
FEATURES = {
    "image": bytes,
    "name": str,
    "label": int,
    "weight": float,
    "box": list[float],
    "tokens": list[int],
    "words": list[str],
    "blank": list[float],
    "odd": int | None,
}


def expected_sample(i):
    return {
        "image": bytes([i % 256]) * (i * 70),
        "name": f"né{i}",
        "label": np.int64((i - 150) * 2**55),
        "weight": np.float32(i / 10),
        "box": np.array([i, 0.1, -1, 2], np.float32),
        "tokens": np.arange(-1, i % 4 - 1, dtype=np.int64),
        "words": ["w"] * (i % 3),
        "blank": np.empty(0, np.float32),
        "odd": np.int64(i) if i % 2 else None,
    }


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder of files that TensorFlow wrote."""
    folder = tmp_path_factory.mktemp("tensorflow")
    result = subprocess.run([sys.executable, "-c", WRITE], cwd=folder, capture_output=True, text=True, timeout=100)
    if "No module named 'tensorflow'" in result.stderr:
        pytest.skip("TensorFlow is not installed")
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_examples_that_tensorflow_wrote(written, compression):
    samples = read(fl.tfrecord(written / f"written{compression}", FEATURES))
    assert fingerprint(samples) == fingerprint([expected_sample(i) for i in range(300)])


def test_sequence_examples_that_tensorflow_wrote(written):
    features = {"id": int, "frames": list[list[float]], "tokens": list[list[int]], "words": list[list[str]]}
    expected = [
        {
            "id": np.int64(i),
            "frames": np.float32([[i, step] for step in range(2 + i % 2)]),
            "tokens": [np.arange(step, dtype=np.int64) for step in range(2 + i % 2)],
            "words": [["w"]] * (2 + i % 2),
            "absent": None,
        }
        for i in range(20)
    ]
    source = fl.tfrecord(written / "sequences", {**features, "absent": list[list[int]] | None})
    assert fingerprint(read(source)) == fingerprint(expected)
    assert read(fl.tfrecord(written / "sequences", {"id": int}).batch(20))[0]["id"].tolist() == list(range(20))


@pytest.mark.parametrize(
    "features", [{"frames": list[float]}, {"frames": float | None}, {"id": list[list[int]] | None}]
)
def test_a_feature_list_is_not_taken_for_a_missing_feature(written, features):
    with pytest.raises(fl.DataError, match=r"SequenceExample.* Declare it as list\["):
        read(fl.tfrecord(written / "sequences", features).batch(20))


def test_another_message_is_not_an_example_that_lacks_its_features(tmp_path):
    (tmp_path / "a").write_bytes(tfrecord_bytes([field(3, b"an event")]))
    with pytest.raises(fl.DataError, match=r"not a tf\.train\.Example"):
        read(fl.tfrecord(tmp_path / "a", {"x": int | None}))


def test_raw_records_are_what_tensorflow_framed(written):
    assert tfrecord_bytes(read(fl.tfrecord(written / "written"))) == (written / "written").read_bytes()


@pytest.mark.parametrize("count", [128, 300], ids=["small records", "large records"])
def test_batches_are_those_of_the_samples(written, count):
    names = list(FEATURES)[:7]
    source = fl.tfrecord(written / "written", {name: FEATURES[name] for name in names}).take(count)
    expected = [{name: expected_sample(i)[name] for name in names} for i in range(count)]
    assert fingerprint(read(source.batch(64, collate=list).flat_map(list))) == fingerprint(expected)
    source = fl.tfrecord(written / "written", {name: FEATURES[name] for name in names[:5]}).take(count).shuffle()
    batches = read(source.batch(64))
    assert (batches[0]["box"].shape, batches[0]["weight"].dtype) == ((64, 4), np.float32)
    assert fingerprint(batches) == fingerprint(read(source.map(dict).batch(64)))


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ({"lable": int}, r"no feature 'lable', only \['blank', 'box', .*'label'"),
        ({"label": float}, "'label' holds int, not float"),
        ({"label": list[bytes]}, "'label' holds int, not bytes"),
        ({"box": float}, r"'box' has 4 values, not one. Declare it as list\[float\]"),
        ({"image": str}, r"record 128 .*'image' is not UTF-8"),
    ],
)
def test_features_that_are_not_as_declared(written, features, words):
    with pytest.raises(fl.DataError, match=words):
        read(fl.tfrecord(written / "written", features).batch(64))


@pytest.mark.parametrize("features", [{}, ["label"], {"x": list}, {"x": np.float32}, {"x": int | float}, {1: int}])
def test_bad_declarations(features):
    with pytest.raises(TypeError, match="features"):
        fl.tfrecord("unread", features)


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def entry(name, feature):
    return field(1, field(1, name) + field(2, feature))


def test_other_encodings_that_protobuf_allows(tmp_path):
    unpacked = field(3, b"\x08\x05\x08\x06")
    replaced = entry(b"n", field(3, field(1, b"\x01"))) + entry(b"n", field(3, field(1, b"\x02")))
    (tmp_path / "data").write_bytes(tfrecord_bytes([field(1, entry(b"ints", unpacked) + replaced) + field(9, b"?")]))
    [sample] = read(fl.tfrecord(tmp_path / "data", {"ints": list[int], "n": int}))
    assert (sample["ints"].tolist(), sample["n"]) == ([5, 6], 2)


STORED = {
    "i": [b"\x01", b"\x02\x03", b""],
    "f": [np.float32(1.5).tobytes(), np.float32([-1.2345678 * 2**-100, 2]).tobytes(), b""],
    "b": [b"a", b"\xff", b""],
}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 0.02, 1]), st.booleans(), st.booleans())
def test_parsing_many_together_is_like_parsing_each_alone(tmp_path_factory, rng, oddness, any_order, lists):
    def feature(name):
        value = rng.choice(STORED[name][: 3 if rng.random() < oddness else 1])
        kind = rng.randint(1, 3) if rng.random() < oddness / 4 else "bfi".index(name) + 1
        return entry(name.encode(), field(kind, field(1, value) * (rng.randrange(3) if lists else 1)))

    def example():
        names = rng.choices("bfi", k=3) if rng.random() < oddness / 4 else rng.sample("bfi", 3) if any_order else "bfi"
        return field(1, b"".join(map(feature, names)))

    path = tmp_path_factory.getbasetemp() / "examples"
    path.write_bytes(tfrecord_bytes(example() for _ in range(20)))
    kinds = {"i": int, "f": float, "b": bytes}
    source = fl.tfrecord(path, {name: list[kind] if lists else kind for name, kind in kinds.items()})
    together = read_skipping(source.batch(20, collate=list).flat_map(list))
    assert fingerprint(together) == fingerprint(read_skipping(source))


def test_a_record_that_is_no_example(tmp_path):
    (tmp_path / "data").write_bytes(tfrecord_bytes([b"\xff\xff"]))
    with pytest.raises(fl.DataError, match=r"record 0 .*not a tf\.train\.Example"):
        read(fl.tfrecord(tmp_path / "data", {"n": int}))


@pytest.mark.parametrize("length", [0x088B1F, int.from_bytes(zlib.compress(b"")[:2], "little"), 0])
def test_a_length_that_looks_like_compression(length, tmp_path):
    (tmp_path / "data").write_bytes(tfrecord_bytes([bytes(length), b"next"]))
    assert read(fl.tfrecord(tmp_path / "data").batch(2)) == [[bytes(length), b"next"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [4, 20_000])
def test_a_corrupt_record_is_named_and_can_be_skipped(stream, size, tmp_path):
    payloads = [bytes([i]) * size for i in range(10)]
    content = bytearray(tfrecord_bytes(payloads))
    content[3 * (size + 16) + 13] ^= 1
    (tmp_path / "data").write_bytes(content)
    source = fl.tfrecord(tmp_path / "data", stream=stream).batch(5)
    with pytest.raises(fl.DataError, match=rf"data, record 3 \(at byte {3 * (size + 16)}\): it is corrupt"):
        read(source, workers=1)
    batches, errors = read_skipping(source)
    assert (batches, len(errors)) == ([payloads[:3] + payloads[4:5], payloads[5:]], 1)


@pytest.mark.parametrize("stream", [False, True])
def test_no_damage_goes_unnoticed(stream, tmp_path):
    content, path = tfrecord_bytes([b"zero", b"one.", b"two."]), tmp_path / "data"
    for at in range(1, len(content)):
        cut, flipped = content[:at], content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :]
        for damaged in [flipped, cut] if at % 20 else [flipped]:  # the format has no mark of its end
            path.write_bytes(damaged)
            with pytest.raises(fl.DataError, match=rf"data, record {at // 20} \(at byte {at // 20 * 20}\)"):
                read(fl.tfrecord(path, stream=stream), max_errors=int(damaged is cut))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 255, 8200, 70_000, 262_116, 262_128, 600_000]), min_size=1, max_size=8))
def test_records_of_any_size(tmp_path_factory, sizes):
    payloads, path = [bytes([i]) * size for i, size in enumerate(sizes)], tmp_path_factory.getbasetemp() / "sizes"
    path.write_bytes(tfrecord_bytes(payloads))
    assert read(fl.tfrecord(path).batch(8)) == [payloads]
    assert read(fl.tfrecord(path, stream=True)) == payloads
