"""Splits and saved states, when the data under them changes."""

import contextlib
import functools
import gzip
import http.server
import itertools
import json
import os
import shutil
import threading
from pathlib import PurePosixPath

import numpy as np
import pytest
from support import one_pass

import feedline as fl

# As feedline 0.3.0 gave them.
BY_POSITION = [[0, 4, 5, 3, 7, 9, 6], [1, 8], [2]]
STATE_1 = """{"kind": "feedline.Loader",
"format": 1, "pipeline": "jsonl('a.jsonl').cache('1').shuffle()", "lengths": "10",
"rank": 0, "world": 1, "seed": 7, "epoch": 0, "position": 4, "skipped": 0,
"bookmark": [4, 0, [], []], "rest": null}"""
REST_1 = [2, 4, 8, 5, 9, 0]
# As the first release with `key=` gave them.
BY_NUMBER = [[], [2, 4, 10, 11, 13, 15, 17]]
BY_TEXT = [["a", "h", "j", "p"], ["l", "o", "q"]]


@pytest.mark.parametrize("build", [fl.source, lambda data: fl.source(data).map(abs).filter(bool).cache()])
def test_a_split_by_position_refuses_another_length(build):
    data = list(range(1, 101))
    train, validation = (fl.Loader(part, workers=0) for part in build(data).split([0.9, 0.1]))
    assert len(list(train)) == 90
    data.append(101)
    for loader in (validation, train):
        with pytest.raises(fl.DataError, match=r"had 100 samples and has 101.*key="):
            list(loader)
    data.pop()
    assert sorted([*train, *validation]) == data


def members(pipeline, **options):
    return [one_pass(part, workers=0) for part in pipeline.split([0.7, 0.2, 0.1], **options)]


def test_the_members_of_splits_never_change():
    assert members(fl.source(range(10))) == BY_POSITION
    assert members(fl.source(range(20)), key=int)[1:] == BY_NUMBER
    assert members(fl.source(list("abcdefghijklmnopqrsé")), seed=3, key=lambda text: (text, 1.5))[1:] == BY_TEXT


def test_a_split_by_key_is_stable_as_data_grows_and_serves_streams():
    small, large = members(fl.source(range(300)), key=int), members(fl.stream(lambda: range(1000)), key=int)
    assert small == [[x for x in part if x < 300] for part in large]
    assert sorted(itertools.chain(*large)) == list(range(1000))
    assert list(map(len, large)) == pytest.approx([700, 200, 100], abs=40)
    assert members(fl.source(range(300)), key=int, seed=1) != small
    part = fl.source(range(300)).split([0.7, 0.2, 0.1], key=int)[1]
    shuffled = np.concatenate(one_pass(part.shuffle().batch(8), workers=1, seed=0)).tolist()
    assert sorted(shuffled) == small[1] != shuffled


def test_equal_keys_stay_together():
    numbers = fl.source(range(100))
    for alike in [(int, np.int16, float, np.array), (str, np.str_, lambda x: PurePosixPath(str(x)))]:
        assert all(members(numbers, key=key) == members(numbers, key=alike[0]) for key in alike)
    groups = [{x // 5 for x in part} for part in members(numbers, key=lambda x: x // 5)]
    assert sum(map(len, groups)) == 20
    for key in (lambda x: None, lambda x: object(), lambda x: float("nan")):
        with pytest.raises(TypeError, match="split's key must give"):
            members(numbers, key=key)


def jsonl(files, **options):
    pytest.importorskip("msgspec")
    return fl.jsonl(files, **options)


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    data = "".join(f"{row}\n" for row in rows).encode()
    path.write_bytes(gzip.compress(data, 0, mtime=0) if path.suffix == ".gz" else data)


def state_after(pipeline, steps):
    with fl.Loader(pipeline, workers=0) as loader:
        done = list(itertools.islice(loader, steps))
        return done, json.loads(json.dumps(loader.state_dict()))


def rest_of(pipeline, state):
    with fl.Loader(pipeline, workers=0) as loader:
        loader.load_state_dict(state)
        return list(loader)


@contextlib.contextmanager
def served(folder):
    """Python's own server, which serves no ranges."""
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *details):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@pytest.mark.parametrize("kind", ["indexed", "streamed", "compressed", "cached", "fsspec", "http"])
def test_a_resume_accepts_files_that_moved_and_refuses_those_rewritten(kind, tmp_path):
    suffix = ".jsonl.gz" if kind == "compressed" else ".jsonl"
    with served(tmp_path) if kind == "http" else contextlib.nullcontext(tmp_path) as root:
        if kind == "fsspec":
            pytest.importorskip("fsspec")
            root = tmp_path.as_uri()

        def read(stem):
            rows = jsonl([f"{root}/{stem}{n}{suffix}" for n in range(3)], stream=kind in ("streamed", "http"))
            return rows.cache() if kind == "cached" else rows

        for n in range(3):
            for stem in ("old/a", "new/b"):
                write(tmp_path / f"{stem}{n}{suffix}", range(1000 + 100 * n, 1100 + 100 * n))
        done, state = state_after(read("old/a"), 130)
        shutil.rmtree(tmp_path / "old")
        assert sorted(done + rest_of(read("new/b"), state)) == list(range(1000, 1300))
        changed = tmp_path / f"new/b1{suffix}"
        before = changed.stat()
        write(changed, reversed(range(1100, 1200)))
        os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert changed.stat().st_size == before.st_size
        with pytest.raises(fl.CheckpointError, match=r"b1\.jsonl.* is not as it was"):
            rest_of(read("new/b"), state)


def test_parquet_that_was_rewritten_is_refused(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"n": range(100)}), tmp_path / "a.parquet")
    _, state = state_after(fl.parquet(tmp_path / "a.parquet"), 98)
    shutil.copy(tmp_path / "a.parquet", tmp_path / "b.parquet")
    assert rest_of(fl.parquet(tmp_path / "b.parquet"), state) == [{"n": 98}, {"n": 99}]
    parquet.write_table(arrow.table({"n": range(99, -1, -1)}), tmp_path / "a.parquet")
    with pytest.raises(fl.CheckpointError, match="other data"):
        rest_of(fl.parquet(tmp_path / "a.parquet"), state)


