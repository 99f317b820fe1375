"""Whatever the program changed in its own modules reaches a clean worker, or the worker says what didn't."""

import sys
import textwrap

import pytest

PRELUDE = '''
import feedline as fl

def through(function, *data, **options):
    """What the function gives in a worker, which must be the same in a second pass."""
    with fl.Loader(fl.source(list(data or [1])).map(function), workers=1, **options) as loader:
        first, second = list(loader), list(loader)
    assert repr(first) == repr(second), (first, second)
    return first

def agree(function, *data):
    """A plain loop is the oracle."""
    seen, expected = through(function, *data), list(map(function, data or [1]))
    assert repr(seen) == repr(expected), (seen, expected)

def error_of(function, *data):
    try:
        through(function, *data)
    except Exception as error:
        return f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')}"
    raise AssertionError("nothing was raised")
'''


@pytest.fixture
def check(run_script, tmp_path):
    """Runs a script that makes its own assertions, beside the modules that are given as keywords."""

    def check(source, before="", **files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        script = run_script(f"{before}\n{PRELUDE}\n{textwrap.dedent(source)}\nprint('ended')")
        assert (script.stdout, script.stderr) == ("ended\n", "")

    return check


PROJECT = """
import collections, contextvars, dataclasses, enum, functools, threading
class Scale:
    bias = 0
    def __init__(self, k=1): self.k = k
    def __call__(self, x): return x * self.k + self.bias
    @property
    def twice(self): return 2
    @staticmethod
    def one(): return 1
class Mode(enum.Enum):
    A = 1
    B = 2
@dataclasses.dataclass(frozen=True)
class Options:
    size: int = 1
def make(k):
    return lambda x: x * k
def counted():
    entries = {}
    def register(name, function): entries[name] = function
    def find(name): return entries.get(name, abs)
    return register, find
@functools.lru_cache
def cached(x): return x
def plain(x, k=1, *, j=1): return x * k * j
def other(x): return -x
register, find = counted()
first = second = make(1)
transform, optional, STEPS, MODE, OPTIONS, REMOVED = Scale(), None, [], Mode.A, Options(), 1
DEEP = {"a": [collections.deque([{"b": [[[[[[[Scale()]]]]]]]}])]}
PAIR, KIND, LOCAL, CONTEXT = (Scale(), 1), None, threading.local(), contextvars.ContextVar("size", default=1)
def read(expression): return eval(expression)
"""
CHANGES = {
    "project.other = lambda x: x * n": "other(1)",
    "project.transform = project.Scale(n)": "transform(1)",
    "project.optional = Mine(n)": "optional and optional.k",
    "project.STEPS.append(project.Scale(n))": "[step(1) for step in STEPS]",
    "project.register('f', project.make(n))": "find('f')(1)",
    "project.second = project.make(n)": "first(1), second(1)",
    "project.plain.__defaults__ = (n,); project.plain.__kwdefaults__['j'] = n": "plain(1)",
    "project.Scale.bias = n": "Scale()(0)",
    "project.Scale.twice = property(lambda self: n)": "Scale().twice",
    "project.Scale.one = staticmethod(lambda: n)": "Scale.one()",
    "project.Scale.__len__ = lambda self: n": "hasattr(Scale, '__len__') and len(Scale())",
    "project.cached = functools.wraps(project.cached)(lambda x: x * n)": "cached(1)",
    "project.MODE = project.Mode(n - 1)": "MODE is Mode.B",
    "project.OPTIONS = project.Options(n)": "OPTIONS",
    "project.DEEP['a'][0][0]['b'][0][0][0][0][0][0][0].k = n": "DEEP['a'][0][0]['b'][0][0][0][0][0][0][0].k",
    "project.PAIR[0].k = n": "PAIR[0].k",
    "project.KIND = [project.Scale, Mine][n - 2]": "KIND and KIND.__name__",
    "project.LOCAL.size = project.Mode.A.size = n": "vars(LOCAL), getattr(Mode.A, 'size', 1)",
    "project.CONTEXT.set(n)": "CONTEXT.get()",
    "vars(project).pop('REMOVED', None)": "'REMOVED' in globals()",
}


@pytest.mark.parametrize("before", ["", "import project"], ids=["feedline first", "module first"])
def test_any_change_travels_in_every_pass(check, before):
    source = f"""
        import functools, project
        class Mine:
            def __init__(self, k): self.k = k
        changes = {CHANGES!r}
        loader = fl.Loader(fl.source(list(changes.values())).map(project.read), workers=1)
        for n in (1, 2, 3):
            for change in changes if n > 1 else ():
                exec(change)
            for expression, seen in zip(changes.values(), loader, strict=True):
                assert seen == project.read(expression), (n, expression, seen)
        agree(project.cached)
    """
    check(source, before, project=PROJECT)


def test_sentinels_and_aliases_keep_their_identity(check):
    marks = """
        class Policy:
            def __init__(self, name): self.name = name
        TABLE = {}
        MISSING, SKIP = object(), Policy("skip")
        TABLE.update(label=MISSING, policy=SKIP)
        ALIAS = TABLE
    """
    user = """
        import marks
        from marks import MISSING, SKIP, TABLE
        def look(sample, default=MISSING):
            held = TABLE["label"] is default is sample[0] is marks.MISSING, TABLE["policy"] is SKIP is sample[1]
            return held, TABLE is marks.ALIAS, TABLE.get("size")
    """
    source = """
        import marks, user
        held = marks.MISSING, marks.SKIP
        agree(lambda _: user.look(held))
        marks.TABLE["size"] = 2
        agree(lambda _: user.look(held))
        del marks.TABLE["size"]
        marks.SKIP.name = "changed"
        agree(lambda _: user.look(held))
    """
    check(source, marks=marks, user=user)


HANDLES = """
import concurrent.futures, ctypes, socket, sys
NATIVE = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)
POOL = concurrent.futures.ThreadPoolExecutor(1)
COUNTER, LINK = (n for n in range(5)), None
MIXED = {"size": 1, "pool": concurrent.futures.ThreadPoolExecutor(1)}
_lazy = None
def lazy(_):
    global _lazy
    if _lazy is None:
        _lazy = socket.socket()
    return _lazy.gettimeout()
def pooled(x): return POOL.submit(NATIVE.abs, x).result(), MIXED["pool"].submit(abs, MIXED["size"]).result()
def linked(_): return "linked" if LINK else "alone"
def count(_): return next(COUNTER)
"""


def test_what_cannot_travel_stays_as_imported_or_raises_on_use(check):
    source = """
        import socket, handles
        handles.pooled(1), handles.lazy(1)
        handles.LINK, handles.COUNTER, handles.MIXED["size"] = socket.socket(), (n for n in range(7, 9)), 2
        agree(handles.pooled)
        agree(handles.lazy)
        assert error_of(handles.linked).startswith("ShippingError: `handles.LINK` was set or changed")
        assert error_of(handles.count).startswith("ShippingError: `handles.COUNTER` was set or changed")
        assert through(handles.linked, setup=lambda: setattr(handles, "LINK", socket.socket())) == ["linked"]
    """
    check(source, handles=HANDLES)


def test_what_imports_register_is_there_once(check):
    registry = """
        NAMES, CLASSES, ROOT, SET_UP = [], {}, None, False
        def register(cls):
            assert cls.__name__ not in CLASSES
            CLASSES[cls.__name__] = cls
            return cls
    """
    part = """
        from app import registry
        registry.NAMES.append("part")
        OPENED = registry.ROOT.upper()
        @registry.register
        class Part: pass
    """
    main = """
        from app import registry
        def look(_):
            from app import late
            return registry.NAMES, list(registry.CLASSES), late.SIZE, registry.SET_UP
    """
    source = """
        from app import registry
        registry.ROOT = "root"
        from app import part, late, main
        late.SIZE = 2
        expected = [(["part", "late"], ["Part"], 2, True)]
        assert through(main.look, setup=lambda: setattr(registry, "SET_UP", True)) == expected
    """
    late = "from app import registry; registry.NAMES.append('late'); SIZE = 1"
    check(source, app__registry=registry, app__part=part, app__main=main, app__late=late)


def test_what_a_worker_changes_is_forgotten(check):
    tally = """
        CALLS, SEEN = 0, []
        def count(x):
            global CALLS, ADDED
            CALLS += 1
            SEEN.append(x)
            found, ADDED = "ADDED" in globals(), True
            return CALLS, len(SEEN), found
    """
    check("import tally; assert through(tally.count) == [(1, 1, False)]", tally=tally)


def test_each_change_to_code_is_noticed_by_itself(check):
    """Unchanged code is not looked at again, so each of these must be seen with no other change to help it."""
    code = """
        import copy
        def make(k): return lambda: k
        class Box:
            size = 1
            def get(self, k=1, *, j=1): return k, j
            inner = staticmethod(make(1))
        def helper(): return 1
        def look(_): return Box.size, Box().get(), Box.inner(), helper(), vars(helper), user.call()
        def spoil(_):
            seen = copy.deepcopy(look(0))
            Box.size, Box.get.__kwdefaults__["j"], helper.spoiled, user.helper = -1, -1, True, None
            return seen
        import user
    """
    source = """
        import boxes, user
        Box = boxes.Box
        changes = [
            "Box.size = 1000", "Box.size = 1001", "Box.get.__defaults__ = (2,)", "Box.get.__kwdefaults__['j'] = 2",
            "Box.inner.__closure__[0].cell_contents = 2", "boxes.helper.a = 1",
            "boxes.helper.b = 1; del boxes.helper.a",
            "boxes.helper.__code__ = (lambda: 2).__code__", "boxes.helper = boxes.make(3)",
            "user.helper = boxes.helper",
            "Box.size = []", "Box.size.append(1)",
        ]
        for function, steps in [(boxes.spoil, [""] * 3), (boxes.look, ["", "", *changes])]:
            with fl.Loader(fl.source([0]).map(function), workers=1) as loader:
                for change in steps:
                    exec(change)
                    assert list(loader) == list(loader) == [boxes.look(0)], change
    """
    check(source, boxes=code, user="from boxes import helper\ndef call(): return helper()")


def test_a_module_that_is_reached_by_a_computed_name(check):
    far = """
        import datetime, types, numpy as np
        class Box: pass
        box, array, days = Box(), np.zeros(2), [datetime.date(2000, 1, 1)]
        holder = types.SimpleNamespace(box=box, raw=bytearray(1))
        def make(rng): return lambda: int(rng.integers(1 << 60))
        draw = make(np.random.default_rng())
        def look(seen=[]): return vars(box), holder.box is box, holder.raw[0], array[0], len(days), seen
    """
    source = """
        import importlib
        name = "raf"[::-1]
        def get(): return importlib.import_module(name)
        changes = [
            "", "box.k = 1", "box.k = [1]", "box.k.append(2)", "holder.raw[0] = 3", "array[0] = 4", "days.pop()",
            "look.__defaults__[0].append(5)", "holder.box = Box()", "box = holder.box",
        ]
        with fl.Loader(fl.source([0]).map(lambda _: get().look()), workers=1) as loader:
            for change in changes:
                exec(change, vars(get()))
                assert list(loader) == list(loader) == [get().look()], change
        def draws(workers):
            loader = fl.Loader(fl.source(range(4)).map(lambda _: get().draw()), workers=workers, seed=0)
            return [*loader, *loader]
        assert draws(0) == draws(2) and len(set(draws(0))) == 8
    """
    check(source, far=far)


def test_a_generator_in_a_closure_is_reseeded(check):
    noise = """
        import numpy as np
        def make(rng): return lambda x: int(rng.integers(1 << 60))
        _draw = make(np.random.default_rng())
        def draw(x): return _draw(x)
    """
    source = """
        import noise
        def draws(workers):
            loader = fl.Loader(fl.source(range(8)).map(noise.draw), workers=workers, seed=0)
            return [*loader, *loader]
        assert draws(0) == draws(2) and len(set(draws(2))) == 16
    """
    check(source, noise=noise)


def test_config_libraries(check):
    for name in ("yacs", "easydict", "omegaconf", "ml_collections", "gin", "absl"):
        pytest.importorskip(name)
    config = """
        import easydict, gin, ml_collections, omegaconf, yacs.config
        from absl import flags
        omegaconf.OmegaConf.register_resolver("same", lambda x: x)
        gin.constant("ONE", 1)
        node, easy = yacs.config.CfgNode({"DATA": {"SIZE": 1}}), easydict.EasyDict(data={"size": 1})
        omega = omegaconf.OmegaConf.create({"size": 1, "twice": "${twice:${same:${size}}}"})
        collection, SIZE = ml_collections.ConfigDict({"size": 1}), flags.DEFINE_integer("size", 1, "")
        @gin.configurable
        def resize(size=1): return size
        @gin.configurable
        class Crop:
            def __init__(self, size=1, resize=None): self.sizes = size, resize()
        def read(_):
            sizes = node.DATA.SIZE, node.is_frozen(), easy.data.size, easy["data"]["size"], omega.twice, collection.size
            return sizes, Crop().sizes, SIZE.value, flags.FLAGS.depth
    """
    source = """
        import gin, omegaconf, config
        from absl import flags
        flags.DEFINE_integer("depth", 1, "")
        flags.FLAGS(["train", "--size=2", "--depth=3"])
        omegaconf.OmegaConf.register_resolver("twice", lambda x: 2 * x)
        gin.constant("FOUR", 4)
        gin.parse_config(["Crop.size = %FOUR", "Crop.resize = @resize", "resize.size = 5"])
        config.node.DATA.SIZE = config.easy.data.size = config.omega.size = config.collection.size = 6
        config.node.freeze()
        agree(config.read)
        @gin.configurable
        def own(x, k=1): return k, flags.FLAGS.size
        gin.bind_parameter("own.k", 7)
        agree(own)
    """
    check(source, config=config)


@pytest.mark.parametrize(
    "edit",
    ["path.write_text(path.read_text().replace('1', '1000'))", "path.write_text('def (')", "path.unlink()"],
    ids=["edited", "broken", "removed"],
)
def test_workers_run_the_code_that_was_imported(check, edit):
    source = f"""
        import pathlib, data
        agree(data.Data())
        path = pathlib.Path(data.__file__)
        {edit}
        agree(data.Data())
    """
    check(source, data="K = 1\nclass Data:\n    def __call__(self, x): return x * K + 1")


def test_a_file_that_was_edited_before_feedline_was_imported(check):
    before = "import data; open('data.py', 'w').write('K = 5\\ndef load(x): return 5')"
    check("agree(data.load)", before, data="K = 1\ndef load(x): return x * K")


def test_a_copy_never_runs_the_destructor(check):
    scratch = """
        import os
        class Scratch:
            def __init__(self, path):
                self.path, self.parts = path, [self]
                open(path, "w").close()
            def __del__(self, remove=os.remove): remove(self.path)
        KEPT = Scratch("imported")
        def load(x):
            Scratch("made in the worker").parts.clear()
            return sorted(name for name in os.listdir() if " " in name or name in ("imported", "held", "mine"))
    """
    source = """
        import os, scratch
        class Mine(scratch.Scratch):
            def __del__(self, remove=os.remove): remove(self.path)
        held, scratch.KEPT.note = [scratch.Scratch("held"), Mine("mine")], "changed"
        with fl.Loader(fl.source([0]).map(lambda x: held and scratch.load(x)), workers=1) as loader:
            for _ in range(4):
                assert list(loader) == [["held", "imported", "mine"]]
    """
    check(source, scratch=scratch)


def test_the_last_pass_has_closed_its_files_when_the_next_begins(check):
    pytest.importorskip("lmdb")
    store = """
        import lmdb
        ENV = None
        def read(_):
            global ENV
            ENV = ENV or lmdb.open("c")
            return ENV.stat()["entries"]
    """
    source = """
        import lmdb, store
        class Records:
            env = shared = None
            def __len__(self): return 1
            def __getitem__(self, index):
                self.me, self.env, Records.shared = self, lmdb.open("a"), lmdb.open("b")
                return store.read(index)
        with fl.Loader(fl.source(Records()), workers=1) as loader:
            assert [list(loader) for _ in range(5)] == [[0]] * 5
    """
    check(source, store=store)


@pytest.mark.parametrize("count", [2000, 25_000])
def test_overlapping_windows_are_not_each_copied(check, count):
    check(f"""
        import numpy as np, psutil
        series = np.arange(({count} + 500) * 4.0).reshape(-1, 4)
        windows = [(series[start : start + 400], series[start + 400]) for start in range({count})]
        def look(_):
            picked = windows[-1][0]
            return np.shares_memory(picked, windows[-2][0]), picked.tolist() == series[{count} - 1 :][:400].tolist()
        assert through(look) == [(True, True)]
        before = psutil.Process().memory_info().rss
        pipeline = fl.source(windows).skip({count} - 1).map(lambda pair: pair[0][-1] + pair[1])
        with fl.Loader(pipeline, workers=1) as loader:
            assert np.array_equal(list(loader), [windows[-1][0][-1] + windows[-1][1]])
            assert psutil.Process().memory_info().rss - before < 100e6
    """)


def test_a_module_that_only_a_task_imports_registers_in_every_pass(check):
    names = """
        NAMES = []
        def look(_):
            from app import late
            return NAMES
    """
    source = "from app import names; assert through(names.look) == [['late']]"
    check(source, app__names=names, app__late="from app import names; names.NAMES.append('late')")


def test_a_cached_function_follows_the_state_that_it_reads(check):
    sizes = """
        import functools
        SIZE = 1
        @functools.cache
        def size(_): return SIZE
    """
    source = """
        import sizes
        with fl.Loader(fl.source([0]).map(sizes.size), workers=1) as loader:
            for sizes.SIZE in (2, 3):
                assert list(loader) == [sizes.SIZE]
    """
    check(source, sizes=sizes)


def test_settings_behind_a_cache_or_left_out_of_a_pickle(check):
    config = """
        import functools, os, sqlite3, types
        @functools.lru_cache
        def settings(split="train"): return types.SimpleNamespace(size=32)
        @functools.cache
        def connection(): return {"pid": os.getpid(), "db": sqlite3.connect(":memory:")}
        class Reader:
            def __init__(self): self.size, self.pid, self.is_open = 1, None, False
            def open(self): self.is_open = True
            def __getstate__(self): return {"pid": None}
            def __setstate__(self, state): self.__init__()
        reader = Reader()
    """
    source = """
        import functools, os, config
        from config import settings
        local = functools.cache(lambda: {"size": 1})
        config.connection(), config.reader.open()
        def read(_): return settings().size, settings(split="test").size, local()["size"], config.reader.size
        with fl.Loader(fl.source([0]).map(read), workers=1) as loader:
            for size, config.OTHER in [(224, 0), (224, 1), (64, 1)]:
                settings().size = local()["size"] = config.reader.size = size
                settings(split="test").size = -size
                assert list(loader) == [(size, -size, size, size)]
        assert through(lambda _: (config.connection()["pid"] == os.getpid(), config.reader.is_open)) == [(True, False)]
    """
    check(source, config=config)


def test_cached_results_travel_however_large_and_many(check):
    config = """
        import functools, threading, numpy as np
        @functools.cache
        def vocabulary(): return {str(number): number for number in range(50_000)} | {"lock": threading.Lock()}
        @functools.lru_cache(maxsize=100)
        def table(shape): return np.zeros(shape)
        @functools.cache
        def model(): return np.random.rand(100_000)
    """
    source = """
        import config
        def read(_): return config.vocabulary().get("new"), [config.table((n, 1000)).max() for n in range(1, 20)]
        with fl.Loader(fl.source([0]).map(read), workers=1) as loader:
            for value in (5, 6):
                config.vocabulary()["new"] = value
                for n in range(1, 20):
                    config.table((n, 1000))[0] = value
                assert list(loader) == [(value, [value] * 19)]
        with fl.Loader(fl.source([0]).map(lambda _: config.model()[0]), workers=1) as loader:
            assert list(loader) == list(loader)  # what only the worker has loaded is not loaded again
    """
    check(source, config=config)


@pytest.mark.parametrize("home", ["script", "module"])
def test_results_that_a_worker_would_not_come_to_by_itself(check, home):
    code = """
        import functools, os, sys, uuid
        @functools.cache
        def run_name(): return uuid.uuid4().hex
        @functools.cache
        def descriptor(): return os.open(sys.executable, os.O_RDONLY)
        class Dataset:
            @property
            @functools.lru_cache
            def settings(self): return {"size": 1}
            @functools.lru_cache(typed=True)
            def name(self, split): return uuid.uuid4().hex
            def read(self, _): return self.settings["size"], self.name("a"), run_name(), os.pread(descriptor(), 4, 0)
        shared = Dataset()
    """
    source = """
        train, test = Dataset(), Dataset()
        def read(_): return train.read(0), shared.read(0), Dataset().settings
        with fl.Loader(fl.source([0]).map(read), workers=1) as loader:
            for size in (224, 64):
                train.settings["size"], test.settings["size"], shared.settings["size"] = size, -size, size + 1
                assert [read(0)] == list(loader)
    """
    prelude = code if home == "script" else "\n        from data import Dataset, shared"
    check(prelude + source, data=code)


def test_a_patch_whose_value_is_library_code(check):
    source = """
        import math, string, textwrap
        original = string.capwords
        string.capwords = textwrap.dedent
        math.floor = math.ceil
        textwrap.TextWrapper.fill = textwrap.TextWrapper.wrap
        agree(lambda text: (string.capwords(text), original(text), math.floor(0.5), textwrap.fill(text)), " a b")
    """
    check(source)


def test_the_scripts_classes_are_found_by_name(check):
    source = """
        import dataclasses, pickle, random, sys
        from shapes import Box
        SCALE, rng, table = 2, random.Random(), list(range(10**6))
        class Base:
            def size(self): return self.side * SCALE
        @dataclasses.dataclass
        class Sample(Base):
            side: int
        class Drawing:
            def draw(self): return rng.random()
        class Large:
            def look(self): return table
        def find(name): return getattr(sys.modules["__main__"], name)
        def load(data):
            sample = pickle.loads(data)
            return sample, sample.size(), isinstance(sample, Base), find("Box").__name__
        agree(load, pickle.dumps(Sample(3)))
        SCALE = 3
        assert through(pickle.loads, pickle.dumps(Sample(3))) == [Sample(3)]
        assert "random generator" in error_of(find, "Drawing") and "large values" in error_of(find, "Large")
        assert "looked up by a string" in error_of(find, "load")
    """
    check(source, shapes="class Box: pass")


def test_a_function_of_the_script_under_a_decorator_that_pickles_by_name(check):
    source = """
        import functools
        class Doubled:
            def __init__(self, function): functools.update_wrapper(self, function)
            def __call__(self, x): return 2 * self.__wrapped__(x)
            def __reduce__(self): return self.__qualname__
        @Doubled
        def power(x): return x and power(x - 1) + 1
        agree(power, 3)
    """
    check(source)


def test_a_msgspec_class_of_the_script_is_refused_with_the_remedy(check):
    pytest.importorskip("msgspec")
    source = """
        import msgspec
        class Row(msgspec.Struct):
            x: int
        assert "define Row in a module" in error_of(lambda x: Row(x).x)
    """
    check(source)


@pytest.mark.skipif(sys.platform == "win32", reason="it passes a descriptor")
def test_a_reducer_that_is_registered_with_multiprocessing(check):
    memory = """
        import mmap, tempfile
        from multiprocessing import reduction
        class Memory:
            def __init__(self, file):
                self.file, self.bytes = file, mmap.mmap(file.fileno(), 8)
        def attach(copy): return Memory(open(copy.detach(), "r+b"))
        reduction.register(Memory, lambda memory: (attach, (reduction.DupFd(memory.file.fileno()),)))
    """
    source = """
        import tempfile
        from memory import Memory
        file = tempfile.TemporaryFile()
        file.truncate(8)
        shared = Memory(file)
        def count(place): shared.bytes[place] += 1
        with fl.Loader(fl.source(range(8)).map(count), workers=2) as loader:
            list(loader), list(loader)
        assert shared.bytes[:] == bytes([2] * 8)
    """
    check(source, memory=memory)


def test_functions_whose_calls_pydantic_validates(check):
    pytest.importorskip("pydantic")
    mine = """
        import pydantic
        @pydantic.validate_call
        def double(x: int): return 2 * x
    """
    source = """
        import pydantic, mine
        unrelated = (each for each in "it can't be pickled")
        @pydantic.validate_call
        def halve(x: float): return x / 2
        agree(lambda x: (mine.double(x), halve(x)), "3")
    """
    check(source, mine=mine)


def test_a_global_whose_class_has_a_subclass_of_str_as_its_module(check):
    library = """
        class Name(str): pass
        class Dispatcher: size = 3
        Dispatcher.__module__ = Name(__name__)
    """
    mine = """
        import library
        dispatcher = library.Dispatcher()
        dispatcher._cache = {}
        def size(_): return dispatcher.size
    """
    before = "import os, sys; sys.path.append(os.path.abspath('site-packages'))"
    source = "import mine; mine.dispatcher._cache[int] = 1; agree(mine.size)"
    check(source, before, mine=mine, **{"site-packages__library": library})
