import collections
import dataclasses
import gc
import itertools
import os
import random
import shutil
import time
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
    assert len((tmp_path / "log").read_text()) < 3 * 40  # a few again, as a check


def test_elements_come_back_as_they_were(where):
    expected = [varied(index) for index in range(4)]
    assert fingerprint(one_pass(fl.source(range(4)).map(varied).cache(*where), workers=1)) == fingerprint(expected)


def test_a_changed_length_is_noticed(where):
    data = [1, 2]
    with fl.Loader(fl.source(data).cache(*where), workers=1) as loader:
        assert list(loader) == [1, 2]
        data.append(3)
        assert list(loader) == [1, 2, 3]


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
    assert script.stdout.count("made") == 50 + 8  # a few again, as a check


def test_load_opens_format_1_and_a_pipeline_fills_it_anew_once(tmp_path, caplog):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    [old], expected = tmp_path.iterdir(), fingerprint([varied(index) for index in range(3)])
    assert fingerprint(one_pass(fl.load(tmp_path), workers=1)) == expected
    for _ in range(2):
        assert one_pass(fl.source(range(3)).map(str).cache(tmp_path, "kept"), workers=0) == ["0", "1", "2"]
    assert caplog.text.count("format 1") == 1
    [new] = set(tmp_path.iterdir()) - {old}
    assert one_pass(fl.load(new).batch(3), workers=0) == [["0", "1", "2"]]
    assert fingerprint(one_pass(fl.load(old), workers=0)) == expected
    with pytest.raises(ValueError, match="has 2 cache files"):
        fl.load(tmp_path)
    with pytest.raises(fl.DataError, match="is no cache"):
        fl.load(__file__)


def test_a_failure_that_format_1_stored_is_still_one():
    path = FORMAT_1.with_name("cache_format_1_with_failure.feedline")
    with fl.Loader(fl.load(path), workers=0, max_errors=1) as loader:
        assert [batch.tolist() for batch in loader] == [[6], [3, 2]]
        assert "ZeroDivisionError" in str(loader.errors[0].error)


FAILING = {
    "indexed": lambda load: fl.source(range(40)).map(load),
    "batches": lambda load: fl.source(range(40)).map(load).batch(8).map(np.ndarray.tolist),
    "filter": lambda load: fl.source(range(40)).map(load).filter(lambda x: x != 5),
    "regrouped": lambda load: (
        fl.source(range(40)).map(load).flat_map(lambda x: [x, -x]).batch(7).map(np.ndarray.tolist)
    ),
    "stream": lambda load: fl.stream(lambda shard: range(shard, 40, 2), shards=2).map(load),
}


@pytest.mark.usefixtures("warm_start")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("build", FAILING.values(), ids=FAILING)
def test_failures_are_tried_again_in_each_pass_and_counted(build, where, workers, tmp_path):
    folder = str(tmp_path / "down")

    def load(index):
        if Path(folder, str(index)).exists():
            raise ConnectionError(index)
        return index

    def outcome(loader):
        return list(loader), [(type(each.error), each.stage, each.sample) for each in loader.errors]

    Path(folder).mkdir()
    plain, cached = build(load), build(load).cache(*where)
    for index in (3, 4, 38):
        Path(folder, str(index)).touch()
    with pytest.raises(ConnectionError):
        one_pass(cached, workers=0, max_errors=2)
    with fl.Loader(cached, workers=workers, max_errors=3) as loader:
        for mended in (None, None, 4, 38, 3):
            Path(folder, str(mended)).unlink(missing_ok=True)
            expected = outcome(fl.Loader(plain, workers=0, max_errors=3))
            assert outcome(loader) == expected
            if where:  # as a later job finds it
                assert outcome(fl.Loader(build(load).cache(*where), workers=0, max_errors=3)) == expected
    assert expected[1] == []


def test_a_sample_that_always_fails_costs_only_itself(tmp_path):
    def job():
        load = counting(tmp_path / "log")
        (tmp_path / "log").write_text("")
        pipeline = fl.source(range(400)).map(load).map(lambda row: 6 // int(row[0] - 99)).cache(tmp_path / "cache")
        with fl.Loader(pipeline.shuffle().batch(50), workers=0, max_errors=1) as loader:
            assert (sum(map(len, loader)), len(loader.errors)) == (399, 1)
        assert loader.stats().skipped == 1
        return len((tmp_path / "log").read_text())

    assert job() == 400 + 8
    assert job() < 10
    with pytest.raises(fl.DataError, match="lacks element 99"):
        one_pass(fl.load(tmp_path / "cache"), workers=0)


def drawing(how):
    own = np.random.default_rng(0)
    draw = {
        "random": lambda x: random.random(),
        "numpy": lambda x: np.random.rand(),
        "own": lambda x: own.random(),
        "unseeded": lambda x: np.random.default_rng().random(),
        "one late sample": lambda x: np.random.rand() if x == 170 else 0,
        "seldom": lambda x: random.random() < 0.03,
    }
    if how == "stream":
        return fl.stream(lambda: np.random.permutation(200).tolist())
    return fl.source(range(200)).map(draw[how])


@pytest.mark.usefixtures("warm_start")
@pytest.mark.parametrize(("workers", "on_disk"), [(0, False), (1, True), (fl.Threads(2), False)], ids=str)
@pytest.mark.parametrize("how", ["random", "numpy", "own", "unseeded", "one late sample", "seldom", "stream"])
def test_draws_are_not_frozen(how, workers, on_disk, tmp_path):
    with pytest.raises(ValueError, match=r"draws random numbers.*\.cache\(\)\.map\(augment\)"):
        one_pass(drawing(how).cache(tmp_path / "cache" if on_disk else None), workers=workers)
    assert list(tmp_path.glob("cache/*")) == []


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("draw", [random.SystemRandom().random, time.perf_counter_ns, lambda: os.urandom(4)])
def test_draws_that_cannot_be_watched_are_refused_with_a_way_on(draw, on_disk, tmp_path, caplog):
    rows = fl.source(range(20)).map(lambda index: {"index": index, "odd": draw()})
    with pytest.raises(ValueError, match=r"element\['odd'\].*a process id, a time.*version='1'"):
        one_pass(rows.cache(tmp_path if on_disk else None), workers=0)
    assert list(tmp_path.iterdir()) == []
    assert len(one_pass(rows.cache(tmp_path, "1"), workers=0)) == 20
    assert "comes out otherwise each time" in caplog.text


def test_rounding_is_not_taken_for_a_draw():
    rows = fl.source(range(20)).map(lambda index: np.array([0, 1 + index]) + os.urandom(1)[0] * 1e-9)
    assert len(one_pass(rows.cache(), workers=0)) == 20


def seeds_the_global(index):
    np.random.seed(index)
    return np.random.rand()


def waits_at_random(index):
    if index > 30:
        time.sleep(random.random() / 1e6)
    return index


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("function", [lambda i: np.random.default_rng(i).random(), seeds_the_global, waits_at_random])
def test_draws_that_the_sample_decides_or_that_change_nothing_may_be_cached(function, workers, where):
    expected = list(itertools.compress(map(function, range(50)), itertools.cycle([1, 0])))
    evens = fl.source(range(50)).filter(lambda index: index % 2 == 0)
    assert one_pass(evens.map(function).cache(*where), workers=workers) == expected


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
        lambda numbers: numbers.cache(version="1"),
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
    if not (folder / f"{part}.csv").exists():
        (folder / f"{part}.csv").write_text(f"n\n{part}\n")
    return fl.lines(folder / f"{part}.csv", stream=part > 1)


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
