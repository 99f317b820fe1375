"""A cache serves for as long as all that comes before it stays the same, and no longer."""

import argparse
import functools
import glob
import importlib
import multiprocessing
import os
import sys
import threading
import typing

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


def from_config(config, index):
    return only_rare(config["a"].get("b", 0), index)


def local(value):
    holder = threading.local()
    holder.value = value
    return holder


class ByName:
    """As the decorators of cachetools and toolz."""

    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, index):
        return self.__wrapped__(index)

    def __reduce__(self):
        return self.__qualname__


class ByLookup(ByName):
    def __reduce__(self):
        return getattr, (self.__module__, self.__qualname__)


def typed(value):
    class Row:
        x: [int, float][value - 1]

    return lambda index: only_rare(typing.get_type_hints(Row)["x"](1), index)


def modelled(library, base, declare):
    """`declare(library, value)` gives the namespace of a class whose field `x` is an integer."""

    def make(value):
        module = pytest.importorskip(library)
        parent = getattr(module, base)
        namespace = {"__module__": __name__, "__annotations__": {"x": int}, **declare(module, value)}
        model = type(parent)("Model", (parent,), namespace)
        return lambda index: only_rare(model().x, index)

    return mapped(make)


def validated(pydantic, value):
    doubled = pydantic.field_validator("x", mode=["before", "after"][value - 1])(lambda x: x * 2)
    return {"x": pydantic.Field("3", validate_default=True), "doubled": doubled}


def tagged_tensor(value):
    tensor = pytest.importorskip("torch").ones(1)
    tensor.value = value
    return functools.partial(lambda tensor, index: only_rare(vars(tensor)["value"], index), tensor)


def looked_up(value):
    namespace = {"__name__": __name__}
    exec(f"class Scale:\n    by = {value}\ndef f(index): return eval('Scale').by * (index == 157)", namespace)
    return namespace["f"]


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
    "pickled by name": mapped(lambda value: functools.partial(ByName(with_default(value)))),
    "pickled as a look-up": mapped(lambda value: functools.partial(ByLookup(with_default(value)))),
    "annotation": mapped(typed),
    "pydantic's default": modelled("pydantic", "BaseModel", lambda _, value: {"x": value}),
    "pydantic's validator": modelled("pydantic", "BaseModel", validated),
    "msgspec's default": modelled("msgspec", "Struct", lambda _, value: {"x": value}),
    "a tensor's attribute": mapped(tagged_tensor),
    "a class by its name": mapped(looked_up),
    "per_worker": mapped(lambda value: fl.per_worker(lambda: Scaler(value))),
    "shared value": mapped(lambda value: functools.partial(from_shared, multiprocessing.Value("i", value))),
    "item": mapped(lambda value: functools.partial(from_config, {"a": {"b": value}})),
    "thread's own": mapped(lambda value: functools.partial(from_shared, local(value))),
    "long list": lambda value: fl.source([(0, "a")] * 5000 + [(value, "a")]).batch(5001),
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
        assert (list(loader), list(loader), len(calls)) == ([1, 2], [1, 2], 0 if workers else 4)
        data[0] = 5
        assert list(loader) == [5, 2]
        scale["by"] = 2
        assert list(loader) == [10, 4]
    assert "`scale['by']` in map(<lambda>)" in caplog.text


def test_elements_that_come_out_otherwise_veto_a_file_for_good(tmp_path, caplog):
    def total(offset, rare=0):
        for name in tmp_path.glob("offset *"):
            name.unlink()
        (tmp_path / f"offset {offset} {rare}").touch()

        def load(index):
            [name] = tmp_path.glob("offset *")  # what a folder lists can't be seen
            offset, rare = map(int, name.name.split()[1:])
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


