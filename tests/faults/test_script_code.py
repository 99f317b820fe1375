"""Promise 2: a script's own functions and classes run as written, and come back as the user's own."""

import textwrap

import pytest

PRELUDE = """
import abc, collections, dataclasses, enum, functools, logging, threading, typing
import numpy as np, feedline as fl

def through(function, data=range(4), batch=None):
    pipeline = fl.source(data).map(function)
    with fl.Loader(pipeline.batch(batch) if batch else pipeline, workers=2) as loader:
        first, second = list(loader), list(loader)
    assert repr(first) == repr(second)
    return second
"""


@pytest.fixture
def check(run_script):
    """Runs source code that makes its own assertions, with no `__main__` guard."""

    def check(source):
        script = run_script(f"{PRELUDE}\nprint('began')\n{textwrap.dedent(source)}\nprint('ended')")
        assert (script.stdout, script.stderr) == ("began\nended\n", "")

    return check


def test_lambdas_closures_decorators_and_local_classes(check):
    check("""
        def scaled(factor):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(x):
                    return factor * function(x)
                return wrapper
            return decorate

        @scaled(10)
        def preprocess(x):
            return x + OFFSET

        def make():
            class Base(abc.ABC):
                @abc.abstractmethod
                def __call__(self, x): ...
                @staticmethod
                def one(): return 1
            class Local(Base):
                log = logging.getLogger("mine")
                @functools.cached_property
                def two(self): return super().one() + 1
                def __call__(self, x): return preprocess(x) + self.two
            return Local()

        OFFSET = 1
        local, add = make(), functools.partial(lambda a, b: a + b, 100)
        assert through(lambda x: add(local(x))) == [112, 122, 132, 142]
    """)


def test_classes_come_back_as_the_users_own(check):
    check("""
        Pair = collections.namedtuple("Pair", "left right")
        class Box(typing.NamedTuple):
            width: int
        class Color(enum.Enum):
            RED = 0
            BLUE = 1
        @dataclasses.dataclass(frozen=True)
        class Sample:
            pair: Pair
            box: Box
        class Plain:
            def __repr__(self): return "plain"

        def load(x):
            return Sample(Pair(x, -x), Box(x)), Color(x % 2), Plain(), Plain

        sample, color, plain, kind = through(load)[3]
        assert sample == Sample(Pair(3, -3), Box(3)) and (type(sample.pair), type(sample.box)) == (Pair, Box)
        assert color is Color.BLUE and type(plain) is kind is Plain
        [batch] = through(lambda x: load(x)[0], batch=4)
        assert (type(batch), type(batch.pair), type(batch.box)) == (Sample, Pair, Box)
        assert batch.pair.right.tolist() == [0, -1, -2, -3]
    """)


def test_a_class_that_comes_back_is_unchanged_in_the_parent(check):
    check("""
        SETTING = 1
        class Sample:
            made = 0
            def __init__(self): Sample.made += 1
            def setting(self): return SETTING
            def __repr__(self): return "sample"
        class Failed(Exception):
            def setting(self): return SETTING
        def fail(x):
            raise Failed(Sample())

        methods = Sample.setting, Failed.setting
        samples = through(lambda x: Sample())
        try:
            through(fail)
        except Failed as error:
            samples += [error, *error.args]
        SETTING = 2
        assert Sample.made == 0 and (Sample.setting, Failed.setting) == methods
        assert [sample.setting() for sample in samples] == [2] * 6
    """)


def test_slotted_classes(check):
    check("""
        @dataclasses.dataclass(slots=True)
        class Sample:
            x: int
            weight: float = 0.5
        @dataclasses.dataclass(slots=True, frozen=True)
        class Frozen:
            x: int
        @dataclasses.dataclass(slots=True)
        class Child(Sample):
            y: int = 7
        class ByHand:
            __slots__ = ("x", "__secret")
            def __init__(self, x): self.x = self.__secret = x
            def __repr__(self): return f"{self.x} {self.__secret}"

        sent = Sample(10), Frozen(20), ByHand(30)
        def load(x):
            assert not any(hasattr(item, "__dict__") for item in sent)
            return Sample(x + sent[0].x), Frozen(x + sent[1].x), Child(x), ByHand(x + sent[2].x)

        *samples, by_hand = through(load)[1]
        assert samples == [Sample(11), Frozen(21), Child(1)] and type(by_hand) is ByHand and repr(by_hand) == "31 31"
        [batch] = through(Sample, batch=4)
        assert type(batch) is Sample and batch.x.tolist() == [0, 1, 2, 3] and not hasattr(batch, "__dict__")
    """)


