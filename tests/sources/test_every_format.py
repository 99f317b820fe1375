"""What holds for all the file formats alike."""

import bz2
import copy
import gzip
import itertools
import json
import lzma
import os
import pickle
import sys
import zipfile

import pytest
from record_files import KINDS, STREAMABLE, read, read_skipping, tar_bytes, tfrecord_bytes
from support import fingerprint

import feedline as fl
from feedline.caching import code

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
streamable = pytest.mark.parametrize("kind", [KINDS[name] for name in STREAMABLE], ids=STREAMABLE)


def zstd_compress(data):
    return pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd").compress(data)


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd_compress}


def shards(kind, folder):
    for name, numbers in {"c": range(70, 100), "a": range(69), "b": [69]}.items():
        kind.write(folder / f"{name}.data", numbers)
    return folder / "*.data"


@every_kind
def test_files_are_indexed_in_sorted_order(kind, tmp_path):
    source = kind.source(shards(kind, tmp_path))
    assert kind.numbers(read(source)) == list(range(100))
    assert len(fl.Loader(source.batch(8))) == 13
    assert kind.numbers(read(source.shuffle())) == read(fl.source(range(100)).shuffle())
    train, test = (kind.numbers(read(part)) for part in source.split([0.8, 0.2]))
    assert (len(train), sorted(train + test)) == (80, list(range(100)))


