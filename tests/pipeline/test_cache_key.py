"""A cache serves for as long as all that comes before it stays the same, and no longer."""

import argparse
import functools
import glob
import json
import multiprocessing
import os

import numpy as np
import pytest
from support import fingerprint, one_pass

import feedline as fl

RARE = 157  # only this element differs, so computing a few again could not tell
COUNT = 200


def only_rare(value, index):
    return value if index == RARE else 0


def with_default(value):
    def function(index, value=value):
        return only_rare(value, index)

    return function


class Scaler:
    def __init__(self, value):
        self.value = value

    def __call__(self, index):
        return self.scaled(index)

    def scaled(self, index):
        return only_rare(self.factor, index)

    @property
    def factor(self):
        return self.value


def class_attribute(value):
    class Base:
        factor = value

    class Data(Base):
        def __len__(self):
            return COUNT

        def __getitem__(self, index):
            return only_rare(self.factor, index)

    return fl.source(Data())


def decorated(value):
    @functools.lru_cache(8)
    def helper():
        return value

    return lambda index: only_rare(helper(), index)


def from_shared(shared, index):
    return only_rare(shared.value, index)


def one_cell(value):
    array = np.zeros((COUNT, 700))
    array[RARE, 123] = value
    return array


def mapped(make):
    return lambda value: fl.source(range(COUNT)).map(make(value))


def code(text):
    return lambda value: eval(text.format(value))


VARIANTS = {
    "closure": mapped(lambda value: lambda index: only_rare(value, index)),
    "constant": mapped(code("lambda index: {} * (index == 157)")),
    "nested constant": mapped(code("lambda index: sum({} for _ in [0] if index == 157)")),
    "default": mapped(with_default),
    "partial": mapped(lambda value: functools.partial(only_rare, value)),
    "named partial": mapped(lambda value: functools.update_wrapper(functools.partial(only_rare, value), only_rare)),
    "object": mapped(Scaler),
    "method": mapped(lambda value: Scaler(value).scaled),
    "decorated": mapped(decorated),
    "per_worker": mapped(lambda value: fl.per_worker(lambda: Scaler(value))),
    "shared value": mapped(lambda value: functools.partial(from_shared, multiprocessing.Value("i", value))),
    "nested rows": lambda value: fl.source([{"a": [(np.int8(only_rare(value, index)),)]} for index in range(COUNT)]),
    "type of a value": mapped(lambda value: functools.partial(only_rare, [1, 1.0][value - 1])),
    "class attribute": class_attribute,
    "array": lambda value: fl.arrays(one_cell(value)).map(np.sum),
    "rows": lambda value: fl.source([{"label": only_rare(value, index)} for index in range(COUNT)]),
    "filter": lambda value: fl.source(range(COUNT)).filter(lambda index: index != RARE + value),
    "pad": lambda value: fl.source([[1]] * RARE + [[1, 2]]).batch(2, pad=value),
    "stream": lambda value: fl.stream(lambda: (only_rare(value, index) for index in range(COUNT))),
    "a stream's seed": lambda value: fl.stream(functools.partial(spliced, np.random.default_rng(value))),
    "earlier cache": lambda value: fl.source(range(COUNT)).map(Scaler(value)).cache().map(str),
}


def spliced(rng):
    copy = np.random.default_rng(rng.bit_generator.state["state"]["state"])
    return [0] * RARE + [copy.random()]


@pytest.mark.parametrize("build", VARIANTS.values(), ids=VARIANTS)
def test_one_other_value_gives_another_file(build, tmp_path):
    for value in (1, 2, 1):
        cached = one_pass(build(value).cache(tmp_path), workers=0)
        assert fingerprint(cached) == fingerprint(one_pass(build(value), workers=0))
    assert len(list(tmp_path.iterdir())) == 2