def test_dataclass_fields_and_enum_attributes_survive(check):
    check("""
        @dataclasses.dataclass
        class Config:
            size: int
            tags: list = dataclasses.field(default_factory=list, metadata={"unit": "px"})
        class Planet(enum.Enum):
            EARTH = (6, 1)
            MARS = (3, 2)
            def __init__(self, radius, moons): self.radius, self.moons = radius, moons
        class Mode(enum.IntFlag):
            READ = 1
            WRITE = 2

        def required():
            missing = dataclasses.MISSING
            return [f.name for f in dataclasses.fields(Config) if f.default is f.default_factory is missing]

        def load(x):
            return required(), dataclasses.asdict(dataclasses.replace(Config(0), size=x)), Config(x), Planet.MARS.moons

        assert through(load)[1] == (["size"], {"size": 1, "tags": []}, Config(1), 2)
        assert through(lambda x: (Planet.EARTH, Mode(x)))[3] == (Planet.EARTH, Mode.READ | Mode.WRITE)
        assert required() == ["size"] and Planet.EARTH.radius == 6
        assert dataclasses.fields(Config)[1].metadata["unit"] == "px"
    """)


def test_an_exception_with_several_arguments_is_caught_as_itself(check):
    check("""
        class BadRow(Exception):
            def __init__(self, path, row):
                super().__init__(f"{path}:{row}")
                self.row = row
        def load(x):
            raise BadRow("a.csv", x)

        try:
            through(load)
        except BadRow as error:
            caught = error
        assert (str(caught), caught.row) == ("a.csv:0", 0)
        assert 'raise BadRow("a.csv", x)' in caught.__notes__[0]
    """)


def test_cached_functions(check):
    check("""
        @functools.lru_cache(maxsize=32)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        class Dataset:
            @functools.cache
            def double(self, x): return 2 * x

        dataset = Dataset()
        assert fibonacci(5) == 5
        results = through(lambda x: (fibonacci(80 + x), dataset.double(x), fibonacci.cache_info().maxsize))
        assert fibonacci.cache_info().currsize == 6
        assert results == [(fibonacci(80 + x), 2 * x, 32) for x in range(4)]
    """)


def test_a_cached_result_whose_key_leads_back_to_the_function(check):
    check("""
        @dataclasses.dataclass(frozen=True)
        class Vocabulary:
            name: str
            @functools.cache
            def table(self): return {"size": 1}
        @dataclasses.dataclass(frozen=True)
        class Config:
            look_up: typing.Callable
        @functools.cache
        def table_for(config): return {"size": 1}
        def anew(x):
            Vocabulary.table.cache_clear()
            return vocabulary.table()["size"]

        vocabulary, config = Vocabulary("a"), Config(lambda: table_for(config))
        vocabulary.table()["size"], table_for(config)["size"] = 2, 3
        assert through(lambda x: (vocabulary.table()["size"], config.look_up()["size"])) == [(2, 3)] * 4
        assert through(anew) == [1] * 4
    """)


def test_single_dispatch_and_generic_classes(check):
    check("""
        T = typing.TypeVar("T")
        @dataclasses.dataclass
        class Holder(typing.Generic[T]):
            value: T
        @functools.singledispatch
        def describe(x): return "other"
        @describe.register
        def _(x: Holder): return "holder"

        assert through(lambda x: (describe(x), describe(Holder[int](x))))[0] == ("other", "holder")
    """)


def test_functions_of_different_stages_share_their_globals(check):
    check("""
        def load(x):
            global LAST
            LAST = x
            return x
        def collate(samples):
            return samples, LAST

        LAST = None
        batches = list(fl.Loader(fl.source(range(4)).map(load).batch(2, collate=collate), workers=2))
        assert batches == [([0, 1], 1), ([2, 3], 3)] and LAST is None
    """)


def test_a_sentinel_of_the_script_is_the_same_object_in_the_data_and_in_the_code(check):
    check("""
        MISSING = object()
        for count in (2, 30_000):
            data = [MISSING, *range(1, count)]
            assert through(lambda x: x is MISSING, data, batch=count)[0][:2].tolist() == [True, False]
    """)


def test_a_long_list_of_the_scripts_own_objects(check):
    check("""
        Row = collections.namedtuple("Row", "path label")
        class Name(str):
            pass
        for data in ([Row(f"é{x}", x) for x in range(25_000)], [Name(x) for x in range(25_000)]):
            pipeline = fl.source(data).skip(24_999).map(lambda row: (row, type(row)))
            assert list(fl.Loader(pipeline, workers=1)) == [(data[-1], type(data[0]))]
    """)


def test_calls_never_overlap_in_one_interpreter(check):
    check("""
        import time
        inside = []
        def alone(x):
            inside.append(x)
            time.sleep(0.001)
            assert inside == [x]
            return inside.pop()
        def read(shard):
            return (alone(x) for x in range(shard, 120, 4))

        pipeline = fl.stream(read, shards=range(4)).map(alone).filter(lambda x: alone(True)).batch(5, collate=alone)
        assert sorted(sum(fl.Loader(pipeline), [])) == list(range(120))
    """)