@streamable
@pytest.mark.parametrize("held", [0, 1 << 20])
def test_a_shuffled_pass_sees_a_change_whether_or_not_the_files_are_held(kind, held, tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.sources.offsets._HELD_BYTES", held)
    pipeline = kind.source(shards(kind, tmp_path)).shuffle().batch(16).unbatch()
    assert kind.numbers(read(pipeline)) == read(fl.source(range(100)).shuffle())
    samples = iter(fl.Loader(pipeline, workers=0))
    next(samples)
    kind.write(tmp_path / "a.data", range(1000))
    with pytest.raises(fl.DataError, match="has changed since this pass began"):
        list(samples)


@every_kind
def test_batches_are_the_same_by_any_route(kind, tmp_path, nothing_left):
    source = kind.source(shards(kind, tmp_path)).shuffle()
    expected = fingerprint(read(source.map(lambda sample: sample).batch(16)))
    for workers in (0, 2, fl.Threads(2)):
        assert fingerprint(read(source.batch(16), workers=workers)) == expected


@every_kind
def test_batches_that_are_gathered_together_are_as_if_gathered_alone(kind, tmp_path):
    """Short tasks are merged once a hundred have shown that they are short."""
    source = kind.source([kind.write(tmp_path / name, range(500)) for name in "ab"])
    for pipeline in (source.batch(3), source.shuffle().batch(3)):
        assert fingerprint(read(pipeline, workers=fl.Threads(2))) == fingerprint(read(pipeline))


def test_large_records_give_plain_values(tmp_path):
    texts = [letter * 20_000 for letter in "abc"]
    data = [text.encode() for text in texts]
    cases = [
        (fl.tfrecord, tfrecord_bytes(data), data),
        (fl.webdataset, tar_bytes((f"{number}.x", each) for number, each in enumerate(data)), data),
        (fl.jsonl, "".join(f'{{"x": "{text}", "y": NaN}}\n' for text in texts).encode(), texts),
        (fl.csv, "\n".join(["x", *texts]).encode(), texts),
    ]
    for source, content, expected in cases:
        (tmp_path / "data").write_bytes(content)
        [batch] = read(source(tmp_path / "data").batch(3))
        values = batch if source is fl.tfrecord else batch["x"]
        assert (values, set(map(type, values))) == (expected, {type(expected[0])})


def test_a_bad_record_among_merged_batches_costs_only_itself(tmp_path):
    (tmp_path / "data").write_text("".join(f"{number}\n" for number in range(2000)).replace("1500", "oops"))
    batches, [error] = read_skipping(fl.jsonl(tmp_path / "data").batch(2), workers=fl.Threads(2))
    assert [int(number) for batch in batches for number in batch] == [*range(1500), *range(1501, 2000)]
    assert "record 1500" in error


@pytest.mark.parametrize(
    ("name", "stream"), [*((name, False) for name in KINDS), *((name, True) for name in STREAMABLE)]
)
def test_shards_are_disjoint_and_resume_exactly(name, stream, tmp_path):
    kind, files = KINDS[name], shards(KINDS[name], tmp_path)
    options = {"stream": True} if stream else {"shuffle_bytes": 1} if name == "parquet" else {}
    source = kind.source(files, **options).shuffle(10 if stream else None)
    whole, world = kind.numbers(read(source)), 7  # more ranks than files, and two samples left over
    for tail, kept in (("keep", 100), ("drop", 98)):
        parts = [kind.numbers(read(source.shard(rank, world, tail=tail))) for rank in range(world)]
        if name == "parquet":  # its row groups don't fit, so each rank has a stretch of them
            assert list(map(len, parts)) == [len(range(rank, kept, world)) for rank in range(world)]
            assert len(set(itertools.chain(*parts))) == kept
        else:
            assert parts == [whole[rank:kept:world] for rank in range(world)]
    if stream:  # with a file for each rank, whole files are dealt
        by_file = kind.source(files, shuffle_files=True)
        parts = [kind.numbers(read(by_file.shard(rank, 3, tail="keep"))) for rank in range(3)]
        assert sorted(parts) == [list(range(69)), [69], list(range(70, 100))]

    pipeline = source.shard(1, 2, tail="keep").batch(4)
    first = fl.Loader(pipeline, workers=0, seed=0)
    begun = list(itertools.islice(first, 5))
    with fl.Loader(pipeline, workers=2, seed=1) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert fingerprint([*begun, *second]) == fingerprint(read(pipeline))


@streamable
def test_sequential_nodes_interleave_their_files(kind, tmp_path):
    source = kind.source(shards(kind, tmp_path), stream=True)
    numbers = kind.numbers(read(source, workers=2))
    assert numbers[:5] == [0, 69, 70, 1, 71]
    assert sorted(numbers) == list(range(100))
    assert kind.numbers(read(source)) == numbers


def test_shuffled_files_come_in_a_new_order_each_epoch(tmp_path):
    kind = KINDS["jsonl"]
    paths = [kind.write(tmp_path / f"{number}.jsonl", [number]) for number in range(20)]
    loader = fl.Loader(fl.jsonl(paths, shuffle_files=True), workers=0, seed=0)
    first, second = kind.numbers(loader), kind.numbers(loader)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


@streamable
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_whole_or_not_at_all(kind, suffix, tmp_path):
    content, path = kind.content(range(50)), tmp_path / f"data.{suffix}"
    first, second = COMPRESSORS[suffix](content[:100]), COMPRESSORS[suffix](content[100:])
    path.write_bytes(first + second)
    assert kind.numbers(read(kind.source(path))) == list(range(50))
    for damaged in (first + second[:-1], first + second[:5], first + b"?" + second[1:], b""):
        path.write_bytes(damaged)
        with pytest.raises(fl.DataError, match=rf"data\.{suffix}.*(truncated|corrupt)"):
            read(kind.source(path), max_errors=100)


@pytest.mark.parametrize("name", STREAMABLE)
def test_compression_that_is_not_undone_is_named(name, tmp_path):
    kind = KINDS[name]
    (tmp_path / "twice.gz").write_bytes(gzip.compress(gzip.compress(kind.content(range(3)))))
    with pytest.raises(fl.DataError, match="compressed with gzip"):
        read(kind.source(tmp_path / "twice.gz"))
    with zipfile.ZipFile(tmp_path / "zipped", "w") as archive:
        archive.writestr("data", kind.content(range(3)))
    with pytest.raises(fl.DataError, match="compressed with zip"):
        read(kind.source(tmp_path / "zipped"))


@every_kind
def test_a_file_that_changed_between_passes_is_read_anew(kind, tmp_path):
    loader = fl.Loader(kind.source(shards(kind, tmp_path)), workers=0)
    assert len(list(loader)) == 100
    kind.write(tmp_path / "b.data", range(1000, 1040))
    assert kind.numbers(loader) == [*range(69), *range(1000, 1040), *range(70, 100)]
    (tmp_path / "b.data").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.data"):
        list(loader)


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in KINDS), ("tfrecord", {"stream": True})])
def test_a_file_that_changes_during_a_pass_is_an_error(name, options, tmp_path):
    kind = KINDS[name]
    count, size = (40_000, 4000) if options else (600, 2)  # more than a stream, or one task, reads at once
    path = kind.write(tmp_path / "data", range(count, 2 * count))
    samples = iter(fl.Loader(kind.source(path, **options).batch(size), workers=0))
    next(samples)
    before = path.stat()
    kind.write(path, range(2 * count, 3 * count))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))  # a coarse clock may not have moved
    with pytest.raises(fl.DataError, match="data has changed since this pass began"):
        list(samples)