def test_values_that_the_code_does_not_use_are_no_part_of_the_key(tmp_path):
    class Module:
        def __init__(self, rate):
            self.rate, self.size = rate, 3

        def prepare(self, index):
            return index * self.size

    def build(rate):
        options = argparse.Namespace(rate=rate, offset=1)
        return fl.source(range(3)).map(Module(rate).prepare).map(lambda index: index + options.offset)

    assert [one_pass(build(rate).cache(tmp_path), workers=0) for rate in (0.1, 0.2)] == [[1, 4, 7]] * 2
    assert len(list(tmp_path.iterdir())) == 1


def test_the_version_counts_and_is_asked_for_where_state_is_hidden(tmp_path):
    hidden = (index for index in range(3))
    pipeline = fl.source(range(3)).map(lambda index: hidden and index)
    with pytest.raises(ValueError, match=r"builtins\.generator.*Give a version"):
        one_pass(pipeline.cache(tmp_path), workers=0)
    assert [one_pass(pipeline.cache(tmp_path, version), workers=0) for version in (1, 2, 1)] == [[0, 1, 2]] * 3
    assert len(list(tmp_path.iterdir())) == 2


def jsonl(files, **options):
    pytest.importorskip("msgspec")
    return fl.jsonl(files, **options)


def write_labels(path, value):
    """Of one size whatever the value."""
    path.write_text("".join(f"{only_rare(value, index)}\n" for index in range(COUNT)))
    os.utime(path, (value, value))


def read_labels(path):
    with open(path) as file:
        return list(map(int, file))


def in_folder(path):
    folder, names = str(path.parent), [path.name]
    return fl.source(names).flat_map(lambda name: read_labels(os.path.join(folder, name)))


READERS = {
    "indexed": jsonl,
    "streamed": lambda path: jsonl(path, stream=True),
    "a list of paths": lambda path: fl.source([str(path)]).flat_map(read_labels),
    "shards": lambda path: fl.stream(read_labels, shards=[path]),
    "a closure": lambda path: fl.stream(lambda: read_labels(path)),
    "a glob": lambda path: fl.stream(lambda pattern: read_labels(*glob.glob(pattern)), [f"{path.parent}/*.jsonl"]),
    "a folder and names": in_folder,
}


@pytest.mark.parametrize("folder", [None, "cache"])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_corrected_file_is_read_again(reader, folder, tmp_path, caplog):
    path = tmp_path / "labels.jsonl"
    write_labels(path, 1)
    with fl.Loader(reader(path).cache(folder and tmp_path / folder), workers=0) as loader:
        assert (sum(loader), sum(loader), caplog.text) == (1, 1, "")
        write_labels(path, 2)
        assert (sum(loader), sum(loader)) == (2, 2)
    [record] = caplog.records
    assert "labels.jsonl" in record.getMessage()
    write_labels(path, 3)
    assert sum(one_pass(reader(path).cache(folder and tmp_path / folder), workers=0)) == 3


def test_an_image_that_is_replaced_is_read_again(tmp_path):
    (tmp_path / "images" / "cat").mkdir(parents=True)
    for index in range(100):
        (tmp_path / "images" / "cat" / f"{index}.png").write_bytes(b"x")
    sizes = fl.image_folder(tmp_path / "images").map(lambda sample: os.path.getsize(sample[0]))
    assert sum(one_pass(sizes.cache(tmp_path / "cache"), workers=0)) == 100
    (tmp_path / "images" / "cat" / "57.png").write_bytes(b"xyz")
    assert sum(one_pass(sizes.cache(tmp_path / "cache"), workers=0)) == 102


