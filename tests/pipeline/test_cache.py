import collections
import dataclasses
import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import fingerprint, one_pass

import feedline as fl
from feedline import linux

Pair = collections.namedtuple("Pair", "left right")
FORMAT_1 = Path(__file__).with_name("cache_format_1")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def varied(index):
    arrays = np.full((index, 3), index, ">u2").T, np.float32(index), np.zeros(2, "i2,f4"), np.datetime64(index, "s")
    return {"arrays": arrays, 7: Pair(Box([index, "é", None, 2**70, 0.1]), {b"\0"}), "nothing": np.ones(())}


def counting(log):
    def load(index):
        with log.open("a") as file:
            file.write(".")
        return np.full(3, index)

    return load


def never(index):
    raise AssertionError("the cache should have been used")


@pytest.fixture(params=["memory", "disk"])
def where(request, tmp_path):
    return () if request.param == "memory" else (tmp_path / "cache", "v1")


@pytest.mark.parametrize("workers", [0, 2])
def test_each_element_is_made_once_and_cannot_be_spoiled(where, workers, tmp_path, nothing_left):
    def spoil(row):
        row += 100
        return row

    cached = fl.source(range(40)).map(counting(tmp_path / "log")).filter(lambda row: row[0] % 2).cache(*where)
    with fl.Loader(cached.shuffle().map(spoil).batch(20), workers=workers, seed=0) as loader:
        with pytest.raises(TypeError):
            len(loader)
        orders = [batch[:, 0].tolist() for _ in range(3) for batch in loader]
    assert [sorted(order) for order in orders] == [list(range(101, 140, 2))] * 3
    assert orders[0] != orders[1]
    assert len((tmp_path / "log").read_text()) == 40


def test_elements_come_back_as_they_were(where):
    expected = [varied(index) for index in range(4)]
    assert fingerprint(one_pass(fl.source(range(4)).map(varied).cache(*where), workers=1)) == fingerprint(expected)


def test_a_changed_length_is_noticed(where):
    data = [1, 2]
    with fl.Loader(fl.source(data).cache(*where), workers=1) as loader:
        assert list(loader) == [1, 2]
        data.append(3)
        assert list(loader) == [1, 2, 3]