def test_the_key_of_declared_fields_is_the_same_in_each_run(run_script, tmp_path):
    pytest.importorskip("attrs"), pytest.importorskip("pydantic")
    source = """
        import attrs, pydantic, typing, feedline as fl
        @attrs.frozen
        class Size:
            side: int = 1
        class Options(pydantic.BaseModel):
            parent: typing.Optional["Options"] = None
            mode: typing.Literal["a", "b", "c"] = "a"
            check = pydantic.field_validator("mode")(lambda mode: mode)
        list(fl.Loader(fl.source([1]).map(lambda _: (Size().side, Options().mode)).cache("cache"), workers=0))
    """
    assert [run_script(source, env={"PYTHONHASHSEED": seed}).stderr for seed in "12"] == ["", ""]
    assert len(os.listdir(tmp_path / "cache")) == 1


@pytest.mark.parametrize("name", ["APP_SIZE", "app_size__side", "SIDE"])
def test_the_variables_that_fill_a_class_of_settings_count(name, tmp_path, monkeypatch):
    pydantic = pytest.importorskip("pydantic")

    class Settings(pydantic.BaseModel):
        """As one of pydantic-settings."""

        model_config = pydantic.ConfigDict(env_prefix="APP_", env_nested_delimiter="__")
        size: int = pydantic.Field(0, validation_alias=pydantic.AliasChoices("side"))

    def fill(variable):
        monkeypatch.setenv(variable, "1")
        one_pass(fl.source(range(3)).map(lambda _: Settings().size).cache(tmp_path), workers=0)
        return len(list(tmp_path.iterdir()))

    assert [fill("APP_OTHER"), fill("APP_SIZES"), fill(name)] == [1, 1, 2]


def test_setup_is_part_of_the_key(tmp_path, caplog):
    pipeline = fl.source(range(3)).cache(tmp_path)
    for setup in (None, dict, None):
        assert one_pass(pipeline, workers=0, setup=setup) == [0, 1, 2]
    assert caplog.text.count("anew: it differs from the last pass's in setup") == 1


class Epochs:
    def __init__(self):
        self.epoch, self.rows = 0, [0, 2, 4]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def resized(index, options):
    return index * options.size


def test_what_training_changes_beside_the_values_in_use_fills_nothing(tmp_path, caplog):
    log, data = tmp_path / "train.log", Epochs()
    config, options = {"size": 1, "rate": 1}, argparse.Namespace(size=1, epoch=0, log=str(log))
    rows = fl.source(data).map(lambda x: x * config["size"] * config.get("size", 1))
    with fl.Loader(rows.map(functools.partial(resized, options=options)).cache(tmp_path / "c"), workers=0) as loader:
        for epoch in range(3):
            config["rate"] = options.epoch = data.epoch = epoch
            log.write_text("." * epoch)
            assert list(loader) == [0, 2, 4]
        assert caplog.text == ""
        data.rows[0] = 1
        assert list(loader) == [1, 2, 4]


@pytest.mark.parametrize("folder", [None, "cache"])
def test_a_refill_that_changes_nothing_keeps_one_file_and_is_explained_once(folder, tmp_path, caplog):
    options = argparse.Namespace(size=2, epoch=0)
    rows = fl.source(range(3)).map(lambda x: vars(options)["size"] * x)
    with fl.Loader(rows.cache(folder and tmp_path), workers=0) as loader:
        for options.epoch in range(4):
            assert list(loader) == [0, 2, 4]
    assert (len(caplog.records), len(os.listdir(tmp_path))) == (2, 1 if folder else 0)
    assert all(words in caplog.records[1].getMessage() for words in ("`options`", "came out the same", "frozen=True"))
    if folder:  # a job that begins with the new value fills once, and the next not at all
        caplog.clear()
        assert [one_pass(rows.cache(tmp_path), workers=0) for _ in range(2)] == [[0, 2, 4]] * 2
        assert (caplog.text.count("anew"), len(list(tmp_path.glob("*.feedline")))) == (1, 1)