def test_a_mapped_array_is_known_by_its_file(tmp_path):
    for value in (1, 2):
        np.save(tmp_path / f"{value}.npy", one_cell(value))
        os.utime(tmp_path / f"{value}.npy", (value, value))
    for value in (1, 2):
        os.replace(tmp_path / f"{value}.npy", tmp_path / "rows.npy")
        sums = fl.arrays(np.load(tmp_path / "rows.npy", mmap_mode="r")).map(np.sum)
        assert sum(one_pass(sums.cache(tmp_path / "cache"), workers=0)) == value
        del sums  # Windows can't replace a file that is mapped


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_in_memory_follows_the_objects_but_not_what_its_own_code_does_to_them(workers, caplog):
    calls, data, scale = [], [1, 2], {"by": 1}
    with fl.Loader(
        fl.source(data).map(lambda x: calls.append(x) or x * scale["by"]).cache(), workers=workers
    ) as loader:
        assert (list(loader), list(loader), len(calls)) == ([1, 2], [1, 2], 0 if workers else 2)
        data[0] = 5
        assert list(loader) == [5, 2]
        scale["by"] = 2
        assert list(loader) == [10, 4]
    assert "`scale` in map(<lambda>)" in caplog.text


def test_elements_that_come_out_otherwise_veto_a_file_for_good(tmp_path, caplog):
    stem = str(tmp_path / "offset")

    def total(offset, rare=0):
        (tmp_path / "offset.1").write_text(json.dumps([offset, rare]))

        def load(index):
            with open(f"{stem}.{1}") as file:  # a name that is put together here can't be seen
                offset, rare = json.load(file)
            return offset + only_rare(rare, index)

        return sum(one_pass(fl.source(range(COUNT)).map(load).cache(tmp_path / "cache"), workers=0))

    assert [total(1), total(2), total(2), total(1, rare=5)] == [200, 400, 400, 205]
    assert caplog.text.count("comes out otherwise") == 2


PROGRAM = """
    import collections, dataclasses, enum, functools, logging, pathlib, re, sys, threading
    import numpy as np, feedline as fl
    import helpers

    WORDS, PATTERN, logger = {"a", "b", "c", "d"}, re.compile("a+"), logging.getLogger("mine")

    class Mode(enum.Enum):
        FAST = 1

    @dataclasses.dataclass(frozen=True)
    class Options:
        modes: frozenset = frozenset({Mode.FAST, "x", ("y", 1)})

    class Data:
        def __init__(self):
            self.root, self.lock, self.rows = pathlib.Path.cwd(), threading.Lock(), np.array(["x", None])
            self.options, self.unused, self.me = Options(), np.random.default_rng(), self
            self.counts = collections.defaultdict(list, a=[1])

        def __len__(self):
            return 200

        def __getitem__(self, index):
            from late import extra
            logger.debug("%s %s", WORDS, PATTERN)
            return {"value": helpers.scaled(index) + extra(index), "words": WORDS, "is": "a" in {"a", "b", "c"}}

    rows = fl.Loader(fl.source(Data()).cache("cache"), workers=WORKERS)
    print(sum(row["value"] for row in rows))
"""
HELPERS = """
import sys
FACTOR = {}
def _inner(index):
    return FACTOR * (index == 157)
def scaled(index):
    return _inner(index)
def unused():
    return {}
"""


def test_the_key_is_the_same_in_each_run_and_follows_the_helpers(run_script, tmp_path):
    def run(hash_seed, workers, factor=1, unused=0, extra=0):
        (tmp_path / "helpers.py").write_text("\n" * hash_seed + HELPERS.format(factor, unused))
        (tmp_path / "late.py").write_text(f"def extra(index):\n    return {extra} * (index == 157)\n")
        source = "\n" * hash_seed + PROGRAM.replace("WORKERS", str(workers))
        script = run_script(source, env={"PYTHONHASHSEED": str(hash_seed), "PYTHONDONTWRITEBYTECODE": "1"})
        return int(script.stdout), len(os.listdir(tmp_path / "cache")), script.stderr

    assert [run(1, 0), run(2, 2, unused=1)] == [(1, 1, "")] * 2
    assert run(3, 0, factor=2)[:2] == (2, 2)
    assert run(4, 0, extra=5)[:2] == (6, 3)


def test_setup_is_part_of_the_key(tmp_path):
    pipeline = fl.source(range(3)).cache(tmp_path)
    for setup in (None, dict, None):
        assert one_pass(pipeline, workers=0, setup=setup) == [0, 1, 2]
    assert len(list(tmp_path.iterdir())) == 2