def test_failed_samples_stay_failed_and_counted(where):
    pipeline = fl.source(range(4)).map(lambda index: 6 // index).cache(*where).batch(2)
    with pytest.raises(ZeroDivisionError):
        one_pass(pipeline, workers=0)
    with fl.Loader(pipeline, workers=0, max_errors=1) as loader:
        for _ in range(2):
            assert [batch.tolist() for batch in loader] == [[6], [3, 2]]
            assert [error.sample for error in loader.errors] == [0]


def test_memory_holds_any_object_and_is_shared_by_the_parts_of_a_split(run_script):
    script = run_script("""
        import feedline as fl

        class Thing:
            def __init__(self, index):
                self.index, self.payload = index, bytes(200_000)
                print("made")

        loaders = [fl.Loader(part, workers=1) for part in fl.source(range(50)).map(Thing).cache().split([0.8, 0.2])]
        things = [thing for loader in loaders * 2 for thing in loader]
        assert all(type(thing) is Thing for thing in things)
        assert sorted(thing.index for thing in things) == sorted([*range(50)] * 2)
    """)
    assert script.stdout.count("made") == 50


def test_a_disk_cache_is_kept_by_version_and_by_part(tmp_path):
    halves = fl.source(range(6)).split([0.5, 0.5])
    parts = [one_pass(half.cache(tmp_path, "a"), workers=0) for half in halves]
    assert sorted(parts[0] + parts[1]) == list(range(6))
    assert one_pass(halves[0].map(never).cache(tmp_path, "a"), workers=0) == parts[0]
    assert one_pass(halves[0].map(str).cache(tmp_path, "b"), workers=0) == list(map(str, parts[0]))


def test_format_1_opens(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    found = one_pass(fl.source(range(3)).map(never).cache(tmp_path, "kept"), workers=0)
    assert fingerprint(found) == fingerprint([varied(index) for index in range(3)])


def test_what_would_run_code_is_not_written(tmp_path):
    with pytest.raises(fl.DataError, match="can't hold a object"):
        one_pass(fl.source([object()]).cache(tmp_path, "a"), workers=0)
    assert list(tmp_path.iterdir()) == []


def test_any_damage_is_an_error_or_harmless(tmp_path):
    def read():
        return fingerprint(one_pass(fl.source(range(2)).map(varied).cache(tmp_path, "a"), workers=0))

    expected, [path] = read(), tmp_path.iterdir()
    sound = path.read_bytes()
    for position in range(0, len(sound), 37):
        for damaged in (sound[:position], sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :]):
            gc.collect(0)  # Windows can't write a file that is still mapped
            path.write_bytes(damaged)
            try:
                assert read() == expected
            except fl.DataError as error:
                assert str(path) in str(error)


WRITER = """
    import sys, time, pathlib, feedline as fl

    def load(index):
        if index == 5:
            print("halfway")
            while not pathlib.Path("go").exists():
                time.sleep(0.01)
        return index

    assert list(fl.Loader(fl.source(range(9)).map(load).cache("cache", "1"), workers=1)) == list(range(9))
"""


def test_a_kill_and_two_writers(start_script, tmp_path):
    killed = start_script(WRITER)
    killed.wait_for("halfway")
    killed.kill()
    assert list(tmp_path.glob("cache/*" if linux.AVAILABLE else "cache/*.feedline")) == []
    rivals = [start_script(WRITER), start_script(WRITER)]
    for rival in rivals:
        rival.wait_for("halfway")
    (tmp_path / "go").touch()
    for rival in rivals:
        rival.finish()
    assert len(list(tmp_path.glob("cache/*.feedline"))) == 1
    assert "halfway" not in start_script(WRITER).finish().stdout


@pytest.mark.parametrize(
    "build",
    [
        lambda numbers: numbers.shuffle().map(str).cache(),
        lambda numbers: numbers.random_map(max).cache(),
        lambda numbers: numbers.repeat().cache(),
        lambda numbers: numbers.cache("folder"),
    ],
)
def test_refusals(build):
    with pytest.raises(ValueError, match=r"\.cache\("):
        build(fl.source(range(3)))


class Named:
    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return f"{self.name} {index}"


def files(folder, part):
    (folder / f"{part}.csv").write_text(f"n\n{part}\n")
    return fl.csv(folder / f"{part}.csv", stream=part > 1)


PARTS = {
    "lists": lambda _, part: fl.source([[part, "a"], [part, "b"]]),
    "arrays": lambda _, part: fl.arrays(np.delete(np.arange(2000), np.arange(99) + 1700 + 99 * part)).batch(9),
    "datasets": lambda _, part: fl.source(Named(part)),
    "classes": lambda _, part: fl.source([[Box(1), Pair(0, 0), 1][part]]),
    "filtered": lambda _, part: fl.source([*range(300), *[-1 - part] * 100]).filter(bool),
    "streams": lambda _, part: fl.stream(lambda: range(part, part + 99)),
    "longer streams": lambda _, part: fl.stream(lambda: range(9 - part)),
    "shards": lambda _, part: fl.stream(lambda shard: [shard] * 9, [*range(9), 9 + part]),
    "caches": lambda _, part: fl.source(range(part, part + 9)).cache().map(str),
    "files": files,
}


@pytest.mark.parametrize("build", PARTS.values(), ids=PARTS)
def test_other_data_under_one_folder_and_version_has_its_own_file(build, tmp_path):
    for part in (0, 1, 2, 1, 0):
        pipeline = build(tmp_path, part)
        cached = one_pass(pipeline.cache(tmp_path, "a"), workers=0)
        assert fingerprint(cached) == fingerprint(one_pass(pipeline, workers=0))
    assert len(list(tmp_path.glob("*.feedline"))) == 3


def test_only_the_version_tells_of_other_code(tmp_path):
    for function, version, expected in [(str, "a", "1"), (float, "a", "1"), (float, "b", 1.0)]:
        assert one_pass(fl.source([1]).map(function).cache(tmp_path, version), workers=0) == [expected]


def test_data_that_has_moved_or_gone_is_not_cached_again(tmp_path, caplog):
    def read(folder, workers=0):
        def load(sample):
            path, index = sample
            with (tmp_path / "log").open("a") as file:
                file.write(".")
            return Box(int(path.read_text()) + index)

        (tmp_path / "log").write_text("")
        samples = [(tmp_path / folder / "offset", index) for index in range(200)]
        found = one_pass(fl.source(samples).map(load).cache(tmp_path / "cache", "a"), workers=workers)
        assert found == [Box(7 + index) for index in range(200)]
        return len((tmp_path / "log").read_text())

    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "offset").write_text("7")
    assert [read("here"), read("here")] == [200, 0]
    (tmp_path / "here").rename(tmp_path / "there")
    assert [read("here"), read("there", workers=1), read("there"), caplog.text] == [0, 64, 0, ""]
    assert read("nowhere") == 64
    assert "unchecked" in caplog.text
    assert len(list(tmp_path.glob("cache/*.feedline"))) == 1