def test_a_refill_with_the_same_failures_keeps_one_file_too(tmp_path):
    options = argparse.Namespace(size=2, epoch=0)
    rows = fl.source(range(3)).map(lambda x: vars(options)["size"] // x)
    with fl.Loader(rows.cache(tmp_path), workers=0, max_errors=1) as loader:
        for options.epoch in range(3):
            assert list(loader) == [2, 1]
    assert len(os.listdir(tmp_path)) == 1


def from_computed_name(index):
    with open("".join(reversed("slebal"))) as file:
        return only_rare(int(file.read()), index)


UNNAMED = {
    "file": lambda: fl.source(range(COUNT)).map(from_computed_name),
    "file of a stream": lambda: fl.stream(lambda: map(from_computed_name, range(COUNT))),
    "file of an earlier cache": lambda: fl.source(range(COUNT)).map(from_computed_name).cache().map(int),
    "variable": lambda: fl.source(range(COUNT)).map(lambda index: only_rare(int(os.path.expandvars("$RARE")), index)),
}


@pytest.mark.parametrize("workers", [0, 1, fl.Threads(2)], ids=str)
@pytest.mark.parametrize("build", UNNAMED.values(), ids=UNNAMED)
def test_what_the_code_really_read_is_watched(build, workers, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for value in (1, 22):
        monkeypatch.setenv("RARE", str(value))
        (tmp_path / "labels").write_text(str(value))
        assert [sum(one_pass(build().cache("cache"), workers=count)) for count in (workers, 0)] == [value] * 2
    assert caplog.text.count("anew") == 1


def test_a_file_that_the_code_remembers_stays_watched_after_a_refill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels").write_text("1")
    read, config = functools.cache(from_computed_name), {"by": 1}
    rows = fl.source(range(COUNT)).map(lambda index: read(index) * config["by"]).cache("cache")
    with fl.Loader(rows, workers=0) as loader:
        assert [sum(loader) for config["by"] in (1, 2)] == [1, 2]
    (tmp_path / "labels").write_text("22")
    read.cache_clear()
    assert sum(one_pass(rows, workers=0)) == 44


def test_a_copy_of_the_environment_and_a_temporary_file_are_not_inputs(tmp_path, monkeypatch, caplog):
    def load(index):
        scratch = tmp_path / str(index)
        scratch.write_text(str(len(dict(os.environ)) and index))
        return scratch.read_text()

    for job in ("1", "2"):
        monkeypatch.setenv("JOB_NUMBER", job)
        assert one_pass(fl.source(range(2)).map(load).cache(tmp_path / "cache"), workers=0) == ["0", "1"]
    assert caplog.text == ""


def test_a_patch_and_a_module_that_is_imported_by_name_count(tmp_path, monkeypatch):
    (tmp_path / "by_name.py").write_text("VALUE = 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "by_name", importlib.import_module("by_name"))
    rows = fl.source(range(COUNT)).map(lambda i: glob.mine(i) + only_rare(importlib.import_module("by_name").VALUE, i))
    for patched, imported in [(1, 10), (2, 10), (2, 20)]:
        monkeypatch.setattr(glob, "mine", with_default(patched), raising=False)
        sys.modules["by_name"].VALUE = imported
        assert sum(one_pass(rows.cache(tmp_path / "cache"), workers=0)) == patched + imported


def test_a_flag_counts_by_its_value(tmp_path):
    flags = pytest.importorskip("absl.flags")

    def total(value):
        values = flags.FlagValues()
        holder = flags.DEFINE_integer("size", 0, "", flag_values=values)
        values(["program", f"--size={value}"])
        rows = fl.source(range(COUNT)).map(lambda index: only_rare(holder.value + values["size"].value, index))
        return sum(one_pass(rows.cache(tmp_path), workers=0))

    assert ([total(1), total(2), total(1)], len(os.listdir(tmp_path))) == ([2, 4, 2], 2)


def test_an_edit_in_a_long_list_is_seen_between_passes():
    rows = [{"label": 0} for _ in range(5000)]
    with fl.Loader(fl.source(rows).map(lambda row: row["label"]).cache().batch(5000), workers=0) as loader:
        for rows[4321]["label"] in (0, 0, 7):
            assert next(iter(loader)).sum() == rows[4321]["label"]