def test_an_image_folder_may_move_but_not_be_relabelled(tmp_path):
    for name in ("cat/1.png", "cat/2.png", "dog/3.png"):
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).write_bytes(b"x")
    _, state = state_after(fl.image_folder(tmp_path / "a"), 1)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert [label for _, label in rest_of(fl.image_folder(moved), state)] == [0, 1]
    (moved / "cat/2.png").rename(moved / "dog/2.png")
    with pytest.raises(fl.CheckpointError, match="other data"):
        rest_of(fl.image_folder(moved), state)


def test_many_files_make_a_small_state_and_are_read_for_it_once(tmp_path):
    for n in range(300):
        write(tmp_path / "data" / f"{n:03}.jsonl", [100 + n])
    with fl.Loader(jsonl(tmp_path / "data" / "*.jsonl"), workers=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
        (tmp_path / "data").rename(tmp_path / "moved")
        assert loader.state_dict() == state
    assert len(json.dumps({name: state[name] for name in state.keys() - {"checksum"}})) < 700
    write(tmp_path / "moved" / "157.jsonl", [999])
    with pytest.raises(fl.CheckpointError, match=r"from .*150\.jsonl to .*167\.jsonl"):
        rest_of(jsonl(tmp_path / "moved" / "*.jsonl"), state)


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_state_that_is_saved_after_the_files_have_gone_knows_them_by_size_and_time(rewritten, tmp_path):
    write(tmp_path / "a.jsonl", range(5))
    os.utime(tmp_path / "a.jsonl", (1, 1))
    with fl.Loader(jsonl(tmp_path / "a.jsonl"), workers=0) as loader:
        next(iter(loader))
    moved = (tmp_path / "a.jsonl").rename(tmp_path / "b.jsonl")
    if rewritten:
        write(moved, range(4, -1, -1))
    with pytest.raises(fl.CheckpointError) if rewritten else contextlib.nullcontext():
        assert rest_of(jsonl(moved), loader.state_dict()) == [1, 2, 3, 4]


def test_a_state_of_format_1_resumes_on_files_and_is_saved_again_in_format_2(tmp_path):
    write(tmp_path / "a.jsonl", range(10))
    state = json.loads(STATE_1)
    with fl.Loader(jsonl(tmp_path / "a.jsonl").cache(tmp_path / "cache", "1").shuffle(), workers=0) as loader:
        loader.load_state_dict(state)
        loader.load_state_dict(loader.state_dict())
        first = next(iter(loader))
        later = loader.state_dict()
    assert later["format"] == 2
    assert [first, *rest_of(loader.pipeline, later)] == REST_1


@pytest.mark.parametrize("cached", [False, True])
def test_a_split_refuses_a_file_that_was_reordered_but_not_one_that_was_touched(cached, tmp_path):
    write(tmp_path / "a.jsonl", range(20))
    rows = jsonl(tmp_path / "a.jsonl")
    train, validation = (rows.cache() if cached else rows).split([0.5, 0.5])
    trained = one_pass(train, workers=0)
    os.utime(tmp_path / "a.jsonl", (1, 1))
    assert sorted(trained + one_pass(validation, workers=0)) == list(range(20))
    write(tmp_path / "a.jsonl", reversed(range(20)))
    with pytest.raises(fl.DataError, match=r"rewritten.*key="):
        one_pass(validation, workers=0)


@pytest.mark.parametrize("build", [fl.arrays, fl.source])
@pytest.mark.parametrize("count", [20, 3_000_000], ids=["read whole", "sampled"])
def test_a_mapped_file_may_be_copied_but_not_edited_in_place(build, count, tmp_path):
    def rows(name):
        return build(np.load(tmp_path / name, mmap_mode="r")).take(3)

    np.save(tmp_path / "a.npy", np.arange(count))
    os.utime(tmp_path / "a.npy", (1, 1))
    _, state = state_after(rows("a.npy"), 1)
    shutil.copy(tmp_path / "a.npy", tmp_path / "copy.npy")
    (tmp_path / "a.npy").rename(tmp_path / "moved.npy")
    assert rest_of(rows("copy.npy"), state) == rest_of(rows("moved.npy"), state) == [1, 2]
    with open(tmp_path / "moved.npy", "r+b") as file:
        file.seek(min(count * 8, 20_000))  # between the first two pieces
        file.write(b"x")
    with pytest.raises(fl.CheckpointError, match="other data"):
        rest_of(rows("moved.npy"), state)


def test_a_partition_may_move_but_not_be_renamed(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (tmp_path / "run=1/y=2").mkdir(parents=True)
    parquet.write_table(arrow.table({"n": range(2)}), tmp_path / "run=1/y=2/a.parquet")
    _, state = state_after(fl.parquet(tmp_path / "run=1"), 1)
    moved = (tmp_path / "run=1").rename(tmp_path / "run=2")
    assert rest_of(fl.parquet(moved), state) == [{"n": 1, "y": 2}]
    (moved / "y=2").rename(moved / "y=3")
    with pytest.raises(fl.CheckpointError, match="other data"):
        rest_of(fl.parquet(moved), state)