def test_a_file_of_format_1_serves_only_its_own_data(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    expected = fingerprint([varied(index) for index in range(3)])
    for function in (varied, lambda index: os.urandom(8)):
        assert fingerprint(one_pass(fl.source(range(3)).map(function).cache(tmp_path, "kept"), workers=0)) == expected
    assert len(list(tmp_path.glob("*.feedline"))) == 1
    assert one_pass(fl.source([7, 8, 9]).cache(tmp_path, "kept"), workers=0) == [7, 8, 9]


def test_a_second_run_computes_nothing(run_script, tmp_path):
    script = """
        import logging, os, pathlib, threading, numpy as np, feedline as fl

        WORDS, logger = {"a", "b", "c", "d"}, logging.getLogger("mine")

        class Data:
            def __init__(self):
                self.root, self.lock, self.rows = pathlib.Path.cwd(), threading.Lock(), np.array(["x", None])

        def load(index, data=Data()):
            logger.warning("loading %s", WORDS)
            print("loading")
            return os.urandom(4).hex()

        print(list(fl.Loader(fl.source(range(3)).map(load).cache("cache", "1"), workers=0)))
    """
    assert run_script(script).stdout == 3 * "loading\n" + run_script(script).stdout


@pytest.mark.parametrize(
    "make",
    [
        lambda i: (np.full((2, 3), i, "f2"), {"n": np.int8(i), "text": str(i), "raw": b"x" * i, "z": np.ones(()) * i}),
        lambda i: (np.full(2, i, "f4" if i % 2 else "i8"), i or 0.5, [i, 1], np.empty((0, 2)), (), None),
        lambda i: dict(sorted({"a": np.full(2, i), "b": np.full(2, -i)}.items(), reverse=i % 2)),
        lambda i: {1: Pair(np.full(2, i, ">u2"), np.datetime64(i, "s")), (2, 3): np.full(40_000, i)},
    ],
)
def test_batches_are_as_they_would_be_without_it(where, make):
    elements = fl.source(range(7)).map(make)
    found, expected = (one_pass(each.batch(4), workers=0) for each in (elements.cache(*where), elements))
    assert fingerprint(found) == fingerprint(expected)


def test_unlike_elements_are_not_batched(where):
    with pytest.raises(fl.StructureError, match=r"sample 2 has shape \(3, 2\) at `sample\[0\]`"):
        one_pass(fl.source([(np.ones((2, 3)),)] * 2 + [(np.ones((3, 2)),)]).cache(*where).batch(3), workers=0)