@every_kind
def test_files_with_no_samples(kind, tmp_path):
    full = kind.write(tmp_path / "full", range(3))
    empty = kind.write(tmp_path / "empty", [])
    assert kind.numbers(read(kind.source([empty, full, empty, full, empty]))) == [0, 1, 2] * 2
    with pytest.raises(fl.DataError, match=r"there are no (records|rows) in .*empty"):
        read(kind.source(empty))


@every_kind
def test_a_used_source_can_be_pickled(kind, tmp_path):
    source = kind.source(kind.write(tmp_path / "data", range(3)))
    assert fingerprint(read(source)) == fingerprint(read(pickle.loads(pickle.dumps(source))))


def test_ways_to_name_files(tmp_path, monkeypatch):
    kind = KINDS["jsonl"]
    names = ["s-08.jsonl", "s-09.jsonl", "s-10.jsonl", "odd[1].txt", "deep/er.jsonl/é x.jsonl", "._s-08.jsonl"]
    for number, name in enumerate([*names, ".copies/s-08.jsonl", "year=2024/month=1/a.json"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        kind.write(tmp_path / name, [number])
    monkeypatch.chdir(tmp_path)
    sources = [
        (fl.jsonl("s-{08..10}.jsonl"), [0, 1, 2]),
        (fl.jsonl("odd[1].txt"), [3]),
        (fl.jsonl("**/*.jsonl"), [4, 0, 1, 2]),
        (fl.jsonl(["s-1*", tmp_path / "s-08.jsonl"]), [2, 0]),
        (fl.jsonl(set(names[:3])), [0, 1, 2]),
        (fl.jsonl(f"file://{tmp_path.as_posix()}/*.jsonl"), [0, 1, 2]),
        (fl.jsonl(f"file://{tmp_path.as_posix()}/**/*.jsonl"), [4, 0, 1, 2]),
        (fl.jsonl(f"file://{tmp_path.as_posix()}/.copies/*.jsonl"), [6]),
        (fl.jsonl(f"file://{tmp_path.as_posix()}/year=202?/month=1/*"), [7]),
    ]
    monkeypatch.chdir(tmp_path / "deep")
    for source, expected in sources:
        assert kind.numbers(read(source)) == expected


@pytest.mark.parametrize(
    ("files", "error", "words"),
    [
        ("missing.jsonl", FileNotFoundError, "missing.jsonl"),
        ("*.jsonl", FileNotFoundError, "No file matches"),
        (".", IsADirectoryError, "with a glob"),
        ([], ValueError, "empty"),
        (3, TypeError, "a path, a glob, a URL"),
        (b"data", TypeError, "a path, a glob, a URL"),
    ],
)
def test_bad_names_fail_at_once(files, error, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=words):
        fl.jsonl(files)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match=r"fl\.stream"):
        fl.jsonl(tmp_path / "pipe")


def test_format_libraries_are_imported_only_when_needed(run_script, tmp_path):
    KINDS["csv"].write(tmp_path / "data.csv", range(3))
    script = run_script("""
        import sys
        libraries = "fsspec", "pyarrow", "msgspec", "google_crc32c", "google.protobuf"
        sys.modules.update(dict.fromkeys(libraries))  # as if they were not installed
        import feedline as fl
        print(len(list(fl.Loader(fl.lines("data.csv"), workers=0))))
        for source, files in (fl.parquet, "x"), (fl.csv, "x"), (fl.jsonl, "x"), (fl.tfrecord, "x"), (fl.lines, "file://x"):
            try:
                source(files)
            except ModuleNotFoundError as error:
                print(str(error).split()[-1])
    """)
    extras = [f"'feedline[{extra}]'" for extra in ("parquet", "csv", "jsonl", "tfrecord", "remote")]
    assert script.stdout.split() == ["4", *extras]


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in KINDS), ("jsonl", {"stream": True})])
def test_a_caches_key_follows_the_files_and_names_nothing_inside_feedline(name, options, tmp_path, monkeypatch):
    kind, named, installed = KINDS[name], [], code._installed
    monkeypatch.setattr(code, "_installed", lambda *names: named.append(".".join(names)) or installed(*names))
    for count in (3, 4):
        path = kind.write(tmp_path / "a.data", range(count))
        for _ in range(2):
            cached = kind.source(path, **options).map(copy.copy).cache(tmp_path / "cache")
            assert kind.numbers(read(cached)) == list(range(count))
    assert len(list((tmp_path / "cache").iterdir())) == 2
    assert [each for each in named if each.startswith("feedline")] == []
